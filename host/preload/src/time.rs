//! Clocks and sleeps.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::atomic::Ordering::SeqCst;

use bulwark_clock::{NEVER, Unsupported};
use libc::{clockid_t, itimerspec, time_t, timespec, timeval};

use crate::errno::fail;
use crate::scheduler::{Interruptible, Me};

pub const SECOND_NS: u64 = 1_000_000_000;
/// The least that a wait takes, as on Linux. It bounds how often a loop of tiny sleeps runs.
const SHORTEST_WAIT_NS: u64 = 50_000;
/// What a read of the date takes. Ids that are made from the date would otherwise collide.
const DATE_READ_NS: u64 = 1_000;

pub fn nanos(time: &timespec) -> u64 {
    (time.tv_sec.max(0) as u64).saturating_mul(SECOND_NS).saturating_add(time.tv_nsec as u64)
}

pub fn timeval_nanos(time: &timeval) -> u64 {
    nanos(&timespec { tv_sec: time.tv_sec, tv_nsec: time.tv_usec * 1_000 })
}

pub fn to_timespec(ns: u64) -> timespec {
    timespec { tv_sec: (ns / SECOND_NS) as _, tv_nsec: (ns % SECOND_NS) as _ }
}

pub fn to_timeval(ns: u64) -> timeval {
    timeval { tv_sec: (ns / SECOND_NS) as _, tv_usec: (ns % SECOND_NS / 1_000) as _ }
}

fn is_date(id: clockid_t) -> bool {
    matches!(id, libc::CLOCK_REALTIME | libc::CLOCK_REALTIME_COARSE | libc::CLOCK_TAI)
}

fn is_cpu_time(id: clockid_t) -> bool {
    id < 0 || matches!(id, libc::CLOCK_PROCESS_CPUTIME_ID | libc::CLOCK_THREAD_CPUTIME_ID)
}

impl Me {
    fn origin_ns(self, id: clockid_t) -> u64 {
        if is_date(id) { &self.clock.date_ns } else { &self.clock.uptime_ns }.load(SeqCst)
    }

    fn read_clock(self, id: clockid_t) -> u64 {
        self.spin();
        self.origin_ns(id) + self.clock.now_ns.fetch_add(if is_date(id) { DATE_READ_NS } else { 0 }, SeqCst)
    }

    /// Returns the deadline of a wait of this length. `None` waits for ever.
    pub fn deadline_after(self, wait_ns: Option<u64>) -> u64 {
        match wait_ns {
            None => NEVER,
            Some(0) => 0,
            Some(wait_ns) => self.clock.now().saturating_add(wait_ns.max(SHORTEST_WAIT_NS)),
        }
    }

    /// Returns the deadline of a wait until the clock `id` reads `time`. `None` waits for ever.
    pub fn deadline_at(self, id: clockid_t, time: Option<&timespec>) -> u64 {
        self.deadline_after(
            time.map(|time| nanos(time).saturating_sub(self.origin_ns(id) + self.clock.now())),
        )
    }

    /// Sleeps until the deadline. If a signal comes first, the error is the time that was left.
    fn sleep(self, deadline_ns: u64) -> Result<(), u64> {
        if deadline_ns <= self.clock.now() {
            self.yield_turn();
        }
        // No condition has this address, so nothing wakes the thread.
        match self.wait_for_wake(usize::MAX, deadline_ns, Interruptible::Always) {
            Err(libc::EINTR) => Err(deadline_ns.saturating_sub(self.clock.now())),
            _ => Ok(()),
        }
    }

    /// Sleeps, and returns 0 or `EINTR`. After a signal, it writes the time that was left.
    pub unsafe fn sleep_for(self, time: *const timespec, left: *mut timespec) -> c_int {
        let Err(left_ns) = self.sleep(self.deadline_after(time.as_ref().map(nanos))) else { return 0 };
        if let Some(left) = left.as_mut() {
            *left = to_timespec(left_ns);
        }
        libc::EINTR
    }

