//! The real network. A native agent runs as a child process, and reaches its trial's layers and
//! backend through loopback listeners, or the real services when it is being recorded or shielded.

mod bubblewrap;
mod command;
#[cfg(unix)]
mod descriptors;
#[cfg(unix)]
mod isolation;
pub mod kit;
pub mod launch;
mod mcp;
mod mounts;
mod native;
mod orders;
#[cfg_attr(not(unix), path = "no_process.rs")]
mod process;
mod record;
mod server;
mod stage;
#[cfg(unix)]
mod supervisor;

pub use bubblewrap::{Bubblewrap, ModelCode};
pub use launch::{Launch, Reach};
pub use mcp::wrap_mcp_server;
pub use mounts::{MOUNTED_COMMAND, Mounts, run_mounted};
pub use native::NativeAgent;
pub use orders::SUPERVISE_COMMAND;
pub use process::check_isolation;
#[cfg(not(unix))]
pub use process::supervise;
pub use record::record;
#[cfg(unix)]
pub use supervisor::supervise;
