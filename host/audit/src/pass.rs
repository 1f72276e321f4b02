//! The passes of an audit, and the states that one can be in.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum AuditPass {
    Reconnaissance = 1,
    Analysts,
    Gate,
    Swarm,
    Exhaustive,
    Review,
}

/// What a subject calls its passes.
pub type PassNames = [&'static str; 6];

pub const AGENT_PASSES: PassNames = ["reconnaissance", "analysts", "gate", "swarm", "exhaustive", "review"];

impl AuditPass {
    pub const ALL: [Self; 6] =
        [Self::Reconnaissance, Self::Analysts, Self::Gate, Self::Swarm, Self::Exhaustive, Self::Review];

    pub fn number(self) -> u8 {
        self as u8
    }

    pub fn name(self, names: &PassNames) -> &'static str {
        names[self as usize - 1]
    }

    /// Returns the passes whose results this pass reads.
    pub(crate) fn inputs(self) -> &'static [Self] {
        match self {
            Self::Reconnaissance | Self::Swarm | Self::Exhaustive => &[],
            Self::Analysts => &[Self::Reconnaissance],
            Self::Gate => &[Self::Reconnaissance, Self::Analysts],
            Self::Review => &[Self::Gate, Self::Swarm, Self::Exhaustive],
        }
    }

    pub fn file(self) -> String {
        format!("pass-{}.json", self.number())
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PassStatus {
    #[default]
    Done,
    /// The pass needs a model and none is set up, or it has no test to run.
    Skipped,
    /// Some or all of the model's answers were unusable, or a tool is missing.
    Incomplete,
    Pending,
}