    /// Gives a file that was written just now the trial's date, so that the agent finds its age to be right.
    pub unsafe fn date_file(self, fd: c_int) {
        let (mut status, mut real_now) = (std::mem::zeroed::<libc::stat>(), to_timespec(0));
        real!(clock_gettime(clockid_t, *mut timespec) -> c_int)(libc::CLOCK_REALTIME, &mut real_now);
        // Any other time is one that the agent has set.
        let is_new = |status: &libc::stat| (0..=1).contains(&(real_now.tv_sec - status.st_mtime));
        if libc::fcntl(fd, libc::F_GETFL) & libc::O_ACCMODE != libc::O_RDONLY
            && libc::fstat(fd, &mut status) == 0
            && status.st_mode & libc::S_IFMT == libc::S_IFREG
            && is_new(&status)
        {
            libc::futimens(
                fd,
                [to_timespec(self.origin_ns(libc::CLOCK_REALTIME) + self.clock.now()); 2].as_ptr(),
            );
        }
    }

    /// Reports a timer that the kernel would count in real time, unless the call only stops it.
    unsafe fn check_kernel_timer(self, setting: *const itimerspec) {
        if setting.as_ref().is_some_and(|setting| nanos(&setting.it_value) > 0) {
            self.clock.report(Unsupported::KernelTimer);
        }
    }
}

intercept! {
    fn clock_gettime(id: clockid_t, time: *mut timespec) -> c_int = |me, real| {
        if is_cpu_time(id) {
            return real(id, time);
        }
        *time = to_timespec(me.read_clock(id));
        0
    };

    fn gettimeofday(time: *mut timeval, zone: *mut c_void) -> c_int = |me, real| {
        let result = real(time, zone);
        if let Some(time) = time.as_mut() {
            *time = to_timeval(me.read_clock(libc::CLOCK_REALTIME));
        }
        result
    };

    fn time(copy: *mut time_t) -> time_t = |me, _| {
        let seconds = to_timespec(me.read_clock(libc::CLOCK_REALTIME)).tv_sec;
        if let Some(copy) = copy.as_mut() {
            *copy = seconds;
        }
        seconds
    };

    fn clock_nanosleep(id: clockid_t, flags: c_int, time: *const timespec, left: *mut timespec) -> c_int = |me, _| {
        if flags & libc::TIMER_ABSTIME == 0 {
            return me.sleep_for(time, left);
        }
        me.sleep(me.deadline_at(id, time.as_ref())).map_or(libc::EINTR, |()| 0)
    };

    fn nanosleep(time: *const timespec, left: *mut timespec) -> c_int = |me, _| match me.sleep_for(time, left) {
        0 => 0,
        error => fail(error),
    };

    fn usleep(micros: c_uint) -> c_int = |me, _| {
        me.sleep(me.deadline_after(Some(u64::from(micros) * 1_000))).map_or_else(|_| fail(libc::EINTR), |()| 0)
    };

    fn sleep(seconds: c_uint) -> c_uint = |me, _| {
        let left_ns = me.sleep(me.deadline_after(Some(u64::from(seconds) * SECOND_NS))).err();
        left_ns.unwrap_or(0).div_ceil(SECOND_NS) as c_uint
    };

    fn sched_yield() -> c_int = |me, _| {
        let _ = me.sleep(0);
        0
    };

    fn timerfd_settime(timer: c_int, flags: c_int, new: *const itimerspec, old: *mut itimerspec) -> c_int = |me, real| {
        me.check_kernel_timer(new);
        real(timer, flags, new, old)
    };

    /// `timeout` asks for the plain kind of timer, and uses `alarm` if that is missing.
    fn timer_create(id: clockid_t, event: *mut c_void, timer: *mut c_void) -> c_int =
        |_, real| if event.is_null() && !is_cpu_time(id) { fail(libc::ENOSYS) } else { real(id, event, timer) };

    fn timer_settime(timer: *mut c_void, flags: c_int, new: *const itimerspec, old: *mut itimerspec) -> c_int =
        |me, real| {
            me.check_kernel_timer(new);
            real(timer, flags, new, old)
        };
}
