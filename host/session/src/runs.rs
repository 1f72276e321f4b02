//! Lists the stored runs, and picks those to prune.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use bulwark_common::InputError;
use bulwark_report::terminal;
use bulwark_store::{ListedRun, Store, seconds_since};

use crate::targets;

/// Lists the runs, the newest first. `target` is a name or a folder; one that is neither is refused.
pub fn list(store: Option<&Store>, target: Option<&Path>) -> Result<Vec<ListedRun>, InputError> {
    let mut all =
        Vec::from_iter(store.iter().flat_map(|store| store.list(|error| terminal::warn(&error.message))));
    let Some(target) = target else { return Ok(all) };
    let (typed, known) =
        (target.to_string_lossy(), BTreeSet::from_iter(all.iter().map(|run| run.target.clone())));
    let name = match targets::name_of(target) {
        Ok(name) => name,
        Err(_) if known.contains(&*typed) => typed.into(),
        Err(error) if known.is_empty() || targets::find(target).is_ok() => return Err(error),
        Err(_) => {
            return Err(
                InputError::new(format!("no stored run is of a target `{typed}`")).suggest(&typed, &known)
            );
        }
    };
    all.retain(|run| run.target == name);
    Ok(all)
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
