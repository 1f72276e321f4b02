//! Builds the command that runs Bulwark as a child process, and reads the child's error.

use std::ffi::OsString;
use std::path::Path;
use std::process::{ExitStatus, Stdio};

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

pub fn command(options: &DashboardOptions, subcommand: &str, served: &ServedTarget) -> Command {
    let mut command = Command::new(&options.program);
    if options.is_public {
        let kept = PUBLIC_VARIABLES.iter().filter_map(|name| Some((name, std::env::var_os(name)?)));
        command.env_clear().envs(kept);
    }
    command.args([subcommand, "--json"]);
    command.args([path_flag("target", &served.path), path_flag("out", &options.out)]);
    command.env_remove(TOKEN_VARIABLE).env_remove("CLICOLOR_FORCE");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    command
}

/// Returns the error that a child printed, and then any warnings before it, or else says how it ended.
pub fn error_message(stderr: &[u8], status: ExitStatus) -> String {
    let text = String::from_utf8_lossy(stderr);
    let (before, error) = text.split_once("error: ").unwrap_or_default();
    let warnings = before.lines().filter(|line| line.starts_with("warning: "));
    if !error.is_empty() {
        return clip(&warnings.fold(error.trim().to_owned(), |all, line| all + "\n" + line), MAX_ERROR_CHARS);
    }
    #[cfg(unix)]
    if let Some(signal) = std::os::unix::process::ExitStatusExt::signal(&status) {
        return format!("The run's process was killed (signal {signal}).");
    }
    match text.trim() {
        "" => format!("The run's process ended with no error message ({status})."),
        printed => clip(printed, MAX_ERROR_CHARS),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_is_shown_with_its_warnings_and_without_its_notes() {
        let stderr = b"note: compiling\nwarning: stale\nerror: no such fault\n";
        assert_eq!(error_message(stderr, ExitStatus::default()), "no such fault\nwarning: stale");
    }

    #[test]
    #[cfg(unix)]
    fn a_child_that_printed_nothing_is_described_by_how_it_ended() {
        use std::os::unix::process::ExitStatusExt;
        assert_eq!(error_message(b"", ExitStatus::from_raw(9)), "The run's process was killed (signal 9).");
        assert_eq!(
            error_message(b"\n", ExitStatus::from_raw(3 << 8)),
            "The run's process ended with no error message (exit status: 3)."
        );
    }
}
