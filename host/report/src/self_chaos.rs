//! What `self-chaos --json` prints.

use serde::Serialize;

#[derive(Serialize)]
pub struct SelfChaosReport {
    pub schema: u32,
    pub target: String,
    /// The one fault of the target that the loop fixes.
    pub fault: String,
    pub injected: usize,
    pub recovered: usize,
    pub scenarios: Vec<SelfChaosOutcome>,
}

#[derive(Serialize)]
pub struct SelfChaosOutcome {
    pub name: &'static str,
    /// The built-in fault that caused the failure, if one did.
    pub fault: Option<&'static str>,
    /// Whether the failure really happened.
    pub injected: bool,
    /// The recovery messages that the run reported.
    pub events: Vec<String>,
    pub equals_control: bool,
    pub recovered: bool,
    /// The error that ended the run, if any.
    pub error: Option<String>,
}
