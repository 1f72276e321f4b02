//! What a proposal must show to be accepted, and how many trials that takes.

use bulwark_core::stats;

use super::overhead::OverheadLimits;

/// The fewest trials in an attempt. With fewer, even losing every pair might not be significant.
const MIN_TRIALS: u64 = 20;
/// How many struck trials screen another fault for harm. Harm that they miss is left to the last run.
const SCREENED_TRIALS: u64 = 32;
/// The most seeds in one comparison. Rarer harm still fails the last run, on which the claim rests.
const MAX_COMPARED_TRIALS: u64 = 3_000;

#[derive(Debug, Clone, Copy)]
pub struct AcceptanceCriteria {
    /// The pass rate to prove, for each fault.
    pub slo: f64,
    pub overhead: OverheadLimits,
}

impl AcceptanceCriteria {
    /// Returns how many trials the fault must strike in an attempt to fix it.
    pub fn attempt_trials(&self) -> u64 {
        stats::trials_needed(self.slo, stats::ALPHA).max(MIN_TRIALS)
    }

    /// Returns how many seeds per fault a comparison with another stack starts with.
    pub fn screened_trials(&self) -> u64 {
        self.attempt_trials().min(SCREENED_TRIALS)
    }

    /// Returns how many seeds per fault a comparison takes once one of them has got worse.
    pub fn compared_trials(&self) -> u64 {
        self.attempt_trials().min(MAX_COMPARED_TRIALS)
    }

    /// Returns the significance level of last run `number`. It halves each time, so the sum stays below α.
    pub fn last_run_alpha(number: u32) -> f64 {
        stats::ALPHA / 2f64.powi(number as i32)
    }

    /// Returns how many trials each fault must strike in last run `number`.
    pub fn last_run_trials(&self, number: u32) -> u64 {
        stats::trials_needed(self.slo, Self::last_run_alpha(number))
    }
}
