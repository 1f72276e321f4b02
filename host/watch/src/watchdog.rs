//! The watchdog's main loop. Each source and each job has its own thread, so none waits for another.

use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Result, anyhow};
use bulwark_common::InputError;
use bulwark_common::text::count;
use parking_lot::Mutex;

use crate::case::CaseState::{self, Fixed, Flagged, Paused};
use crate::clock::now_ms;
use crate::context::{WatchContext, WatchOptions};
use crate::database::WatchDatabase;
use crate::input::feeds::Feed;
use crate::input::receiver::OtlpReceiver;

const TICK: Duration = Duration::from_millis(100);
const SWEEP_PERIOD: Duration = Duration::from_secs(60);

pub struct SpanSources {
    pub receiver: Option<OtlpReceiver>,
    pub feeds: Vec<Feed>,
}

/// Work that a thread repeats.
type Job = fn(&mut WatchContext) -> Result<()>;

impl WatchContext {
    /// Takes every step that is due, for cases in the state `from` or later, and before `until`.
    fn advance_due_cases(&self, from: CaseState, until: CaseState) -> Result<()> {
        loop {
            // Lock, so that a release cannot come between sending a pause and saving that it was sent.
            let _held = (from == Flagged).then(|| self.shared.orders_lock.lock());
            let due = self.database.next_due_case(from..until.min(self.options.until), now_ms())?;
            let Some(mut case) = due else { return Ok(()) };
            self.advance(&mut case)?;
        }
    }

    fn pause_agents(&mut self) -> Result<()> {
        self.advance_due_cases(Flagged, Paused)
    }

    fn release_and_advance_cases(&mut self) -> Result<()> {
        loop {
            let _held = self.shared.orders_lock.lock();
            let Some(mut case) = self.database.next_due_release(now_ms())? else { break };
            self.release(&mut case)?;
        }
        self.advance_due_cases(Paused, Fixed)
    }

    fn forget_old_traces(&mut self) -> Result<()> {
        self.database.delete_traces_before(now_ms().saturating_sub(self.options.keep_ms))
    }

    /// Repeats a job forever. An error is logged unless it is the same as that of the last round.
    fn repeat(mut self, period: Duration, mut job: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        let mut last_error = None;
        loop {
            let error = job(&mut self).err().map(|error| format!("{error:#}"));
            if let Some(message) = error.as_ref().filter(|_| error != last_error) {
                self.log(message);
            }
            last_error = error;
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
            if self.database.next_due_case(Flagged..self.options.until, i64::MAX)?.is_none() {
                break;
            }
            std::thread::sleep(TICK);
        }
        let unread = match self.shared.unread_spans.load(Relaxed) {
            0 => String::new(),
            spans => format!("; {} could not be read", count(spans, "tool span")),
        };
        let (traces, cases) = (count(examined, "trace"), count(opened, "case"));
        self.log(format!("examined {traces}, and opened {cases}{unread}"));
        read.transpose()?;
        if self.shared.has_seen_unlisted_agent.load(Relaxed) && !self.database.has_traces()? {
            let error = InputError::new("no trace is of an agent that the policy lists");
            return Err(error.hint("add the agent that is named above to `agents`").into());
        }
        let unknown = match self.shared.unseen_calls.load(Relaxed) {
            _ if !self.has_understood_its_input()? => "no span shows a request or a tool's call".into(),
            calls if calls > 0 && opened == 0 => format!("{} went unexamined", count(calls, "tool call")),
            _ => return Ok(opened == 0),
        };
        let error = InputError::new(format!("{unknown}, so it is not known what the agent did"));
        Err(error.hint("turn on content capture in the agent's instrumentation; docs/guides/watchdog.md lists those that are read").into())
    }
}

/// Runs the watchdog until the process ends. If it is to run once, it returns true when no case was opened.
pub fn watch(
    options: WatchOptions,
    sources: SpanSources,
    ready: impl FnOnce(Option<SocketAddr>),
) -> Result<bool> {
    let SpanSources { receiver, mut feeds } = sources;
    let _lock = WatchDatabase::create_and_lock(&options.out)?;
    feeds.extend(options.shields.iter().cloned().map(Feed::Shield));
    let (options, shared) = (Arc::new(options), Arc::default());
    if options.is_once {
        return WatchContext::new(&options, &shared)?.run_once(&feeds);
    }
    let (ended, endings) = mpsc::channel();
    let start = |job: Box<dyn FnOnce(WatchContext) -> Result<()> + Send>| {
        let (context, ended) = (WatchContext::new(&options, &shared)?, ended.clone());
        let run = move || catch_unwind(AssertUnwindSafe(|| job(context)));
        std::thread::spawn(move || ended.send(run().unwrap_or(Err(anyhow!("the watchdog panicked")))));
        anyhow::Ok(())
    };
    ready(receiver.as_ref().map(OtlpReceiver::address).transpose()?);
    if let Some(receiver) = receiver {
        start(Box::new(|context| {
            let (log, context) = (context.options.log, Mutex::new(context));
            receiver.serve(Box::new(move |spans| context.lock().store_spans(spans)), log)
        }))?;
    }
    for feed in feeds {
        let mut boot = None;
        start(Box::new(move |context| context.repeat(feed.period(), |own| feed.poll(own, &mut boot))))?;
    }
    let jobs: [(Duration, Job); 4] = [
        (TICK, |context| context.examine_due_traces(context.options.settle_ms).map(drop)),
        (TICK, WatchContext::pause_agents),
        (TICK, WatchContext::release_and_advance_cases),
        (SWEEP_PERIOD, WatchContext::forget_old_traces),
    ];
    for (period, job) in jobs {
        start(Box::new(move |context| context.repeat(period, job)))?;
    }
    endings.recv()?.map(|()| true)
}
