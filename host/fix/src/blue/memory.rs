//! Remembers which proposals were accepted before, so that Blue tries them first. The Judge still decides.

use std::collections::BTreeSet;

use bulwark_runner::WeakLinkKind;
use serde::{Deserialize, Serialize};

pub(super) const HAND_OFF: &str = "hand-off";
const WINS_KEPT: usize = 5_000;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Win {
    pub target: String,
    pub fault: String,
    pub flaws: BTreeSet<WeakLinkKind>,
    /// The name of the accepted proposal.
    pub fix: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct FixMemory {
    /// The accepted proposals, oldest first.
    wins: Vec<Win>,
}

impl FixMemory {
    pub fn remember(&mut self, win: Win) {
        self.wins.retain(|known| *known != win);
        self.wins.push(win);
        self.wins.drain(..self.wins.len().saturating_sub(WINS_KEPT));
    }

    /// Lists past winners, newest first: those against this fault, then those against the same flaws.
    pub fn winners(&self, target: &str, fault: &str, flaws: &BTreeSet<WeakLinkKind>) -> Vec<&str> {
        let same_fault = self.wins.iter().rev().filter(|win| win.target == target && win.fault == fault);
        // Skip hand-offs that won against other faults, so that a full recovery is tried first.
        let recovers = |win: &&Win| !win.fix.contains(HAND_OFF);
        let same_flaws = self.wins.iter().rev().filter(|win| win.flaws == *flaws).filter(recovers);
        same_fault.chain(same_flaws).map(|win| win.fix.as_str()).collect()
    }
}
