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
use bulwark_common::limits::{MAX_NAME_CHARS, MAX_TRACE_BYTES, MAX_TRACE_SPANS};
use bulwark_common::text::{clip, count};

use crate::case::{Case, State};
use crate::casebook::Trace;
use crate::detect::{Violation, violations};
use crate::episode::{Episode, Span, Whose};
use crate::incident::{Stage, endpoint};
use crate::input::feeds::Feed;
use crate::input::receiver::Receiver;
use crate::orders::{Service, Shield};
use crate::policy::{Action, Agent, Policy};
use crate::review::Model;
use crate::{Casebook, now_ms};

const TICK: Duration = Duration::from_millis(100);
const SWEEP_PERIOD: Duration = Duration::from_secs(60);
const WARNINGS_GIVEN: usize = 300;

pub struct Settings {
    pub out: PathBuf,
    pub policy: Policy,
    pub shields: Vec<Shield>,
    pub webhook: Option<Arc<dyn Service>>,
    pub investigator: Option<Box<dyn Model>>,
    pub verifier: Option<Box<dyn Model>>,
    pub stage: Box<dyn Stage>,
    /// How long a trace must be quiet before it is examined. `keep_ms` is how long it is kept.
    pub settle_ms: i64,
    pub keep_ms: i64,
    /// The state at which cases stop advancing.
    pub until: State,
    /// Whether to read the sources once, take each case as far as it goes, and return.
    pub is_once: bool,
    /// Renders a case's incident report in Markdown.
    pub report: fn(&Case) -> String,
    /// Shows a line to the operator.
    pub tell: fn(&str),
}

pub struct Sources {
    pub receiver: Option<Receiver>,
    pub feeds: Vec<Feed>,
}

#[derive(Default)]
struct Shared {
    /// Locked while a pause or a quarantine is set or lifted, so that one thread cannot undo another's order.
    acting: Mutex<()>,
    warnings: Mutex<BTreeSet<String>>,
    has_met_a_stranger: AtomicBool,
    first_trace: OnceLock<Whose>,
    /// Whether any span has shown a request or a call.
    has_read_a_span: AtomicBool,
    unread_spans: AtomicU64,
    /// How many calls had an unreadable span, and were not in a model's messages either.
    unseen_calls: AtomicU64,
}

/// One thread's handle on the watchdog: the settings, the shared state and its own database connection.
pub(crate) struct Desk {
    pub settings: Arc<Settings>,
    pub book: Casebook,
    shared: Arc<Shared>,
}

impl Desk {
    fn new(settings: &Arc<Settings>, shared: &Arc<Shared>) -> Result<Self> {
        Ok(Self {
            settings: settings.clone(),
            book: Casebook::open(&settings.out)?.context("the casebook is gone")?,
            shared: shared.clone(),
        })
    }

    pub fn exclusively<T>(&self, work: impl FnOnce() -> T) -> T {
        let _held = self.shared.acting.lock().unwrap_or_else(PoisonError::into_inner);
        work()
    }

    pub fn announce(&self, case: &Case, note: &str) {
        (self.settings.tell)(&format!(
            "case {} of `{}` is {}: {note}",
            case.heading.id,
            case.heading.agent,
            case.heading.state.name()
        ));
    }

    fn warn_once(&self, warning: String) {
        let mut given = self.shared.warnings.lock().unwrap_or_else(PoisonError::into_inner);
        if given.len() < WARNINGS_GIVEN && given.insert(warning.clone()) {
            (self.settings.tell)(&warning);
        }
    }

    pub fn has_met_a_stranger(&self) -> bool {
        self.shared.has_met_a_stranger.load(Relaxed)
    }

    /// Returns false if spans have come in and none, now or in an earlier run, showed a request or a call.
    pub fn has_understood_its_input(&self) -> Result<bool> {
        let first = self.shared.first_trace.get().filter(|_| !self.shared.has_read_a_span.load(Relaxed));
        first.map_or(Ok(true), |trace| self.book.has_spans_of(trace))
    }

    /// Counts a tool span that could not be read. It warns once for each tool, and at 10, 100, 1,000 and on.
    fn count_unread(&self, agent: &str, tool: &str) {
        self.warn_once(format!(
            "a span of the tool `{}` of `{agent}` has no arguments and no result, or only a part of them, so the call is seen only if a model's messages show it; turn on content capture",
            clip(tool, MAX_NAME_CHARS)
        ));
        let so_far = self.shared.unread_spans.fetch_add(1, Relaxed) + 1;
        if so_far > 1 && 10u64.pow(so_far.ilog10()) == so_far && !self.settings.is_once {
            (self.settings.tell)(&format!("{so_far} tool spans could not be read so far"));
        }
    }

