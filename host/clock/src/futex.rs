//! A flag in shared memory that one party sets and another waits for.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

#[derive(Default)]
#[repr(transparent)]
pub struct Signal(AtomicU32);

impl Signal {
    pub fn set(&self) {
        self.0.store(1, SeqCst);
        futex(&self.0, None, true);
    }

    /// Clears the flag, and returns whether it was set.
    pub fn take(&self) -> bool {
        self.0.swap(0, SeqCst) == 1
    }

    /// Waits for the flag, and clears it. It may return `false` before the limit, which is in real time.
    pub fn wait(&self, limit: Option<Duration>) -> bool {
        self.take() || {
            futex(&self.0, limit, false);
            self.take()
        }
    }
}

#[cfg(target_os = "linux")]
#[expect(unsafe_code, reason = "the standard library has no futex that works between processes")]
fn futex(word: &AtomicU32, limit: Option<Duration>, wakes: bool) {
    let limit = limit
        .map(|limit| libc::timespec { tv_sec: limit.as_secs() as _, tv_nsec: limit.subsec_nanos() as _ });
    let limit = limit.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
    let operation = if wakes { libc::FUTEX_WAKE } else { libc::FUTEX_WAIT };
    // SAFETY: Both pointers are valid for the whole call.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), operation, u32::from(wakes), limit) };
}

#[cfg(not(target_os = "linux"))]
fn futex(_: &AtomicU32, _: Option<Duration>, _: bool) {
    unreachable!("only Linux has virtual time")
}
