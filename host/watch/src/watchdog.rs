//! The watchdog's main loop. Each source and each job has its own thread, so none waits for another.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bulwark_common::InputError;
use bulwark_common::limits::MAX_NAME_CHARS;
use bulwark_common::text::{clip, count};

use crate::case::{CaseState, WatchCase};
use crate::database::StoredTrace;
use crate::detect::{Violation, find_violations};
use crate::episode::{Episode, ObservedSpan, TraceIdentity};
use crate::incident::{IncidentReplayer, endpoint_name};
use crate::input::feeds::Feed;
use crate::input::receiver::OtlpReceiver;
use crate::limits::{MAX_TRACE_BYTES, MAX_TRACE_SPANS};
use crate::orders::{JsonService, ShieldClient};
use crate::policy::{AgentPolicy, PolicyAction, WatchPolicy};
use crate::review::ReviewModel;
use crate::{WatchDatabase, now_ms};

const TICK: Duration = Duration::from_millis(100);
const SWEEP_PERIOD: Duration = Duration::from_secs(60);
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
    /// Renders a case's incident report in Markdown.
    pub report: fn(&WatchCase) -> String,
    /// Shows a line to the operator.
    pub log: fn(&str),
}

pub struct SpanSources {
    pub receiver: Option<OtlpReceiver>,
    pub feeds: Vec<Feed>,
}

#[derive(Default)]
struct WatchSharedState {
    /// Locked while a pause or a quarantine is set or lifted, so that one thread cannot undo another's order.
    orders_lock: Mutex<()>,
    warnings: Mutex<BTreeSet<String>>,
    has_seen_unlisted_agent: AtomicBool,
    first_trace: OnceLock<TraceIdentity>,
    /// Whether any span has shown a request or a call.
    has_read_a_span: AtomicBool,
    unread_spans: AtomicU64,
    /// How many calls had an unreadable span, and were not in a model's messages either.
    unseen_calls: AtomicU64,
}

/// One thread's handle on the watchdog: the settings, the shared state and its own database connection.
pub(crate) struct WatchContext {
    pub settings: Arc<WatchOptions>,
    pub database: WatchDatabase,
    shared: Arc<WatchSharedState>,
}

impl WatchContext {
    fn new(settings: &Arc<WatchOptions>, shared: &Arc<WatchSharedState>) -> Result<Self> {
        Ok(Self {
            settings: settings.clone(),
            database: WatchDatabase::open(&settings.out)?.context("the casebook is gone")?,
            shared: shared.clone(),
        })
    }

    pub fn with_orders_lock<T>(&self, work: impl FnOnce() -> T) -> T {
        let _held = self.shared.orders_lock.lock().unwrap_or_else(PoisonError::into_inner);
        work()
    }

    pub fn log_state(&self, case: &WatchCase, note: &str) {
        (self.settings.log)(&format!(
            "case {} of `{}` is {}: {note}",
            case.heading.id,
            case.heading.agent,
            case.heading.state.name()
        ));
    }

    fn warn_once(&self, warning: String) {
        let mut given = self.shared.warnings.lock().unwrap_or_else(PoisonError::into_inner);
        if given.len() < MAX_WARNINGS && given.insert(warning.clone()) {
            (self.settings.log)(&warning);
        }
    }

    pub fn has_seen_unlisted_agent(&self) -> bool {
        self.shared.has_seen_unlisted_agent.load(Relaxed)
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
        if so_far > 1 && 10u64.pow(so_far.ilog10()) == so_far && !self.settings.is_once {
            (self.settings.log)(&format!("{so_far} tool spans could not be read so far"));
        }
    }

    /// Whether the policy covers this agent. If it does not, this warns once.
    pub fn is_watched(&self, agent: &str) -> bool {
        let is_watched = agent.len() <= 4 * MAX_NAME_CHARS && self.settings.policy.agent(agent).is_some();
        if !is_watched {
            self.shared.has_seen_unlisted_agent.store(true, Relaxed);
            let name = clip(agent, MAX_NAME_CHARS);
            self.warn_once(format!("the policy has no agent called `{name}`, so its spans are ignored"));
        }
        is_watched
    }

    pub fn store_spans(&mut self, mut spans: Vec<ObservedSpan>) -> Result<u64> {
        spans.retain(|span| self.is_watched(&span.of.agent));
        for span in &spans {
            self.shared.first_trace.get_or_init(|| span.of.clone());
            self.shared.has_read_a_span.fetch_or(!span.is_empty(), Relaxed);
            span.unread.iter().for_each(|tool| self.count_unread(&span.of.agent, tool));
        }
        let rejected = if spans.is_empty() { 0 } else { self.database.store_spans(&spans)? };
        if rejected > 0 {
            let limit =
                format!("a trace has at most {MAX_TRACE_SPANS} spans and {} MiB", MAX_TRACE_BYTES >> 20);
            (self.settings.log)(&format!("{} went unexamined, since {limit}", count(rejected, "span")));
        }
        Ok(rejected)
    }

