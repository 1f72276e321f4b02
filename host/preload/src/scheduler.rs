//! Passes the turn between threads, and waits in virtual time.

use std::ffi::c_int;
use std::sync::atomic::Ordering::SeqCst;

use bulwark_clock::{Clock, State, Thread};

use crate::attach::{self, IS_DIRECT, THREAD};
use crate::errno::keeping_errno;

/// A busy loop lets the other threads and Bulwark run after this many of its calls.
const SPINS_PER_TURN: u64 = 1_000;
/// After this many, a loop can only be waiting for time to pass, so time passes faster.
const LONG_SPIN: u64 = 1_000_000;

/// The calling thread, which has the turn.
#[derive(Clone, Copy)]
pub struct Me {
    pub clock: &'static Clock,
    pub thread: &'static Thread,
}

/// What can end a wait before its deadline.
#[derive(Clone, Copy)]
pub enum WaitFor<'a> {
    /// A call of [`Me::wake`] with this address.
    Address(usize),
    /// One of these descriptors is ready.
    Descriptors(&'a [libc::pollfd]),
    /// Anything that another party does.
    AnyChange,
}

/// Which signal handlers make a call fail with `EINTR`.
#[derive(Clone, Copy, PartialEq)]
pub enum Interruptible {
    Never,
    UnlessRestarted,
    Always,
}

/// Tests descriptors without waiting, and returns what `poll` does.
pub unsafe fn poll_now(descriptors: *const libc::pollfd, count: usize) -> c_int {
    let mut zero = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    libc::syscall(libc::SYS_ppoll, descriptors, count, &raw mut zero, 0usize, 0usize) as c_int
}

/// Blocks every signal, and returns the mask from before.
pub unsafe fn block_signals() -> libc::sigset_t {
    let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
    libc::sigfillset(&mut all);
    libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
    before
}

pub unsafe fn set_signal_mask(mask: &libc::sigset_t) {
    libc::pthread_sigmask(libc::SIG_SETMASK, mask, std::ptr::null_mut());
}

/// Whether a pending signal has a handler that interrupts the call, once `mask` is in force again.
unsafe fn has_interrupting_signal(mask: &libc::sigset_t, interruptible: Interruptible) -> bool {
    let (mut pending, mut action) = (std::mem::zeroed(), std::mem::zeroed::<libc::sigaction>());
    libc::sigpending(&mut pending);
    (1..=libc::SIGRTMAX()).any(|signal| {
        libc::sigismember(&pending, signal) == 1
            && libc::sigismember(mask, signal) == 0
            && libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction > libc::SIG_IGN
            && (interruptible == Interruptible::Always || action.sa_flags & libc::SA_RESTART == 0)
    })
}

impl Me {
    /// Returns the calling thread once it has the turn, or `None` if its call must go straight to libc.
    pub fn enter() -> Option<Self> {
        let clock = attach::clock().filter(|_| !IS_DIRECT.get())?;
        clock.calls.fetch_add(1, SeqCst);
        let thread = THREAD.get().or_else(|| {
            // This thread is older than the library, or glibc made it.
            let thread = unsafe { clock.add_thread(libc::getpid(), libc::gettid()) }?;
            thread.set_state(State::Unscheduled);
            THREAD.set(Some(thread));
            Some(thread)
        })?;
        let me = Self { clock, thread };
        if thread.state() != State::Running {
            me.exclusively(|| {});
        }
        Some(me)
    }

    /// Runs the library's own `work`, during which Bulwark does not take the turn from this thread.
    pub fn exclusively<T>(self, work: impl FnOnce() -> T) -> T {
        IS_DIRECT.set(true);
        if !self.thread.change_state(State::Running, State::Scheduling) {
            self.thread.change_state(State::Unscheduled, State::Ready);
            keeping_errno(|| self.wait_for_turn());
        }
        let result = work();
        // A fork changes which thread this is.
        if let Some(thread) = THREAD.get() {
            thread.set_state(State::Running);
            IS_DIRECT.set(false);
        }
        result
    }

    pub fn wait_for_turn(self) {
        while !self.thread.turn.wait(None) {}
        // A thread's stack and heap are freed after it has passed the turn. Addresses repeat only if that is over.
        let (pid, tid) = (self.clock.exiting_pid.load(SeqCst), self.clock.exiting_tid.swap(0, SeqCst));
        while tid != 0 && unsafe { libc::syscall(libc::SYS_tgkill, pid, tid, 0) } == 0 {
            unsafe { libc::sched_yield() };
        }
    }

    /// Gives the turn to the next thread that can run, moving the clock if it may, and otherwise to Bulwark.
    pub fn pass_turn(self) {
        let (clock, pid) = (self.clock, self.thread.pid.load(SeqCst));
        let may_be_ready = |other: &Thread| match other.descriptors.load(SeqCst) {
            address if address != 0 && other.pid.load(SeqCst) == pid => unsafe {
                poll_now(address as _, other.descriptor_count.load(SeqCst)) != 0
            },
            _ => true,
        };
        loop {
            // This is read first, since such a thread may become ready at any moment.
            let has_unscheduled = clock.has_unscheduled();
            if let Some(index) = clock.next_thread(may_be_ready) {
                return clock.give_turn(index);
            }
            if clock.needs_host.load(SeqCst) || has_unscheduled || !clock.jump() {
                return clock.host_turn.set();
            }
        }
    }

