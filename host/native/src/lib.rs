//! The real network. A native agent runs as a child process, and reaches its trial's layers and
//! backend through loopback listeners, or the real services when it is being recorded or shielded.

mod agent;
mod bubblewrap;
mod command;
#[cfg(unix)]
mod descriptors;
#[cfg(unix)]
mod isolation;
pub mod launch;
mod mcp;
mod mounts;
#[cfg_attr(not(unix), path = "no_process.rs")]
mod process;
mod record;
mod session;
#[cfg(unix)]
mod supervisor;
mod supervisor_messages;
pub mod support_files;
mod worker;

pub use agent::NativeAgent;
pub use bubblewrap::{Bubblewrap, ModelCodePolicy};
pub use launch::{Launcher, NetworkAccess};
pub use mcp::wrap_mcp_server;
pub use mounts::{MOUNTED_COMMAND, Mounts, run_mounted};
pub use process::check_isolation;
#[cfg(not(unix))]
pub use process::supervise;
pub use record::record;
#[cfg(unix)]
pub use supervisor::supervise;
pub use supervisor_messages::SUPERVISE_COMMAND;
