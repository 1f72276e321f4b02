//! The virtual clock of a native trial: memory that Bulwark shares with every process of the agent.
//!
//! Only one party runs at a time: one thread of the agent, or Bulwark. That party has the *turn*. A thread
//! passes the turn on when it would block, always in the same order, so threads cannot race.
//! Time moves only when no thread can run.

mod clock;
mod futex;
mod thread;

pub use clock::{Clock, MAX_THREADS, NEVER, Unsupported};
pub use futex::Signal;
pub use thread::{State, Thread};

/// The variable that gives an agent's processes the path of the clock's file.
pub const CLOCK_VARIABLE: &std::ffi::CStr = c"BULWARK_CLOCK";
/// The descriptor on which a template process is asked to fork.
pub const TEMPLATE_SOCKET: i32 = 198;
/// How many descriptors come with that request: stdin, stdout, stderr, the variables and the exit status.
pub const FORK_DESCRIPTORS: usize = 5;
