//! How a native agent's trials run, which Bulwark finds out at the start of a run.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ClockKind {
    Virtual,
    #[default]
    Real,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct NativeMode {
    pub clock: ClockKind,
    /// Why the clock is the real one. It reads after "since".
    pub why_real: Option<String>,
    /// Whether each trial is forked from a process that has already imported the agent's libraries.
    pub forked: bool,
    /// Why a Python agent is not forked. It reads after "since".
    pub why_cold: Option<String>,
}

/// Names the clock of a run, for a heading.
pub fn describe_clock(is_repeatable: bool, native: Option<&NativeMode>) -> &'static str {
    match native.map(|native| native.clock) {
        _ if is_repeatable => "virtual time",
        Some(ClockKind::Virtual) => "virtual time, but the agent does not repeat",
        Some(ClockKind::Real) | None => "real time, not hermetic",
    }
}
