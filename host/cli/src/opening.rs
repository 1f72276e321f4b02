//! The steps from a command line to a session, for a command that must do something between them.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use anyhow::Result;
use bulwark_common::InputError;
use bulwark_common::files::Files;
use bulwark_common::limits::MAX_JOBS;
use bulwark_core::Target;
use bulwark_llm::{LiveModels, SpendLedger};
use bulwark_native::{ModelCodePolicy, Mounts, NetworkAccess};
use bulwark_report::command::SuggestedCommands;
use bulwark_report::journal::Journal;
use bulwark_report::terminal::{self, TerminalProgress};
use bulwark_runner::{Runner, RunnerOptions, packs};
use bulwark_sim::{Simulator, SimulatorOptions, WasmCompiler};

use crate::args::{self, Common};
use crate::session::{self, Selection, Session};
use crate::traces::Export;
use crate::{building, generate, model_code, outside, serve};

/// Up to this many for each fault, slower code costs less than a slower compiler.
const FEW_TRIALS: u64 = 50;

pub struct Opening<'a> {
    common: &'a Common,
    selection: Selection,
    simulator: Arc<Simulator>,
    model_code: ModelCodePolicy,
    commands: SuggestedCommands,
    packs: Vec<PathBuf>,
    progress: Progress,
    export: Option<Arc<Export>>,
    journal: Arc<Journal>,
}

/// On every way out it clears the progress bar, so that an error starts on a clean line, and says what was spent.
pub struct Progress {
    pub live: Arc<TerminalProgress>,
    pub ledger: Arc<SpendLedger>,
    pub jobs: usize,
    pub trials_run: Arc<AtomicU64>,
    models: Vec<Arc<LiveModels>>,
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.live.finish();
        self.models
            .iter()
            .filter_map(|models| models.spending_summary())
            .for_each(|spent| terminal::note(&spent));
        self.ledger
            .spent()
            .iter()
            .filter(|spent| spent.role != "trial")
            .for_each(|spent| terminal::note(&terminal::spent(spent)));
    }
}

pub fn simulator(jobs: Option<u32>, compiler: WasmCompiler) -> Result<Arc<Simulator>> {
    let on_slow_compile = |file: &str, waited: Duration| {
        terminal::note(&format!("compiling {file}, once for each build of it: {} s so far", waited.as_secs()))
    };
    let cache_dir = session::cache_dir().map(|cache| cache.join("compiled"));
    Simulator::new(SimulatorOptions { jobs, compiler, cache_dir, on_slow_compile })
}

/// What `--pack` and `--generated` add.
fn named_packs(common: &Common) -> Result<Vec<PathBuf>, InputError> {
    let none = || {
        InputError::new(format!("{} holds no generated fault for this target", common.out().display()))
            .hint("run `bulwark generate`")
    };
    let generated = common.generated.then(|| generate::kept(common)?.ok_or_else(none)).transpose()?;
    Ok(common.packs.iter().cloned().chain(generated).collect())
}

pub fn commands(common: &Common) -> Result<SuggestedCommands, InputError> {
    let text = |path: &PathBuf| path.to_string_lossy().into_owned();
    let commands = SuggestedCommands {
        target: text(&common.target),
        out: common.out.as_ref().map(text),
        ..SuggestedCommands::default()
    };
    Ok(commands.with_packs(&named_packs(common)?))
}

impl<'a> Opening<'a> {
    pub fn new(common: &'a Common, selection: Selection) -> Result<Self> {
        let commands = commands(common)?;
        let live =
            Arc::new(TerminalProgress::new((!common.json && !selection.is_quiet).then(|| commands.clone())));
        let cores = || std::thread::available_parallelism().map_or(1, usize::from).min(MAX_JOBS);
        let jobs = selection.jobs.map_or_else(cores, usize::from);
        let ledger = Arc::new(SpendLedger::new(&common.out(), common.outside.max_spend));
        let progress = Progress { live, ledger, jobs, trials_run: Arc::default(), models: Vec::new() };
        let compiler = match common.compiler {
            args::Compiler::Auto if selection.trials <= FEW_TRIALS => WasmCompiler::ForFewTrials,
            args::Compiler::Auto | args::Compiler::Cranelift => WasmCompiler::Cranelift,
            args::Compiler::Winch => WasmCompiler::Winch,
        };
        let (simulator, packs) = (
            simulator(Some(jobs as u32), compiler)?,
            [named_packs(common)?, selection.packs.clone()].concat(),
        );
        Ok(Self {
            journal: Arc::new(Journal::new(selection.is_fed.then(serve::feed))),
            common,
            selection,
            simulator,
            model_code: model_code::permission(&common.outside),
            commands,
            packs,
            progress,
            export: Export::from_environment().map(Arc::new),
        })
    }

    /// With no files, the target is a blank one that has only the packs.
    pub fn load(&self, files: Option<Files>) -> Result<Target> {
        files.iter().try_for_each(|files| building::freshen(files, self.common.freshness, &self.commands))?;
        let target = packs::load(&self.simulator, files, &self.packs, self.selection.defers_rules)?;
        building::warn_by_date(&target)?;
        Ok(target)
    }

    pub fn runner(&mut self, target: Target, mounts: Option<Mounts>) -> Result<Runner> {
        let (common, supervisor) = (self.common, session::own_program()?);
        let reach = if self.selection.runs_no_trial {
            NetworkAccess::Isolated
        } else {
            outside::reach(&target, &supervisor, &common.outside)?
        };
        let (live, export, observer) =
            (self.progress.live.clone(), self.export.clone(), self.selection.observer.clone());
        let journal = self.journal.clone();
        let models = outside::models(&target, &common.outside, self.progress.ledger.clone(), live.clone());
        self.progress.models.extend(models.clone());
        let settings = RunnerOptions {
            jobs: self.progress.jobs,
            faults: self.selection.faults.clone(),
            groups: self.selection.groups.clone(),
            supervisor,
            reach,
            mounts,
            models: models.map(|models| models as _),
            rebuild: building::rebuild(&target.files, common.freshness, self.model_code.clone())?,
            model_code: self.model_code.clone(),
            trials_run: self.progress.trials_run.clone(),
            observer: Box::new(move |event| {
                if let Some(observer) = &observer {
                    return observer(&event);
                }
                export.iter().for_each(|export| export.tracer.observe(&event));
                journal.observe(&event);
                live.show(event);
            }),
        };
        Runner::new(self.simulator.clone(), target, settings)
    }

    pub fn session(mut self, target: Target) -> Result<Session> {
        let runner = self.runner(target, None)?;
        if !self.selection.runs_no_trial {
            // It is taken now, so that an edit during the run cannot pass for what was tested.
            runner.fingerprint();
        }
        let Self { common, commands, packs, progress, export, journal, .. } = self;
        Ok(Session {
            runner,
            commands,
            out: common.out(),
            packs,
            json: common.json,
            progress,
            export,
            journal,
        })
    }
}
