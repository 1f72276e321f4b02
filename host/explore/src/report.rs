//! What `explore --json` prints.

use bulwark_core::conclusion::Conclusion;
use bulwark_core::native_mode::NativeMode;
use bulwark_rules::coverage::RuleCoverage;
use serde::Serialize;

use crate::finding::ExploreFinding;
use crate::search::Gaps;
use crate::timeouts::ObservedTimeout;

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum ExploreVerdict {
    Verified,
    Violated,
    Timeout,
    /// Nothing failed, but some trials met a gap in the backend, or some fault never struck.
    Inconclusive,
}

/// What `explore --json` prints.
#[derive(Serialize)]
pub struct ExploreReport {
    pub schema: u32,
    pub target: String,
    pub seed: u64,
    pub hermetic: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub native: Option<NativeMode>,
    pub verdict: ExploreVerdict,
    pub conclusion: Conclusion,
    pub swarm: Option<SwarmReport>,
    pub exhaustive: Option<ExhaustiveReport>,
    /// How many schedules the exhaustive search ran, or 0 if it was skipped.
    pub schedules: u64,
    pub faults: Vec<String>,
    /// Faults that struck in no trial, and of which nothing is known.
    pub never_struck: Vec<String>,
    #[serde(flatten)]
    pub gaps: Gaps,
    pub rules: Vec<RuleCoverage>,
    /// The findings, those with the fewest injections first.
    pub findings: Vec<ExploreFinding>,
}

#[derive(Serialize)]
pub struct SwarmReport {
    pub trials: u64,
    pub failed: u64,
    /// The agent's timeouts, around which the faults' delays were varied.
    pub timeouts: Vec<ObservedTimeout>,
}

#[derive(Serialize)]
pub struct ExhaustiveReport {
    pub max_faults: usize,
    /// How many schedules ran with 0 injections, with 1, and so on.
    pub schedules_by_size: Vec<u64>,
    pub failed: u64,
    /// Every placement of up to this many injections was tried. `None` if the clean trials did not finish.
    pub complete_to: Option<usize>,
    pub scenario_seeds: Vec<u64>,
    pub held_fixed: Vec<String>,
}
