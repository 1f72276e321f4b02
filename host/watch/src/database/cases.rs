//! The database's queries on cases. Each case is written whole, in one statement.

use std::ops::Range;

use anyhow::Result;
use rusqlite::{Params, params};
use serde_json::json;

use super::connection::WatchDatabase;
use crate::case::{CaseState, CaseSummary, GuardPatch, WatchCase};

const MAX_CASES_LISTED: i64 = 1_000;

/// Returns the SQL for a JSON column with the columns that override it. A late span or a person may set those
/// while another thread has the case.
fn with_columns(json: &str) -> String {
    let flag = |condition| format!("json(iif({condition}, 'true', 'false'))");
    let pending = flag("is_to_release AND NOT json_extract(heading, '$.released')");
    format!(
        "json_set({json}, '$.run', run, '$.false_alarm', {}, '$.release_pending', {pending})",
        flag("is_false_alarm")
    )
}

impl WatchDatabase {
    fn cases_where(&self, condition: &str, values: impl Params) -> Result<Vec<WatchCase>> {
        self.query_json(&format!("SELECT {} FROM cases WHERE {condition}", with_columns("body")), values)
    }

    pub(crate) fn insert_case(&self, case: &mut WatchCase) -> Result<()> {
        let (write, CaseSummary { agent, trace, run, .. }) = (self.0.unchecked_transaction()?, &case.heading);
        let insert = "INSERT INTO cases (agent, trace, run, state, heading, patch, body) VALUES (?, ?, ?, 0, '', '', '')";
        write.execute(insert, params![agent, trace, run])?;
        case.heading.id = write.last_insert_rowid();
        self.save_case(case, 0)?;
        Ok(write.commit()?)
    }

    /// Returns the cases of this trace, and of any other trace of the same run.
    pub(crate) fn cases_of(&self, agent: &str, trace: &str, run: Option<&str>) -> Result<Vec<WatchCase>> {
        self.cases_where("(agent = ?1 AND trace = ?2) OR (agent = ?1 AND run = ?3)", (agent, trace, run))
    }

    /// Saves the case. Its next step is not tried before `due_ms`.
    pub(crate) fn save_case(&self, case: &WatchCase, due_ms: i64) -> Result<()> {
        let [heading, patch, body] =
            [json!(case.heading), json!(case.patch), json!(case)].map(|part| part.to_string());
        self.0.execute(
            "UPDATE cases SET state = ?2, due_ms = ?3, heading = ?4, patch = ?5, body = ?6, is_to_release = is_to_release AND NOT ?7 WHERE id = ?1",
            params![case.heading.id, case.heading.state as u8, due_ms, heading, patch, body, case.heading.released],
        )?;
        Ok(())
    }

    pub fn case(&self, id: i64) -> Result<Option<WatchCase>> {
        Ok(self.cases_where("id = ?", [id])?.pop())
    }

    /// Lists the latest cases, the newest first.
    pub fn latest_cases(&self) -> Result<Vec<CaseSummary>> {
        self.query_json(
            &format!("SELECT {} FROM cases ORDER BY id DESC LIMIT ?", with_columns("heading")),
            [MAX_CASES_LISTED],
        )
    }

    /// Lists the agent's cases that nobody has released, the newest first.
    pub(crate) fn unreleased_cases(&self, agent: &str) -> Result<Vec<(CaseSummary, Option<GuardPatch>)>> {
        let pair = format!("'[' || {} || ',' || patch || ']'", with_columns("heading"));
        let query = format!("SELECT {pair} FROM cases WHERE agent = ? ORDER BY id DESC");
        let all: Vec<(CaseSummary, _)> = self.query_json(&query, [agent])?;
        Ok(all.into_iter().filter(|(heading, _)| !heading.released).collect())
    }

    /// Returns the oldest case that is due and in one of these states.
    pub(crate) fn next_due_case(&self, states: Range<CaseState>, now_ms: i64) -> Result<Option<WatchCase>> {
        let is_due = "state >= ? AND state < ? AND due_ms <= ? AND NOT is_to_release ORDER BY id LIMIT 1";
        Ok(self.cases_where(is_due, (states.start as u8, states.end as u8, now_ms))?.pop())
    }

    pub(crate) fn next_due_release(&self, now_ms: i64) -> Result<Option<WatchCase>> {
        Ok(self.cases_where("is_to_release AND due_ms <= ? LIMIT 1", [now_ms])?.pop())
    }

    /// Marks a case as a false alarm, so that a policy may be learned from its trace.
    pub fn mark_false_alarm(&self, id: i64) -> Result<()> {
        self.0.execute("UPDATE cases SET is_false_alarm = 1 WHERE id = ?", [id])?;
        Ok(())
    }

    /// Reopens a case that ended without a fix, and returns its new state. Returns `None` for any other case.
    pub fn retry(&self, id: i64) -> Result<Option<CaseState>> {
        let write = self.0.unchecked_transaction()?;
        let found = self.cases_where("id = ? AND NOT is_to_release", [id])?.pop();
        let is_stuck = |case: &WatchCase| case.heading.state > CaseState::Fixed && !case.heading.released;
        let Some(mut case) = found.filter(is_stuck) else { return Ok(None) };
        case.reopen();
        self.save_case(&case, 0)?;
        write.commit()?;
        Ok(Some(case.heading.state))
    }

    /// Marks a case for release. The running watchdog then releases it.
    pub fn request_release(&self, id: i64) -> Result<()> {
        self.0.execute("UPDATE cases SET is_to_release = 1, due_ms = 0 WHERE id = ?", [id])?;
        Ok(())
    }
}
