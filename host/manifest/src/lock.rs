//! Reads and writes `rules.lock`, which stores model-written checks so that later runs need no model.

use bulwark_common::SCHEMA;
use bulwark_common::files::Files;
use bulwark_common::source::Origin;
use serde::{Deserialize, Serialize};

use crate::validate::InputResult;

pub const RULES_LOCK: &str = "rules.lock";

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LockedRule {
    pub says: String,
    pub check: String,
    /// What the check means, in English. This and `counterexample` are only for whoever reviews the file.
    #[serde(default)]
    pub means: String,
    #[serde(default)]
    pub counterexample: String,
    pub model: String,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct RulesLockFile {
    schema: u32,
    #[serde(default)]
    rules: Vec<LockedRule>,
}

/// Reads the rules in `rules.lock`, each with the location of its check. A missing file has none.
pub fn locked_rules(files: &Files) -> InputResult<Vec<(LockedRule, Origin)>> {
    if !files.has(RULES_LOCK) {
        return Ok(Vec::new());
    }
    let source = files.read_source(RULES_LOCK)?;
    let placed = |(index, rule)| (rule, source.at(format!("/rules/{index}/check")));
    Ok(source.parse::<RulesLockFile>()?.rules.into_iter().enumerate().map(placed).collect())
}

pub fn lock_text(rules: Vec<LockedRule>) -> String {
    let body = toml::to_string(&RulesLockFile { schema: SCHEMA, rules }).expect("plain data");
    format!(
        "# Written by `bulwark rules --compile`. A model wrote each check: read what it means, and commit this file.\n{body}"
    )
}
