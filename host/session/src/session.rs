//! A loaded target, and the printing and saving of a run on it.

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use bulwark_common::{InputError, SCHEMA};
use bulwark_llm::{ModelClient, ModelConfig, ModelRole};
use bulwark_report::command::SuggestedCommands;
use bulwark_report::page::Page;
use bulwark_report::{terminal, view};
use bulwark_runner::{LoadedStack, Runner, packs};
use bulwark_store::run_files::{self, Files};
use bulwark_store::{Headline, RunId, RunRecord, RunUsage, Store};
use serde::Serialize;

use crate::options::{DEFAULT_TRIALS, SessionOptions};
use crate::progress::Progress;

/// The trials for each fault of a native agent: forked and in virtual time, in virtual time alone, and in real time.
const DEFAULT_NATIVE_TRIALS: [u64; 3] = [100, 50, 20];

pub struct Session {
    pub runner: Runner,
    pub options: SessionOptions,
    pub(crate) commands: SuggestedCommands,
    pub(crate) packs: Vec<PathBuf>,
    pub(crate) progress: Progress,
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

pub fn mention_saved(json: bool, path: &Path) {
    mention(json, &format!("\n  Saved in {}\n", path.display()));
}

/// Ends a run's output with the step to take next. A program that asked for JSON has no use for it.
pub fn mention_next_step(json: bool, step: Option<&Page>) {
    if let Some(step) = step.filter(|_| !json) {
        terminal::print(&step.terminal());
    }
}

/// Saves a run in the store. If that fails it uses a temporary folder, since trials may take hours.
pub fn save_or_rescue(
    store: &Store,
    record: &RunRecord,
    files: Files,
    headline: &Headline,
    warn: &dyn Fn(&str),
) -> Result<PathBuf> {
    let files = view::add_report_files(record, headline, files)?;
    store.save(record, files.clone()).or_else(|error| {
        let rescue = || {
            let folder = tempfile::TempDir::with_prefix("bulwark-rescued-")?;
            let path = Store::create(folder.path())?.save(record, files)?;
            anyhow::Ok((folder.keep(), path))
        };
        let Ok((folder, path)) = rescue() else { return Err(error) };
        warn(&format!("{error:#}; it is kept in {} instead", folder.display()));
        Ok(path)
    })
}

/// Makes the paths of packs absolute, since a later command may run in another folder.
pub fn absolute_packs(packs: &[impl AsRef<Path>]) -> std::io::Result<Vec<PathBuf>> {
    let absolute =
        |pack: &Path| if packs::is_built_in(pack) { Ok(pack.into()) } else { std::path::absolute(pack) };
    packs.iter().map(|pack| absolute(pack.as_ref())).collect()
}

impl Session {
    /// Returns the trials for each fault: as many as were asked for, or the default.
    pub fn trials(&self, asked: Option<u64>) -> u64 {
        let ([forked, cold, real], target) = (DEFAULT_NATIVE_TRIALS, &self.runner.target);
        asked.unwrap_or(match &target.native {
            None => DEFAULT_TRIALS,
            Some(_) if !target.has_virtual_time() => real,
            Some(native) if native.forked => forked,
            Some(_) => cold,
        })
    }

    pub fn absolute_packs(&self) -> std::io::Result<Vec<PathBuf>> {
        absolute_packs(&self.packs)
    }

    pub fn create_store(&self) -> Result<Store, InputError> {
        Store::create(self.options.out())
    }

    pub(crate) fn client(&self, model: ModelConfig, role: ModelRole) -> Result<ModelClient> {
        ModelClient::new(model, role, self.progress.ledger.clone())
    }

    /// Creates a client for a role, unless the run is offline or no model is set up.
    pub fn optional_client(&self, role: ModelRole, name: Option<&str>) -> Result<Option<ModelClient>> {
        let model = if self.options.offline { None } else { ModelConfig::for_role(role, name)? };
        model.map(|model| self.client(model, role)).transpose()
    }

    pub fn print<T: Serialize>(&self, result: &T, render: impl FnOnce(&T) -> String) -> Result<()> {
        self.progress.terminal.finish();
        print(self.options.json, result, render)
    }

    pub(crate) fn mention(&self, text: &str) {
        mention(self.options.json, text);
    }

    /// Saves a run of the unchanged target, exports its trace, and prints where it went.
    pub(crate) fn save(&self, store: &Store, id: RunId, files: Files, headline: Headline) -> Result<()> {
        let record = self.record(id, &self.runner.original_stack)?;
        mention_saved(self.options.json, &self.save_silently(store, &record, files, &headline)?);
        Ok(())
    }

    /// Like [`Self::save`], but the run's page and its output both end with the step to take next.
    pub(crate) fn save_with_next_step(
        &self,
        store: &Store,
        id: RunId,
        files: Files,
        headline: Headline,
        step: Option<Page>,
    ) -> Result<()> {
        step.iter().for_each(|step| self.progress.journal.add_next_step(step));
        self.save(store, id, files, headline)?;
        mention_next_step(self.options.json, step.as_ref());
        Ok(())
    }

    /// Saves a run and exports its trace, and returns its folder.
    pub(crate) fn save_silently(
        &self,
        store: &Store,
        run: &RunRecord,
        mut files: Files,
        headline: &Headline,
    ) -> Result<PathBuf> {
        let saved = |file: String| files.contains_key(&file).then(|| store.run_folder(&run.id).join(file));
        let commands = |fault: Option<&str>| SuggestedCommands {
            traffic: saved(run_files::TASKS.into()).map(|file| file.to_string_lossy().into()),
            ..self.commands.with_packs(fault.map(run_files::finding_path).and_then(saved).as_slice())
        };
        let journal = self.progress.journal.to_file(&commands, &run.id)?;
        files.insert(run_files::JOURNAL.into(), journal);
        let warn = |what: &str| self.runner.emit_recovered(what);
        let path = save_or_rescue(store, run, files, headline, &warn)?;
        if let Some(exporter) = &self.progress.exporter {
            exporter.send(store, run, &headline.verdict, &warn);
        }
        Ok(path)
    }

    /// Describes a run that used `stack`.
    pub(crate) fn record(&self, id: RunId, stack: &LoadedStack) -> Result<RunRecord> {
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
            seed: self.options.seed,
            bulwark: env!("CARGO_PKG_VERSION").into(),
            engine: bulwark_sim::ENGINE.into(),
            manifest: runner.target.digest(),
            fingerprint: runner.fingerprint(),
            components: runner.component_digests(stack),
            live: self.options.live,
            packs: self.absolute_packs()?,
        })
    }
}
