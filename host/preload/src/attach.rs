//! Joins a process to its trial's clock, when the library is loaded.

use std::ffi::{CStr, CString, c_char};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;

use bulwark_clock::{CLOCK_VARIABLE, Clock, State};

use crate::scheduler::{CLOCK, IS_DIRECT, Me, THREAD};

/// What a child's environment needs: the path of this library, and the entry that names the clock.
pub static INHERITED: OnceLock<(CString, CString)> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: unsafe extern "C" fn() = on_load;

unsafe extern "C" fn on_load() {
    let path = libc::getenv(CLOCK_VARIABLE.as_ptr());
    let Some(clock) = map_clock(path) else { return };
    let mut library = std::mem::zeroed();
    libc::dladdr(on_load as _, &mut library);
    let entry = [CLOCK_VARIABLE.to_bytes(), b"=", CStr::from_ptr(path).to_bytes()].concat();
    let _ = INHERITED.set((CStr::from_ptr(library.dli_fname).into(), CString::from_vec_unchecked(entry)));
    IS_DIRECT.set(true);
    let _ = CLOCK.set(clock);
    join(clock);
}

unsafe fn map_clock(path: *const c_char) -> Option<&'static Clock> {
    let file = libc::open(path.as_ref()?, libc::O_RDWR | libc::O_CLOEXEC);
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let memory = libc::mmap(std::ptr::null_mut(), size_of::<Clock>(), access, libc::MAP_SHARED, file, 0);
    libc::close(file);
    (memory != libc::MAP_FAILED).then(|| &*memory.cast())
}

/// Takes over the entry that was made for this process, or makes one, and waits for the turn.
pub unsafe fn join(clock: &'static Clock) {
    let pid = libc::getpid();
    while clock.is_spawning.load(SeqCst) && clock.threads_of(pid).next().is_none() {
        libc::sched_yield();
    }
    let own = clock.threads_of(pid).find(|thread| thread.is_loading.load(SeqCst));
    // An `exec` ends the other threads of its process.
    let others = clock.threads_of(pid).filter(|thread| !thread.is_loading.load(SeqCst));
    others.for_each(|thread| thread.set_state(State::Free));
    if let Some(thread) = own {
        thread.tid.store(pid, SeqCst);
        thread.is_loading.store(false, SeqCst);
    }
    clock.is_loaded.store(true, SeqCst);
    THREAD.set(own);
    IS_DIRECT.set(false);
    Me::enter();
}
