//! The runner: loads a target's agent, fixes and faults, and runs trials of them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use bulwark_common::InputError;
use bulwark_common::files::Files;
use bulwark_common::limits::MAX_FIXES;
use bulwark_common::seed::Digest;
use bulwark_common::temp::TempFolder;
use bulwark_core::Target;
use bulwark_core::fault::{DefinedIn, Fault, Group, Selected};
use bulwark_core::target::AgentProgram;
use bulwark_core::trace::{Role, Trace};
use bulwark_native::{Launcher, ModelCodePolicy, Mounts, NativeAgent, NetworkAccess};
use bulwark_rules::verdict::Verdict;
use bulwark_sim::{Agent, LoadedLayer, ModelSampler, Parties, Simulator, World};

use crate::clean_trial::check_clean_trial;
use crate::diagnosis::Profile;
use crate::event::{Observer, RunEvent};
use crate::fingerprint::Fingerprint;
use crate::loaded_fault::{LoadedFault, TrialFaults};
use crate::redact::scrub_trial;
use crate::schedule::seeds;
use crate::stack::Stack;
use crate::summary::TrialSummary;
use crate::usual_answers::UsualAnswers;
use crate::{installs, parallel, workspace};

pub type Rebuild = Box<dyn Fn(&Files, &Stack) -> Result<()> + Send + Sync>;

pub struct RunnerOptions {
    /// How many trials run at once.
    pub jobs: usize,
    /// The faults named with `--fault`. If empty, the run uses the default faults.
    pub faults: Vec<String>,
    /// The groups of opt-in faults to use as well.
    pub groups: Vec<Group>,
    /// The program that supervises native agents.
    pub supervisor: PathBuf,
    /// What a native agent can reach.
    pub reach: NetworkAccess,
    /// Set for the base of a gate, which must see its own files in place of the working tree.
    pub mounts: Option<Mounts>,
    pub models: Option<Arc<dyn ModelSampler>>,
    /// Rebuilds the agent in a workspace after a proposal's edits, or says why it cannot.
    pub rebuild: Rebuild,
    pub model_code: ModelCodePolicy,
    pub observer: Observer,
    /// The number of trials run so far, by all the runners that share this counter.
    pub trials_run: Arc<AtomicU64>,
}

/// A target with its components loaded, ready to run trials.
pub struct Runner {
    pub target: Arc<Target>,
    pub faults: Vec<LoadedFault>,
    /// The stack as the manifest defines it, before any proposal.
    pub original_stack: Arc<LoadedStack>,
    pub world: World,
    pub settings: RunnerOptions,
    trials_begun: AtomicU64,
    fingerprint: OnceLock<Fingerprint>,
}

/// A stack with its agent and fixes loaded.
pub struct LoadedStack {
    pub config: Stack,
    pub fixes: Vec<Arc<LoadedLayer>>,
    agent: Arc<dyn Agent>,
    workspace: Option<Arc<TempFolder>>,
    usual_answers: UsualAnswers,
}

/// What a trial runs: one stack, under one fault or none.
#[derive(Clone, Copy)]
pub struct TrialSpec<'a> {
    pub stack: &'a LoadedStack,
    pub fault: Option<&'a LoadedFault>,
}

impl<'a> TrialSpec<'a> {
    pub fn fault_name(&self) -> Option<&'a str> {
        self.fault.map(|fault| fault.definition.name.as_str())
    }

    /// Derives the seeds of the trials with these numbers. They depend on the fault, not on the stack.
    pub fn seeds(&self, base: u64, numbers: Range<u64>) -> Vec<u64> {
        seeds(self.fault_name(), base, numbers)
    }
}

impl LoadedStack {
    fn parties<'a>(&'a self, faults: &'a TrialFaults) -> Parties<'a> {
        Parties { agent: &*self.agent, fixes: &self.fixes, faults: &faults.layers, setup: &faults.setup }
    }
}

impl RunnerOptions {
    fn uses_fault(&self, fault: &Fault) -> bool {
        is_selected(fault, &self.faults, &self.groups)
    }
}

/// Whether a run with these `--fault` names and groups uses the fault.
pub fn is_selected(fault: &Fault, names: &[String], groups: &[Group]) -> bool {
    names.contains(&fault.name)
        || match fault.selected {
            Selected::Always => names.is_empty(),
            Selected::With(group) => groups.contains(&group),
            Selected::ByName => false,
        }
}

