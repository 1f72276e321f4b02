//! One folder for each run.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bulwark_campaign::fingerprint::Fingerprint;
use bulwark_campaign::stack::Stack;
use bulwark_core::scrub::without_known_secrets;
use bulwark_core::seed::Digest;
use bulwark_core::{InputError, Target};
use bulwark_llm::Spent;
use serde::{Deserialize, Serialize};

use super::{STAGING, Store};
use crate::folder::{self, Files};

pub(super) const RUNS: &str = "runs";
pub(super) const RECORD: &str = "run.json";

/// The time, so that names sort by age; the command; and a random part, so that runs cannot collide.
pub struct RunId {
    pub name: String,
    pub command: &'static str,
    pub started: String,
}

#[expect(clippy::disallowed_methods, reason = "a run's name and its time are no part of its results")]
fn now() -> jiff::Timestamp {
    jiff::Timestamp::try_from(std::time::SystemTime::now()).unwrap_or_default()
}

/// 0 for a time that is unreadable, or yet to come.
pub fn seconds_since(time: &str) -> f64 {
    time.parse().map_or(0.0, |time| now().duration_since(time).as_secs_f64().max(0.0))
}

impl RunId {
    pub fn seconds_so_far(&self) -> f64 {
        seconds_since(&self.started)
    }

    /// With the name that the dashboard gave it, if it did.
    pub fn named(self, name: Option<&String>) -> Self {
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

/// `run.json`: what a run was, and what its seeds are pinned to.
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
    /// A run of Bulwark 0.1 has none, and so cannot be told to be of today's target.
    #[serde(default)]
    pub fingerprint: Fingerprint,
    pub components: BTreeMap<String, Digest>,
    /// What `--pack` named: built-in packs, and whole paths.
    #[serde(default)]
    pub packs: Vec<PathBuf>,
    /// `None` for a merge, whose trials ran elsewhere.
    #[serde(default)]
    pub usage: Option<Usage>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Usage {
    pub seconds: f64,
    pub jobs: usize,
    pub trials: u64,
    pub models: Vec<Spent>,
}

/// A `fix` run, as far as `replay` and `diff` need it.
pub struct StoredFix {
    pub record: RunRecord,
    pub stack: Stack,
}

impl Store {
    /// Returns the run's folder, which appears whole or not at all.
    pub fn save(&self, record: &RunRecord, mut files: Files) -> Result<PathBuf> {
        files.insert(RECORD.into(), folder::json(record)?);
        let (staged, kept) = (Path::new(STAGING).join(&record.id), Path::new(RUNS).join(&record.id));
        let write = || {
            self.dir.create_dir(&staged)?;
            for (path, contents) in &files {
                // A patch must apply to the user's files, so it leaves their secrets out in its own way.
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

    /// Where a run is, or will be once it is saved.
    pub fn run_folder(&self, id: &str) -> PathBuf {
        self.path.join(RUNS).join(id)
    }

    /// The newest first.
    pub(super) fn run_ids(&self) -> Vec<String> {
        let entries = self.dir.read_dir(RUNS).into_iter().flatten().flatten();
        let mut ids: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        ids.sort_by(|a, b| b.cmp(a));
        ids
    }

    /// Of every run; `None` for one that cannot be read.
    pub(crate) fn records(&self) -> impl Iterator<Item = Option<RunRecord>> {
        self.run_ids().into_iter().map(|id| self.read(&format!("{RUNS}/{id}/{RECORD}")).ok()?)
    }

    pub(crate) fn accepted_fixes(&self, id: &str) -> u64 {
        let result = self
            .read::<serde_json::Value>(&format!("{RUNS}/{id}/{}", folder::RESULT))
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

    /// The `fix` run with this id.
    pub fn fix_run(&self, id: &str) -> Result<StoredFix, InputError> {
        #[derive(Deserialize)]
        struct FixResult {
            stack: Stack,
        }
        let record = self.read(&format!("{RUNS}/{id}/{RECORD}"))?.ok_or_else(|| {
            let error = InputError::new(format!("there is no run `{id}` in {}", self.path.display()));
            error.suggest(id, self.run_ids().iter().filter(|id| id.contains("-fix-")).take(3))
        })?;
        let result = self.read::<FixResult>(&format!("{RUNS}/{id}/{}", folder::RESULT))?;
        let result = result
            .ok_or_else(|| InputError::new(format!("`{id}` is not a `fix` run, so it has no fixes")))?;
        Ok(StoredFix { record, stack: result.stack })
    }

    /// The target's `fix` runs, the newest first.
    pub fn fix_runs<'a>(&'a self, target: &'a Target) -> impl Iterator<Item = StoredFix> + 'a {
        self.run_ids()
            .into_iter()
            .filter_map(|id| self.fix_run(&id).ok())
            .filter(|run| run.record.target == target.name)
    }
}
