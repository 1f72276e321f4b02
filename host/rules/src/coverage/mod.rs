//! Rule coverage: which rules no trial really tested, and which name a field that no trial holds.

mod evidence;
mod fields;
mod precondition;
#[cfg(test)]
mod tests;
mod tracker;

pub use self::evidence::{CoverageEvidence, RuleCoverage, untested_rules};
pub use self::fields::check_known_fields;
pub use self::tracker::Coverage;
