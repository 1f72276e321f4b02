//! Records of the runs that a dashboard started and that were not stored, so that they outlast the server.

use std::fs::File;
use std::io::{self, Write};

use bulwark_common::SCHEMA;
use serde::{Deserialize, Serialize};

use crate::{RunId, Store, is_run_id};

const FOLDER: &str = "unfinished";
/// How many records are kept of runs that have ended.
const ENDED_RUNS_KEPT: usize = 20;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RunStatus {
    #[default]
    Running,
    /// The run was stored, whatever its verdict.
    Finished,
    Failed,
    Cancelled,
    /// The server stopped while the run was under way.
    Interrupted,
}

/// The contents of `unfinished/ID.json`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct UnfinishedRun {
    pub schema: u32,
    pub id: String,
    pub command: String,
    pub target: String,
    pub started: String,
    pub status: RunStatus,
    /// Why the run failed or was cancelled.
    pub cause: Option<String>,
}

fn path_of(id: &str) -> String {
    format!("{FOLDER}/{id}.json")
}

impl UnfinishedRun {
    pub fn new(id: RunId, target: &str) -> Self {
        let (command, target, status) = (id.command.into(), target.into(), RunStatus::Running);
        Self { schema: SCHEMA, id: id.name, command, target, started: id.started, status, cause: None }
    }
}

impl Store {
    /// Records that a run has begun. It counts as interrupted once the returned file is closed, as it is
    /// however the process ends, unless [`Store::end_run`] came first.
    pub fn begin_run(&self, run: &UnfinishedRun) -> io::Result<File> {
        self.dir.create_dir_all(FOLDER)?;
        for old in self.unfinished_runs().skip(ENDED_RUNS_KEPT) {
            let _ = self.dir.remove_file(path_of(&old.id));
        }
        let mut file = self.dir.create(path_of(&run.id))?.into_std();
        file.lock()?;
        file.write_all(&serde_json::to_vec(run)?)?;
        Ok(file)
    }

    /// Records how a run ended. One that finished has a folder of its own, and needs no such record.
    pub fn end_run(&self, run: &UnfinishedRun) -> io::Result<()> {
        match run.status {
            RunStatus::Finished => self.dir.remove_file(path_of(&run.id)),
            _ => self.write(path_of(&run.id), &serde_json::to_string(run)?),
        }
    }

    /// Reads the record of a run that ended and was not stored. Returns `None` while the run is under way.
    pub fn unfinished_run(&self, id: &str) -> Option<UnfinishedRun> {
        let path = is_run_id(id).then(|| path_of(id)).filter(|_| !self.run_folder(id).exists())?;
        self.dir.open(&path).ok()?.into_std().try_lock_shared().ok()?;
        let run: UnfinishedRun = self.read(&path).ok()??;
        let status = if run.status == RunStatus::Running { RunStatus::Interrupted } else { run.status };
        Some(UnfinishedRun { status, ..run })
    }

    /// Lists the runs that ended and were not stored, newest first.
    pub fn unfinished_runs(&self) -> impl Iterator<Item = UnfinishedRun> {
        self.names_in(FOLDER).into_iter().filter_map(|name| self.unfinished_run(name.strip_suffix(".json")?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_is_interrupted_only_if_its_server_went_before_it_ended() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::create(folder.path()).unwrap();
        let after = |ending: Option<RunStatus>| {
            let run = UnfinishedRun::new(RunId::new("chaos"), "shop");
            let lock = store.begin_run(&run).unwrap();
            assert!(store.unfinished_run(&run.id).is_none());
            ending.inspect(|&status| store.end_run(&UnfinishedRun { status, ..run.clone() }).unwrap());
            drop(lock);
            store.unfinished_run(&run.id).map(|run| run.status)
        };
        assert_eq!(after(None), Some(RunStatus::Interrupted));
        assert_eq!(after(Some(RunStatus::Cancelled)), Some(RunStatus::Cancelled));
        assert_eq!(after(Some(RunStatus::Finished)), None);
        (0..2 * ENDED_RUNS_KEPT).for_each(|_| _ = after(None));
        assert_eq!(store.unfinished_runs().count(), ENDED_RUNS_KEPT + 1);
    }
}
