//! Opens a session: in one call, or step by step for a command that changes the target on the way.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use bulwark_common::files::Files;
use bulwark_core::Target;
use bulwark_llm::{LiveModels, LiveOptions, SpendLedger};
use bulwark_native::ModelCodePolicy;
use bulwark_publish::collector::Collector;
use bulwark_report::command::SuggestedCommands;
use bulwark_report::journal::Journal;
use bulwark_report::terminal::{self, TerminalProgress};
use bulwark_runner::{Runner, RunnerOptions, packs};
use bulwark_sandbox::Mounts;
use bulwark_sim::{Simulator, WasmCompiler};

use crate::options::SessionOptions;
use crate::progress::{Progress, TraceExporter};
use crate::session::Session;
use crate::{access, components, machine, model_code, targets};

/// Up to this many for each fault, slower code costs less than a slower compiler.
const FEW_TRIALS: u64 = 50;

pub struct SessionBuilder {
    options: SessionOptions,
    simulator: Arc<Simulator>,
    model_code: ModelCodePolicy,
    commands: SuggestedCommands,
    packs: Vec<PathBuf>,
    progress: Progress,
}

impl Session {
    pub fn open(options: SessionOptions) -> Result<Self> {
        Self::from_files(Some(targets::find(&options.target)?), options)
    }

    /// With no files, the target is a blank one that has only the packs.
    pub fn from_files(files: Option<Files>, options: SessionOptions) -> Result<Self> {
        let builder = SessionBuilder::new(options)?;
        let target = builder.load(files)?;
        builder.finish(target)
    }

    /// Opens a target with every component as it was last built, for a command that runs no trial.
    pub fn as_built(target: &Path) -> Result<Self> {
        let options = SessionOptions { target: target.into(), json: true, ..Default::default() };
        Self::open(SessionOptions { as_built: true, jobs: Some(1), runs_no_trial: true, ..options })
    }
}

impl SessionBuilder {
    pub fn new(options: SessionOptions) -> Result<Self> {
        let commands = options.commands()?;
        let shows_table = !options.json && !options.is_quiet;
        let terminal = Arc::new(TerminalProgress::new(shows_table.then(|| commands.clone())));
        let jobs = options.jobs.map_or_else(machine::cores, usize::from);
        let is_short = options.expected_trials <= FEW_TRIALS;
        let compiler = if is_short { WasmCompiler::ForFewTrials } else { WasmCompiler::Cranelift };
        Ok(Self {
            simulator: machine::simulator_for(Some(jobs as u32), options.compiler.unwrap_or(compiler))?,
            packs: [options.named_packs()?, options.extra_packs.clone()].concat(),
            progress: Progress {
                terminal,
                journal: Arc::new(Journal::new(options.start_feed.map(|start| start()))),
                exporter: TraceExporter::new(Collector::from_env()),
                ledger: Arc::new(SpendLedger::new(options.out(), options.max_spend)),
                models: Vec::new(),
                jobs,
                trials_run: Arc::default(),
            },
            model_code: model_code::policy(&options)?,
            commands,
            options,
        })
    }

    /// Loads a target, once none of its components is stale.
    pub fn load(&self, files: Option<Files>) -> Result<Target> {
        if let Some(files) = &files {
            components::check_stale(files, &self.options)?;
        }
        let target = packs::load(&self.simulator, files, &self.packs, self.options.defers_rules)?;
        components::warn_if_older_than_source(&target)?;
        Ok(target)
    }

    fn live_models(&mut self, target: &Target) -> Arc<LiveModels> {
        let terminal = self.progress.terminal.clone();
        let models = Arc::new(LiveModels::new(LiveOptions {
            offline: access::offline_reason(target, &self.options),
            max_calls: self.options.max_live_calls,
            ledger: self.progress.ledger.clone(),
            notify: Box::new(move |line| terminal.note(line)),
        }));
        self.progress.models.push(models.clone());
        models
    }

    /// Creates a runner that shares the session's progress and spending.
    pub fn runner(&mut self, mut target: Target, mounts: Option<Mounts>) -> Result<Runner> {
        if self.options.live {
            target.go_live()?;
        }
        let (reach, isolation) = access::isolation(&target, &self.options)?;
        let options = RunnerOptions {
            jobs: self.progress.jobs,
            faults: self.options.faults.clone(),
            groups: self.options.groups.clone(),
            supervisor: machine::own_program()?,
            reach,
            isolation,
            real_time: self.options.real_time || self.options.runs_no_trial,
            mounts,
            models: target.has_live_model().then(|| self.live_models(&target) as _),
            rebuild: components::rebuild(&target.files, self.options.build, self.model_code)?,
            model_code: self.model_code,
            trials_run: self.progress.trials_run.clone(),
            observer: match self.options.observer.clone() {
                Some(observer) => Box::new(move |event| observer(&event)),
                None => self.progress.observer(),
            },
        };
        let runner = Runner::new(self.simulator.clone(), target, options)?;
        if let Some(native) = runner.target.native.as_ref().filter(|_| !runner.options.real_time) {
            let notes =
                [("runs in real time", &native.why_real), ("starts cold in each trial", &native.why_cold)];
            for (what, why) in notes.into_iter().filter_map(|(what, why)| Some((what, why.as_ref()?))) {
                terminal::note(&format!("the agent {what}, since {why}"));
            }
        }
        Ok(runner)
    }

    pub fn finish(mut self, target: Target) -> Result<Session> {
        let runner = self.runner(target, None)?;
        let Self { options, commands, packs, progress, .. } = self;
        if !options.runs_no_trial {
            // It is taken now, so that an edit during the run cannot pass for what was tested.
            runner.fingerprint();
        }
        Ok(Session { runner, options, commands, packs, progress })
    }
}
