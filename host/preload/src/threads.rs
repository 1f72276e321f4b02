//! The start and the end of a thread.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;

use bulwark_clock::{NEVER, State};
use libc::{pthread_attr_t, pthread_key_t, pthread_t, sigset_t};

use crate::attach::{IS_DIRECT, THREAD};
use crate::scheduler::{Interruptible, Me, WaitFor, block_signals, set_signal_mask};

type Routine = unsafe extern "C" fn(*mut c_void) -> *mut c_void;

/// How many times glibc goes through the destructors of a thread's keys.
const DESTRUCTOR_ROUNDS: usize = 4;

static EXIT_KEY: OnceLock<pthread_key_t> = OnceLock::new();

struct Start {
    me: Me,
    routine: Routine,
    argument: *mut c_void,
    mask: sigset_t,
}

unsafe extern "C" fn run_thread(start: *mut c_void) -> *mut c_void {
    let me = (*start.cast::<Start>()).me;
    THREAD.set(Some(me.thread));
    me.thread.tid.store(libc::gettid(), SeqCst);
    me.exclusively(|| {});
    let Start { routine, argument, mask, .. } = *Box::from_raw(start.cast());
    if let Some(key) = EXIT_KEY.get() {
        libc::pthread_setspecific(*key, DESTRUCTOR_ROUNDS as _);
    }
    set_signal_mask(&mask);
    routine(argument)
}

/// Gives up the thread's entry. It puts that off to the last round, since other destructors may take locks.
unsafe extern "C" fn on_exit(rounds_left: *mut c_void) {
    let (Some(key), Some(me)) = (EXIT_KEY.get(), Me::enter()) else { return };
    if rounds_left as usize > 1 {
        libc::pthread_setspecific(*key, rounds_left.wrapping_byte_sub(1));
        return;
    }
    block_signals();
    me.exclusively(|| {
        // After a fork this may be the main thread, which stays as a zombie.
        if !me.thread.is_main() {
            me.clock.exiting_pid.store(me.thread.pid.load(SeqCst), SeqCst);
            me.clock.exiting_tid.store(me.thread.tid.load(SeqCst), SeqCst);
        }
        me.clock.note_progress();
        me.thread.set_state(State::Free);
        THREAD.set(None);
        me.pass_turn();
    });
    IS_DIRECT.set(true);
}

intercept! {
    fn pthread_create(handle: *mut pthread_t, settings: *const pthread_attr_t, routine: Routine, argument: *mut c_void)
        -> c_int = |me, real| {
            let Some(thread) = me.clock.add_thread(me.thread.pid.load(SeqCst), 0) else { return libc::EAGAIN };
            EXIT_KEY.get_or_init(|| {
                let mut key = 0;
                libc::pthread_key_create(&mut key, Some(on_exit));
                key
            });
            // The new thread starts with its signals blocked, since it does not have the turn.
            let mask = block_signals();
            let start = Box::into_raw(Box::new(Start { me: Me { thread, ..me }, routine, argument, mask }));
            let result = real(handle, settings, run_thread, start.cast());
            if result == 0 {
                thread.handle.store(*handle as usize, SeqCst);
                thread.set_state(State::Ready);
            } else {
                drop(Box::from_raw(start));
                thread.set_state(State::Free);
            }
            set_signal_mask(&mask);
            result
        };

    fn pthread_join(handle: pthread_t, result: *mut *mut c_void) -> c_int = |me, real| {
        let has_ended = || {
            let mut others = me.clock.threads_of(me.thread.pid.load(SeqCst));
            others.all(|other| other.handle.load(SeqCst) != handle as usize).then_some(())
        };
        if handle != libc::pthread_self() {
            let _ = me.wait(WaitFor::AnyChange, NEVER, Interruptible::Never, has_ended);
        }
        real(handle, result)
    };
}
