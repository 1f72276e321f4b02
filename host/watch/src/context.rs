//! The options and the state that the watchdog's threads share, and how spans are taken in.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use bulwark_common::limits::MAX_NAME_CHARS;
use bulwark_common::text::{clip, count};
use parking_lot::Mutex;

use crate::case::{CaseState, CaseSummary, WatchCase};
use crate::database::WatchDatabase;
use crate::episode::{ObservedSpan, TraceIdentity};
use crate::incident::IncidentReplayer;
use crate::limits::{MAX_TRACE_BYTES, MAX_TRACE_SPANS};
use crate::orders::{JsonService, ShieldClient};
use crate::policy::WatchPolicy;
use crate::review::ReviewModel;

const MAX_WARNINGS: usize = 300;

pub struct WatchOptions {
    pub out: PathBuf,
    pub policy: WatchPolicy,
    pub shields: Vec<ShieldClient>,
    pub webhook: Option<Arc<dyn JsonService>>,
    pub investigator: Option<Box<dyn ReviewModel>>,
    pub verifier: Option<Box<dyn ReviewModel>>,
    pub replayer: Box<dyn IncidentReplayer>,
    /// How long a trace must be quiet before it is examined. `keep_ms` is how long it is kept.
    pub settle_ms: i64,
    pub keep_ms: i64,
    /// The state at which cases stop advancing.
    pub until: CaseState,
    /// Whether to read the sources once, take each case as far as it goes, and return.
    pub is_once: bool,
    /// Renders a case's incident report in Markdown, given `out`.
    pub report: fn(&WatchCase, &Path) -> String,
    /// Shows a line to the operator.
    pub log: fn(&str),
}

#[derive(Default)]
pub(crate) struct SharedState {
    /// Locked while a pause or a quarantine is set or lifted, so that one thread cannot undo another's order.
    pub orders_lock: Mutex<()>,
    warnings: Mutex<BTreeSet<String>>,
    pub has_seen_unlisted_agent: AtomicBool,
    first_trace: OnceLock<TraceIdentity>,
    /// Whether any span has shown a request or a call.
    has_read_a_span: AtomicBool,
    pub unread_spans: AtomicU64,
    /// How many calls had an unreadable span, and were not in a model's messages either.
    pub unseen_calls: AtomicU64,
}

/// One thread's handle on the watchdog: the options, the shared state and its own database connection.
pub(crate) struct WatchContext {
    pub options: Arc<WatchOptions>,
    pub shared: Arc<SharedState>,
    pub database: WatchDatabase,
}

impl WatchContext {
    pub fn new(options: &Arc<WatchOptions>, shared: &Arc<SharedState>) -> Result<Self> {
        let database = WatchDatabase::open(&options.out)?.context("the watchdog's database is gone")?;
        Ok(Self { options: options.clone(), shared: shared.clone(), database })
    }

    pub fn log(&self, line: impl AsRef<str>) {
        (self.options.log)(line.as_ref());
    }

    pub fn log_state(&self, CaseSummary { id, agent, state, .. }: &CaseSummary, note: &str) {
        self.log(format!("case {id} of `{agent}` is {state}: {note}"));
    }

    pub fn warn_once(&self, warning: String) {
        let mut given = self.shared.warnings.lock();
        if given.len() < MAX_WARNINGS && given.insert(warning.clone()) {
            self.log(warning);
        }
    }

    /// Returns false if spans have come in and none, now or in an earlier run, showed a request or a call.
    pub fn has_understood_its_input(&self) -> Result<bool> {
        let first = self.shared.first_trace.get().filter(|_| !self.shared.has_read_a_span.load(Relaxed));
        first.map_or(Ok(true), |trace| self.database.has_spans_of(trace))
    }

    /// Counts a tool span that could not be read. It warns once for each tool, and at 10, 100, 1,000 and on.
    fn count_unread(&self, agent: &str, tool: &str) {
        self.warn_once(format!(
            "a span of the tool `{}` of `{agent}` has no arguments and no result, or only a part of them, so the call is seen only if a model's messages show it; turn on content capture",
            clip(tool, MAX_NAME_CHARS)
        ));
        let so_far = self.shared.unread_spans.fetch_add(1, Relaxed) + 1;
        if so_far > 1 && 10u64.pow(so_far.ilog10()) == so_far && !self.options.is_once {
            self.log(format!("{so_far} tool spans could not be read so far"));
        }
    }

    /// Whether the policy covers this agent. If it does not, this warns once.
    pub fn is_watched(&self, agent: &str) -> bool {
        let is_watched = agent.len() <= 4 * MAX_NAME_CHARS && self.options.policy.agent(agent).is_some();
        if !is_watched {
            self.shared.has_seen_unlisted_agent.store(true, Relaxed);
            let name = clip(agent, MAX_NAME_CHARS);
            self.warn_once(format!("the policy has no agent called `{name}`, so its spans are ignored; to watch it, add it under `agents`"));
        }
        is_watched
    }

    /// Stores the spans of watched agents. Returns how many were rejected because their traces are full.
    pub fn store_spans(&mut self, mut spans: Vec<ObservedSpan>) -> Result<u64> {
        spans.retain(|span| self.is_watched(&span.of.agent));
        for span in &spans {
            self.shared.first_trace.get_or_init(|| span.of.clone());
            self.shared.has_read_a_span.fetch_or(!span.is_empty(), Relaxed);
            if let Some(tool) = &span.unread {
                self.count_unread(&span.of.agent, tool);
            }
        }
        let rejected = if spans.is_empty() { 0 } else { self.database.store_spans(&spans)? };
        if rejected > 0 {
            let limit = format!("{MAX_TRACE_SPANS} spans and {} MiB", MAX_TRACE_BYTES >> 20);
            self.log(format!(
                "{} went unexamined, since a trace has at most {limit}",
                count(rejected, "span")
            ));
        }
        Ok(rejected)
    }
}
