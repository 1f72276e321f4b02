//! What the clock knows of one thread.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64, AtomicUsize};

use crate::futex::Signal;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum State {
    Free,
    /// The entry is being filled in.
    Reserved,
    /// It can run, and waits for the turn.
    Ready,
    /// It has the turn, and runs the agent's code.
    Running,
    /// It has the turn, and runs the library's code, so the turn must not be taken from it.
    Scheduling,
    /// It waits for its deadline, or for another thread to name its `address`.
    Waiting,
    /// It waits for something that it must test itself, such as a descriptor, whenever another party has run.
    Polling,
    /// Bulwark took the turn from it, since it blocked in a call that the library does not see.
    Unscheduled,
    /// It belongs to a template process, and takes no part in trials.
    Parked,
}

const STATES: [State; 9] = {
    use State::*;
    [Free, Reserved, Ready, Running, Scheduling, Waiting, Polling, Unscheduled, Parked]
};

#[derive(Default)]
#[repr(C)]
pub struct Thread {
    state: AtomicU32,
    pub turn: Signal,
    pub pid: AtomicI32,
    pub tid: AtomicI32,
    /// Whether its process has begun a program that has not loaded the library yet. A static one never does.
    pub is_loading: AtomicBool,
    /// Whether a signal may be pending for it.
    pub may_have_signal: AtomicBool,
    pub deadline_ns: AtomicU64,
    /// The address of the condition or futex that it waits on, or 0.
    pub address: AtomicUsize,
    /// The clock's `changes` when it began to wait, or last polled.
    pub seen_changes: AtomicU64,
    /// The address and length of the `pollfd`s that it waits on. Any thread of its process can test them.
    pub descriptors: AtomicUsize,
    pub descriptor_count: AtomicUsize,
    /// Its `pthread_t`.
    pub handle: AtomicUsize,
    /// When its process gets `SIGALRM`, or 0, and how often after that. Only a main thread has these.
    pub alarm_ns: AtomicU64,
    pub alarm_interval_ns: AtomicU64,
}

impl Thread {
    pub fn state(&self) -> State {
        STATES.get(self.state.load(SeqCst) as usize).copied().unwrap_or(State::Free)
    }

    pub fn set_state(&self, state: State) {
        self.state.store(state as u32, SeqCst);
    }

    /// Changes the state if it is `from`, and returns whether it was.
    pub fn change_state(&self, from: State, to: State) -> bool {
        self.state.compare_exchange(from as u32, to as u32, SeqCst, SeqCst).is_ok()
    }

    pub fn is_blocked(&self) -> bool {
        matches!(self.state(), State::Waiting | State::Polling)
    }

    /// Whether it is a thread of the trial.
    pub fn is_live(&self) -> bool {
        !matches!(self.state(), State::Free | State::Reserved | State::Parked)
    }

    pub fn is_main(&self) -> bool {
        self.pid.load(SeqCst) == self.tid.load(SeqCst)
    }

    /// Returns the time at which a blocked thread must run again.
    pub fn due_ns(&self) -> u64 {
        match self.alarm_ns.load(SeqCst) {
            0 => self.deadline_ns.load(SeqCst),
            alarm_ns => alarm_ns.min(self.deadline_ns.load(SeqCst)),
        }
    }
}
