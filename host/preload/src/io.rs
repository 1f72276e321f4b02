//! Reads, writes and connections that could block.

use std::ffi::{c_int, c_short, c_void};

use libc::{POLLIN, POLLOUT, iovec, msghdr, pollfd, sockaddr, socklen_t, timeval};

use crate::errno::{errno, fail, keeping_errno};
use crate::scheduler::{Interruptible, Me, WaitFor, poll_now};
use crate::time::timeval_nanos;

const RANDOM_DEVICES: [libc::dev_t; 2] = [libc::makedev(1, 8), libc::makedev(1, 9)];

unsafe fn status(fd: c_int) -> libc::stat {
    let mut status = std::mem::zeroed();
    keeping_errno(|| libc::fstat(fd, &mut status));
    status
}

unsafe fn would_block(fd: c_int, flags: c_int) -> bool {
    flags & libc::MSG_DONTWAIT == 0 && libc::fcntl(fd, libc::F_GETFL) & libc::O_NONBLOCK == 0
}

/// Returns the socket's own timeout for this direction, if it has one.
unsafe fn socket_timeout_ns(fd: c_int, events: c_short) -> Option<u64> {
    let option = if events == POLLIN { libc::SO_RCVTIMEO } else { libc::SO_SNDTIMEO };
    let (mut time, mut size) = (timeval { tv_sec: 0, tv_usec: 0 }, size_of::<timeval>() as socklen_t);
    keeping_errno(|| libc::getsockopt(fd, libc::SOL_SOCKET, option, (&raw mut time).cast(), &mut size));
    Some(timeval_nanos(&time)).filter(|ns| *ns > 0)
}

/// Makes TCP deliver each byte within the call that sends it. Nagle's algorithm and pacing use real timers.
unsafe fn send_at_once(fd: c_int) {
    let on: c_int = 1;
    keeping_errno(|| {
        libc::setsockopt(
            fd,
            libc::IPPROTO_TCP,
            libc::TCP_NODELAY,
            (&raw const on).cast(),
            size_of_val(&on) as _,
        );
        libc::setsockopt(fd, libc::IPPROTO_TCP, libc::TCP_CONGESTION, c"reno".as_ptr().cast(), 4);
    });
}

impl Me {
    /// Makes a call once the descriptor is ready for it, or at once if the call does not block.
    unsafe fn when_ready<T: From<i8>>(
        self,
        fd: c_int,
        events: c_short,
        flags: c_int,
        call: impl FnOnce() -> T,
    ) -> T {
        let mut wanted = [pollfd { fd, events, revents: 0 }];
        let wanted = wanted.as_mut_ptr();
        let is_ready = || (poll_now(wanted, 1) != 0).then_some(());
        if is_ready().is_none() {
            if would_block(fd, flags) {
                let deadline_ns = self.deadline_after(socket_timeout_ns(fd, events));
                let what = WaitFor::Descriptors(std::slice::from_raw_parts(wanted, 1));
                if let Err(error) = self.wait(what, deadline_ns, Interruptible::UnlessRestarted, is_ready) {
                    return fail(if error == libc::ETIMEDOUT { libc::EAGAIN } else { error });
                }
            } else {
                self.spin();
            }
        }
        // Even a read counts, since it makes room for Bulwark to write more.
        self.needs_host();
        call()
    }

    unsafe fn read(self, fd: c_int, buffer: *mut c_void, length: usize) -> isize {
        let call = || real!(read(c_int, *mut c_void, usize) -> isize)(fd, buffer, length);
        let status = status(fd);
        match status.st_mode & libc::S_IFMT {
            libc::S_IFCHR if RANDOM_DEVICES.contains(&status.st_rdev) => self.fill_random(buffer, length),
            kind if kind == libc::S_IFREG || length == 0 => call(),
            _ => self.when_ready(fd, POLLIN, 0, call),
        }
    }

    /// Writes all `length` bytes in parts, as a blocking call does. `write_from` must not block when ready.
    unsafe fn write_all(self, fd: c_int, length: usize, write_from: impl Fn(usize) -> isize) -> isize {
        let mut written = 0;
        loop {
            match self.when_ready(fd, POLLOUT, 0, || write_from(written)) {
                ..0 if errno() == libc::EAGAIN && socket_timeout_ns(fd, POLLOUT).is_none() => self.spin(),
                ..0 if written == 0 => return -1,
                ..0 => return written as isize,
                count => written += count as usize,
            }
            if written >= length {
                return written as isize;
            }
        }
    }

