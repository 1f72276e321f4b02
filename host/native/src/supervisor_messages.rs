//! The messages between Bulwark and a supervisor process.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

/// The hidden subcommand that must call [`supervise`](crate::supervise).
pub const SUPERVISE_COMMAND: &str = "__supervise";

/// The first message. The reply is the socket for connect requests and then each listener, or an error.
#[derive(Serialize, Deserialize)]
pub struct SupervisorSetup {
    pub isolate: bool,
    pub listeners: usize,
}

#[derive(Serialize, Deserialize)]
pub struct SpawnRequest {
    pub command: Vec<String>,
    pub environment: Vec<(OsString, OsString)>,
    pub task: String,
}

#[derive(Serialize, Deserialize)]
pub enum ExitReport {
    Exited(i32),
    Signalled(i32),
    CannotStart(String),
}
