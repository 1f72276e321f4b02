//! Defines a function in place of libc's, and finds libc's own.

use std::ffi::{CStr, c_void};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

/// Finds the function that `name` would be without this library, and keeps it in `cache`.
pub unsafe fn next_function(cache: &AtomicPtr<c_void>, name: &str) -> *mut c_void {
    let mut found = cache.load(Relaxed);
    if found.is_null() {
        let symbol = CStr::from_bytes_with_nul_unchecked(name.as_bytes()).as_ptr();
        // Before glibc 2.36, `dlsym` finds an obsolete version of these.
        if cfg!(target_arch = "x86_64") && name.starts_with("pthread_cond_") && !name.contains("clock") {
            found = libc::dlvsym(libc::RTLD_NEXT, symbol, c"GLIBC_2.3.2".as_ptr());
        } else {
            found = libc::dlsym(libc::RTLD_NEXT, symbol);
        }
        cache.store(found, Relaxed);
    }
    found
}

/// Gives libc's own function of this name and type.
macro_rules! real {
    ($name:ident($($type:ty),*) -> $result:ty) => {{
        static CACHE: std::sync::atomic::AtomicPtr<std::ffi::c_void> =
            std::sync::atomic::AtomicPtr::new(std::ptr::null_mut());
        let found = $crate::intercept::next_function(&CACHE, concat!(stringify!($name), "\0"));
        std::mem::transmute::<*mut std::ffi::c_void, unsafe extern "C" fn($($type),*) -> $result>(found)
    }};
}

/// Defines functions in place of libc's. Each body is a closure of the calling thread, which has the turn,
/// and libc's own function. Outside a trial, and for the library's own calls, libc's function runs instead.
macro_rules! intercept {
    ($($(#[$doc:meta])* fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        $(#[$doc])*
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            type Real = unsafe extern "C" fn($($type),*) -> $result;
            fn run<Body>(me: $crate::scheduler::Me, real: Real, body: Body) -> $result
            where
                Body: FnOnce($crate::scheduler::Me, Real) -> $result,
            {
                body(me, real)
            }
            let real = real!($name($($type),*) -> $result);
            match $crate::scheduler::Me::enter() {
                Some(me) => run(me, real, $body),
                None => real($($argument),*),
            }
        }
    )*};
}