    unsafe fn send(self, fd: c_int, bytes: *const c_void, length: usize, flags: c_int) -> isize {
        let real = real!(send(c_int, *const c_void, usize, c_int) -> isize);
        let send_from = |start| real(fd, bytes.add(start), length - start, flags | libc::MSG_DONTWAIT);
        if would_block(fd, flags) {
            self.write_all(fd, length, send_from)
        } else {
            self.when_ready(fd, POLLOUT, flags, || send_from(0))
        }
    }
}

intercept! {
    fn read(fd: c_int, buffer: *mut c_void, length: usize) -> isize = |me, _| me.read(fd, buffer, length);

    fn __read_chk(fd: c_int, buffer: *mut c_void, length: usize, size: usize) -> isize =
        |me, _| me.read(fd, buffer, length);

    fn readv(fd: c_int, parts: *const iovec, count: c_int) -> isize =
        |me, real| me.when_ready(fd, POLLIN, 0, || real(fd, parts, count));

    fn recv(fd: c_int, buffer: *mut c_void, length: usize, flags: c_int) -> isize =
        |me, real| me.when_ready(fd, POLLIN, flags, || real(fd, buffer, length, flags));

    fn __recv_chk(fd: c_int, buffer: *mut c_void, length: usize, size: usize, flags: c_int) -> isize =
        |me, real| me.when_ready(fd, POLLIN, flags, || real(fd, buffer, length, size, flags));

    fn recvfrom(fd: c_int, buffer: *mut c_void, length: usize, flags: c_int, from: *mut sockaddr, size: *mut socklen_t)
        -> isize = |me, real| me.when_ready(fd, POLLIN, flags, || real(fd, buffer, length, flags, from, size));

    fn recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize =
        |me, real| me.when_ready(fd, POLLIN, flags, || real(fd, message, flags));

    fn write(fd: c_int, bytes: *const c_void, length: usize) -> isize = |me, real| {
        match status(fd).st_mode & libc::S_IFMT {
            libc::S_IFREG => {
                let written = real(fd, bytes, length);
                keeping_errno(|| me.date_file(fd));
                written
            }
            libc::S_IFSOCK => me.send(fd, bytes, length, 0),
            // A pipe that is ready has room for this much, and no more is certain.
            libc::S_IFIFO if would_block(fd, 0) => {
                me.write_all(fd, length, |start| real(fd, bytes.add(start), libc::PIPE_BUF.min(length - start)))
            }
            _ => me.when_ready(fd, POLLOUT, 0, || real(fd, bytes, length)),
        }
    };

    fn writev(fd: c_int, parts: *const iovec, count: c_int) -> isize =
        |me, real| me.when_ready(fd, POLLOUT, 0, || real(fd, parts, count));

    fn send(fd: c_int, bytes: *const c_void, length: usize, flags: c_int) -> isize =
        |me, _| me.send(fd, bytes, length, flags);

    fn sendto(fd: c_int, bytes: *const c_void, length: usize, flags: c_int, to: *const sockaddr, size: socklen_t)
        -> isize = |me, real| me.when_ready(fd, POLLOUT, flags, || real(fd, bytes, length, flags, to, size));

    fn sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize =
        |me, real| me.when_ready(fd, POLLOUT, flags, || real(fd, message, flags));

    fn accept(fd: c_int, from: *mut sockaddr, size: *mut socklen_t) -> c_int =
        |me, real| me.when_ready(fd, POLLIN, 0, || real(fd, from, size));

    fn accept4(fd: c_int, from: *mut sockaddr, size: *mut socklen_t, flags: c_int) -> c_int =
        |me, real| me.when_ready(fd, POLLIN, 0, || real(fd, from, size, flags));

    /// Under Landlock the supervisor carries out this call and `bind`. The thread keeps its turn meanwhile.
    fn connect(fd: c_int, to: *const sockaddr, size: socklen_t) -> c_int = |me, real| {
        send_at_once(fd);
        me.needs_host();
        me.exclusively(|| real(fd, to, size))
    };

    /// The sockets that a listener accepts inherit its options.
    fn bind(fd: c_int, at: *const sockaddr, size: socklen_t) -> c_int = |me, real| {
        send_at_once(fd);
        me.exclusively(|| real(fd, at, size))
    };

    fn shutdown(fd: c_int, how: c_int) -> c_int = |me, real| {
        me.needs_host();
        real(fd, how)
    };

    fn close(fd: c_int) -> c_int = |me, real| {
        me.needs_host();
        keeping_errno(|| me.date_file(fd));
        real(fd)
    };
}
