//! The database's queries on traces and their spans.

use std::collections::BTreeSet;

use anyhow::Result;
use rusqlite::params;

use super::connection::WatchDatabase;
use crate::assemble::assemble;
use crate::clock::now_ms;
use crate::episode::{Episode, ObservedSpan, TraceIdentity};
use crate::limits::{MAX_TRACE_BYTES, MAX_TRACE_SPANS};

const TRACES_PER_WRITE: i64 = 200;
/// A trace that never goes quiet is examined after this many times the usual wait.
const MAX_SETTLE_PERIODS: i64 = 5;
const RECENT_TRACES: i64 = 500;

pub struct StoredTrace {
    key: i64,
    /// How many spans it had when it was found to be due.
    spans: i64,
    pub identity: TraceIdentity,
    /// How many of its violations have been logged.
    pub logged: u32,
    pub is_clean: bool,
    /// How many of its calls could not be read.
    pub unread: u64,
}

impl WatchDatabase {
    /// Stores spans, ignoring duplicates. Returns how many were rejected because their traces are full.
    pub(crate) fn store_spans(&mut self, spans: &[ObservedSpan]) -> Result<u64> {
        let (write, now, mut rejected) = (self.0.transaction()?, now_ms(), 0);
        let mut find = write.prepare(
            "INSERT INTO traces (agent, id, run, seen_ms) VALUES (?1, ?2, ?3, ?4)
             ON CONFLICT (agent, id) DO UPDATE SET run = coalesce(run, ?3) RETURNING key, spans, bytes",
        )?;
        let mut add = write.prepare("INSERT OR IGNORE INTO spans VALUES (?, ?, ?)")?;
        let mut count_in = write.prepare(
            "UPDATE traces SET spans = spans + 1, bytes = bytes + ?2, seen_ms = ?3, waiting_ms = coalesce(waiting_ms, ?3)
             WHERE key = ?1",
        )?;
        let mut name_run = write.prepare(
            "UPDATE cases INDEXED BY by_trace SET run = ?3 WHERE agent = ?1 AND trace = ?2 AND run IS NULL",
        )?;
        for span in spans {
            let TraceIdentity { agent, trace, run } = &span.of;
            let (key, count, bytes): (i64, i64, i64) =
                find.query_row(params![agent, trace, run, now], |row| row.try_into())?;
            if run.is_some() {
                name_run.execute(params![agent, trace, run])?;
            }
            if span.is_empty() {
                continue;
            }
            let body = serde_json::to_string(span)?;
            if count as u64 >= MAX_TRACE_SPANS || bytes as u64 + body.len() as u64 > MAX_TRACE_BYTES {
                rejected += 1;
            } else if add.execute(params![key, span.id, body])? > 0 {
                count_in.execute(params![key, body.len() as i64, now])?;
            }
        }
        drop((find, add, count_in, name_run));
        write.commit()?;
        Ok(rejected)
    }

    pub(crate) fn has_trace(&self, identity: &TraceIdentity) -> Result<bool> {
        let mut query = self.0.prepare("SELECT 1 FROM traces WHERE agent = ? AND id = ?")?;
        Ok(query.exists([&identity.agent, &identity.trace])?)
    }

    /// Whether any span of the trace has shown a request or a call.
    pub(crate) fn has_spans_of(&self, identity: &TraceIdentity) -> Result<bool> {
        let mut query = self.0.prepare("SELECT 1 FROM traces WHERE agent = ? AND id = ? AND spans > 0")?;
        Ok(query.exists([&identity.agent, &identity.trace])?)
    }

    pub(crate) fn has_traces(&self) -> Result<bool> {
        Ok(self.0.prepare("SELECT 1 FROM traces")?.exists([])?)
    }

    /// Returns a trace's episode, and the number of its calls that could not be read.
    fn episode(&self, key: i64) -> Result<(Episode, u64)> {
        self.query_json("SELECT body FROM spans WHERE trace = ?", [key]).map(assemble)
    }

