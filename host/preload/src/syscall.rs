//! The calls that programs make through `syscall`: futexes, random bytes, the clock and io_uring.

use std::ffi::{c_int, c_long};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use libc::timespec;

use crate::errno::fail;
use crate::scheduler::{Interruptible, Me};
use crate::time::nanos;

impl Me {
    /// Carries out a futex's wait or wake. Returns `None` for what the kernel must do.
    unsafe fn futex(
        self,
        address: usize,
        operation: c_int,
        value: u32,
        time: *const timespec,
    ) -> Option<c_long> {
        let id = if operation & libc::FUTEX_CLOCK_REALTIME == 0 {
            libc::CLOCK_MONOTONIC
        } else {
            libc::CLOCK_REALTIME
        };
        let deadline_ns = match operation & libc::FUTEX_CMD_MASK {
            libc::FUTEX_WAIT => self.deadline_after(time.as_ref().map(nanos)),
            libc::FUTEX_WAIT_BITSET => self.deadline_at(id, time.as_ref()),
            libc::FUTEX_WAKE | libc::FUTEX_WAKE_BITSET => {
                return Some(self.wake(address, value as usize) as c_long).filter(|woken| *woken > 0);
            }
            _ => return None,
        };
        if AtomicU32::from_ptr(address as _).load(SeqCst) != value {
            return Some(fail(libc::EAGAIN));
        }
        Some(
            self.wait_for_wake(address, deadline_ns, Interruptible::UnlessRestarted)
                .map_or_else(fail, |()| 0),
        )
    }
}

/// The real function is variadic. On both supported processors that passes integers as a fixed list does.
#[unsafe(no_mangle)]
unsafe extern "C" fn syscall(
    number: c_long,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> c_long {
    let simulated = match number {
        libc::SYS_futex => Me::enter().and_then(|me| me.futex(a, b as c_int, c as u32, d as _)),
        libc::SYS_getrandom => Me::enter().map(|me| me.fill_random(a as _, b) as c_long),
        libc::SYS_clock_gettime => Me::enter().map(|_| libc::clock_gettime(a as _, b as _).into()),
        // Its work would finish while the clock jumps. Programs that can use it fall back to threads.
        libc::SYS_io_uring_setup => Me::enter().map(|_| fail(libc::ENOSYS)),
        _ => None,
    };
    let real = real!(syscall(c_long, usize, usize, usize, usize, usize, usize) -> c_long);
    simulated.unwrap_or_else(|| real(number, a, b, c, d, e, f))
}
