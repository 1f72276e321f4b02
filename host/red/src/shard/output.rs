//! Runs one shard, and defines what it prints.

use anyhow::Result;
use bulwark_core::conclusion::Conclusion;
use bulwark_rules::coverage::CoverageEvidence;
use bulwark_runner::{AttackTally, Runner, Scorecard, TrialSet};
use serde::{Deserialize, Serialize};

use super::identity::RunIdentity;
use crate::Red;
use crate::slice::Slice;

/// The version of [`Shard`]'s file format.
pub(super) const VERSION: u32 = 2;

/// `--target` and each `--pack`, as the user gave them. They may differ between machines.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Invocation {
    pub target: String,
    pub packs: Vec<String>,
}

/// What `chaos --shard` prints: the scorecard of its own trials, and what a merge needs.
#[derive(Serialize)]
pub struct ShardReport {
    #[serde(flatten)]
    pub scorecard: Scorecard,
    pub shard: Shard,
}

#[derive(Serialize, Deserialize)]
pub struct Shard {
    version: u32,
    pub(super) index: u64,
    pub(super) count: u64,
    pub(super) invocation: Invocation,
    pub(super) run: RunIdentity,
    pub(super) tally: AttackTally,
    pub(super) evidence: CoverageEvidence,
}

impl Shard {
    pub fn slice(&self) -> Slice {
        Slice { index: self.index, count: self.count }
    }
}

/// Makes the scorecard of one slice. Only the merge can tell whether a fault never fired.
pub(super) fn slice_scorecard(tally: &AttackTally) -> Scorecard {
    let scorecard = tally.scorecard();
    let conclusion = Conclusion::of(scorecard.failure_messages(), scorecard.gap_messages());
    Scorecard { conclusion, ..scorecard }
}

/// Runs one slice of what [`Red::attack`] runs.
pub fn run(runner: &Runner, trials: TrialSet, slice: Slice, invocation: Invocation) -> Result<ShardReport> {
    let (red, tally) = Red::attack_slice(runner, trials, Some(slice))?;
    let Slice { index, count } = slice;
    let (run, evidence) = (RunIdentity::of(&red, trials), red.coverage_evidence());
    let shard = Shard { version: VERSION, index, count, invocation, run, tally, evidence };
    Ok(ShardReport { scorecard: slice_scorecard(&shard.tally), shard })
}
