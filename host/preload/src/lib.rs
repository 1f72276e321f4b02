//! The library that is preloaded into a native agent. It replaces the functions of glibc that read a clock,
//! give random bytes or block, so that the agent runs on the [`bulwark_clock::Clock`] of its trial.
//!
//! A call that would block is tried without blocking. If it cannot finish, the thread passes its turn on,
//! and tries again when something has changed. The code here may run inside `malloc` or a signal handler, so
//! the common paths take no lock and allocate nothing.

#![cfg(all(target_os = "linux", target_env = "gnu", any(target_arch = "x86_64", target_arch = "aarch64")))]
#![expect(unsafe_code, reason = "every function here stands in for one of libc, and has its contract")]
#![allow(unsafe_op_in_unsafe_fn)]

#[macro_use]
mod intercept;

mod attach;
mod errno;
mod files;
mod inherit;
mod io;
mod locks;
mod poll;
mod process;
mod random;
mod scheduler;
mod signals;
mod syscall;
mod template;
mod threads;
mod time;
