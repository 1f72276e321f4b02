//! Turns one `fork` of a Python process into a server that forks for each trial.
//!
//! The loop is here and not in Python, so that every child starts from the very same heap.

use std::ffi::{CStr, c_int};
use std::sync::atomic::Ordering::SeqCst;

use bulwark_clock::{FORK_DESCRIPTORS, State, TEMPLATE_SOCKET};
use libc::pid_t;

use crate::attach::{self, THREAD};
use crate::scheduler::Me;

/// `hooks/bulwark_template.py` sets this variable just before it forks.
const REQUEST_VARIABLE: &CStr = c"BULWARK_SERVE_FORKS";

/// A control message that holds the descriptors of one request.
#[repr(C)]
struct Request {
    header: libc::cmsghdr,
    descriptors: [c_int; FORK_DESCRIPTORS],
}

pub unsafe fn is_asked_for() -> bool {
    !libc::getenv(REQUEST_VARIABLE.as_ptr()).is_null()
}

unsafe fn receive() -> Option<[c_int; FORK_DESCRIPTORS]> {
    let (mut request, mut byte) = (std::mem::zeroed::<Request>(), 0u8);
    let mut part = libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
    let mut message = std::mem::zeroed::<libc::msghdr>();
    (message.msg_iov, message.msg_iovlen) = (&mut part, 1);
    (message.msg_control, message.msg_controllen) = ((&raw mut request).cast(), size_of::<Request>());
    (libc::recvmsg(TEMPLATE_SOCKET, &mut message, 0) == 1).then_some(request.descriptors)
}

unsafe fn send_number(socket: c_int, number: i32) {
    libc::send(socket, (&raw const number).cast(), size_of_val(&number), libc::MSG_NOSIGNAL);
}

/// Forks for each request, and reports the child's id and then its exit status. Returns only in a child.
pub unsafe fn serve(fork: unsafe extern "C" fn() -> pid_t) -> pid_t {
    libc::unsetenv(REQUEST_VARIABLE.as_ptr());
    let say_ready = || send_number(TEMPLATE_SOCKET, 0);
    match Me::enter() {
        None => say_ready(),
        Some(me) => me.exclusively(|| {
            // A launcher such as `uv run` is parked too. It only waits for this process.
            me.clock.live_threads().for_each(|thread| thread.set_state(State::Parked));
            THREAD.set(None);
            say_ready();
            me.clock.needs_host.store(true, SeqCst);
            me.clock.host_turn.set();
        }),
    }
    while let Some(descriptors @ [stdin, stdout, stderr, variables, status]) = receive() {
        let pid = fork();
        if pid == 0 {
            for (from, to) in [(stdin, 0), (stdout, 1), (stderr, 2), (variables, TEMPLATE_SOCKET)] {
                libc::dup2(from, to);
            }
            descriptors.into_iter().for_each(|descriptor| _ = libc::close(descriptor));
            libc::setpgid(0, 0);
            if let Some(clock) = attach::clock() {
                attach::join(clock);
                Me::enter();
            }
            return 0;
        }
        [stdin, stdout, stderr, variables].into_iter().for_each(|descriptor| _ = libc::close(descriptor));
        send_number(TEMPLATE_SOCKET, pid);
        let mut code = 0;
        if pid > 0 && libc::waitpid(pid, &mut code, 0) == pid {
            send_number(status, code);
        }
        libc::close(status);
    }
    libc::_exit(0)
}