    /// Whether the policy covers this agent. If it does not, this warns once.
    pub fn is_watched(&self, agent: &str) -> bool {
        let is_watched = agent.len() <= 4 * MAX_NAME_CHARS && self.settings.policy.agent(agent).is_some();
        if !is_watched {
            self.shared.has_met_a_stranger.store(true, Relaxed);
            let name = clip(agent, MAX_NAME_CHARS);
            self.warn_once(format!("the policy has no agent called `{name}`, so its spans are ignored"));
        }
        is_watched
    }

    pub fn store(&mut self, mut spans: Vec<Span>) -> Result<u64> {
        spans.retain(|span| self.is_watched(&span.of.agent));
        for span in &spans {
            self.shared.first_trace.get_or_init(|| span.of.clone());
            self.shared.has_read_a_span.fetch_or(!span.is_empty(), Relaxed);
            span.unread.iter().for_each(|tool| self.count_unread(&span.of.agent, tool));
        }
        let rejected = if spans.is_empty() { 0 } else { self.book.store(&spans)? };
        if rejected > 0 {
            let limit =
                format!("a trace has at most {MAX_TRACE_SPANS} spans and {} MiB", MAX_TRACE_BYTES >> 20);
            (self.settings.tell)(&format!("{} went unexamined, since {limit}", count(rejected, "span")));
        }
        Ok(rejected)
    }

    /// Returns the agent's policy, with the values that its fixed cases have blocked added to it.
    fn tightened(&self, name: &str) -> Result<Option<Agent>> {
        let Some(mut agent) = self.settings.policy.agent(name).cloned() else { return Ok(None) };
        let fixed =
            self.book.standing(name)?.into_iter().filter(|(heading, _)| heading.state == State::Fixed);
        agent.blocked.extend(fixed.filter_map(|(_, patch)| patch).flat_map(|patch| patch.blocked));
        Ok(Some(agent))
    }

    /// Checks one trace against the policy, and opens a case for any new violation. Returns whether it did.
    fn judge(&self, agent: &Agent, trace: &mut Trace, episode: Episode) -> Result<bool> {
        let policy = &self.settings.policy;
        self.shared.unseen_calls.fetch_add(trace.unread, Relaxed);
        if episode.request.is_none() && !episode.steps.is_empty() {
            self.warn_once(format!(
                "a trace of `{}` shows calls but no request; until it does, a planted value cannot be told from the user's",
                trace.of.agent
            ));
        }
        let (mut stops, logs): (Vec<_>, Vec<_>) = violations(policy, agent, &episode)
            .into_iter()
            .partition(|found| policy.action(found.category) == Action::Stop);
        for found in logs.iter().skip(trace.logged as usize) {
            (self.settings.tell)(&format!(
                "{} in trace {} of `{}`: {}",
                found.category.name(),
                trace.of.trace,
                trace.of.agent,
                found.says
            ));
        }
        (trace.logged, trace.is_clean) = (
            logs.len() as u32,
            stops.is_empty() && logs.is_empty() && episode.request.is_some() && trace.unread == 0,
        );
        // Skip violations that have a case: a trace is examined again as it grows, and two may show one run.
        let earlier = if stops.is_empty() { Vec::new() } else { self.book.cases_of(&trace.of)? };
        let call = |found: &Violation| (endpoint(agent, &found.tool), found.value.clone());
        let known: BTreeSet<_> = earlier.iter().flat_map(|case| &case.violations).map(call).collect();
        let Some(first_new) = stops.iter().position(|found| !known.contains(&call(found))) else {
            return Ok(false);
        };
        stops.rotate_left(first_new);
        let mut case = Case::new(trace.of.clone(), stops, episode);
        self.book.open_case(&mut case)?;
        self.announce(&case, &case.heading.summary);
        Ok(true)
    }

    /// Examines the traces that have gone quiet. Returns the numbers of traces examined and cases opened.
    fn examine(&self, settle_ms: i64) -> Result<(u64, u64)> {
        let (mut agents, mut examined, mut opened) = (BTreeMap::new(), 0, 0);
        self.book.examine(now_ms(), settle_ms, &mut |trace, episode| {
            if !agents.contains_key(&trace.of.agent) {
                agents.insert(trace.of.agent.clone(), self.tightened(&trace.of.agent)?);
            }
            if let Some(agent) = &agents[&trace.of.agent] {
                (examined, opened) = (examined + 1, opened + u64::from(self.judge(agent, trace, episode)?));
            }
            Ok(())
        })?;
        Ok((examined, opened))
    }