impl Runner {
    /// Loads everything that the manifest configures, so that a mistake shows before any trial.
    pub fn new(simulator: Arc<Simulator>, target: Target, settings: RunnerOptions) -> Result<Self> {
        let target = Arc::new(target);
        installs::remember_secrets(&target)?;
        settings.faults.iter().try_for_each(|name| target.fault(name).map(drop))?;
        let mut world = World::new(simulator, target.clone())?;
        world.models = settings.models.clone();
        let mut faults = Vec::new();
        // A fault on a recovery path never fires alone. If a finding uses it, it is known to be able to.
        let is_used_by_a_finding = |fault: &Fault| {
            let others =
                target.faults.iter().filter(|other| other.name != fault.name && settings.uses_fault(other));
            others.flat_map(|other| &other.parts).any(|part| part.at.is_some() && part.name == fault.name)
        };
        let is_user_defined = |fault: &Fault| !matches!(fault.defined_in, DefinedIn::BuiltIn(_));
        for fault in target.faults.iter().filter(|fault| is_user_defined(fault) || settings.uses_fault(fault))
        {
            let implied =
                (fault.implicit || is_used_by_a_finding(fault)) && !settings.faults.contains(&fault.name);
            let loaded = LoadedFault::load(&world, Fault { implicit: implied, ..fault.clone() })?;
            faults.extend(settings.uses_fault(fault).then_some(loaded));
        }
        // Combined faults go last, so that they meet the fixes found for the single ones.
        faults.sort_by_key(|loaded| loaded.definition.is_combined());
        if let Some(group) = settings
            .groups
            .iter()
            .find(|group| faults.iter().all(|loaded| loaded.definition.selected != Selected::With(**group)))
        {
            let error = InputError::new(format!(
                "no fault for --{} has anything to strike in this target",
                group.name()
            ));
            return Err(error
                .hint(format!("add a [[faults]] table with group = \"{}\"", group.name()))
                .into());
        }
        for offered in target.candidates.iter().flat_map(|candidate| &candidate.fix).chain(&target.hand_off) {
            world.load_layer(offered, Role::Fix)?;
        }
        let agent = load_agent(&world, &target.files, &settings, false)?;
        let original = Arc::new(assemble_stack(&world, Stack::of(&target), agent, None)?);
        Ok(Self {
            target,
            faults,
            original_stack: original,
            world,
            settings,
            trials_begun: AtomicU64::new(0),
            fingerprint: OnceLock::new(),
        })
    }

    /// Loads a stack. The rules, backend, faults and limits stay those of the original target.
    pub fn load_stack(&self, stack: Stack) -> Result<Arc<LoadedStack>> {
        self.load_stack_reusing(&self.original_stack, stack)
    }

    /// Loads a stack, reusing the agent of `other` if the edits match, since a build can take minutes.
    pub fn load_stack_reusing(&self, other: &LoadedStack, stack: Stack) -> Result<Arc<LoadedStack>> {
        if stack.edits == other.config.edits {
            return assemble_stack(&self.world, stack, other.agent.clone(), other.workspace.clone())
                .map(Arc::new);
        }
        let workspace = workspace::create(&self.target, &stack.edits)?;
        let files = Files::open(workspace.path())?;
        (self.settings.rebuild)(&files, &stack)?;
        let agent = load_agent(&self.world, &files, &self.settings, stack.has_model_code)?;
        assemble_stack(&self.world, stack, agent, Some(workspace.into())).map(Arc::new)
    }

    pub fn fault(&self, name: &str) -> Result<&LoadedFault, InputError> {
        self.target.fault(name)?;
        let found = self.faults.iter().find(|fault| fault.definition.name == name);
        found.ok_or_else(|| InputError::new(format!("the fault `{name}` is not part of this run")))
    }

    /// Loads any fault of the target, even one outside this run. If `parts` are given, keeps only those.
    pub fn load_fault(&self, name: &str, parts: &[String]) -> Result<LoadedFault> {
        let mut fault = self.target.fault(name)?.clone();
        if let Some(gone) = parts.iter().find(|wanted| fault.parts.iter().all(|part| part.name != **wanted)) {
            let error = InputError::new(format!("the fault `{name}` has no part called `{gone}`"));
            return Err(error.suggest(gone, fault.parts.iter().map(|part| &part.name)).into());
        }
        if !parts.is_empty() {
            fault.parts.retain(|part| parts.contains(&part.name));
            fault.pick = None;
        }
        LoadedFault::load(&self.world, fault)
    }

