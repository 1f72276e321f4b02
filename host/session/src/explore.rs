//! Searches for failures that take several faults, and saves what it finds.

use std::time::Instant;

use anyhow::{Result, bail};
use bulwark_common::json::to_text;
use bulwark_explore::{ExploreOptions, ExploreVerdict, TimeUsed};
use bulwark_report::page::next_step;
use bulwark_report::{explore_files, run_folder, terminal};
use bulwark_runner::gap_error;
use bulwark_store::{Headline, RunId};
use serde_json::json;

use crate::session::Session;

#[expect(clippy::disallowed_methods, reason = "`--timeout` is in real time, and a search cut short says so")]
pub fn start_timer(seconds: u32) -> TimeUsed {
    let started = Instant::now();
    Box::new(move || started.elapsed().as_secs_f64() / f64::from(seconds))
}

pub fn run(session: &Session, id: RunId, options: &ExploreOptions) -> Result<bool> {
    let store = session.create_store()?;
    let mut result = bulwark_explore::run(&session.runner, options)?;
    let folder = store.run_folder(&id.name);
    let files = explore_files::files(&session.runner.target, &mut result, &session.commands, &folder)?;
    session.print(&result, terminal::explore)?;
    let headline = Headline::new(&to_text(&json!(result.verdict))).with_findings(result.findings.len());
    run_folder::keep_search_notices(&result);
    session.save_with_next_step(
        &store,
        id,
        files,
        headline,
        next_step::after_search(&result, &session.commands),
    )?;
    if let (ExploreVerdict::Inconclusive, Some(gap)) = (result.verdict, &result.gaps.gap) {
        bail!(gap_error("the search met a gap in the backend", gap));
    }
    Ok(result.conclusion.held())
}
