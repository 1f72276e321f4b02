//! Sending signals, waiting for them, and alarms.

use std::ffi::{c_int, c_uint};
use std::ptr::null;
use std::sync::atomic::Ordering::SeqCst;

use libc::{itimerval, pid_t, pthread_t, siginfo_t, sigset_t, timespec};

use crate::errno::{errno, fail, keeping_errno};
use crate::scheduler::{Interruptible, Me, WaitFor, block_signals, set_signal_mask};
use crate::time::{SECOND_NS, nanos, timeval_nanos, to_timeval};

/// How long to wait, in real time, for a process to die of `SIGKILL`.
const DEATH_WAIT_MS: c_int = 5_000;

/// Waits until a killed process is gone, so that what comes next does not race with its death.
unsafe fn wait_for_death(pid: pid_t) {
    let fd = libc::syscall(libc::SYS_pidfd_open, pid, 0) as c_int;
    if fd >= 0 {
        libc::poll(&mut libc::pollfd { fd, events: libc::POLLIN, revents: 0 }, 1, DEATH_WAIT_MS);
        libc::close(fd);
    }
}

impl Me {
    /// Sends a signal, and lets its target handle it. This thread blocks it meanwhile, so a main thread gets it.
    unsafe fn send_signal(self, signal: c_int, send: impl FnOnce() -> c_int) -> c_int {
        if signal == 0 {
            return send();
        }
        let (mask, result) = (block_signals(), self.exclusively(send));
        self.clock.announce_signal();
        if !self.thread.is_main() {
            self.yield_turn();
        }
        set_signal_mask(&mask);
        result
    }

    /// Sets the process's alarm, and returns the time that the last one had left, and its interval.
    fn set_alarm(self, wait_ns: u64, interval_ns: u64) -> (u64, u64) {
        let mut threads = self.clock.threads_of(self.thread.pid.load(SeqCst));
        let (main, now_ns) =
            (threads.find(|thread| thread.is_main()).unwrap_or(self.thread), self.clock.now());
        let before_ns = main.alarm_ns.swap(self.deadline_after(Some(wait_ns)), SeqCst);
        (before_ns.saturating_sub(now_ns), main.alarm_interval_ns.swap(interval_ns, SeqCst))
    }

    unsafe fn take_signal(self, set: *const sigset_t, about: *mut siginfo_t, wait_ns: Option<u64>) -> c_int {
        let real = real!(sigtimedwait(*const sigset_t, *mut siginfo_t, *const timespec) -> c_int);
        let zero = timespec { tv_sec: 0, tv_nsec: 0 };
        let attempt =
            || Some(real(set, about, &zero)).filter(|result| *result > 0 || errno() != libc::EAGAIN);
        let result =
            self.wait(WaitFor::AnyChange, self.deadline_after(wait_ns), Interruptible::Always, attempt);
        result.unwrap_or_else(|error| fail(if error == libc::ETIMEDOUT { libc::EAGAIN } else { error }))
    }
}

intercept! {
    fn kill(pid: pid_t, signal: c_int) -> c_int = |me, real| {
        me.send_signal(signal, || {
            let result = real(pid, signal);
            if result == 0 && signal == libc::SIGKILL {
                keeping_errno(|| wait_for_death(pid.abs()));
            }
            result
        })
    };

    fn killpg(group: pid_t, signal: c_int) -> c_int = |_, _| kill(-group, signal);

    fn pthread_kill(handle: pthread_t, signal: c_int) -> c_int =
        |me, real| me.send_signal(signal, || real(handle, signal));

    fn pause() -> c_int = |me, _| me.wait_ready(WaitFor::Descriptors(&[]), None, null(), || 0);

    fn sigsuspend(mask: *const sigset_t) -> c_int = |me, _| me.wait_ready(WaitFor::Descriptors(&[]), None, mask, || 0);

    fn sigtimedwait(set: *const sigset_t, about: *mut siginfo_t, time: *const timespec) -> c_int =
        |me, _| me.take_signal(set, about, time.as_ref().map(nanos));

    fn alarm(seconds: c_uint) -> c_uint =
        |me, _| me.set_alarm(u64::from(seconds) * SECOND_NS, 0).0.div_ceil(SECOND_NS) as c_uint;

    fn setitimer(which: c_int, new: *const itimerval, old: *mut itimerval) -> c_int = |me, real| {
        let Some(new) = new.as_ref().filter(|_| which == libc::ITIMER_REAL) else { return real(which, new, old) };
        let (left_ns, interval_ns) = me.set_alarm(timeval_nanos(&new.it_value), timeval_nanos(&new.it_interval));
        if let Some(old) = old.as_mut() {
            *old = itimerval { it_value: to_timeval(left_ns), it_interval: to_timeval(interval_ns) };
        }
        0
    };
}
