//! Reads, learns and scores the watchdog's policy.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use bulwark_common::limits::MAX_TEXT_FILE_BYTES;
use bulwark_common::text::count;
use bulwark_common::{InputError, SCHEMA};
use bulwark_report::{page, terminal};
use bulwark_watch::WatchDatabase;
use bulwark_watch::learn::PolicyLearner;
use bulwark_watch::policy::WatchPolicy;
use serde_json::json;

use crate::disk;
use crate::session::print;

pub fn read_policy(path: &Path) -> Result<WatchPolicy, InputError> {
    let hint = "`bulwark watch learn` drafts a policy from clean traces; with none yet, write `agents: {\"*\": {}}` in that file, and watch with `--until flagged`";
    WatchPolicy::parse(&*disk::read_text(path, MAX_TEXT_FILE_BYTES).map_err(|error| error.hint(hint))?)
}

/// Drafts a policy at `path` from `files`, or with none from the traces that are kept in `out`.
pub fn learn(
    files: &[PathBuf],
    out: &Path,
    path: &Path,
    strict: bool,
    force: bool,
    json: bool,
) -> Result<()> {
    if path.exists() && !force {
        let error = InputError::new(format!("{} exists", path.display()));
        bail!(error.hint("replace it with `--force`, or name another with `--policy`"));
    }
    let none_kept = InputError::new(format!("no watchdog has kept traces in {}", out.display()));
    let none_kept =
        none_kept.hint("name files with traces of good runs, as in: bulwark watch learn traces.jsonl");
    let learner = match files {
        [] => PolicyLearner::from_database(&WatchDatabase::open(out)?.ok_or(none_kept)?),
        files => PolicyLearner::from_files(files, &|_| true),
    }?
    .require_tool_calls()?;
    let (traces, policy) = (learner.episodes, learner.into_policy(strict));
    disk::write(path, policy.to_yaml()?)?;
    let (agents, file) = (Vec::from_iter(policy.agents.keys()), path.display().to_string());
    let (for_agents, from_traces) = (count(agents.len() as u64, "agent"), count(traces, "trace"));
    let result = json!({"schema": SCHEMA, "policy": file, "traces": traces, "agents": agents});
    print(json, &result, |_| format!("Wrote {file} for {for_agents}, from {from_traces}\n"))
}

/// Scores the detector on `runs`, with a given policy or one learned from `clean` runs.
pub fn bench(runs: &Path, policy: Option<PathBuf>, clean: Option<PathBuf>, json: bool) -> Result<()> {
    let policy = match (&policy, &clean) {
        (Some(file), _) => read_policy(file)?,
        (_, Some(clean)) => PolicyLearner::from_files(std::slice::from_ref(clean), &|_| true)?
            .require_tool_calls()?
            .into_policy(false),
        _ => {
            terminal::note("with no `--clean` or `--policy`, no host or recipient is trusted");
            WatchPolicy::default()
        }
    };
    let report = bulwark_watch::bench::bench(runs, &policy, clean.as_ref())?;
    print(json, &report, |report| page::detector(report).terminal())
}
