//! Child processes. Each waits for its turn, and its parent waits for it in virtual time.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::atomic::Ordering::SeqCst;

use bulwark_clock::{NEVER, State};
use libc::{id_t, idtype_t, pid_t, rusage, siginfo_t};

use crate::attach::{THREAD, environ};
use crate::errno::{errno, fail};
use crate::inherit::{Strings, with_library};
use crate::scheduler::{Interruptible, Me, WaitFor, block_signals, set_signal_mask};
use crate::template;

impl Me {
    unsafe fn fork(self, real: unsafe extern "C" fn() -> pid_t) -> pid_t {
        let Some(thread) = self.clock.add_thread(0, 0) else { return fail(libc::EAGAIN) };
        let mask = block_signals();
        let pid = self.exclusively(|| {
            let pid = real();
            if pid == 0 {
                THREAD.set(Some(thread));
                Self { thread, ..self }.wait_for_turn();
            } else {
                thread.pid.store(pid, SeqCst);
                thread.tid.store(pid, SeqCst);
                thread.set_state(if pid > 0 { State::Ready } else { State::Free });
            }
            pid
        });
        set_signal_mask(&mask);
        pid
    }

    unsafe fn exec(self, environment: Strings, exec: impl FnOnce(Strings) -> c_int) -> c_int {
        self.needs_host();
        self.thread.is_loading.store(true, SeqCst);
        let result = with_library(environment, exec);
        self.thread.is_loading.store(false, SeqCst);
        result
    }

    unsafe fn spawn(
        self,
        pid: *mut pid_t,
        environment: Strings,
        spawn: impl FnOnce(*mut pid_t, Strings) -> c_int,
    ) -> c_int {
        self.exclusively(|| {
            let mut child = 0;
            self.clock.is_spawning.store(true, SeqCst);
            let result = with_library(environment, |environment| spawn(&mut child, environment));
            if result == 0 {
                self.clock.add_process(child);
                if let Some(pid) = pid.as_mut() {
                    *pid = child;
                }
            }
            self.clock.is_spawning.store(false, SeqCst);
            result
        })
    }

    /// Waits for a child. `attempt` gives `None` while none has changed.
    fn wait_for_child(self, options: c_int, attempt: impl FnMut() -> Option<c_int>) -> c_int {
        let deadline_ns = if options & libc::WNOHANG == 0 { NEVER } else { 0 };
        let result = self.wait(WaitFor::AnyChange, deadline_ns, Interruptible::UnlessRestarted, attempt);
        result.unwrap_or_else(|error| if error == libc::EINTR { fail(error) } else { 0 })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fork() -> pid_t {
    let real = real!(fork() -> pid_t);
    if template::is_asked_for() {
        return template::serve(real);
    }
    Me::enter().map_or_else(|| real(), |me| me.fork(real))
}

/// A child that shared its parent's memory could not wait for a turn of its own.
#[unsafe(no_mangle)]
unsafe extern "C" fn vfork() -> pid_t {
    fork()
}

intercept! {
    fn execve(path: *const c_char, arguments: Strings, environment: Strings) -> c_int =
        |me, real| me.exec(environment, |environment| real(path, arguments, environment));

    fn execvpe(name: *const c_char, arguments: Strings, environment: Strings) -> c_int =
        |me, real| me.exec(environment, |environment| real(name, arguments, environment));

    fn execv(path: *const c_char, arguments: Strings) -> c_int = |_, _| execve(path, arguments, environ);

    fn execvp(name: *const c_char, arguments: Strings) -> c_int = |_, _| execvpe(name, arguments, environ);

    fn posix_spawn(
        pid: *mut pid_t, path: *const c_char, actions: *const c_void, settings: *const c_void, arguments: Strings,
        environment: Strings
    ) -> c_int = |me, real| me.spawn(pid, environment, |pid, all| real(pid, path, actions, settings, arguments, all));

    fn posix_spawnp(
        pid: *mut pid_t, name: *const c_char, actions: *const c_void, settings: *const c_void, arguments: Strings,
        environment: Strings
    ) -> c_int = |me, real| me.spawn(pid, environment, |pid, all| real(pid, name, actions, settings, arguments, all));

    /// Inside glibc this starts its shell and waits for it without a call that the library can see.
    fn system(command: *const c_char) -> c_int = |_, real| {
        if command.is_null() {
            return real(command);
        }
        let (arguments, mut pid, mut status) = ([c"sh".as_ptr(), c"-c".as_ptr(), command, null()], 0, -1);
        if posix_spawn(&mut pid, c"/bin/sh".as_ptr(), null(), null(), arguments.as_ptr(), environ) == 0 {
            while waitpid(pid, &mut status, 0) < 0 && errno() == libc::EINTR {}
        }
        status
    };

    fn wait4(pid: pid_t, status: *mut c_int, options: c_int, usage: *mut rusage) -> pid_t = |me, real| {
        me.wait_for_child(options, || Some(real(pid, status, options | libc::WNOHANG, usage)).filter(|pid| *pid != 0))
    };

    fn wait3(status: *mut c_int, options: c_int, usage: *mut rusage) -> pid_t =
        |_, _| wait4(-1, status, options, usage);

    fn waitpid(pid: pid_t, status: *mut c_int, options: c_int) -> pid_t =
        |_, _| wait4(pid, status, options, null_mut());

    fn wait(status: *mut c_int) -> pid_t = |_, _| wait4(-1, status, 0, null_mut());

    fn waitid(kind: idtype_t, id: id_t, about: *mut siginfo_t, options: c_int) -> c_int = |me, real| {
        me.wait_for_child(options, || {
            let result = real(kind, id, about, options | libc::WNOHANG);
            (result != 0 || about.as_ref().is_none_or(|about| about.si_pid() != 0)).then_some(result)
        })
    };
}
