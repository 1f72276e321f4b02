//! Joins a process to its trial's clock.

use std::cell::Cell;
use std::ffi::c_char;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use bulwark_clock::{CLOCK_VARIABLE, Clock, State, Thread};

use crate::errno::keeping_errno;

unsafe extern "C" {
    pub static environ: *const *const c_char;
}

static CLOCK: OnceLock<&Clock> = OnceLock::new();

thread_local! {
    pub static THREAD: Cell<Option<&'static Thread>> = const { Cell::new(None) };
    /// Whether calls go straight to libc, because they are the library's own or the thread has left the trial.
    pub static IS_DIRECT: Cell<bool> = const { Cell::new(false) };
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

/// Takes over the entry that was made for this process, if there is one.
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
}
