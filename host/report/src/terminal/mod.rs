//! The terminal. Results go to stdout and progress to stderr. Colour never carries meaning alone,
//! and is off under `NO_COLOR` or in a pipe. Text from agents passes through `one_line`.

mod live;
mod scorecard;
mod table;
mod trial;
mod verdict;

use std::io::Write;

pub use self::live::Live;
pub use self::scorecard::scorecard;
pub use self::trial::{diff, replay};
pub use self::verdict::{check, fix};

/// A reader that has gone, as `head` does, is no error.
pub fn print(text: &str) {
    let _ = std::io::stdout().write_all(text.as_bytes());
}

pub fn warn(message: &str) {
    let label = console::style("warning:").for_stderr().yellow().bold();
    let _ = writeln!(std::io::stderr(), "{label} {}", bulwark_core::text::one_line(message));
}

fn heading(title: &str) -> String {
    format!("\n{}\n", console::style(title).bold())
}

fn mark(good: bool) -> console::StyledObject<&'static str> {
    if good { console::style("✓").green() } else { console::style("✗").red() }
}
