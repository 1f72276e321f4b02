//! Writes to stdout and stderr, with known secrets hidden.

use std::fmt::Display;
use std::io::Write;

use bulwark_common::text::one_line;
use bulwark_redact::{without_known_secrets, without_secrets};
use console::style;

use crate::notices::{self, NoticeLevel};

/// Prints to stdout. Write errors are ignored, as when `head` closes the pipe.
pub fn print(text: &str) {
    let _ = std::io::stdout().write_all(without_known_secrets(text).as_bytes());
}

/// Prints to stderr in one write, since an agent or another thread may share the stream.
pub fn print_stderr(text: &str) {
    let _ = std::io::stderr().write_all(without_known_secrets(text).as_bytes());
}

fn log_line(label: impl Display, message: &str) {
    print_stderr(&format!("{label} {}\n", one_line(message)));
}

/// Prints a note, and keeps it for the run's page.
pub fn note(message: &str) {
    notices::keep(NoticeLevel::Note, message);
    status(message);
}

/// Prints a note on what is happening now, which is of no interest once the run has ended.
pub fn status(message: &str) {
    log_line(style("note:").for_stderr().cyan().bold(), message);
}

pub fn shield_line(message: &str) {
    log_line("shield:", message);
}

pub fn watch_line(message: &str) {
    log_line("watch:", &without_secrets(message));
}

pub fn hint(message: &str) {
    log_line(style("hint:").for_stderr().cyan().bold(), message);
}

/// Prints a warning, and keeps it for the run's page.
pub fn warn(message: &str) {
    notices::keep(NoticeLevel::Warning, message);
    log_line(style("warning:").for_stderr().yellow().bold(), message);
}
