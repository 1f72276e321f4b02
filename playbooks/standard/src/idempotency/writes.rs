//! The writes of one run that a later request could be a repeat of.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use bulwark_sdk::http::{Head, Request};
use bulwark_sdk::layer::timeout_ms;
use futures::channel::oneshot;

use super::across_runs::Entry;
use super::mentions::Mentions;
use super::subject::Subject;
use crate::intent::{Intent, Meaning};

/// A retry can arrive this much sooner than the news that the agent hung up on the call before it.
const HANG_UP_WAIT_MS: u64 = 25;
/// During a stream, that news comes only with the stream's next piece.
const STREAM_WAIT_MS: u64 = 60_000;
/// Past either, the oldest write is forgotten.
const MAX_WRITES: usize = 10_000;
const MAX_BYTES: usize = 64 << 20;

#[derive(Clone)]
pub enum State {
    /// Nothing has landed.
    Unsent,
    Sending,
    /// Its reply is being passed on, and has not yet given a result.
    Streaming,
    Landed(Rc<(Head, Vec<u8>)>),
    /// It may have landed, and there is no reply to give.
    InDoubt,
}

pub struct Write {
    intent: Cell<Intent>,
    mentions: Mentions,
    /// Its intent apart from the login, once a 401 has left it in doubt. The agent will send it under a new login.
    pub lapsed: Cell<Option<Intent>>,
    /// The first attempt, with its key.
    pub request: Request,
    pub subject: RefCell<Subject>,
    /// Its record for later runs, if one is kept.
    pub entry: Option<Entry>,
    state: RefCell<State>,
    /// How many of the agent's requests are waiting for its reply.
    callers: Cell<u32>,
    /// A later write may have changed the same thing.
    pub is_superseded: Cell<bool>,
    watchers: RefCell<Vec<oneshot::Sender<()>>>,
}

impl Write {
    pub fn state(&self) -> State {
        self.state.borrow().clone()
    }

    pub fn set(&self, state: State) {
        self.state.replace(state);
        self.watchers.take();
    }

    /// One of its callers has been answered, or has given up.
    pub fn leave(&self) {
        self.callers.update(|callers| callers - 1);
        self.watchers.take();
    }

    pub fn is_awaited(&self) -> bool {
        self.callers.get() > 0
    }

    /// Returns when its state or its callers have changed.
    pub async fn changed(&self) {
        let (watcher, change) = oneshot::channel();
        self.watchers.borrow_mut().push(watcher);
        let _ = change.await;
    }

    fn bytes(&self) -> usize {
        self.request.body.len() + if let State::Landed(reply) = self.state() { reply.1.len() } else { 0 }
    }
}

#[derive(Default)]
pub struct Writes {
    /// The oldest first.
    open: RefCell<VecDeque<Rc<Write>>>,
}

impl Writes {
    /// The write that a request repeats, with the request as one more caller. A write that the agent is still waiting
    /// for is not being repeated, unless the write may be made only `once`.
    pub async fn join(&self, intent: Intent, mentions: &Mentions, once: bool) -> Option<Rc<Write>> {
        let find = |is_it: &dyn Fn(&Write) -> bool| {
            let is_same =
                |write: &Write| write.intent.get() == intent && !write.mentions.contradict(mentions);
            self.open.borrow().iter().find(|write| is_same(write) && is_it(write)).cloned()
        };
        let repeated = || find(&|write| once || !write.is_awaited());
        if repeated().is_none() {
            let awaited = find(&|_| true)?;
            let is_streaming = matches!(awaited.state(), State::Streaming);
            timeout_ms(if is_streaming { STREAM_WAIT_MS } else { HANG_UP_WAIT_MS }, awaited.changed()).await;
        }
        repeated().inspect(|write| write.callers.update(|callers| callers + 1))
    }

    /// Gives a request's intent to the write whose login has lapsed, if it differs from that by its login alone.
    pub fn renew_login(&self, meaning: &Meaning) {
        let open = self.open.borrow();
        if let Some(write) = open.iter().find(|write| write.lapsed.get() == Some(meaning.without_login)) {
            write.intent.set(meaning.intent);
        }
    }

    /// Opens a write with one caller.
    pub fn begin(
        &self,
        intent: Intent,
        mentions: Mentions,
        subject: Subject,
        request: Request,
        entry: Option<Entry>,
    ) -> Rc<Write> {
        self.supersede(&subject, Some(intent));
        let write = Rc::new(Write {
            intent: Cell::new(intent),
            mentions,
            lapsed: Cell::new(None),
            request,
            entry,
            subject: RefCell::new(subject),
            state: RefCell::new(State::Unsent),
            callers: Cell::new(1),
            is_superseded: Cell::new(false),
            watchers: RefCell::default(),
        });
        let mut open = self.open.borrow_mut();
        let mut bytes: usize = open.iter().map(|write| write.bytes()).sum();
        while open.len() >= MAX_WRITES || bytes > MAX_BYTES {
            bytes -= open.pop_front().map_or(0, |oldest| oldest.bytes());
        }
        open.push_back(write.clone());
        write
    }

    /// Forgets each earlier write that one to `subject` may undo, so that making it again is no repeat.
    /// Writes that are sent side by side have no order, so one that is still awaited stays.
    pub fn supersede(&self, subject: &Subject, intent: Option<Intent>) {
        self.open.borrow_mut().retain(|earlier| {
            let is_undone = Some(earlier.intent.get()) != intent
                && !earlier.is_awaited()
                && earlier.subject.borrow().overlaps(subject);
            earlier.is_superseded.set(is_undone);
            !is_undone
        });
    }

    pub fn forget(&self, write: &Rc<Write>) {
        self.open.borrow_mut().retain(|other| !Rc::ptr_eq(other, write));
    }

    pub fn is_empty(&self) -> bool {
        self.open.borrow().is_empty()
    }
}
