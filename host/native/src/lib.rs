//! Ordinary programs as agents. Each runs as a child process, and reaches its trial through loopback
//! listeners, or the real services when it is being recorded or shielded.

mod agent;
mod bubblewrap;
mod command;
#[cfg(unix)]
mod descriptors;
mod environment;
#[cfg(target_os = "linux")]
mod isolation;
mod launch;
mod mcp;
mod mounts;
#[cfg_attr(not(unix), path = "no_process.rs")]
mod process;
mod record;
mod session;
#[cfg(unix)]
mod supervisor;
mod supervisor_messages;
mod support_files;
#[cfg(test)]
mod tests;
mod tool_link;
mod worker;

pub use agent::NativeAgent;
pub use bubblewrap::{Bubblewrap, ModelCodePolicy};
pub use environment::{NetworkAccess, listener_services};
pub use launch::Launcher;
pub use mcp::wrap_mcp_server;
pub use mounts::{MOUNTED_COMMAND, Mounts, run_mounted};
pub use process::check_isolation;
#[cfg(not(unix))]
pub use process::supervise;
pub use record::record;
#[cfg(unix)]
pub use supervisor::supervise;
pub use supervisor_messages::SUPERVISE_COMMAND;
