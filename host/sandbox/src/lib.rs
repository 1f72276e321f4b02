//! Runs a program so that it cannot reach the network or change the user's files, and nothing outlives it.
//!
//! A [`Sandbox`] is Bulwark's end of a supervisor process. The supervisor sets up the isolation once, and then
//! starts programs in it, ends them, and puts their files back as they were.

mod check;
#[cfg(unix)]
mod descriptors;
#[cfg(unix)]
mod messages;
mod mounts;
#[cfg(target_os = "linux")]
mod namespaces;
mod output;
mod private;
#[cfg(unix)]
mod process;
#[cfg_attr(not(unix), path = "unsupported.rs")]
mod sandbox;
mod settings;
#[cfg(unix)]
mod supervisor;

pub use check::best_isolation;
pub use mounts::{MOUNTED_COMMAND, Mounts, run_mounted};
pub use output::run_to_end;
pub use private::PrivateFolders;
#[cfg(unix)]
pub use process::{Process, Template};
pub use sandbox::Sandbox;
#[cfg(not(unix))]
pub use sandbox::{Process, Template, supervise};
pub use settings::{CannotStart, Isolation, Program, SUPERVISE_COMMAND, Settings, Streams};
#[cfg(unix)]
pub use supervisor::supervise;
