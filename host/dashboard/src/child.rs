//! Builds the command that runs Bulwark as a child process, and reads the child's error.

use std::ffi::OsString;
use std::path::Path;
use std::process::Stdio;

use bulwark_common::text::clip;
use tokio::process::Command;

use crate::{DashboardOptions, ServedTarget, TOKEN_VARIABLE};

const MAX_ERROR_CHARS: usize = 4_000;
/// The only variables that a public server passes on, so that no visitor's run has a key or sends a trace.
const PUBLIC_VARIABLES: [&str; 7] =
    ["PATH", "HOME", "XDG_CACHE_HOME", "BULWARK_CACHE_DIR", "TMPDIR", "LOCALAPPDATA", "SYSTEMROOT"];

pub fn path_flag(name: &str, path: &Path) -> OsString {
    let mut word = OsString::from(format!("--{name}="));
    word.push(path);
    word
}

pub fn command(settings: &DashboardOptions, subcommand: &str, served: &ServedTarget) -> Command {
    let mut command = Command::new(&settings.program);
    if settings.is_public {
        command
            .env_clear()
            .envs(PUBLIC_VARIABLES.iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
    }
    command
        .args([subcommand, "--json"])
        .args([path_flag("target", &served.path), path_flag("out", &settings.out)]);
    command.env_remove(TOKEN_VARIABLE).env_remove("CLICOLOR_FORCE");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    command
}

/// Extracts the error message from a child's stderr, dropping the notes printed before it.
pub fn error_message(stderr: &[u8]) -> String {
    let text = String::from_utf8_lossy(stderr);
    let message = text.split_once("error: ").map_or(&*text, |(_, error)| error).trim();
    if message.is_empty() { "it ended without a word".into() } else { clip(message, MAX_ERROR_CHARS) }
}
