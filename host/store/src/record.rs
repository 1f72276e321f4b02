//! A run's id, and the record of what it ran.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::SystemTime;

use bulwark_common::seed::Digest;
use bulwark_llm::ModelSpend;
use bulwark_runner::Fingerprint;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// Whether `id` is a valid run id, and so safe to use in a path.
pub fn is_run_id(id: &str) -> bool {
    (1..=100).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

/// Identifies a run. Its name is the time (to sort by age), the command, and a random part (to be unique).
pub struct RunId {
    pub name: String,
    pub command: &'static str,
    pub started: String,
}

#[expect(clippy::disallowed_methods, reason = "a run's name and its time are no part of its results")]
pub fn now() -> Timestamp {
    Timestamp::try_from(SystemTime::now()).unwrap_or_default()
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
        let (random, ..) = Uuid::new_v4().as_fields();
        let name = format!("{}-{command}-{random:08x}", now.strftime("%Y%m%d-%H%M%S%3f"));
        Self { name, command, started: now.to_string() }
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
    /// Whether the run had `--live`, so that its trials replay only with that.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub live: bool,
    /// The time, trials and model calls that the run used. `None` for a merge, whose trials ran elsewhere.
    pub usage: Option<RunUsage>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RunUsage {
    pub seconds: f64,
    pub jobs: usize,
    pub trials: u64,
    pub models: Vec<ModelSpend>,
}