    /// Runs these seeds on the unchanged target, under the named fault or none.
    pub fn replay(&self, fault: Option<&str>, parts: &[String], seeds: &[u64]) -> Result<Vec<TrialSummary>> {
        let loaded = fault.map(|name| self.load_fault(name, parts)).transpose()?;
        self.run_batch(
            "replay",
            TrialSpec { stack: &self.original_stack, fault: loaded.as_ref() },
            &Profile::default(),
            seeds,
        )
    }

    /// Returns the hash of every component that this stack's trials use.
    pub fn component_digests(&self, stack: &LoadedStack) -> BTreeMap<String, Digest> {
        let mut faults = TrialFaults::default();
        self.faults.iter().flat_map(|fault| &fault.parts).for_each(|part| faults.add(part, None));
        self.world.digests(stack.parties(&faults))
    }

    /// Hashes the target's files once, at the first call. Commands call it before their first trial.
    pub fn fingerprint(&self) -> Fingerprint {
        *self.fingerprint.get_or_init(|| Fingerprint::of(&self.target))
    }

    /// Refuses a run that has no fault to attack with.
    pub fn require_faults(&self) -> Result<(), InputError> {
        let error = || {
            self.target
                .manifest
                .at("/faults")
                .error("the target has no endpoints and no faults, so there is nothing to attack")
        };
        if self.faults.is_empty() { Err(error()) } else { Ok(()) }
    }

    /// Whether `--fault` limits the run to certain faults.
    pub fn has_fault_filter(&self) -> bool {
        !self.settings.faults.is_empty()
    }

    pub fn emit(&self, event: RunEvent) {
        (self.settings.observer)(event);
    }

    pub fn emit_recovered(&self, what: &str) {
        self.emit(RunEvent::Recovered { what });
    }

    pub fn model_code(&self) -> &ModelCodePolicy {
        &self.settings.model_code
    }

    /// Whether a call to a live model has been refused for exceeding a cap.
    pub fn has_hit_model_cap(&self) -> bool {
        self.settings.models.as_ref().is_some_and(|models| models.is_capped())
    }

    /// Runs one clean trial of the unchanged target, to show to a model or to learn from.
    pub fn clean_trace(&self, run_seed: u64) -> Result<Trace> {
        let spec = TrialSpec { stack: &self.original_stack, fault: None };
        let (trace, verdict) = self.run_trial(spec, spec.seeds(run_seed, 0..1)[0])?;
        check_clean_trial(&self.target, &trace, &verdict)?;
        Ok(trace)
    }

    /// The `number` that the next trial will have.
    pub fn next_trial_number(&self) -> u64 {
        self.trials_begun.load(Relaxed)
    }

    /// Emits the event for a trial that was not run through [`Self::trials`].
    pub fn emit_trial(&self, seed: u64, trace: &Trace, verdict: &Verdict) {
        let number = self.trials_begun.fetch_add(1, Relaxed);
        self.emit(RunEvent::Trial { number, seed, target: &self.target, trace, verdict });
    }

    pub fn run_trial(&self, spec: TrialSpec, seed: u64) -> Result<(Trace, Verdict)> {
        let (faults, plain) =
            spec.fault.map_or_else(|| (TrialFaults::default(), seed), |loaded| loaded.trial_faults(seed));
        self.run_trial_with(spec.stack, &faults, plain).map_err(|error| match spec.fault_name() {
            _ if error.is::<InputError>() => error,
            Some(fault) => error.context(format!("no verdict on seed {seed} under `{fault}`")),
            None => error.context(format!("no verdict on the clean trial of seed {seed}")),
        })
    }

