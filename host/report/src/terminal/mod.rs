//! The terminal. Results go to stdout and progress to stderr. Colour never carries meaning alone,
//! and is off under `NO_COLOR` or in a pipe. Text from agents passes through `one_line`.

mod explore;
mod imported;
mod listing;
mod page;
mod progress;
mod results;
mod scorecard;
mod setup;
mod table;
mod trial;

use std::io::Write;

use bulwark_common::text::one_line;
use bulwark_core::conclusion::{Conclusion, ConclusionStatus};
use bulwark_redact::{without_known_secrets, without_secrets};

pub use self::explore::explore;
pub use self::imported::imported;
pub use self::listing::{faults, patterns, rules};
pub(crate) use self::page::page;
pub use self::progress::TerminalProgress;
pub use self::results::{check, fix, reruns};
pub use self::scorecard::{scorecard, shard};
pub use self::setup::{built, doctor, scaffolded};
pub use self::trial::{diff, replay};

/// Prints to stdout with known secrets hidden. Write errors are ignored, as when `head` closes the pipe.
pub fn print(text: &str) {
    let _ = std::io::stdout().write_all(without_known_secrets(text).as_bytes());
}

/// Prints to stderr in one write, since an agent or another thread may share the stream.
pub fn print_stderr(text: &str) {
    let _ = std::io::stderr().write_all(without_known_secrets(text).as_bytes());
}

fn log_line(label: impl std::fmt::Display, message: &str) {
    print_stderr(&format!("{label} {}\n", one_line(message)));
}

pub fn note(message: &str) {
    log_line(console::style("note:").for_stderr().cyan().bold(), message);
}

pub fn shield_line(message: &str) {
    log_line("shield:", message);
}

pub fn watch_line(message: &str) {
    log_line("watch:", &without_secrets(message));
}

pub fn warn(message: &str) {
    log_line(console::style("warning:").for_stderr().yellow().bold(), message);
}

fn heading(title: &str) -> String {
    format!("\n{}\n", console::style(title).bold())
}

/// Formats one labelled fact, indented under the item above it.
fn detail(label: &str, text: &str) -> String {
    format!("    {} {}\n", console::style(format!("{label:<9}")).dim(), bulwark_common::text::one_line(text))
}

/// Formats a labelled command for the user to copy. Unlike `detail`, it keeps whitespace as it is.
fn command_line(label: &str, command: &str) -> String {
    format!("    {} {}\n", console::style(format!("{label:<9}")).dim(), console::style(command).cyan())
}

fn warning_lines(warnings: impl Iterator<Item = String>) -> String {
    let line = |warning: String| {
        format!("  {} {}\n", console::style("warning:").yellow(), bulwark_common::text::one_line(&warning))
    };
    let lines: String = warnings.map(line).collect();
    if lines.is_empty() { lines } else { format!("\n{lines}") }
}

fn conclusion_symbol(conclusion: &Conclusion) -> console::StyledObject<&'static str> {
    if conclusion.status == ConclusionStatus::Inconclusive {
        console::style("?").yellow()
    } else {
        tick_or_cross(conclusion.held())
    }
}

/// Formats the reasons why a run was inconclusive. Returns an empty string for any other run.
fn inconclusive(conclusion: &Conclusion) -> String {
    if conclusion.status != ConclusionStatus::Inconclusive {
        return String::new();
    }
    format!(
        "\n  {} {}\n",
        console::style("INCONCLUSIVE").yellow().bold(),
        one_line(&conclusion.reasons.join(" "))
    )
}

fn tick_or_cross(good: bool) -> console::StyledObject<&'static str> {
    if good { console::style("✓").green() } else { console::style("✗").red() }
}

/// Describes what a run spent on the model in one of Bulwark's own roles.
pub fn spent(spent: &bulwark_llm::ModelSpend) -> String {
    format!(
        "As {}, {} took {}: {} tokens in and {} out, or {}{}.",
        spent.role,
        spent.model,
        bulwark_common::text::count(spent.calls, "call"),
        spent.input_tokens,
        spent.output_tokens,
        crate::format::dollars(spent.dollars()),
        if spent.price.assumed { " at an assumed price" } else { "" }
    )
}
