//! Bulwark's side of a native agent's virtual clock. `host/clock` explains how threads take turns.

mod driver;
mod processes;
mod shared;
mod watch;

pub use driver::VirtualTime;
pub use watch::Stop;
