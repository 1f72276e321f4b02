//! Lists, reads and removes stored runs.

use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bulwark_common::InputError;
use bulwark_common::files::Files;
use serde::Serialize;

use crate::headline::{HEADLINE, Headline};
use crate::runs::{RECORD, RUNS};
use crate::{RunRecord, Store, TEMP_FOLDER};

#[derive(Serialize)]
pub struct ListedRun {
    pub id: String,
    pub command: String,
    pub target: String,
    pub started: String,
    pub headline: Option<Headline>,
}

/// Whether `id` is a valid run id, and so safe to use in a path.
pub fn is_run_id(id: &str) -> bool {
    (1..=100).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

impl Store {
    /// Opens a run's folder for reading.
    pub fn open_run(&self, id: &str) -> io::Result<Files> {
        let dir = self.dir.open_dir(Path::new(RUNS).join(id))?;
        Ok(Files::Folder { path: self.run_folder(id), dir: dir.into() })
    }

    /// Reads a run's record, taking its `id` from the folder's name. Returns `None` if there is no such run.
    pub fn record(&self, id: &str) -> Result<Option<RunRecord>, InputError> {
        let record =
            if is_run_id(id) { self.read::<RunRecord>(&format!("{RUNS}/{id}/{RECORD}"))? } else { None };
        Ok(record.map(|record| RunRecord { id: id.into(), ..record }))
    }

    /// Lists the runs, newest first. Calls `skip` for each run that cannot be read.
    pub fn list<'a>(&'a self, skip: impl Fn(InputError) + 'a) -> impl Iterator<Item = ListedRun> + 'a {
        self.run_ids().into_iter().filter_map(move |id| {
            let RunRecord { command, target, started, .. } = self.record(&id).map_err(&skip).ok()??;
            let headline: Option<Headline> =
                self.read(&format!("{RUNS}/{id}/{HEADLINE}")).unwrap_or_default();
            let headline = headline.map(Headline::mark_old_claim);
            Some(ListedRun { id, command, target, started, headline })
        })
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
}
