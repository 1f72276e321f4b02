//! Strategy memory: which proposals have won before. It only changes the order of ideas; the Judge still decides.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::red::Flaw;

const WINS_KEPT: usize = 5_000;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Win {
    pub target: String,
    pub fault: String,
    pub flaws: BTreeSet<Flaw>,
    /// The proposal's name.
    pub fix: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Memory {
    /// The latest last.
    wins: Vec<Win>,
}

impl Memory {
    pub fn remember(&mut self, win: Win) {
        self.wins.retain(|known| *known != win);
        self.wins.push(win);
        self.wins.drain(..self.wins.len().saturating_sub(WINS_KEPT));
    }

    /// The names of past winners, likeliest first: against this very fault, then against the same flaws anywhere.
    pub fn winners(&self, target: &str, fault: &str, flaws: &BTreeSet<Flaw>) -> Vec<&str> {
        let same_fault = self.wins.iter().rev().filter(|win| win.target == target && win.fault == fault);
        // A hand-off that another fault needed must not come before a full recovery from this one.
        let recovers = |win: &&Win| !win.fix.contains(super::HAND_OFF);
        let same_flaws = self.wins.iter().rev().filter(|win| win.flaws == *flaws).filter(recovers);
        same_fault.chain(same_flaws).map(|win| win.fix.as_str()).collect()
    }
}