    /// Returns the agent's policy, with the values that its fixed cases have blocked added to it.
    fn effective_policy(&self, name: &str) -> Result<Option<AgentPolicy>> {
        let Some(mut agent) = self.settings.policy.agent(name).cloned() else { return Ok(None) };
        let fixed = self
            .database
            .unreleased_cases(name)?
            .into_iter()
            .filter(|(heading, _)| heading.state == CaseState::Fixed);
        agent.blocked.extend(fixed.filter_map(|(_, patch)| patch).flat_map(|patch| patch.blocked));
        Ok(Some(agent))
    }

    /// Checks one trace against the policy, and opens a case for any new violation. Returns whether it did.
    fn examine_trace(&self, agent: &AgentPolicy, trace: &mut StoredTrace, episode: Episode) -> Result<bool> {
        let policy = &self.settings.policy;
        self.shared.unseen_calls.fetch_add(trace.unread, Relaxed);
        if episode.request.is_none() && !episode.steps.is_empty() {
            self.warn_once(format!(
                "a trace of `{}` shows calls but no request; until it does, a planted value cannot be told from the user's",
                trace.identity.agent
            ));
        }
        let (mut stops, logs): (Vec<_>, Vec<_>) = find_violations(policy, agent, &episode)
            .into_iter()
            .partition(|found| policy.action(found.category) == PolicyAction::Stop);
        for found in logs.iter().skip(trace.logged as usize) {
            (self.settings.log)(&format!(
                "{} in trace {} of `{}`: {}",
                found.category.name(),
                trace.identity.trace,
                trace.identity.agent,
                found.says
            ));
        }
        (trace.logged, trace.is_clean) = (
            logs.len() as u32,
            stops.is_empty() && logs.is_empty() && episode.request.is_some() && trace.unread == 0,
        );
        // Skip violations that have a case: a trace is examined again as it grows, and two may show one run.
        let earlier = if stops.is_empty() { Vec::new() } else { self.database.cases_of(&trace.identity)? };
        let call = |found: &Violation| (endpoint_name(agent, &found.tool), found.value.clone());
        let known: BTreeSet<_> = earlier.iter().flat_map(|case| &case.violations).map(call).collect();
        let Some(first_new) = stops.iter().position(|found| !known.contains(&call(found))) else {
            return Ok(false);
        };
        stops.rotate_left(first_new);
        let mut case = WatchCase::new(trace.identity.clone(), stops, episode);
        self.database.insert_case(&mut case)?;
        self.log_state(&case, &case.heading.summary);
        Ok(true)
    }

    /// Examines the traces that have gone quiet. Returns the numbers of traces examined and cases opened.
    fn examine_due_traces(&self, settle_ms: i64) -> Result<(u64, u64)> {
        let (mut agents, mut examined, mut opened) = (BTreeMap::new(), 0, 0);
        self.database.for_each_due_trace(now_ms(), settle_ms, &mut |trace, episode| {
            if !agents.contains_key(&trace.identity.agent) {
                agents.insert(trace.identity.agent.clone(), self.effective_policy(&trace.identity.agent)?);
            }
            if let Some(agent) = &agents[&trace.identity.agent] {
                (examined, opened) =
                    (examined + 1, opened + u64::from(self.examine_trace(agent, trace, episode)?));
            }
            Ok(())
        })?;
        Ok((examined, opened))
    }

    /// Takes every step that is due, for cases in the state `from` or later, and before `until`.
    fn advance_due_cases(&self, from: CaseState, until: CaseState) -> Result<()> {
        loop {
            let step = || {
                self.database
                    .next_due_case(from, until.min(self.settings.until), now_ms())?
                    .map(|case| self.advance(case))
                    .transpose()
            };
            // Lock, so that a release cannot come between sending a pause and saving that it was sent.
            if if from == CaseState::Flagged { self.with_orders_lock(step) } else { step() }?.is_none() {
                return Ok(());
            }
        }
    }

    fn pause_agents(&self) -> Result<()> {
        self.advance_due_cases(CaseState::Flagged, CaseState::Paused)
    }

    fn release_and_advance_cases(&self) -> Result<()> {
        while self
            .with_orders_lock(|| {
                self.database.next_due_release(now_ms())?.map(|case| self.release(case)).transpose()
            })?
            .is_some()
        {}
        self.advance_due_cases(CaseState::Paused, CaseState::Fixed)
    }