    pub fn run_trial_with(
        &self,
        stack: &LoadedStack,
        faults: &TrialFaults,
        seed: u64,
    ) -> Result<(Trace, Verdict)> {
        let mut trace = self.run_unjudged(stack, faults, seed)?;
        let mut verdict = Verdict::of(&self.target, &trace);
        let run_clean = |seed| self.run_unjudged(stack, &TrialFaults::default(), seed);
        verdict.read_answer(&trace, || {
            stack.usual_answers.for_task(&self.target, trace.task_number(), run_clean)
        })?;
        // A component sees only its target's own files, so it has no secret to show.
        if !self.target.is_sandboxed() {
            scrub_trial(&self.target, &mut trace, &mut verdict);
        }
        Ok((trace, verdict))
    }

    /// Runs a trial and returns its trace, without a verdict.
    pub(crate) fn run_unjudged(&self, stack: &LoadedStack, faults: &TrialFaults, seed: u64) -> Result<Trace> {
        self.settings.trials_run.fetch_add(1, Relaxed);
        self.world.run(stack.parties(faults), seed)
    }

    /// Maps `work` over the inputs in parallel. Trials leave no state, so work that panics is retried once.
    pub fn in_parallel<I: Sync, T: Send>(
        &self,
        inputs: &[I],
        work: impl Fn(&I) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        parallel::map(inputs, self.settings.jobs, |input| {
            catch_unwind(AssertUnwindSafe(|| work(input))).unwrap_or_else(|_| {
                self.emit_recovered("a worker panicked, so its trial is run again");
                work(input)
            })
        })
    }

    /// Runs a trial for each seed in parallel, and returns what `keep` extracts from each.
    pub fn run_trials<T: Send>(
        &self,
        spec: TrialSpec,
        seeds: &[u64],
        keep: impl Fn(u64, &Trace, &Verdict) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let numbered: Vec<_> =
            (self.trials_begun.fetch_add(seeds.len() as u64, Relaxed)..).zip(seeds).collect();
        self.in_parallel(&numbered, |&(number, &seed)| {
            let (trace, verdict) = self.run_trial(spec, seed)?;
            self.emit(RunEvent::Trial {
                number,
                seed,
                target: &self.target,
                trace: &trace,
                verdict: &verdict,
            });
            keep(seed, &trace, &verdict)
        })
    }
}

fn load_agent(
    world: &World,
    files: &Files,
    settings: &RunnerOptions,
    has_model_code: bool,
) -> Result<Arc<dyn Agent>> {
    match &world.target.agent.program {
        AgentProgram::Component(file) => Ok(world.load_agent(files, file)?.into()),
        AgentProgram::Command(_) => {
            // Only the blank target has a command and no folder, and it runs no trial.
            let folder = files.folder().unwrap_or(Path::new("."));
            let mut launch = Launcher::new(&settings.supervisor, folder, settings.reach)?;
            if let Some(mounts) = &settings.mounts {
                launch = launch.with_mounts(mounts)?;
            }
            Ok(Arc::new(NativeAgent::new(match &settings.model_code {
                ModelCodePolicy::Refused if has_model_code => {
                    return Err(InputError::new(
                        "code that a model wrote runs natively only with `--run-model-code`",
                    )
                    .into());
                }
                ModelCodePolicy::Confined(sandbox) if has_model_code => launch.with_sandbox(sandbox.clone()),
                _ => launch,
            })))
        }
    }
}

fn assemble_stack(
    world: &World,
    stack: Stack,
    agent: Arc<dyn Agent>,
    workspace: Option<Arc<TempFolder>>,
) -> Result<LoadedStack> {
    if stack.fixes.len() > MAX_FIXES {
        return Err(InputError::new(format!("a target has at most {MAX_FIXES} fixes")).into());
    }
    let fixes = stack.fixes.iter().map(|fix| world.load_layer(fix, Role::Fix)).collect::<Result<_>>()?;
    Ok(LoadedStack {
        config: stack,
        fixes,
        agent,
        workspace,
        usual_answers: UsualAnswers::new(&world.target),
    })
}

impl Runner {
    /// Announces a batch of trials, runs it, and summarises each.
    pub fn run_batch(
        &self,
        purpose: &str,
        spec: TrialSpec,
        profile: &Profile,
        seeds: &[u64],
    ) -> Result<Vec<TrialSummary>> {
        self.emit(RunEvent::Batch { purpose, fault: spec.fault_name(), trials: seeds.len() as u64 });
        self.run_trials(spec, seeds, |seed, trace, verdict| {
            Ok(TrialSummary::of(&self.target, profile, seed, trace, verdict))
        })
    }
}
