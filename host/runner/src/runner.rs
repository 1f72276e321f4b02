//! The runner: loads a target's agent, fixes and faults, and runs trials of them.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};

use anyhow::{Result, bail};
use bulwark_common::InputError;
use bulwark_common::files::Files;
use bulwark_common::seed::{self, Digest};
use bulwark_core::Target;
use bulwark_core::fault::{DefinedIn, Fault, Selected};
use bulwark_core::trace::{Role, Trace};
use bulwark_native::ModelCodePolicy;
use bulwark_rules::verdict::Verdict;
use bulwark_sim::{Simulator, World};
use itertools::Itertools;

use crate::agent::load_agent;
use crate::clean_trial::check_clean_trial;
use crate::diagnosis::Profile;
use crate::event::RunEvent;
use crate::fingerprint::Fingerprint;
use crate::loaded_fault::{LoadedFault, TrialFaults};
pub use crate::loaded_stack::{LoadedStack, TrialSpec};
pub use crate::options::Rebuild;
use crate::options::{RunnerOptions, is_selected};
use crate::redact::scrub_trial;
use crate::stack::Stack;
use crate::summary::TrialSummary;
use crate::{installs, parallel, workspace};

/// A native agent's first trial, and this share of the others, is run twice to see that it repeats.
const REPEAT_ONE_IN: u64 = 25;
const VARIES: &str = "the agent does not repeat: one seed gave two traces, so this run has no digests, and a replay may differ";

/// A target with its components loaded, ready to run trials.
pub struct Runner {
    pub target: Arc<Target>,
    pub faults: Vec<LoadedFault>,
    /// The stack as the manifest defines it, before any proposal.
    pub original_stack: Arc<LoadedStack>,
    pub world: World,
    pub options: RunnerOptions,
    trials_begun: AtomicU64,
    has_run: AtomicBool,
    fingerprint: OnceLock<Fingerprint>,
}

impl Runner {
    /// Loads everything that the manifest configures, so that a mistake shows before any trial.
    pub fn new(simulator: Arc<Simulator>, target: Target, options: RunnerOptions) -> Result<Self> {
        installs::remember_secrets(&target)?;
        options.faults.iter().try_for_each(|name| target.fault(name).map(drop))?;
        let mut world = World::new(simulator, Arc::new(target))?;
        world.models = options.models.clone();
        let faults = load_faults(&world, &options)?;
        let target = &world.target;
        for offered in target.candidates.iter().flat_map(|candidate| &candidate.fix).chain(&target.hand_off) {
            world.load_layer(offered, Role::Fix)?;
        }
        let (agent, native) = load_agent(&world, &target.files, &options, false)?;
        let target = Arc::get_mut(&mut world.target).expect("no trial is running");
        target.native = native;
        if !target.has_virtual_time() {
            target.limits = target.limits.in_real_time();
        }
        let target = world.target.clone();
        let original_stack = LoadedStack::load(&world, Stack::of(&target), agent, None)?;
        let (trials_begun, fingerprint) = (AtomicU64::new(0), OnceLock::new());
        Ok(Self {
            target,
            faults,
            original_stack,
            world,
            options,
            trials_begun,
            has_run: false.into(),
            fingerprint,
        })
    }

    /// Returns the spec of a trial of the unchanged target.
    pub fn unchanged<'a>(&'a self, fault: Option<&'a LoadedFault>) -> TrialSpec<'a> {
        TrialSpec { stack: &self.original_stack, fault }
    }

    /// Lists the definitions of this run's faults.
    pub fn definitions(&self) -> impl Iterator<Item = &Fault> {
        self.faults.iter().map(|fault| &fault.definition)
    }

    /// Loads a stack. The rules, backend, faults and limits stay those of the original target.
    pub fn load_stack(&self, stack: Stack) -> Result<Arc<LoadedStack>> {
        self.load_stack_reusing(&self.original_stack, stack)
    }

    /// Loads a stack, reusing the agent of `other` if the edits match, since a build can take minutes.
    pub fn load_stack_reusing(&self, other: &LoadedStack, stack: Stack) -> Result<Arc<LoadedStack>> {
        if stack.edits == other.config.edits {
            return LoadedStack::load(&self.world, stack, other.agent.clone(), other.workspace.clone());
        }
        let workspace = workspace::create(&self.target, &stack.edits)?;
        let files = Files::open(workspace.path())?;
        (self.options.rebuild)(&files, &stack)?;
        let agent = load_agent(&self.world, &files, &self.options, stack.has_model_code)?.0;
        LoadedStack::load(&self.world, stack, agent, Some(workspace.into()))
    }

    pub fn fault(&self, name: &str) -> Result<&LoadedFault, InputError> {
        self.target.fault(name)?;
        let found = self.faults.iter().find(|fault| fault.name() == name);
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
        self.run_batch("replay", self.unchanged(loaded.as_ref()), &Profile::default(), seeds)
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
        const NO_FAULTS: &str = "the target has no endpoints and no faults, so there is nothing to attack";
        if self.faults.is_empty() {
            Err(self
                .target
                .manifest
                .at("/faults")
                .error(NO_FAULTS)
                .hint("`bulwark record` adds the endpoints that the agent calls"))
        } else {
            Ok(())
        }
    }

    /// Whether `--fault` limits the run to certain faults.
    pub fn has_fault_filter(&self) -> bool {
        !self.options.faults.is_empty()
    }

