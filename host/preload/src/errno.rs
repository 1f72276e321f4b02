//! Reads and sets `errno`.

use std::ffi::c_int;

pub fn errno() -> c_int {
    unsafe { *libc::__errno_location() }
}

/// Sets `errno`, and returns -1.
pub fn fail<T: From<i8>>(error: c_int) -> T {
    unsafe { *libc::__errno_location() = error };
    T::from(-1)
}

/// Runs `work`, and leaves `errno` as it was.
pub fn keeping_errno<T>(work: impl FnOnce() -> T) -> T {
    let (before, result) = (errno(), work());
    fail::<i8>(before);
    result
}
