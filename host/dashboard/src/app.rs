//! The state that all routes share, and how they find a run in it.

use std::sync::Arc;

use axum::extract::State;
use bulwark_report::journal::JournalFile;
use bulwark_store::run_files::JOURNAL;
use bulwark_store::{RunRecord, Store, UnfinishedRun};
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
    /// Finds the target that has this name, or else one that had it before it was renamed.
    pub fn served_target(&self, name: &str) -> Option<&ServedTarget> {
        let targets = || self.options.targets.iter();
        let once_had = || targets().find(|served| served.names().iter().any(|own| own == name));
        targets().find(|served| served.name() == name).or_else(once_had)
    }

    /// Finds the target that a stored run used. A folder may have the name of a built-in target and be another.
    pub fn target_of(&self, record: &RunRecord) -> Option<&ServedTarget> {
        let served = self.served_target(&record.target);
        served.filter(|served| served.built_in.is_none_or(|manifest| manifest == record.manifest))
    }

    /// Returns a test of whether the runs that are stored under a target's name may be shown.
    pub fn shown_targets(&self) -> impl Fn(&String) -> bool + use<> {
        let names = Vec::from_iter(self.options.targets.iter().flat_map(ServedTarget::names));
        let shows_all = self.options.shows_all_runs;
        move |name| shows_all || names.contains(name)
    }

    /// Reads a run's record, if this server started the run or shows its target.
    pub fn stored_record(&self, id: &str) -> ApiResult<Option<RunRecord>> {
        let record = self.store.record(id).map_err(internal_error)?;
        Ok(record.filter(|record| self.runs.get(id).is_some() || self.shown_targets()(&record.target)))
    }

    /// Returns the summary of a run that is under way, or that ended and was not stored.
    pub fn unsaved_run(&self, id: &str) -> Option<UnfinishedRun> {
        let from_store = || self.store.unfinished_run(id).filter(|run| self.shown_targets()(&run.target));
        self.runs.get(id).map(|run| run.summary()).or_else(from_store)
    }

    /// Finds a stored run, or else an unsaved one that this server started.
    pub fn find_run(&self, id: String) -> ApiResult<FoundRun> {
        if let Some(record) = self.stored_record(&id)? {
            let files = self.store.files_of(&id, |path| path == JOURNAL).map_err(internal_error)?;
            let target = record.target.clone();
            return Ok(FoundRun { id, target, record: Some(record), journal: JournalFile::of(&files) });
        }
        let run = self.runs.get(&id).ok_or_else(|| not_found("there is no such run"))?;
        Ok(FoundRun { id, target: run.began.target.clone(), record: None, journal: run.journal() })
    }
}
