//! The names of the files in a run's folder.

use std::collections::BTreeMap;

use anyhow::Result;
use bulwark_common::text::slug;
use serde::Serialize;

pub(crate) const RECORD: &str = "run.json";
pub const PATCH: &str = "fix.patch";
pub const PULL_REQUEST: &str = "pull-request.md";
pub const GATE: &str = "gate.json";
/// The file that holds the real tasks that a gate ran.
pub const TASKS: &str = "tasks.jsonl";
pub const TRACE: &str = "trace.json";
pub const SCORECARD: &str = "scorecard.json";
pub const BEFORE: &str = "before.json";
pub const RESULT: &str = "result.json";
pub const EXPLORATION: &str = "explore.json";
pub const HEADLINE: &str = "headline.json";
pub const JOURNAL: &str = "journal.json";

/// The contents of a run's files, by path within its folder.
pub type Files = BTreeMap<String, String>;

pub fn json(value: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string_pretty(value)? + "\n")
}

/// Returns the path of a finding's pack, relative to its run's folder.
pub fn finding_path(name: &str) -> String {
    format!("findings/{}.toml", slug(name))
}
