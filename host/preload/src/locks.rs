//! Mutexes, semaphores and conditions.

use std::ffi::c_int;

use bulwark_clock::NEVER;
use libc::{CLOCK_REALTIME, clockid_t, pthread_cond_t, pthread_mutex_t, pthread_rwlock_t, sem_t, timespec};

use crate::errno::{errno, fail};
use crate::scheduler::{Interruptible, Me, WaitFor};

/// A condition does not show which clock it uses. A deadline after this second, in 2001, is a date.
const EARLIEST_DATE: libc::time_t = 1_000_000_000;
/// Waiters on a semaphore are known by its place in a page, which is the same in each process that maps it.
const PAGE_OFFSET: usize = 0xfff;

fn semaphore_key(semaphore: *mut sem_t) -> usize {
    (semaphore as usize & PAGE_OFFSET) + 1
}

impl Me {
    fn lock(self, deadline_ns: u64, try_lock: impl Fn() -> c_int) -> c_int {
        let attempt = || Some(try_lock()).filter(|result| *result != libc::EBUSY);
        self.wait(WaitFor::AnyChange, deadline_ns, Interruptible::Never, attempt)
            .unwrap_or_else(|error| error)
    }

    unsafe fn lock_mutex(self, mutex: *mut pthread_mutex_t, deadline_ns: u64) -> c_int {
        self.lock(deadline_ns, || libc::pthread_mutex_trylock(mutex))
    }

    unsafe fn take_semaphore(self, semaphore: *mut sem_t, deadline_ns: u64) -> c_int {
        let attempt =
            || Some(libc::sem_trywait(semaphore)).filter(|result| *result == 0 || errno() != libc::EAGAIN);
        let what = WaitFor::Address(semaphore_key(semaphore));
        self.wait(what, deadline_ns, Interruptible::UnlessRestarted, attempt).unwrap_or_else(fail)
    }

    unsafe fn wait_for_condition(
        self,
        condition: *mut pthread_cond_t,
        mutex: *mut pthread_mutex_t,
        deadline_ns: u64,
    ) -> c_int {
        libc::pthread_mutex_unlock(mutex);
        let result = self.wait_for_wake(condition as usize, deadline_ns, Interruptible::Never);
        self.lock_mutex(mutex, NEVER);
        result.err().unwrap_or(0)
    }
}

intercept! {
    fn pthread_mutex_lock(mutex: *mut pthread_mutex_t) -> c_int = |me, _| me.lock_mutex(mutex, NEVER);

    fn pthread_mutex_timedlock(mutex: *mut pthread_mutex_t, time: *const timespec) -> c_int =
        |me, _| me.lock_mutex(mutex, me.deadline_at(CLOCK_REALTIME, time.as_ref()));

    fn pthread_mutex_clocklock(mutex: *mut pthread_mutex_t, id: clockid_t, time: *const timespec) -> c_int =
        |me, _| me.lock_mutex(mutex, me.deadline_at(id, time.as_ref()));

    fn pthread_rwlock_rdlock(lock: *mut pthread_rwlock_t) -> c_int =
        |me, _| me.lock(NEVER, || libc::pthread_rwlock_tryrdlock(lock));

    fn pthread_rwlock_wrlock(lock: *mut pthread_rwlock_t) -> c_int =
        |me, _| me.lock(NEVER, || libc::pthread_rwlock_trywrlock(lock));

    fn sem_wait(semaphore: *mut sem_t) -> c_int = |me, _| me.take_semaphore(semaphore, NEVER);

    fn sem_timedwait(semaphore: *mut sem_t, time: *const timespec) -> c_int =
        |me, _| me.take_semaphore(semaphore, me.deadline_at(CLOCK_REALTIME, time.as_ref()));

    fn sem_clockwait(semaphore: *mut sem_t, id: clockid_t, time: *const timespec) -> c_int =
        |me, _| me.take_semaphore(semaphore, me.deadline_at(id, time.as_ref()));

    fn sem_post(semaphore: *mut sem_t) -> c_int = |me, real| {
        me.wake_in_any_process(semaphore_key(semaphore));
        real(semaphore)
    };

    fn pthread_cond_wait(condition: *mut pthread_cond_t, mutex: *mut pthread_mutex_t) -> c_int =
        |me, _| me.wait_for_condition(condition, mutex, NEVER);

    fn pthread_cond_timedwait(condition: *mut pthread_cond_t, mutex: *mut pthread_mutex_t, time: *const timespec)
        -> c_int = |me, _| {
            let id = if (*time).tv_sec > EARLIEST_DATE { CLOCK_REALTIME } else { libc::CLOCK_MONOTONIC };
            me.wait_for_condition(condition, mutex, me.deadline_at(id, time.as_ref()))
        };

    fn pthread_cond_clockwait(
        condition: *mut pthread_cond_t, mutex: *mut pthread_mutex_t, id: clockid_t, time: *const timespec
    ) -> c_int = |me, _| me.wait_for_condition(condition, mutex, me.deadline_at(id, time.as_ref()));

    /// A thread that is older than the library may wait on the real condition, so that is signalled too.
    fn pthread_cond_signal(condition: *mut pthread_cond_t) -> c_int = |me, real| {
        me.wake(condition as usize, 1);
        real(condition)
    };

    fn pthread_cond_broadcast(condition: *mut pthread_cond_t) -> c_int = |me, real| {
        me.wake(condition as usize, usize::MAX);
        real(condition)
    };
}
