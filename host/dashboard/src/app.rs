//! The state that all routes share, and how they find a run in it.

use std::sync::Arc;

use axum::extract::State;
use bulwark_report::journal::JournalFile;
use bulwark_store::run_files::JOURNAL;
use bulwark_store::{RunRecord, Store};
use tokio::sync::Semaphore;

use crate::error::{ApiResult, internal_error, not_found};
use crate::live_runs::LiveRuns;
use crate::{DashboardOptions, ServedTarget};

pub struct App {
    pub options: DashboardOptions,
    pub store: Store,
    pub runs: LiveRuns,
    pub replays: Semaphore,
    pub streams: Arc<Semaphore>,
}

pub type AppState = State<Arc<App>>;

pub struct FoundRun {
    pub id: String,
    pub target: String,
    /// `None` until the run is saved.
    pub record: Option<RunRecord>,
    pub journal: JournalFile,
}

impl App {
    pub fn served_target(&self, name: &str) -> Option<&ServedTarget> {
        self.options.targets.iter().find(|served| served.name == name)
    }

    /// Reads a run's record, if the run is of a target that this server was started with.
    pub fn stored_record(&self, id: &str) -> ApiResult<Option<RunRecord>> {
        let record = self.store.record(id).map_err(internal_error)?;
        Ok(record.filter(|record| self.served_target(&record.target).is_some()))
    }

    /// Finds a stored run, or else an unsaved one that this server started.
    pub fn find_run(&self, id: String) -> ApiResult<FoundRun> {
        if let Some(record) = self.stored_record(&id)? {
            let files = self.store.files_of(&id, |path| path == JOURNAL).map_err(internal_error)?;
            let target = record.target.clone();
            return Ok(FoundRun { id, target, record: Some(record), journal: JournalFile::of(&files) });
        }
        let run = self.runs.get(&id).ok_or_else(|| not_found("there is no such run"))?;
        Ok(FoundRun { id, target: run.target.clone(), record: None, journal: run.journal() })
    }
}
