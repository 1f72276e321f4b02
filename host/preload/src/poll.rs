//! Waits on several descriptors: `poll`, `select` and `epoll`.

use std::ffi::{c_int, c_ulong};
use std::ptr::null;

use libc::{epoll_event, fd_set, nfds_t, pollfd, sigset_t, timespec, timeval};

use crate::errno::fail;
use crate::scheduler::{Interruptible, Me, WaitFor, poll_now, set_signal_mask};
use crate::time::{nanos, timeval_nanos, to_timeval};

fn from_millis(ms: c_int) -> Option<u64> {
    u64::try_from(ms).ok().map(|ms| ms * 1_000_000)
}

impl Me {
    /// Calls `count_ready` until it gives more than 0, with the signal mask `mask` unless that is null.
    pub unsafe fn wait_ready(
        self,
        what: WaitFor,
        wait_ns: Option<u64>,
        mask: *const sigset_t,
        mut count_ready: impl FnMut() -> c_int,
    ) -> c_int {
        let mut before = std::mem::zeroed();
        if !mask.is_null() {
            libc::pthread_sigmask(libc::SIG_SETMASK, null(), &mut before);
            // The kernel swaps the mask and waits in one step, so a signal that is already pending interrupts.
            let mut zero = timespec { tv_sec: 0, tv_nsec: 0 };
            if libc::syscall(libc::SYS_ppoll, 0usize, 0usize, &raw mut zero, mask, 8usize) < 0 {
                return -1;
            }
            set_signal_mask(&*mask);
        }
        let attempt = || Some(count_ready()).filter(|count| *count != 0);
        let result = self.wait(what, self.deadline_after(wait_ns), Interruptible::Always, attempt);
        if !mask.is_null() {
            set_signal_mask(&before);
        }
        result.unwrap_or_else(|error| if error == libc::EINTR { fail(error) } else { 0 })
    }

    unsafe fn poll(
        self,
        all: *mut pollfd,
        count: nfds_t,
        wait_ns: Option<u64>,
        mask: *const sigset_t,
    ) -> c_int {
        let descriptors = if count == 0 { &[] } else { std::slice::from_raw_parts(all, count as usize) };
        self.wait_ready(WaitFor::Descriptors(descriptors), wait_ns, mask, || poll_now(all, count as usize))
    }

    unsafe fn epoll(
        self,
        epoll: c_int,
        (events, most): (*mut epoll_event, c_int),
        wait_ns: Option<u64>,
        mask: *const sigset_t,
    ) -> c_int {
        let descriptors = [pollfd { fd: epoll, events: libc::POLLIN, revents: 0 }];
        let take = || libc::syscall(libc::SYS_epoll_pwait, epoll, events, most, 0, 0usize, 0usize) as c_int;
        self.wait_ready(WaitFor::Descriptors(&descriptors), wait_ns, mask, take)
    }

    unsafe fn select(
        self,
        count: c_int,
        sets: [*mut fd_set; 3],
        wait_ns: Option<u64>,
        mask: *const sigset_t,
    ) -> c_int {
        let words = (count.max(0) as usize).div_ceil(c_ulong::BITS as usize);
        let sets = sets.map(|set| set.cast::<c_ulong>());
        // Each attempt overwrites the sets.
        let asked =
            sets.map(
                |set| if set.is_null() { Vec::new() } else { std::slice::from_raw_parts(set, words).into() },
            );
        self.wait_ready(WaitFor::AnyChange, wait_ns, mask, || {
            let given = sets.iter().zip(&asked).filter(|(set, _)| !set.is_null());
            given.for_each(|(set, asked)| set.copy_from(asked.as_ptr(), words));
            let mut zero = timespec { tv_sec: 0, tv_nsec: 0 };
            libc::syscall(libc::SYS_pselect6, count, sets[0], sets[1], sets[2], &raw mut zero, 0usize)
                as c_int
        })
    }
}

intercept! {
    fn poll(all: *mut pollfd, count: nfds_t, ms: c_int) -> c_int = |me, _| me.poll(all, count, from_millis(ms), null());

    fn __poll_chk(all: *mut pollfd, count: nfds_t, ms: c_int, size: usize) -> c_int =
        |me, _| me.poll(all, count, from_millis(ms), null());

    fn ppoll(all: *mut pollfd, count: nfds_t, time: *const timespec, mask: *const sigset_t) -> c_int =
        |me, _| me.poll(all, count, time.as_ref().map(nanos), mask);

    fn epoll_wait(epoll: c_int, events: *mut epoll_event, most: c_int, ms: c_int) -> c_int =
        |me, _| me.epoll(epoll, (events, most), from_millis(ms), null());

    fn epoll_pwait(epoll: c_int, events: *mut epoll_event, most: c_int, ms: c_int, mask: *const sigset_t) -> c_int =
        |me, _| me.epoll(epoll, (events, most), from_millis(ms), mask);

    fn select(count: c_int, read: *mut fd_set, write: *mut fd_set, other: *mut fd_set, time: *mut timeval) -> c_int =
        |me, _| {
            let (wait_ns, start_ns) = (time.as_ref().map(timeval_nanos), me.clock.now());
            let result = me.select(count, [read, write, other], wait_ns, null());
            if let Some(wait_ns) = wait_ns {
                *time = to_timeval(wait_ns.saturating_sub(me.clock.now() - start_ns));
            }
            result
        };

    fn pselect(
        count: c_int, read: *mut fd_set, write: *mut fd_set, other: *mut fd_set, time: *const timespec,
        mask: *const sigset_t
    ) -> c_int = |me, _| me.select(count, [read, write, other], time.as_ref().map(nanos), mask);
}
