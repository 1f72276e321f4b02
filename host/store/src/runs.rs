//! Run ids and records, and saving each run in a folder of its own.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bulwark_common::InputError;
use bulwark_common::seed::Digest;
use bulwark_core::Target;
use bulwark_llm::ModelSpend;
use bulwark_redact::without_known_secrets;
use bulwark_runner::fingerprint::Fingerprint;
use bulwark_runner::stack::Stack;
use serde::{Deserialize, Serialize};

use crate::run_files::Files;
use crate::{Store, TEMP_FOLDER, run_files};

pub(super) const RUNS: &str = "runs";
pub(super) const RECORD: &str = "run.json";

/// Identifies a run. Its name is the time (to sort by age), the command, and a random part (to be unique).
pub struct RunId {
    pub name: String,
    pub command: &'static str,
    pub started: String,
}

#[expect(clippy::disallowed_methods, reason = "a run's name and its time are no part of its results")]
fn now() -> jiff::Timestamp {
    jiff::Timestamp::try_from(std::time::SystemTime::now()).unwrap_or_default()
}

/// Returns the seconds since a timestamp, or 0 if it is invalid or in the future.
pub fn seconds_since(time: &str) -> f64 {
    time.parse().map_or(0.0, |time| now().duration_since(time).as_secs_f64().max(0.0))
}

impl RunId {
    pub fn elapsed_seconds(&self) -> f64 {
        seconds_since(&self.started)
    }

    /// Replaces the name with the one that the dashboard chose, if any.
    pub fn with_name(self, name: Option<&String>) -> Self {
        Self { name: name.cloned().unwrap_or(self.name), ..self }
    }

    pub fn new(command: &'static str) -> Self {
        let now = now();
        let salt = RandomState::new().hash_one(std::process::id()) as u32;
        Self {
            name: format!("{}-{command}-{salt:08x}", now.strftime("%Y%m%d-%H%M%S%3f")),
            command,
            started: now.to_string(),
        }
    }
}

/// The contents of `run.json`: what was run, and the versions and hashes that its seeds depend on.
#[derive(Debug, Serialize, Deserialize)]
pub struct RunRecord {
    pub schema: u32,
    pub id: String,
    pub command: String,
    pub started: String,
    pub target: String,
    pub seed: u64,
    pub bulwark: String,
    pub engine: String,
    pub manifest: Digest,
    /// The target's fingerprint. Runs of Bulwark 0.1 have none, so they never match the current target.
    #[serde(default)]
    pub fingerprint: Fingerprint,
    pub components: BTreeMap<String, Digest>,
    /// The `--pack` values: names of built-in packs, and absolute paths.
    #[serde(default)]
    pub packs: Vec<PathBuf>,
    /// The time, trials and model calls that the run used. `None` for a merge, whose trials ran elsewhere.
    #[serde(default)]
    pub usage: Option<RunUsage>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RunUsage {
    pub seconds: f64,
    pub jobs: usize,
    pub trials: u64,
    pub models: Vec<ModelSpend>,
}

/// The parts of a stored `fix` run that `replay` and `diff` need.
pub struct StoredFix {
    pub record: RunRecord,
    pub stack: Stack,
}

impl Store {
    /// Saves a run and returns its folder, which appears complete or not at all.
    pub fn save(&self, record: &RunRecord, mut files: Files) -> Result<PathBuf> {
        files.insert(RECORD.into(), run_files::json(record)?);
        let (staged, kept) = (Path::new(TEMP_FOLDER).join(&record.id), Path::new(RUNS).join(&record.id));
        let write = || {
            self.dir.create_dir(&staged)?;
            for (path, contents) in &files {
                // A redacted patch would not apply, so patches avoid secrets when they are built.
                let contents =
                    if path.ends_with(".patch") { contents.clone() } else { without_known_secrets(contents) };
                let path = staged.join(path);
                path.parent().map_or(Ok(()), |parent| self.dir.create_dir_all(parent))?;
                self.write_durably(path, &contents)?;
            }
            self.dir.rename(&staged, &self.dir, &kept)
        };
        let written = write().inspect_err(|_| drop(self.dir.remove_dir_all(&staged)));
        written.with_context(|| format!("cannot save the run in {}", self.path.display()))?;
        Ok(self.run_folder(&record.id))
    }

    /// Returns a run's folder, whether or not the run has been saved yet.
    pub fn run_folder(&self, id: &str) -> PathBuf {
        self.path.join(RUNS).join(id)
    }

    /// Returns the ids of all runs, newest first.
    pub(super) fn run_ids(&self) -> Vec<String> {
        let entries = self.dir.read_dir(RUNS).into_iter().flatten().flatten();
        let mut ids: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        ids.sort_by(|a, b| b.cmp(a));
        ids
    }

    /// Reads the record of every run, yielding `None` for each that cannot be read.
    pub fn records(&self) -> impl Iterator<Item = Option<RunRecord>> {
        self.run_ids().into_iter().map(|id| self.read(&format!("{RUNS}/{id}/{RECORD}")).ok()?)
    }

    pub fn accepted_fixes(&self, id: &str) -> u64 {
        let result = self
            .read::<serde_json::Value>(&format!("{RUNS}/{id}/{}", run_files::RESULT))
            .ok()
            .flatten()
            .unwrap_or_default();
        result["attempts"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|attempt| attempt["accepted"] == true)
            .count() as u64
    }

    pub fn fix_run(&self, id: &str) -> Result<StoredFix, InputError> {
        #[derive(Deserialize)]
        struct StoredFixResult {
            stack: Stack,
        }
        let record = self.read(&format!("{RUNS}/{id}/{RECORD}"))?.ok_or_else(|| {
            let error = InputError::new(format!("there is no run `{id}` in {}", self.path.display()));
            error.suggest(id, self.run_ids().iter().filter(|id| id.contains("-fix-")).take(3))
        })?;
        let result = self.read::<StoredFixResult>(&format!("{RUNS}/{id}/{}", run_files::RESULT))?;
        let result = result
            .ok_or_else(|| InputError::new(format!("`{id}` is not a `fix` run, so it has no fixes")))?;
        Ok(StoredFix { record, stack: result.stack })
    }

    /// Loads the target's `fix` runs, newest first.
    pub fn fix_runs<'a>(&'a self, target: &'a Target) -> impl Iterator<Item = StoredFix> + 'a {
        self.run_ids()
            .into_iter()
            .filter_map(|id| self.fix_run(&id).ok())
            .filter(|run| run.record.target == target.name)
    }
}
