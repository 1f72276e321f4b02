//! Decides how a trial ended: what rules see, rules in plain English, verdicts, and which rules were tested.

pub mod coverage;
pub mod english;
pub mod rule_variables;
pub mod tool_calls;
pub mod verdict;
