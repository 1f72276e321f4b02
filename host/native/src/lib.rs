//! Ordinary programs as agents. Each runs in a sandbox, on its trial's clock if it can, and reaches its trial
//! through loopback listeners, or the real services when it is being recorded or shielded.
//!
//! # A native trial
//!
//! Each job has one `instance`, which holds a sandbox, its listeners, a clock and perhaps a template. It
//! serves one trial after another, but no process or file of a trial is used again. A recording and a trial
//! differ only in their `AgentSession`. This crate's build script builds `preload` into the program.
//!
//! The runs of a command are told apart by the listeners that their calls reach. A server's calls name their
//! run in a header, which `hooks/bulwark_runs.py` and `hooks/runs.cjs` carry along, in trials and behind
//! shield alike.
//!
//! # Calibration
//!
//! `calibrate` runs clean trials on one seed to choose the clock and the way to start, and the runner stores
//! the result in `Target::native`. The runner then runs a sample of trials twice, to check that they repeat.
//!
//! # The template
//!
//! In the first of those clean trials, `hooks/bulwark_template.py` notes what the agent imports. A template
//! runs the same command, imports the libraries while Python starts, and stops before any of the user's code.
//! `hooks/bulwark_caches.py` also fills the caches that SDKs keep for types. Each trial is a fork of the
//! template. Address randomisation is off, since Python orders some sets by address.

mod agent;
mod calibrate;
mod chat;
mod command;
mod environment;
mod exit;
mod instance;
mod launch;
mod mcp;
mod mcp_call;
mod mcp_shielded;
mod record;
mod relay;
mod server;
mod server_worker;
mod session;
mod support_files;
#[cfg(test)]
mod tests;
mod tool_link;
mod virtual_time;

pub use agent::NativeAgent;
pub use calibrate::{calibrate, calibrate_like};
pub use environment::{NetworkAccess, fill_port, listener_services};
pub use launch::{Launcher, ModelCodePolicy};
pub use mcp::wrap_mcp_server;
pub use record::record;
pub use tool_link::{SHIELD_HOST, ToolMessage, ToolStep, json_post};