    /// Calls `examine` for each trace that has new spans, once it has been quiet for `settle_ms`.
    /// A trace that never goes quiet is due after `MAX_SETTLE_PERIODS` times that long.
    /// After a crash, `examine` may get the same one again.
    pub(crate) fn for_each_due_trace(
        &self,
        now: i64,
        settle_ms: i64,
        examine: &mut dyn FnMut(&mut StoredTrace, Episode) -> Result<()>,
    ) -> Result<()> {
        let mut due = self.0.prepare(
            "SELECT key, agent, id, run, logged, spans FROM traces INDEXED BY waiting
             WHERE waiting_ms IS NOT NULL AND key > ?1 AND (seen_ms <= ?2 OR waiting_ms <= ?3) ORDER BY key LIMIT ?4",
        )?;
        let (mut last, overdue_ms) = (0i64, now - MAX_SETTLE_PERIODS * settle_ms);
        loop {
            let rows = due.query_map((last, now - settle_ms, overdue_ms, TRACES_PER_WRITE), |row| {
                let (key, agent, trace, run, logged, spans) = row.try_into()?;
                let identity = TraceIdentity { agent, trace, run };
                Ok(StoredTrace { key, spans, identity, logged, is_clean: false, unread: 0 })
            })?;
            let mut traces: Vec<StoredTrace> = rows.collect::<Result<_, _>>()?;
            let Some(newest) = traces.last() else { return Ok(()) };
            last = newest.key;
            // No lock is held while they are examined, so that spans can still come in.
            for trace in &mut traces {
                let (episode, unread) = self.episode(trace.key)?;
                trace.unread = unread;
                examine(trace, episode)?;
            }
            let write = self.0.unchecked_transaction()?;
            let update = "UPDATE traces SET waiting_ms = iif(spans = ?2, NULL, ?5), logged = ?3, is_clean = ?4 WHERE key = ?1";
            for trace in &traces {
                write.execute(update, (trace.key, trace.spans, trace.logged, trace.is_clean, now))?;
            }
            write.commit()?;
        }
    }

    /// Returns the agent's latest runs that had no violation and that `is_wanted` accepts, the newest first.
    pub(crate) fn clean_episodes(
        &self,
        agent: &str,
        most: usize,
        is_wanted: impl Fn(&Episode) -> bool,
    ) -> Result<Vec<Episode>> {
        let recent = "SELECT json_array(key, coalesce(run, id)) FROM traces WHERE agent = ? AND is_clean AND waiting_ms IS NULL ORDER BY key DESC LIMIT ?";
        // Shield and the agent's own spans may both show one run.
        let (mut runs, mut episodes) = (BTreeSet::new(), Vec::new());
        for (key, run) in self.query_json::<(i64, String)>(recent, params![agent, RECENT_TRACES])? {
            if episodes.len() == most {
                break;
            }
            let (episode, _) = self.episode(key)?;
            if is_wanted(&episode) && runs.insert(run) {
                episodes.push(episode);
            }
        }
        Ok(episodes)
    }

    /// Calls `each` with the agent and the episode of every trace that has no case, or only false alarms.
    pub(crate) fn for_each_trace_without_case(&self, mut each: impl FnMut(&str, &Episode)) -> Result<()> {
        let mut query = self.0.prepare(
            "SELECT key, agent FROM traces WHERE NOT EXISTS (SELECT 1 FROM cases WHERE cases.agent = traces.agent
             AND (cases.trace = traces.id OR cases.run = traces.run) AND NOT is_false_alarm) ORDER BY key",
        )?;
        for row in query.query_map([], |row| <(i64, String)>::try_from(row))? {
            let (key, agent) = row?;
            each(&agent, &self.episode(key)?.0);
        }
        Ok(())
    }

    /// Deletes examined traces that were last seen before `unix_ms`. A case keeps its own copy of its trace.
    pub(crate) fn delete_traces_before(&self, unix_ms: i64) -> Result<()> {
        self.0.execute("DELETE FROM traces WHERE seen_ms < ? AND waiting_ms IS NULL", [unix_ms])?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::episode::ToolStep;

    fn call(number: u64) -> ObservedSpan {
        let id = number.to_string();
        ObservedSpan {
            call: Some(ToolStep { span: id.clone(), ..ToolStep::default() }),
            id,
            start: number,
            ..ObservedSpan::default()
        }
    }

    fn examined(database: &WatchDatabase) -> Vec<String> {
        let mut seen = Vec::new();
        let mut note = |_: &mut StoredTrace, episode: Episode| {
            seen.push(episode.steps.into_iter().map(|step| step.span).collect());
            Ok(())
        };
        database.for_each_due_trace(i64::MAX, 0, &mut note).unwrap();
        seen
    }

    #[test]
    fn spans_may_come_late_twice_and_out_of_order() {
        let mut database = WatchDatabase::temporary().unwrap();
        database.store_spans(&[call(3), call(1), call(3)]).unwrap();
        assert_eq!(examined(&database), ["13"]);
        database.store_spans(&[call(1)]).unwrap();
        assert!(examined(&database).is_empty());
        database.store_spans(&[call(2)]).unwrap();
        assert_eq!(examined(&database), ["123"]);
    }

    #[test]
    fn an_old_trace_is_forgotten_only_once_it_has_been_examined() {
        let mut database = WatchDatabase::temporary().unwrap();
        database.store_spans(&[call(1)]).unwrap();
        database.delete_traces_before(i64::MAX).unwrap();
        assert_eq!(examined(&database), ["1"]);
        database.delete_traces_before(i64::MAX).unwrap();
        database.store_spans(&[call(2)]).unwrap();
        assert_eq!(examined(&database), ["2"]);
    }

    #[test]
    fn a_full_trace_takes_no_more() {
        let spans: Vec<_> = (0..MAX_TRACE_SPANS + 2).map(call).collect();
        assert_eq!(WatchDatabase::temporary().unwrap().store_spans(&spans).unwrap(), 2);
    }
}
