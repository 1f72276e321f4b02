//! The shared clock, and the choice of who runs next.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64, AtomicUsize};

use crate::futex::Signal;
use crate::thread::{State, Thread};

/// The most threads that all of an agent's processes have at once.
pub const MAX_THREADS: usize = 4_096;
/// The deadline of a wait that has none.
pub const NEVER: u64 = u64::MAX;

/// Something that an agent did, and that the library cannot simulate.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Unsupported {
    KernelTimer = 1,
    TooManyThreads,
}

/// All zeros is a valid clock with no threads, so a new file can be mapped as one.
#[repr(C)]
pub struct Clock {
    /// The time since the trial began.
    pub now_ns: AtomicU64,
    /// When Bulwark next has something to do. The agent's threads may move the clock up to there themselves.
    pub host_due_ns: AtomicU64,
    /// What the wall clock and the monotonic clock read when `now_ns` is 0.
    pub date_ns: AtomicU64,
    pub uptime_ns: AtomicU64,
    /// The state of the generator from which all random bytes come.
    pub random: AtomicU64,
    pub host_turn: Signal,
    /// The index of the thread that has the turn, or last had it.
    pub current: AtomicUsize,
    /// The last thread that did more than poll in vain. The search for the next begins after it, so that the
    /// order does not depend on how often Bulwark has looked.
    last_to_run: AtomicUsize,
    /// Whether the agent may have done something that Bulwark must see before time moves.
    pub needs_host: AtomicBool,
    /// Goes up whenever a party has run, so that polling threads look again.
    pub changes: AtomicU64,
    /// Goes up with every call that the library sees, which shows that a thread is not stuck.
    pub calls: AtomicU64,
    /// The reads of the clock, and other calls that a busy loop makes, since time last jumped.
    pub spins: AtomicU64,
    /// How often time has jumped for a thread's deadline.
    pub jumps: AtomicU64,
    /// Whether a process is being started whose entry does not have its id yet.
    pub is_spawning: AtomicBool,
    /// Whether any process has loaded the library since the clock was reset.
    pub is_loaded: AtomicBool,
    /// A thread that has given up its entry, and that the kernel may not have removed yet.
    pub exiting_pid: AtomicI32,
    pub exiting_tid: AtomicI32,
    unsupported: AtomicU32,
    /// How many of `threads` have ever been used.
    used: AtomicUsize,
    threads: [Thread; MAX_THREADS],
}

impl Clock {
    pub fn now(&self) -> u64 {
        self.now_ns.load(SeqCst)
    }

    pub fn threads(&self) -> &[Thread] {
        &self.threads[..self.used.load(SeqCst).min(MAX_THREADS)]
    }

    pub fn live_threads(&self) -> impl Iterator<Item = &Thread> {
        self.threads().iter().filter(|thread| thread.is_live())
    }

    pub fn threads_of(&self, pid: i32) -> impl Iterator<Item = &Thread> {
        self.live_threads().filter(move |thread| thread.pid.load(SeqCst) == pid)
    }

    /// Reserves the first free entry for a thread. The caller makes it [`State::Ready`].
    pub fn add_thread(&self, pid: i32, tid: i32) -> Option<&Thread> {
        let reserve = |thread: &Thread| thread.change_state(State::Free, State::Reserved);
        let Some(index) = self.threads.iter().position(reserve) else {
            self.report(Unsupported::TooManyThreads);
            return None;
        };
        self.used.fetch_max(index + 1, SeqCst);
        let thread = &self.threads[index];
        thread.turn.take();
        thread.pid.store(pid, SeqCst);
        thread.tid.store(tid, SeqCst);
        thread.is_loading.store(false, SeqCst);
        thread.may_have_signal.store(false, SeqCst);
        thread.handle.store(0, SeqCst);
        thread.alarm_ns.store(0, SeqCst);
        Some(thread)
    }

    /// Adds a process that is starting a program. It waits for its turn once it has loaded the library.
    pub fn add_process(&self, pid: i32) {
        if let Some(thread) = self.add_thread(pid, pid) {
            thread.is_loading.store(true, SeqCst);
            thread.set_state(State::Ready);
        }
    }

    /// Forgets the threads of a trial whose processes have all ended.
    pub fn remove_threads(&self) {
        let threads = self.threads().iter().filter(|thread| thread.state() != State::Parked);
        threads.for_each(|thread| thread.set_state(State::Free));
        self.last_to_run.store(0, SeqCst);
        self.exiting_tid.store(0, SeqCst);
        self.spins.store(0, SeqCst);
        self.unsupported.store(0, SeqCst);
        self.is_loaded.store(false, SeqCst);
        self.host_turn.take();
    }

    pub fn report(&self, what: Unsupported) {
        self.unsupported.store(what as u32, SeqCst);
        self.needs_host.store(true, SeqCst);
    }

    pub fn unsupported(&self) -> Option<Unsupported> {
        let reported = self.unsupported.load(SeqCst);
        [Unsupported::KernelTimer, Unsupported::TooManyThreads]
            .into_iter()
            .find(|one| *one as u32 == reported)
    }