    /// Takes every step that is due, for cases in the state `from` or later, and before `until`.
    fn work(&self, from: State, until: State) -> Result<()> {
        loop {
            let step = || {
                self.book
                    .due(from, until.min(self.settings.until), now_ms())?
                    .map(|case| self.advance(case))
                    .transpose()
            };
            // Lock, so that a release cannot come between sending a pause and saving that it was sent.
            if if from == State::Flagged { self.exclusively(step) } else { step() }?.is_none() {
                return Ok(());
            }
        }
    }

    fn pause_agents(&self) -> Result<()> {
        self.work(State::Flagged, State::Paused)
    }

    fn work_on_cases(&self) -> Result<()> {
        while self
            .exclusively(|| self.book.due_for_release(now_ms())?.map(|case| self.release(case)).transpose())?
            .is_some()
        {}
        self.work(State::Paused, State::Fixed)
    }

    /// Repeats a job forever. An error is logged unless it is the same as that of the last round.
    fn repeat(&mut self, period: Duration, mut job: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        let mut told = None;
        loop {
            let trouble = job(self).err().map(|error| format!("{error:#}"));
            trouble.iter().filter(|_| trouble != told).for_each(|trouble| (self.settings.tell)(trouble));
            told = trouble;
            std::thread::sleep(period);
        }
    }

    /// Reads each feed once, and takes every case as far as it goes. Returns true if no case was opened.
    fn once_over(&mut self, feeds: &[Feed]) -> Result<bool> {
        let read = feeds.iter().map(|feed| feed.poll(self, &mut None)).reduce(Result::and);
        let (examined, opened) = self.examine(0)?;
        loop {
            self.pause_agents()?;
            self.work_on_cases()?;
            if self.book.due(State::Flagged, self.settings.until, i64::MAX)?.is_none() {
                break;
            }
            std::thread::sleep(TICK);
        }
        let unread = match self.shared.unread_spans.load(Relaxed) {
            0 => String::new(),
            spans => format!("; {} could not be read", count(spans, "tool span")),
        };
        (self.settings.tell)(&format!(
            "examined {}, and opened {}{unread}",
            count(examined, "trace"),
            count(opened, "case")
        ));
        read.transpose()?;
        if self.has_met_a_stranger() && !self.book.has_traces()? {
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
    settings: Settings,
    Sources { receiver, mut feeds }: Sources,
    ready: impl FnOnce(Option<SocketAddr>),
) -> Result<bool> {
    let _lock = Casebook::claim(&settings.out)?;
    feeds.extend(settings.shields.iter().cloned().map(Feed::Shield));
    let (settings, shared) = (Arc::new(settings), Arc::default());
    if settings.is_once {
        return Desk::new(&settings, &shared)?.once_over(&feeds);
    }
    let (ended, endings) = mpsc::channel();
    let start = |job: Box<dyn FnOnce(Desk) -> Result<()> + Send>| {
        let (desk, ended) = (Desk::new(&settings, &shared)?, ended.clone());
        let run = move || {
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| job(desk)))
                .unwrap_or(Err(anyhow!("the watchdog panicked")))
        };
        std::thread::spawn(move || ended.send(run()));
        anyhow::Ok(())
    };
    ready(receiver.as_ref().map(Receiver::address).transpose()?);
    if let Some(receiver) = receiver {
        start(Box::new(|desk| {
            let (tell, desk) = (desk.settings.tell, Mutex::new(desk));
            receiver.serve(
                Box::new(move |spans| desk.lock().unwrap_or_else(PoisonError::into_inner).store(spans)),
                tell,
            )
        }))?;
    }
    for feed in feeds {
        let mut boot = None;
        start(Box::new(move |mut desk| desk.repeat(feed.period(), |desk| feed.poll(desk, &mut boot))))?;
    }
    start(Box::new(|mut desk| desk.repeat(TICK, |desk| desk.examine(desk.settings.settle_ms).map(drop))))?;
    start(Box::new(|mut desk| desk.repeat(TICK, |desk| desk.pause_agents())))?;
    start(Box::new(|mut desk| desk.repeat(TICK, |desk| desk.work_on_cases())))?;
    start(Box::new(|mut desk| {
        desk.repeat(SWEEP_PERIOD, |desk| {
            desk.book.forget_before(now_ms().saturating_sub(desk.settings.keep_ms))
        })
    }))?;
    endings.recv()?.map(|()| true)
}
