//! Saves, lists, reads and removes runs, each in a folder of its own.

use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bulwark_common::limits::MAX_SHARD_BYTES;
use bulwark_common::{InputError, files};
use bulwark_core::Target;
use bulwark_redact::without_known_secrets;
use bulwark_runner::Stack;
use serde::Serialize;

use crate::run_files::{Files, HEADLINE, RECORD, RESULT, json};
use crate::store::{RUNS, TEMP_FOLDER};
use crate::stored::StoredFixResult;
use crate::{Headline, RunRecord, Store, is_run_id};

#[derive(Serialize)]
pub struct ListedRun {
    pub id: String,
    pub command: String,
    pub target: String,
    pub started: String,
    pub headline: Option<Headline>,
}

/// The parts of a stored `fix` run that `replay` and `diff` need.
pub struct StoredFix {
    pub record: RunRecord,
    pub stack: Stack,
}

impl Store {
    /// Saves a run and returns its folder, which appears complete or not at all.
    pub fn save(&self, record: &RunRecord, mut files: Files) -> Result<PathBuf> {
        files.insert(RECORD.into(), json(record)?);
        let staged = Path::new(TEMP_FOLDER).join(&record.id);
        let write = || {
            self.dir.create_dir(&staged)?;
            for (path, text) in files {
                // A redacted patch would not apply, so patches avoid secrets when they are built.
                let text = if path.ends_with(".patch") { text } else { without_known_secrets(&text) };
                let path = staged.join(path);
                self.dir.create_dir_all(path.parent().unwrap_or(&staged))?;
                self.write(path, &text)?;
            }
            self.dir.rename(&staged, &self.dir, Path::new(RUNS).join(&record.id))
        };
        let written = write().inspect_err(|_| drop(self.dir.remove_dir_all(&staged)));
        written.with_context(|| format!("cannot save the run in {}", self.path.display()))?;
        Ok(self.run_folder(&record.id))
    }

    /// Reads a run's record, taking its `id` from the folder's name. Returns `None` if there is no such run.
    pub fn record(&self, id: &str) -> Result<Option<RunRecord>, InputError> {
        let record = if is_run_id(id) { self.read_in(id, RECORD)? } else { None };
        Ok(record.map(|record| RunRecord { id: id.into(), ..record }))
    }

    /// Lists the runs, newest first. Calls `skip` for each run that cannot be read.
    pub fn list<'a>(&'a self, skip: impl Fn(InputError) + 'a) -> impl Iterator<Item = ListedRun> + 'a {
        self.run_ids().into_iter().filter_map(move |id| {
            let RunRecord { command, target, started, .. } = self.record(&id).map_err(&skip).ok()??;
            let headline = self.read_in(&id, HEADLINE).unwrap_or_default().map(Headline::mark_old_claim);
            Some(ListedRun { id, command, target, started, headline })
        })
    }

    /// Reads those of a run's files that `is_wanted` picks by path.
    pub fn files_of(&self, id: &str, is_wanted: fn(&str) -> bool) -> io::Result<Files> {
        let dir = self.dir.open_dir(Path::new(RUNS).join(id))?;
        let folder = files::Files::Folder { path: self.run_folder(id), dir: dir.into() };
        let read = |path: String| {
            let text = String::from_utf8_lossy(&folder.read(&path, MAX_SHARD_BYTES)?).into_owned();
            Ok((path, text))
        };
        folder.list("").into_iter().filter(|path| is_wanted(path)).map(read).collect()
    }

    /// Returns the path of one of a run's files, if it exists.
    pub fn file_of(&self, id: &str, file: &str) -> Option<PathBuf> {
        self.dir.is_file(format!("{RUNS}/{id}/{file}")).then(|| self.run_folder(id).join(file))
    }

    /// Deletes a run. It is renamed first, so an interrupted deletion leaves no partial run.
    pub fn remove(&self, id: &str) -> Result<()> {
        let pruned = format!("{TEMP_FOLDER}/{id}.pruned");
        let remove = || {
            self.dir.create_dir_all(TEMP_FOLDER)?;
            self.dir.rename(format!("{RUNS}/{id}"), &self.dir, &pruned)?;
            self.dir.remove_dir_all(&pruned)
        };
        remove().with_context(|| format!("cannot remove {}", self.run_folder(id).display()))
    }

    /// Loads a `fix` run. Any other id is the user's mistake.
    pub fn fix_run(&self, id: &str) -> Result<StoredFix, InputError> {
        let Some(record) = self.read_in(id, RECORD)? else {
            let error = InputError::new(format!("there is no run `{id}` in {}", self.path.display()));
            return Err(error.suggest(id, self.run_ids().iter().filter(|id| id.contains("-fix-")).take(3)));
        };
        match self.read_in(id, RESULT)? {
            Some(StoredFixResult { stack, .. }) => Ok(StoredFix { record, stack }),
            None => Err(InputError::new(format!("`{id}` is not a `fix` run, so it has no fixes"))),
        }
    }

    /// Loads the target's `fix` runs, newest first.
    pub fn fix_runs<'a>(&'a self, target: &'a Target) -> impl Iterator<Item = StoredFix> + 'a {
        let runs = self.run_ids().into_iter().filter_map(|id| self.fix_run(&id).ok());
        runs.filter(|run| run.record.target == target.name)
    }
}