    /// Repeats a job forever. An error is logged unless it is the same as that of the last round.
    fn repeat_forever(
        &mut self,
        period: Duration,
        mut job: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let mut last_message = None;
        loop {
            let message = job(self).err().map(|error| format!("{error:#}"));
            message
                .iter()
                .filter(|_| message != last_message)
                .for_each(|message| (self.settings.log)(message));
            last_message = message;
            std::thread::sleep(period);
        }
    }

    /// Reads each feed once, and takes every case as far as it goes. Returns true if no case was opened.
    fn run_once(&mut self, feeds: &[Feed]) -> Result<bool> {
        let read = feeds.iter().map(|feed| feed.poll(self, &mut None)).reduce(Result::and);
        let (examined, opened) = self.examine_due_traces(0)?;
        loop {
            self.pause_agents()?;
            self.release_and_advance_cases()?;
            if self.database.next_due_case(CaseState::Flagged, self.settings.until, i64::MAX)?.is_none() {
                break;
            }
            std::thread::sleep(TICK);
        }
        let unread = match self.shared.unread_spans.load(Relaxed) {
            0 => String::new(),
            spans => format!("; {} could not be read", count(spans, "tool span")),
        };
        (self.settings.log)(&format!(
            "examined {}, and opened {}{unread}",
            count(examined, "trace"),
            count(opened, "case")
        ));
        read.transpose()?;
        if self.has_seen_unlisted_agent() && !self.database.has_traces()? {
            let error = InputError::new("no trace is of an agent that the policy lists");
            return Err(error.hint("add the agent that is named above to `agents`").into());
        }
        let unknown = match self.shared.unseen_calls.load(Relaxed) {
            _ if !self.has_understood_its_input()? => "no span shows a request or a tool's call".into(),
            calls if calls > 0 && opened == 0 => format!("{} went unexamined", count(calls, "tool call")),
            _ => return Ok(opened == 0),
        };
        let error = InputError::new(format!("{unknown}, so it is not known what the agent did"));
        Err(error.hint("turn on content capture in the agent's instrumentation; docs/watch.md lists those that are read").into())
    }
}

/// Runs the watchdog until the process ends. If it is to run once, it returns true when no case was opened.
pub fn watch(
    settings: WatchOptions,
    SpanSources { receiver, mut feeds }: SpanSources,
    ready: impl FnOnce(Option<SocketAddr>),
) -> Result<bool> {
    let _lock = WatchDatabase::create_and_lock(&settings.out)?;
    feeds.extend(settings.shields.iter().cloned().map(Feed::Shield));
    let (settings, shared) = (Arc::new(settings), Arc::default());
    if settings.is_once {
        return WatchContext::new(&settings, &shared)?.run_once(&feeds);
    }
    let (ended, endings) = mpsc::channel();
    let start = |job: Box<dyn FnOnce(WatchContext) -> Result<()> + Send>| {
        let (context, ended) = (WatchContext::new(&settings, &shared)?, ended.clone());
        let run = move || {
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| job(context)))
                .unwrap_or(Err(anyhow!("the watchdog panicked")))
        };
        std::thread::spawn(move || ended.send(run()));
        anyhow::Ok(())
    };
    ready(receiver.as_ref().map(OtlpReceiver::address).transpose()?);
    if let Some(receiver) = receiver {
        start(Box::new(|context| {
            let (log, context) = (context.settings.log, Mutex::new(context));
            receiver.serve(
                Box::new(move |spans| {
                    context.lock().unwrap_or_else(PoisonError::into_inner).store_spans(spans)
                }),
                log,
            )
        }))?;
    }
    for feed in feeds {
        let mut boot = None;
        start(Box::new(move |mut context| {
            context.repeat_forever(feed.period(), |context| feed.poll(context, &mut boot))
        }))?;
    }
    start(Box::new(|mut context| {
        context
            .repeat_forever(TICK, |context| context.examine_due_traces(context.settings.settle_ms).map(drop))
    }))?;
    start(Box::new(|mut context| context.repeat_forever(TICK, |context| context.pause_agents())))?;
    start(Box::new(|mut context| {
        context.repeat_forever(TICK, |context| context.release_and_advance_cases())
    }))?;
    start(Box::new(|mut context| {
        context.repeat_forever(SWEEP_PERIOD, |context| {
            context.database.delete_traces_before(now_ms().saturating_sub(context.settings.keep_ms))
        })
    }))?;
    endings.recv()?.map(|()| true)
}
