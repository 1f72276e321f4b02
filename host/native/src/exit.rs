//! Describes how a native agent's process ended.

use std::process::ExitStatus;

use bulwark_common::limits::MAX_NOTE_CHARS;
use bulwark_common::text::excerpt;
use bulwark_redact::without_secrets;
use bulwark_sandbox::Isolation;
use itertools::Itertools;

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
        let lines = log.lines().rev().filter(|line| !line.trim().is_empty()).take(30);
        let Some(line) = lines.find_or_first(|line| names_an_error(line)) else {
            return how;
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
        format!("{how}: {}{note}", excerpt(&without_secrets(line), MAX_NOTE_CHARS))
    }
}

/// Whether a line of a log names an error, or starts with an exception's class such as `httpx.ReadTimeout`.
fn names_an_error(line: &str) -> bool {
    let start = line.split(':').next().unwrap_or_default();
    let is_class = !start.contains(' ')
        && start.rsplit_once('.').is_some_and(|(_, name)| name.starts_with(char::is_uppercase));
    !line.starts_with([' ', '\t']) && (is_class || line.contains("Error") || line.contains("Exception"))
}
