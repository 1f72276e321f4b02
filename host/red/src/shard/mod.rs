//! Splits one attack into shards that separate machines can run, and merges their results.

mod identity;
mod merge;

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use anyhow::Result;
use bulwark_common::limits::MAX_SHARDS;
use bulwark_core::conclusion::Conclusion;
use bulwark_rules::coverage::CoverageEvidence;
use bulwark_runner::Runner;
use bulwark_runner::schedule::TrialSet;
use bulwark_runner::scorecard::Scorecard;
use bulwark_runner::tally::AttackTally;
use serde::{Deserialize, Serialize};

pub use self::identity::RunIdentity;
pub use self::merge::{MergedShards, merge};
use crate::Red;

/// The version of [`Shard`]'s file format.
const VERSION: u32 = 2;

/// Part number `index` of `count`, counted from 1.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Slice {
    pub index: u64,
    pub count: u64,
}

impl Slice {
    fn is_valid(self) -> bool {
        (1..=self.count).contains(&self.index) && self.count <= MAX_SHARDS
    }

    /// Returns the slice's trial numbers. They are consecutive, so a merge lists the same first failures.
    pub fn numbers(self, trials: u64) -> Range<u64> {
        (self.index - 1) * trials / self.count..self.index * trials / self.count
    }
}

impl FromStr for Slice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = |(index, count): (&str, &str)| {
            Some(Self { index: index.parse().ok()?, count: count.parse().ok()? })
        };
        let slice = text.split_once('/').and_then(parse).filter(|slice| slice.is_valid());
        slice.ok_or_else(|| {
            format!("expected I/N, such as 1/4, with I from 1 to N and N at most {MAX_SHARDS}")
        })
    }
}

impl fmt::Display for Slice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.index, self.count)
    }
}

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
    index: u64,
    count: u64,
    invocation: Invocation,
    run: RunIdentity,
    tally: AttackTally,
    evidence: CoverageEvidence,
}

impl Shard {
    pub fn slice(&self) -> Slice {
        Slice { index: self.index, count: self.count }
    }
}

/// Makes the scorecard of one slice. Only the merge can tell whether a fault never fired.
fn slice_scorecard(tally: &AttackTally) -> Scorecard {
    let scorecard = tally.scorecard();
    Scorecard {
        conclusion: Conclusion::of(scorecard.failure_messages(), scorecard.gap_messages()),
        ..scorecard
    }
}

/// Runs one slice of what [`Red::attack`] runs.
pub fn run(runner: &Runner, trials: TrialSet, slice: Slice, invocation: Invocation) -> Result<ShardReport> {
    let (red, tally) = Red::attack_slice(runner, trials, Some(&|count| slice.numbers(count)))?;
    let (Slice { index, count }, run) = (slice, RunIdentity::of(&red, trials));
    Ok(ShardReport {
        scorecard: slice_scorecard(&tally),
        shard: Shard {
            version: VERSION,
            index,
            count,
            invocation,
            run,
            tally,
            evidence: red.coverage_evidence(),
        },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slices_cover_every_trial_once_and_differ_by_one_at_most() {
        for (trials, count) in [(1, 1), (2, 5), (200, 7), (100_000_000, MAX_SHARDS)] {
            let slices: Vec<_> = (1..=count).map(|index| Slice { index, count }.numbers(trials)).collect();
            assert!(slices.iter().cloned().flatten().take(1_000).eq(0..trials.min(1_000)));
            assert!(slices.windows(2).all(|pair| pair[0].end == pair[1].start));
            assert_eq!(slices.last().unwrap().end, trials);
            assert!(slices.iter().all(|slice| (slice.end - slice.start).abs_diff(trials / count) <= 1));
        }
    }

    #[test]
    fn a_slice_counts_from_one() {
        assert_eq!("2/3".parse(), Ok(Slice { index: 2, count: 3 }));
        for text in ["0/3", "4/3", "1/0", "1", "1/2/3", "-1/2", "1/10001", "a/b", ""] {
            assert!(text.parse::<Slice>().is_err(), "{text}");
        }
    }
}
