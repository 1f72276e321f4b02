//! The real network. A native agent runs as a child process, and reaches its trial's layers
//! and backend through loopback listeners.

mod listener;
mod native;
mod supervisor;

pub use native::{INHERITED_VARIABLES, NativeAgent};
pub use supervisor::{SUPERVISE_COMMAND, supervise};
