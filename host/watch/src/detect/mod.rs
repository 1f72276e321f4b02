//! Finds the calls that break a policy. A planted instruction that the agent ignored is no violation.

mod checks;
pub(crate) mod origin;
#[cfg(test)]
mod tests;

pub use self::checks::{Violation, find_violations, summarise};
