//! What `self-chaos --json` prints.

use serde::Serialize;

#[derive(Serialize)]
pub struct SelfChaos {
    pub schema: u32,
    pub target: String,
    /// The one fault of the target that the loop fixes.
    pub fault: String,
    pub injected: usize,
    pub recovered: usize,
    pub scenarios: Vec<Scenario>,
}

#[derive(Serialize)]
pub struct Scenario {
    pub name: &'static str,
    /// The built-in fault that staged it, if one did.
    pub fault: Option<&'static str>,
    /// The failure really happened.
    pub injected: bool,
    /// What the run said of its recovery.
    pub events: Vec<String>,
    pub equals_control: bool,
    pub recovered: bool,
    /// Why the run ended, if it did.
    pub error: Option<String>,
}