    /// Makes every thread look for signals, and test again what it waits for.
    pub fn announce_signal(&self) {
        self.live_threads().for_each(|thread| thread.may_have_signal.store(true, SeqCst));
    }

    /// Returns the index of the next thread that can run, going round from the last that ran.
    /// `may_be_ready` can rule out a polling thread, which saves a switch to it.
    pub fn next_thread(&self, may_be_ready: impl Fn(&Thread) -> bool) -> Option<usize> {
        let (threads, now_ns, changes) = (self.threads(), self.now(), self.changes.load(SeqCst));
        let has_signal = |thread: &Thread| thread.is_blocked() && thread.may_have_signal.load(SeqCst);
        let can_run = |thread: &Thread| match thread.state() {
            State::Ready => true,
            State::Waiting | State::Polling if thread.due_ns() <= now_ns || has_signal(thread) => true,
            State::Polling => thread.seen_changes.swap(changes, SeqCst) != changes && may_be_ready(thread),
            _ => false,
        };
        // The kernel gives a signal to the main thread if it can, and Python relies on that.
        threads.iter().position(|thread| has_signal(thread) && thread.is_main()).or_else(|| {
            let first = self.last_to_run.load(SeqCst) + 1;
            (first..first + threads.len()).map(|at| at % threads.len()).find(|at| can_run(&threads[*at]))
        })
    }

    /// Notes that the current thread has done something, which may be what others wait for.
    pub fn note_progress(&self) {
        self.last_to_run.store(self.current.load(SeqCst), SeqCst);
        self.changes.fetch_add(1, SeqCst);
    }

    pub fn give_turn(&self, index: usize) {
        let thread = &self.threads[index];
        thread.set_state(State::Scheduling);
        self.current.store(index, SeqCst);
        thread.turn.set();
    }

    pub fn has_unscheduled(&self) -> bool {
        self.threads().iter().any(|thread| thread.state() == State::Unscheduled)
    }

    /// Returns the earliest time at which a blocked thread must run again.
    pub fn next_due_ns(&self) -> u64 {
        self.threads().iter().filter(|thread| thread.is_blocked()).map(Thread::due_ns).min().unwrap_or(NEVER)
    }

    /// Moves the clock to the next thread's deadline, unless Bulwark is due first. Returns whether it did.
    pub fn jump(&self) -> bool {
        let due_ns = self.next_due_ns();
        let is_first = due_ns < self.host_due_ns.load(SeqCst);
        if is_first {
            self.now_ns.fetch_max(due_ns, SeqCst);
            self.spins.store(0, SeqCst);
            self.jumps.fetch_add(1, SeqCst);
        }
        is_first
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes a clock whose threads are in these states, with these deadlines.
    #[expect(unsafe_code, reason = "all zeros is a valid clock")]
    fn clock(threads: &[(State, u64)]) -> Box<Clock> {
        let clock: Box<Clock> = unsafe { Box::new_zeroed().assume_init() };
        for (tid, (state, deadline_ns)) in (1..).zip(threads) {
            let thread = clock.add_thread(1, tid).unwrap();
            thread.deadline_ns.store(*deadline_ns, SeqCst);
            thread.set_state(*state);
        }
        clock
    }

    #[test]
    fn threads_take_turns_in_a_ring() {
        let clock = clock(&[(State::Ready, 0), (State::Waiting, NEVER), (State::Ready, 0)]);
        assert_eq!(clock.next_thread(|_| true), Some(2));
        clock.current.store(2, SeqCst);
        assert_eq!(clock.next_thread(|_| true), Some(2));
        clock.note_progress();
        assert_eq!(clock.next_thread(|_| true), Some(0));
    }

    #[test]
    fn a_polling_thread_runs_once_for_each_change() {
        let clock = clock(&[(State::Polling, NEVER)]);
        assert_eq!(clock.next_thread(|_| true), None);
        clock.changes.fetch_add(1, SeqCst);
        assert_eq!([clock.next_thread(|_| true), clock.next_thread(|_| true)], [Some(0), None]);
    }

    #[test]
    fn time_jumps_to_a_deadline_only_before_the_host_is_due() {
        let clock = clock(&[(State::Waiting, 90), (State::Polling, 70), (State::Parked, 10)]);
        clock.host_due_ns.store(70, SeqCst);
        assert!(!clock.jump() && clock.now() == 0);
        clock.host_due_ns.store(71, SeqCst);
        assert!(clock.jump() && clock.now() == 70);
        assert_eq!(clock.next_thread(|_| false), Some(1));
    }

    #[test]
    fn the_main_thread_is_the_first_to_see_a_signal() {
        let clock = clock(&[(State::Waiting, NEVER), (State::Waiting, NEVER)]);
        clock.announce_signal();
        assert_eq!(clock.next_thread(|_| true), Some(0));
    }

    #[test]
    fn a_templates_threads_outlive_a_trial() {
        let clock = clock(&[(State::Parked, 0), (State::Running, 0)]);
        clock.remove_threads();
        assert_eq!(Vec::from_iter(clock.threads().iter().map(Thread::state)), [State::Parked, State::Free]);
    }
}
