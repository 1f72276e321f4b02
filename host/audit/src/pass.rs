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

impl AuditPass {
    pub const ALL: [Self; 6] =
        [Self::Reconnaissance, Self::Analysts, Self::Gate, Self::Swarm, Self::Exhaustive, Self::Review];

    pub fn number(self) -> u8 {
        self as u8
    }

    pub fn name(self) -> &'static str {
        ["reconnaissance", "analysts", "gate", "swarm", "exhaustive", "review"][self as usize - 1]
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
    /// The pass needs a model, and none is set up.
    Skipped,
    /// Some or all of the model's answers were unusable.
    Incomplete,
    Pending,
}
