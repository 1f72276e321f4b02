//! Joins a process to its trial's clock, at the first call that needs the clock or when the library is loaded.

use std::ffi::{CStr, CString, c_char};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use bulwark_clock::{CLOCK_VARIABLE, Clock, State};

use crate::intercept::keeping_errno;
use crate::scheduler::{IS_DIRECT, Me, THREAD};

unsafe extern "C" {
    pub static environ: *const *const c_char;
}

static CLOCK: OnceLock<&Clock> = OnceLock::new();

/// What a child's environment needs: the path of this library, and the entry that names the clock.
pub static INHERITED: OnceLock<(CString, CString)> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: unsafe extern "C" fn() = on_load;

unsafe extern "C" fn on_load() {
    if clock().is_some() {
        let (mut library, path) = (std::mem::zeroed(), CStr::from_ptr(libc::getenv(CLOCK_VARIABLE.as_ptr())));
        libc::dladdr(on_load as _, &mut library);
        let entry = CString::from_vec_unchecked([CLOCK_VARIABLE.to_bytes(), b"=", path.to_bytes()].concat());
        let _ = INHERITED.set((CStr::from_ptr(library.dli_fname).into(), entry));
    }
}

/// Returns the trial's clock, if there is one. Other libraries may read it before this one is initialised.
pub fn clock() -> Option<&'static Clock> {
    static HAS_LOOKED: AtomicBool = AtomicBool::new(false);
    CLOCK.get().copied().or_else(|| unsafe {
        if environ.is_null() || HAS_LOOKED.swap(true, SeqCst) {
            return None;
        }
        let clock = keeping_errno(|| map_clock(libc::getenv(CLOCK_VARIABLE.as_ptr())))?;
        IS_DIRECT.set(true);
        let _ = CLOCK.set(clock);
        keeping_errno(|| join(clock));
        Some(clock)
    })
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