    pub fn emit(&self, event: RunEvent) {
        (self.options.observer)(event);
    }

    pub fn emit_recovered(&self, what: &str) {
        self.emit(RunEvent::Recovered { what });
    }

    pub fn model_code(&self) -> &ModelCodePolicy {
        &self.options.model_code
    }

    /// Whether a call to a live model has been refused for exceeding a cap.
    pub fn has_hit_model_cap(&self) -> bool {
        self.options.models.as_ref().is_some_and(|models| models.is_capped())
    }

    /// Runs one clean trial of the unchanged target, to show to a model or to learn from.
    pub fn clean_trace(&self, run_seed: u64) -> Result<Trace> {
        let spec = self.unchanged(None);
        let (trace, verdict) = self.run_trial(spec, spec.seeds(run_seed, 0..1)[0])?;
        check_clean_trial(&self.target, &trace, &verdict)?;
        Ok(trace)
    }

    /// The `number` that the next trial will have.
    pub fn next_trial_number(&self) -> u64 {
        self.trials_begun.load(Relaxed)
    }

    /// Emits the event for a trial that was not run through [`Self::run_trials`].
    pub fn emit_trial(&self, seed: u64, trace: &Trace, verdict: &Verdict) {
        let number = self.trials_begun.fetch_add(1, Relaxed);
        self.emit(RunEvent::Trial { number, seed, target: &self.target, trace, verdict });
    }

    pub fn run_trial(&self, spec: TrialSpec, seed: u64) -> Result<(Trace, Verdict)> {
        let (faults, plain) =
            spec.fault.map_or((TrialFaults::default(), seed), |fault| fault.trial_faults(seed));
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
        let usual_answers = || stack.usual_answers.for_task(&self.target, trace.task_number(), run_clean);
        verdict.read_answer(&trace, usual_answers)?;
        // A component sees only its target's own files, so it has no secret to show.
        if !self.target.is_sandboxed() {
            scrub_trial(&self.target, &mut trace, &mut verdict);
        }
        Ok((trace, verdict))
    }

    /// Runs a trial and returns its trace, without a verdict.
    pub(crate) fn run_unjudged(&self, stack: &LoadedStack, faults: &TrialFaults, seed: u64) -> Result<Trace> {
        self.options.trials_run.fetch_add(1, Relaxed);
        let trace = self.world.run(stack.parties(faults), seed)?;
        let is_sampled = || {
            !self.has_run.swap(true, Relaxed) || seed::derive(seed, "repeat", 0).is_multiple_of(REPEAT_ONE_IN)
        };
        if !self.target.is_component() && self.target.is_repeatable() && is_sampled() {
            self.compare_repeats(
                trace.digest(true),
                self.world.run(stack.parties(faults), seed)?.digest(true),
            );
        }
        Ok(trace)
    }

    /// Compares the digests of two trials of one seed. If they differ, the agent is from now on known not to repeat.
    pub fn compare_repeats(&self, one: Digest, other: Digest) {
        if one != other && !self.target.has_varied.swap(true, Relaxed) {
            self.emit_recovered(VARIES);
        }
    }

    /// Maps `work` over the inputs in parallel. Trials leave no state, so work that panics is retried once.
    pub fn in_parallel<I: Sync, T: Send>(
        &self,
        inputs: &[I],
        work: impl Fn(&I) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        parallel::map(inputs, self.options.jobs, |input| {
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
        let first = self.trials_begun.fetch_add(seeds.len() as u64, Relaxed);
        let target = &self.target;
        self.in_parallel(&(first..).zip(seeds).collect_vec(), |&(number, &seed)| {
            let (trace, verdict) = &self.run_trial(spec, seed)?;
            self.emit(RunEvent::Trial { number, seed, target, trace, verdict });
            keep(seed, trace, verdict)
        })
    }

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

/// Loads the run's faults. It also loads the user's other faults, so that a mistake in one shows.
fn load_faults(world: &World, options: &RunnerOptions) -> Result<Vec<LoadedFault>> {
    let all = &world.target.faults;
    let is_used = |fault: &Fault| is_selected(fault, &options.faults, &options.groups);
    // A fault on a recovery path never fires alone. If another fault pins it, it is known to be able to.
    let is_pinned = |fault: &Fault| {
        let others = all.iter().filter(|other| other.name != fault.name && is_used(other));
        others.flat_map(|other| &other.parts).any(|part| part.at.is_some() && part.name == fault.name)
    };
    let mut faults = Vec::new();
    let is_built_in = |fault: &Fault| matches!(fault.defined_in, DefinedIn::BuiltIn(_));
    for fault in all.iter().filter(|fault| is_used(fault) || !is_built_in(fault)) {
        let implicit = (fault.implicit || is_pinned(fault)) && !options.faults.contains(&fault.name);
        faults.push(LoadedFault::load(world, Fault { implicit, ..fault.clone() })?);
    }
    faults.retain(|fault| is_used(&fault.definition));
    // Combined faults go last, so that they meet the fixes found for the single ones.
    faults.sort_by_key(|fault| fault.definition.is_combined());
    for group in &options.groups {
        if faults.iter().all(|fault| fault.definition.selected != Selected::With(*group)) {
            let name = group.name();
            let message = format!("no fault for --{name} has anything to strike in this target");
            bail!(InputError::new(message).hint(format!("add a [[faults]] table with group = \"{name}\"")));
        }
    }
    Ok(faults)
}
