//! Shows, retries and releases the watchdog's cases.

use std::path::Path;

use anyhow::Result;
use bulwark_common::{InputError, SCHEMA};
use bulwark_report::{page, terminal};
use bulwark_watch::WatchDatabase;
use bulwark_watch::case::{CaseSummary, WatchCase};
use serde_json::json;

use crate::session::print;
use crate::stores;

fn find_case(out: &Path, id: i64) -> Result<(WatchDatabase, WatchCase)> {
    let missing = || {
        InputError::new(format!("{} has no case {id}", out.display()))
            .hint("`bulwark watch cases` lists them")
    };
    stores::open(out)?;
    let database = WatchDatabase::open(out)?.ok_or_else(missing)?;
    let case = database.case(id)?.ok_or_else(missing)?;
    Ok((database, case))
}

/// Prints one case, or with no `id` lists the latest.
pub fn show_cases(out: &Path, id: Option<i64>, json: bool) -> Result<()> {
    if let Some(id) = id {
        let (_, case) = find_case(out, id)?;
        return print(json, &json!({"schema": SCHEMA, "case": case.scrubbed()}), |_| {
            page::incident(&case, out).terminal()
        });
    }
    stores::open(out)?;
    let cases = WatchDatabase::open(out)?.map(|database| database.latest_cases()).transpose()?;
    let cases: Vec<_> = cases.into_iter().flatten().map(CaseSummary::scrubbed).collect();
    print(json, &json!({"schema": SCHEMA, "cases": cases}), |_| page::cases(&cases).terminal())
}

pub fn retry(out: &Path, id: i64) -> Result<()> {
    let state = find_case(out, id)?.0.retry(id)?.ok_or_else(|| {
        InputError::new(format!("case {id} cannot be retried"))
            .hint("it must be `needs_review` or `not_fixed`, and not released")
    })?;
    terminal::print(&format!("The watchdog will take case {id} on from `{state}`\n"));
    Ok(())
}

pub fn release(out: &Path, id: i64, false_alarm: bool) -> Result<()> {
    let (database, case) = find_case(out, id)?;
    if false_alarm {
        database.mark_false_alarm(id)?;
        terminal::print(&format!("`bulwark watch learn` will take the trace of case {id} as clean\n"));
    }
    if case.heading.released {
        terminal::print(&format!("Case {id} is released already\n"));
        return Ok(());
    }
    database.request_release(id)?;
    if case.heading.installed {
        terminal::warn(
            "this takes the case's guard out of shield; to keep it, restart shield with fix.toml in its manifest",
        );
    }
    terminal::print(&format!(
        "The watchdog will release case {id}: now if it is running, or else when it starts\n"
    ));
    Ok(())
}
