//! Describes how a native agent's process ended.

use std::process::ExitStatus;
use std::sync::LazyLock;

use bulwark_common::limits::{MAX_NAME_CHARS, MAX_NOTE_CHARS};
use bulwark_common::text::{excerpt, regex};
use bulwark_redact::without_secrets;
use bulwark_sandbox::Isolation;
use regex::Regex;

use crate::{Launcher, NetworkAccess};

const BYPASS_NOTE: &str = " (a client in it ignores HTTPS_PROXY, and a trial has no other network)";
const SIGNS_OF_NO_NETWORK: [&str; 6] = [
    "name resolution",
    "Name or service not known",
    "Network is unreachable",
    "ENOTFOUND",
    "EAI_AGAIN",
    "ENETUNREACH",
];
const WRITE_NOTE: &str = " (without namespaces, a trial can write only in its own folder, $HOME, $TMPDIR and the folders in `keep`)";
const SIGNS_OF_REFUSED_WRITE: [&str; 4] =
    ["Permission denied", "EACCES", "readonly database", "unable to open database"];
/// A frame whose path holds one of these is in a library, in the runtime, or in one of Bulwark's hooks.
const LIBRARY_PATHS: [&str; 8] = [
    "<",
    "-packages/",
    "/lib/python",
    "/node_modules/",
    "node:",
    "/sitecustomize.py",
    "/bulwark_",
    "/runs.cjs",
];
/// Node heads an error with its place, the line of source, a caret and a blank line.
const NODE_HEADER_LINES: usize = 5;
const LINES_SEARCHED: usize = 30;

impl Launcher {
    pub(crate) fn describe_exit(&self, status: ExitStatus, log: &[u8]) -> String {
        #[cfg(unix)]
        if let Some(signal) = std::os::unix::process::ExitStatusExt::signal(&status) {
            return self.with_error_line(format!("the agent was killed by signal {signal}"), log);
        }
        self.with_error_line(format!("the agent exited with code {}", status.code().unwrap_or_default()), log)
    }

    /// Appends the log's last line that names an error. Some runtimes print a stack or a version after it.
    pub(crate) fn with_error_line(&self, how: String, log: &[u8]) -> String {
        let log = String::from_utf8_lossy(log);
        let lines = log.lines().rev().filter(|line| !line.trim().is_empty());
        // Node prints an error's stack and fields below it, indented, and they can run to hundreds of lines.
        let mut unindented = lines.clone().filter(|line| !line.starts_with([' ', '\t'])).take(LINES_SEARCHED);
        let Some(line) = unindented.find(|line| names_an_error(line)).or(lines.clone().next()) else {
            return how;
        };
        // A message that starts with a line break is on the lines after its class.
        let said = match log.rsplit_once(line) {
            Some((_, message)) if line.trim_end().ends_with(':') => format!("{line}{message}"),
            _ => line.into(),
        };
        let note = if self.network == NetworkAccess::Isolated
            && SIGNS_OF_NO_NETWORK.iter().any(|sign| log.contains(sign))
        {
            BYPASS_NOTE
        } else if self.isolation == Isolation::Landlock
            && SIGNS_OF_REFUSED_WRITE.iter().any(|sign| line.contains(sign))
        {
            WRITE_NOTE
        } else {
            ""
        };
        let place = crash_location(&log, line).map_or(String::new(), |place| format!(" (at {place})"));
        format!("{how}: {}{place}{note}", excerpt(&without_secrets(&said), MAX_NOTE_CHARS))
    }
}

/// Finds the innermost frame of the agent's own code in the stack trace that goes with the error's line.
/// Returns `file:line` with no folder, since the folder may differ from trial to trial.
fn crash_location(log: &str, error_line: &str) -> Option<String> {
    static PYTHON_FRAME: LazyLock<Regex> = LazyLock::new(|| regex(r#"^[ |]+File "([^"]+)", line (\d+)"#));
    static NODE_FRAME: LazyLock<Regex> =
        LazyLock::new(|| regex(r"^(?:\s+at .*?)?([^\s(]+\.[cm]?[jt]sx?):(\d+)"));
    let own = |pattern: &Regex, line: &str| {
        let (_, [path, number]) = pattern.captures(line)?.extract();
        let is_own = !LIBRARY_PATHS.iter().any(|part| path.contains(part));
        is_own
            .then(|| format!("{}:{number}", excerpt(path.rsplit('/').next().unwrap_or(path), MAX_NAME_CHARS)))
    };
    let (before, after) = log.rsplit_once(error_line)?;
    // Python prints the innermost frame last, above the error. Node prints it first, below the error, or for
    // an error in a module's text, a few lines above it.
    let mut python = before.lines().rev().take_while(|line| line.starts_with(' '));
    let mut node = after.lines().chain(before.lines().rev().take(NODE_HEADER_LINES));
    python.find_map(|line| own(&PYTHON_FRAME, line)).or_else(|| node.find_map(|line| own(&NODE_FRAME, line)))
}

/// Whether a line of a log names an error, or starts with an exception's class such as `httpx.ReadTimeout`.
fn names_an_error(line: &str) -> bool {
    let start = line.split(':').next().unwrap_or_default();
    let is_class = !start.contains(' ')
        && start.rsplit_once('.').is_some_and(|(_, name)| name.starts_with(char::is_uppercase));
    is_class || line.contains("Error") || line.contains("Exception")
}
