//! Lists the stored runs, and picks those to prune.

use std::collections::BTreeMap;
use std::path::Path;

use bulwark_report::terminal;
use bulwark_store::{ListedRun, Store, seconds_since};

use crate::targets;

/// Lists the runs, the newest first. `target` is a name or a folder.
pub fn list(store: &Store, target: Option<&Path>) -> Vec<ListedRun> {
    let name = target.map(|path| targets::name_of(path).unwrap_or(path.to_string_lossy().into()));
    let all = store.list(|error| terminal::warn(&error.message));
    all.into_iter().filter(|run| name.as_ref().is_none_or(|name| run.target == *name)).collect()
}

/// Leaves in a list the runs to prune: those beyond each target's newest `keep`, and old enough.
pub fn retain_expired(runs: &mut Vec<ListedRun>, keep: usize, min_age_seconds: u64) {
    let mut seen = BTreeMap::<String, usize>::new();
    runs.retain(|run| {
        let place = seen.entry(run.target.clone()).or_default();
        *place += 1;
        *place > keep && seconds_since(&run.started) >= min_age_seconds as f64
    });
}
