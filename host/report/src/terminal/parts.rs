//! The headings, lines and symbols that all terminal output shares.

use bulwark_common::text::one_line;
use bulwark_core::conclusion::{Conclusion, ConclusionStatus};
use console::{StyledObject, style};

pub type Symbol = StyledObject<&'static str>;

pub fn heading(title: &str) -> String {
    format!("\n{}\n", style(title).bold())
}

/// Formats one labelled fact, indented under the item above it.
pub fn detail(label: &str, text: &str) -> String {
    format!("    {} {}\n", style(format!("{label:<9}")).dim(), one_line(text))
}

/// Formats a labelled command for the user to copy. Unlike `detail`, it keeps whitespace as it is.
pub fn command_line(label: &str, command: &str) -> String {
    format!("    {} {}\n", style(format!("{label:<9}")).dim(), style(command).cyan())
}

pub fn warning_line(warning: &str) -> String {
    format!("  {} {}\n", style("warning:").yellow(), one_line(warning))
}

pub fn warning_lines(warnings: impl Iterator<Item = String>) -> String {
    let lines: String = warnings.map(|warning| warning_line(&warning)).collect();
    if lines.is_empty() { lines } else { format!("\n{lines}") }
}

/// Formats the reasons why a run was inconclusive. Returns an empty string for any other run.
pub fn inconclusive(conclusion: &Conclusion) -> String {
    if conclusion.status != ConclusionStatus::Inconclusive {
        return String::new();
    }
    format!("\n  {} {}\n", style("INCONCLUSIVE").yellow().bold(), one_line(&conclusion.reasons.join(" ")))
}

pub fn tick_or_cross(good: bool) -> Symbol {
    if good { style("✓").green() } else { style("✗").red() }
}

/// Returns the symbol for a group of trials: the worst of what happened in it, or else a tick.
pub fn worst_symbol(has_failed: bool, has_no_verdict: bool, has_given_up: bool) -> Symbol {
    match (has_failed, has_no_verdict, has_given_up) {
        (false, true, _) => style("?").yellow(),
        (false, false, true) => style("!").yellow(),
        _ => tick_or_cross(!has_failed),
    }
}
