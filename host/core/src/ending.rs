//! How an agent's run ended.

use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Outcome {
    Answered,
    Crashed,
    Deadline,
    Limit,
    HandedOff,
}

impl Outcome {
    pub const ALL: [Self; 5] = [Self::Answered, Self::Crashed, Self::Deadline, Self::Limit, Self::HandedOff];

    pub fn name(self) -> &'static str {
        self.into()
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Ending {
    pub outcome: Outcome,
    pub answer: String,
    /// Why it crashed or was cut off.
    pub cause: Option<String>,
    /// Whether a fix trapped or exceeded a limit.
    pub fix_failed: bool,
}

impl Ending {
    pub fn with_answer(outcome: Outcome, answer: String) -> Self {
        Self { outcome, answer, cause: None, fix_failed: false }
    }

    pub fn with_cause(outcome: Outcome, cause: String) -> Self {
        Self { outcome, answer: String::new(), cause: Some(cause), fix_failed: false }
    }

    /// Whether a deadline, a limit or a broken fix ended the trial. It then fails whatever its rules say.
    pub fn is_cut_off(&self) -> bool {
        self.fix_failed || matches!(self.outcome, Outcome::Deadline | Outcome::Limit)
    }
}
