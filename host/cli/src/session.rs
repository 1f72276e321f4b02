//! What every command starts with: the target found and loaded, and a view of its events.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use bulwark_common::files::{EmbeddedFiles, Files};
use bulwark_common::{InputError, SCHEMA};
use bulwark_core::fault::Group;
use bulwark_core::target::MANIFEST;
use bulwark_fix::FixEvent;
use bulwark_llm::SpendLedger;
use bulwark_report::command::SuggestedCommands;
use bulwark_report::journal::Journal;
use bulwark_report::{terminal, view};
use bulwark_runner::event::RunEvent;
use bulwark_runner::runner::LoadedStack;
use bulwark_runner::{Runner, packs};
use bulwark_sim::{Simulator, WasmCompiler};
use bulwark_store::run_files::JOURNAL;
use bulwark_store::{RunId, RunRecord, RunUsage, Store, run_files};
use serde::Serialize;

use crate::args::{self, Common};
use crate::opening::{self, Opening, Progress};
use crate::traces::Export;

pub const DEFAULT_TRIALS: u64 = 200;
const DEFAULT_NATIVE_TRIALS: u64 = 20;
pub const DEFAULT_OUT: &str = ".bulwark";
const BUILT_IN: &[(&str, EmbeddedFiles)] = include!(concat!(env!("OUT_DIR"), "/built_in.rs"));

pub struct Session {
    pub runner: Runner,
    pub commands: SuggestedCommands,
    pub out: PathBuf,
    pub packs: Vec<PathBuf>,
    pub json: bool,
    pub progress: Progress,
    pub export: Option<Arc<Export>>,
    pub journal: Arc<Journal>,
}

pub type Watcher = Arc<dyn Fn(&RunEvent) + Send + Sync>;

/// What a run is to use of the target's faults. By default, those that always run.
#[derive(Default)]
pub struct Selection {
    pub jobs: Option<u16>,
    pub faults: Vec<String>,
    pub groups: Vec<Group>,
    /// Beyond those on the command line.
    pub packs: Vec<PathBuf>,
    /// Red's table is not shown as it comes.
    pub is_quiet: bool,
    pub runs_no_trial: bool,
    /// A sentence that has no check yet is no error.
    pub defers_rules: bool,
    /// Its events go to stdout too, for the dashboard.
    pub is_fed: bool,
    /// Gets the events in place of the terminal and the trace.
    pub observer: Option<Watcher>,
    /// About how many trials each fault will get, if more than a few.
    pub trials: u64,
}

impl Selection {
    pub fn of(args: &args::Attack, trials: u64) -> Self {
        Self {
            trials,
            jobs: args.run.jobs,
            faults: args.faults.clone(),
            groups: args.groups(),
            ..Self::default()
        }
    }
}

/// For a command that runs one trial at most.
pub fn simulator() -> Result<Arc<Simulator>> {
    opening::simulator(Some(1), WasmCompiler::ForFewTrials)
}

/// Prints a command's result: as JSON, or as the text that `render` gives.
pub fn print<T: Serialize>(json: bool, result: &T, render: impl FnOnce(&T) -> String) -> Result<()> {
    terminal::print(&if json { run_files::json(result)? } else { render(result) });
    Ok(())
}

/// Prints text that is no part of the result, and so must not go to stdout beside JSON.
fn mention(json: bool, text: &str) {
    if json { terminal::print_stderr(text) } else { terminal::print(text) }
}

/// Saves a run: in the store, or if that fails in the system's temporary folder, since its trials may have taken hours.
pub fn keep(
    store: &Store,
    record: &RunRecord,
    files: run_files::Files,
    verdict: &str,
    tell: &dyn Fn(&str),
) -> Result<PathBuf> {
    let files = view::add_report_files(record, verdict, files)?;
    store.save(record, files.clone()).or_else(|error| {
        let rescue = || {
            let folder = tempfile::TempDir::with_prefix("bulwark-rescued-")?;
            let path = Store::create(folder.path())?.save(record, files)?;
            anyhow::Ok((folder.keep(), path))
        };
        let Ok((folder, path)) = rescue() else { return Err(error) };
        tell(&format!("{error:#}; it is kept in {} instead", folder.display()));
        Ok(path)
    })
}

pub fn say_saved(json: bool, path: &Path) {
    mention(json, &format!("\n  Saved in {}\n", path.display()));
}

/// For a run's record, since a later command may run in another folder.
pub fn whole_paths(packs: &[impl AsRef<Path>]) -> std::io::Result<Vec<PathBuf>> {
    let whole =
        |pack: &Path| if packs::is_built_in(pack) { Ok(pack.into()) } else { std::path::absolute(pack) };
    packs.iter().map(|pack| whole(pack.as_ref())).collect()
}

impl Session {
    pub fn open(common: &Common, selection: Selection) -> Result<Self> {
        Self::over(Some(find(&common.target)?), common, selection)
    }

    /// With no files, the target is a blank one that has only the packs.
    pub fn over(files: Option<Files>, common: &Common, selection: Selection) -> Result<Self> {
        let opening = Opening::new(common, selection)?;
        let target = opening.load(files)?;
        opening.session(target)
    }

    /// For each fault: as many as were asked for, or the default.
    pub fn trials(&self, asked: Option<u64>) -> u64 {
        asked.unwrap_or(self.runner.target.by_trial_cost(DEFAULT_TRIALS, DEFAULT_NATIVE_TRIALS))
    }

