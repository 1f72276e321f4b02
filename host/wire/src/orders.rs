//! What Bulwark and a supervisor say to each other.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

/// The hidden subcommand that must call [`supervise`](crate::supervise).
pub const SUPERVISE_COMMAND: &str = "__supervise";

/// The first message. The answer is the door and then each listener, or no descriptor and the reason.
#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub isolate: bool,
    pub listeners: usize,
}

#[derive(Serialize, Deserialize)]
pub struct Order {
    pub command: Vec<String>,
    pub environment: Vec<(OsString, OsString)>,
    pub task: String,
}

#[derive(Serialize, Deserialize)]
pub enum Report {
    Exited(i32),
    Signalled(i32),
    CannotStart(String),
}
