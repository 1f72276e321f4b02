//! What a sandbox is opened with, and what it runs.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::{ChildStderr, ChildStdin, ChildStdout};

use serde::{Deserialize, Serialize};

use crate::{Mounts, PrivateFolders};

/// The hidden subcommand that must call [`supervise`](crate::supervise).
pub const SUPERVISE_COMMAND: &str = "__supervise";

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Isolation {
    /// The program has its own network and processes, and an overlay over every folder.
    #[default]
    Namespaces,
    /// The program runs in a copy of its folder. Landlock refuses other writes, and seccomp other connections.
    Landlock,
    /// The program runs in a copy of its folder, and nothing holds it there.
    None,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Settings {
    pub isolation: Isolation,
    /// Whether the program may use the machine's network, and its Unix sockets.
    pub is_network_open: bool,
    /// The folder that holds the program, and the one that it runs in. All paths here are absolute.
    pub folder: PathBuf,
    pub workdir: PathBuf,
    /// Folders in which writes are real.
    pub kept: Vec<PathBuf>,
    /// Unix sockets that the program may connect to.
    pub sockets: Vec<PathBuf>,
    /// The loopback ports on which Bulwark listens. On the machine's own network, the system picks others.
    pub ports: Vec<u16>,
    pub private: PrivateFolders,
    pub mounts: Option<Mounts>,
}

impl Settings {
    /// Whether the program's ports are its own, so that no other program can hold one.
    pub fn has_own_ports(&self) -> bool {
        self.isolation != Isolation::None && !self.is_network_open
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Program {
    pub command: Vec<String>,
    pub environment: Vec<(OsString, OsString)>,
}

impl Program {
    pub fn new(command: Vec<String>, environment: BTreeMap<OsString, OsString>) -> Self {
        Self { command, environment: environment.into_iter().collect() }
    }
}

/// Bulwark's ends of a process's standard streams.
pub struct Streams {
    pub stdin: ChildStdin,
    pub stdout: ChildStdout,
    pub stderr: ChildStderr,
}

/// The system could not run a program's command.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct CannotStart(pub String);