    pub fn print<T: Serialize>(&self, result: &T, render: impl FnOnce(&T) -> String) -> Result<()> {
        self.progress.live.finish();
        print(self.json, result, render)
    }

    pub fn mention(&self, text: &str) {
        mention(self.json, text);
    }

    /// Keeps a run that used `build`, says where, and exports its trace, with `verdict` in a word or two.
    pub fn save(
        &self,
        store: &Store,
        id: RunId,
        seed: u64,
        build: &LoadedStack,
        files: run_files::Files,
        verdict: &str,
    ) -> Result<PathBuf> {
        let path = self.shelve(store, &self.record(id, seed, build)?, files, verdict)?;
        say_saved(self.json, &path);
        Ok(path)
    }

    /// The same in silence.
    pub fn shelve(
        &self,
        store: &Store,
        record: &RunRecord,
        mut files: run_files::Files,
        verdict: &str,
    ) -> Result<PathBuf> {
        let own = |file: String| files.contains_key(&file).then(|| store.run_folder(&record.id).join(file));
        let commands = |fault: Option<&str>| SuggestedCommands {
            traffic: own(run_files::TASKS.into()).map(|file| file.to_string_lossy().into()),
            ..self.commands.with_packs(fault.and_then(|fault| own(run_files::finding_path(fault))).as_slice())
        };
        let journal = self.journal.to_file(&commands, &record.id)?;
        files.insert(JOURNAL.into(), journal);
        let tell = |what: &str| self.runner.emit_recovered(what);
        let path = keep(store, record, files, verdict, &tell)?;
        self.export.iter().for_each(|export| export.send(store, record, verdict, &tell));
        Ok(path)
    }

    pub fn record(&self, id: RunId, seed: u64, build: &LoadedStack) -> Result<RunRecord> {
        let (runner, Progress { ledger, jobs, trials_run, .. }) = (&self.runner, &self.progress);
        Ok(RunRecord {
            schema: SCHEMA,
            usage: Some(RunUsage {
                seconds: id.elapsed_seconds(),
                jobs: *jobs,
                trials: trials_run.load(Relaxed),
                models: ledger.spent(),
            }),
            id: id.name,
            command: id.command.into(),
            started: id.started,
            target: runner.target.name.clone(),
            seed,
            bulwark: env!("CARGO_PKG_VERSION").into(),
            engine: bulwark_sim::ENGINE.into(),
            manifest: runner.target.digest(),
            fingerprint: runner.fingerprint(),
            components: runner.component_digests(build),
            packs: whole_paths(&self.packs)?,
        })
    }

    /// Passes an event of the fix loop to the trace, the journal and the terminal.
    pub fn observe_fix(&self, event: &FixEvent) {
        if let Some(export) = &self.export {
            export.tracer.observe_fix(event);
        }
        self.journal.observe_fix(event);
        self.progress.live.show_fix(event);
    }

    pub fn ledger(&self) -> Arc<SpendLedger> {
        self.progress.ledger.clone()
    }
}

pub fn built_in() -> impl Iterator<Item = Files> {
    BUILT_IN.iter().map(|(name, files)| Files::BuiltIn { name, files })
}

/// A target's name, for a command that need not load the rest.
pub fn name_of(target: &Path) -> Result<String, InputError> {
    #[derive(serde::Deserialize)]
    struct Named {
        name: String,
    }
    Ok(find(target)?.read_source(MANIFEST)?.parse::<Named>()?.name)
}

/// A folder wins over a built-in target of the same name.
pub fn find(target: &Path) -> Result<Files, InputError> {
    if target.join(MANIFEST).exists() {
        return Files::open(target);
    }
    if let Some((name, files)) = BUILT_IN.iter().find(|(name, _)| target == Path::new(name)) {
        return Ok(Files::BuiltIn { name, files });
    }
    if let Some(folder) = target.parent().filter(|_| target.is_file() && target.ends_with(MANIFEST)) {
        return Files::open(if folder == Path::new("") { Path::new(".") } else { folder });
    }
    let names: Vec<_> = BUILT_IN.iter().map(|(name, _)| *name).collect();
    let place = if target == Path::new(".") { "this folder".into() } else { target.display().to_string() };
    let hint = format!(
        "`--target` takes a folder with a {MANIFEST}, or a built-in target: {}; `bulwark init` or `bulwark record` writes one",
        names.join(", ")
    );
    Err(InputError::new(format!("there is no {MANIFEST} in {place}")).hint(hint))
}

/// Holds compiled code and toolchains.
pub fn cache_dir() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let windows = || variable("LOCALAPPDATA").filter(|_| cfg!(windows));
    let caches =
        || variable("XDG_CACHE_HOME").or_else(windows).or_else(|| Some(std::env::home_dir()?.join(".cache")));
    std::path::absolute(variable("BULWARK_CACHE_DIR").or_else(|| Some(caches()?.join("bulwark")))?).ok()
}

pub fn own_program() -> Result<PathBuf> {
    std::env::current_exe().context("cannot find Bulwark's own program")
}

/// An empty variable is unset.
pub fn secret(variable: &str) -> Option<String> {
    Some(std::env::var(variable).ok()?.trim().to_owned()).filter(|secret| !secret.is_empty())
}
