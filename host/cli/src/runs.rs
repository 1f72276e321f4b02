//! `runs`.

use std::collections::BTreeMap;

use anyhow::Result;
use bulwark_common::SCHEMA;
use bulwark_common::text::count;
use bulwark_report::{page, terminal};
use bulwark_store::{ListedRun, Store, seconds_since};
use serde_json::json;

use crate::args::{self, Prune, RunsAction};
use crate::session;

/// `runs` are the newest first.
fn past_the_limits(mut runs: Vec<ListedRun>, limits: &Prune) -> Vec<ListedRun> {
    let mut seen = BTreeMap::<String, usize>::new();
    runs.retain(|run| {
        let place = seen.entry(run.target.clone()).or_default();
        *place += 1;
        *place > limits.keep.unwrap_or(0)
            && seconds_since(&run.started) >= limits.older_than.unwrap_or(0) as f64
    });
    runs
}

pub fn runs(args: &args::Runs) -> Result<bool> {
    let target = args
        .target
        .as_ref()
        .map(|target| session::name_of(target).unwrap_or_else(|_| target.to_string_lossy().into()));
    let store = Store::open(&args.out);
    let all = store.iter().flat_map(|store| store.list(|error| terminal::warn(&error.message)));
    let mut runs: Vec<_> =
        all.filter(|run| target.as_ref().is_none_or(|target| run.target == *target)).collect();
    let mut verb = "";
    if let (Some(RunsAction::Prune(limits)), Some(store)) = (&args.action, &store) {
        runs = past_the_limits(runs, limits);
        runs.iter().filter(|_| !limits.dry_run).try_for_each(|run| store.remove(&run.id))?;
        verb = if limits.dry_run { "Would remove " } else { "Removed " };
    }
    let title = format!("{verb}{} in {}", count(runs.len() as u64, "run"), args.out.display());
    session::print(args.json, &json!({"schema": SCHEMA, "runs": runs}), |_| {
        page::runs(title, &runs).terminal()
    })?;
    Ok(true)
}
