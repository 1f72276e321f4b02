//! Passes this library and the clock on to a child, even if its parent gives it a new environment.

use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr::null;
use std::sync::OnceLock;

use bulwark_clock::CLOCK_VARIABLE;

use crate::scheduler::Me;

pub type Strings = *const *const c_char;

const PRELOAD: &[u8] = b"LD_PRELOAD=";

/// What a child's environment needs: the path of this library, and the entry that names the clock.
static INHERITED: OnceLock<(CString, CString)> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: unsafe extern "C" fn() = on_load;

unsafe extern "C" fn on_load() {
    // The program must not begin before its turn.
    if Me::enter().is_some() {
        let (mut library, path) = (std::mem::zeroed(), CStr::from_ptr(libc::getenv(CLOCK_VARIABLE.as_ptr())));
        libc::dladdr(on_load as _, &mut library);
        let entry = CString::from_vec_unchecked([CLOCK_VARIABLE.to_bytes(), b"=", path.to_bytes()].concat());
        let _ = INHERITED.set((CStr::from_ptr(library.dli_fname).into(), entry));
    }
}

/// Calls `start` with a copy of the environment that loads this library and names the clock.
pub unsafe fn with_library(environment: Strings, start: impl FnOnce(Strings) -> c_int) -> c_int {
    let Some((library, clock)) = INHERITED.get() else { return start(environment) };
    let entries =
        (0..).map_while(|index| environment.as_ref().and_then(|_| (*environment.add(index)).as_ref()));
    let (mut preloaded, mut kept) = (&[][..], Vec::new());
    for entry in entries.map(|entry| CStr::from_ptr(entry)) {
        if let Some(value) = entry.to_bytes().strip_prefix(PRELOAD) {
            preloaded = value;
        } else if !entry.to_bytes().starts_with(&clock.to_bytes()[..=CLOCK_VARIABLE.count_bytes()]) {
            kept.push(entry.as_ptr());
        }
    }
    let library = library.to_bytes();
    let others =
        preloaded.split(|byte| b": ".contains(byte)).filter(|path| !path.is_empty() && *path != library);
    let paths = Vec::from_iter([library].into_iter().chain(others)).join(&b':');
    let preload = CString::from_vec_unchecked([PRELOAD, &paths].concat());
    kept.extend([preload.as_ptr(), clock.as_ptr(), null()]);
    start(kept.as_ptr())
}