    /// Lets others run until this thread gets the turn again. Returns whether a signal interrupts its call.
    /// Signals are blocked meanwhile, so that a handler runs only when its thread has the turn.
    fn suspend(self, interruptible: Interruptible, pass: impl FnOnce()) -> bool {
        keeping_errno(|| unsafe {
            let mask = block_signals();
            let is_interrupted = self.exclusively(|| {
                pass();
                self.wait_for_turn();
                let may_have_signal =
                    self.thread.may_have_signal.swap(false, SeqCst) | self.raise_due_alarm();
                if may_have_signal {
                    // A handler may do anything.
                    self.clock.changes.fetch_add(1, SeqCst);
                }
                may_have_signal
                    && interruptible != Interruptible::Never
                    && has_interrupting_signal(&mask, interruptible)
            });
            set_signal_mask(&mask);
            is_interrupted
        })
    }

    unsafe fn raise_due_alarm(self) -> bool {
        let (alarm_ns, now_ns) = (self.thread.alarm_ns.load(SeqCst), self.clock.now());
        let is_due = alarm_ns != 0 && alarm_ns <= now_ns;
        if is_due {
            let interval_ns = self.thread.alarm_interval_ns.load(SeqCst);
            self.thread.alarm_ns.store(if interval_ns == 0 { 0 } else { now_ns + interval_ns }, SeqCst);
            libc::kill(libc::getpid(), libc::SIGALRM);
        }
        is_due
    }

    /// Lets every other thread that can run do so.
    pub fn yield_turn(self) {
        self.suspend(Interruptible::Never, || {
            self.clock.note_progress();
            self.thread.set_state(State::Ready);
            self.pass_turn();
        });
    }

    /// Counts a call that a busy loop would make. Each takes a little time, so that such a loop ends.
    pub fn spin(self) {
        let spins = self.clock.spins.fetch_add(1, SeqCst) + 1;
        let cost_ns = match spins {
            ..SPINS_PER_TURN => 1,
            SPINS_PER_TURN..LONG_SPIN => 1_000,
            LONG_SPIN.. => 100_000,
        };
        self.clock.now_ns.fetch_add(cost_ns, SeqCst);
        if spins.is_multiple_of(SPINS_PER_TURN) {
            self.suspend(Interruptible::Never, || {
                self.needs_host();
                self.clock.note_progress();
                self.thread.set_state(State::Ready);
                self.clock.host_turn.set();
            });
        }
    }

    /// Notes that this thread did something that Bulwark may have to answer, so time must not move yet.
    pub fn needs_host(self) {
        self.clock.needs_host.store(true, SeqCst);
    }

    /// Calls `attempt` until it gives a result. The error is `ETIMEDOUT` or `EINTR`.
    pub fn wait<T>(
        self,
        what: WaitFor,
        deadline_ns: u64,
        interruptible: Interruptible,
        mut attempt: impl FnMut() -> Option<T>,
    ) -> Result<T, c_int> {
        let mut is_first = true;
        loop {
            if let Some(result) = attempt() {
                return Ok(result);
            }
            if deadline_ns <= self.clock.now() {
                self.spin();
                return Err(libc::ETIMEDOUT);
            }
            if self.suspend(interruptible, || self.block(what, deadline_ns, is_first)) {
                return attempt().ok_or(libc::EINTR);
            }
            is_first = false;
        }
    }

    /// Records what this thread waits for, and passes the turn. A failed second attempt has changed nothing.
    fn block(self, what: WaitFor, deadline_ns: u64, has_run: bool) {
        let Self { clock, thread } = self;
        let (address, descriptors, state) = match what {
            WaitFor::Address(address) => (address, None, State::Waiting),
            WaitFor::Descriptors(descriptors) => (0, Some(descriptors), State::Polling),
            WaitFor::AnyChange => (0, None, State::Polling),
        };
        thread.address.store(address, SeqCst);
        thread.descriptors.store(descriptors.map_or(0, |all| all.as_ptr() as usize), SeqCst);
        thread.descriptor_count.store(descriptors.map_or(0, <[_]>::len), SeqCst);
        thread.deadline_ns.store(deadline_ns, SeqCst);
        if has_run {
            clock.note_progress();
        }
        thread.seen_changes.store(clock.changes.load(SeqCst), SeqCst);
        thread.set_state(state);
        self.pass_turn();
    }

    /// Waits until another thread of this process calls [`Self::wake`] with the address.
    pub fn wait_for_wake(
        self,
        address: usize,
        deadline_ns: u64,
        signals: Interruptible,
    ) -> Result<(), c_int> {
        self.thread.address.store(address, SeqCst);
        let is_woken = || (self.thread.address.load(SeqCst) == 0).then_some(());
        self.wait(WaitFor::Address(address), deadline_ns, signals, is_woken)
    }

    /// Wakes up to `most` of this process's threads that wait on the address, oldest first. Returns how many.
    pub fn wake(self, address: usize, most: usize) -> usize {
        let waiting = || {
            let threads = self.clock.threads_of(self.thread.pid.load(SeqCst));
            threads
                .filter(|thread| thread.state() == State::Waiting && thread.address.load(SeqCst) == address)
        };
        let mut woken = 0;
        while woken < most
            && let Some(thread) = waiting().min_by_key(|thread| thread.seen_changes.load(SeqCst))
        {
            thread.address.store(0, SeqCst);
            thread.set_state(State::Ready);
            woken += 1;
        }
        woken
    }

    /// Lets every thread that waits on this key try again, whatever its process.
    pub fn wake_in_any_process(self, key: usize) {
        for thread in self.clock.threads().iter().filter(|thread| thread.address.load(SeqCst) == key) {
            thread.change_state(State::Waiting, State::Ready);
        }
    }
}
