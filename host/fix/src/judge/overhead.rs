//! Measures the latency and steps that a fix adds to clean trials.

use bulwark_core::stats::{ALPHA, mcnemar};
use bulwark_runner::TrialSummary;
use serde::Serialize;

/// A native agent's latency varies by about this much from run to run.
const JITTER_MS: f64 = 25.0;

#[derive(Debug, Clone, Copy)]
pub struct OverheadLimits {
    /// The growth allowed in mean latency, and below in mean steps, as fractions of the original target's.
    pub latency: f64,
    pub steps: f64,
    /// Whether a proposal that exceeds a limit is rejected. Otherwise it is only flagged.
    pub reject: bool,
}

/// The growth of each mean on clean trials, as a fraction of the original target's.
#[derive(Debug, Clone, Copy, Serialize)]
pub struct Overhead {
    pub latency: f64,
    pub steps: f64,
}

impl OverheadLimits {
    /// Whether the overhead is at most half of each limit, so that a few pairs are enough to measure it.
    pub fn are_far_above(&self, overhead: Overhead) -> bool {
        overhead.latency <= self.latency / 2.0 && overhead.steps <= self.steps / 2.0
    }

    /// Measures overhead on pairs of clean trials, original first, and describes each limit that is exceeded.
    /// `is_exact` says that the trials ran in virtual time.
    pub fn measure(
        &self,
        pairs: &[(&TrialSummary, &TrialSummary)],
        is_exact: bool,
    ) -> (Overhead, Vec<String>) {
        let mut excesses = Vec::new();
        let mut measure = |what: &str, limit: f64, jitter: f64, value: fn(&TrialSummary) -> u64| {
            let values = || pairs.iter().map(|(before, after)| (value(before) as f64, value(after) as f64));
            let (before, after) = values().fold((0.0, 0.0), |sums, pair| (sums.0 + pair.0, sums.1 + pair.1));
            let growth = (after - before) / if before > 0.0 { before } else { pairs.len() as f64 };
            // Real time is noisy, so natively a significant majority of pairs must exceed the limit too.
            let over =
                values().filter(|(before, after)| *after > before * (1.0 + limit) + jitter).count() as u64;
            if growth > limit && (is_exact || mcnemar(over, pairs.len() as u64 - over) < ALPHA) {
                let (growth, limit) = (growth * 100.0, limit * 100.0);
                excesses.push(format!(
                    "It adds {growth:.0}% to the {what} of clean trials; the limit is {limit:.0}%."
                ));
            }
            growth
        };
        let latency = measure("latency", self.latency, JITTER_MS, |trial| trial.elapsed_ms);
        let steps = measure("steps", self.steps, 0.0, |trial| trial.steps);
        (Overhead { latency, steps }, excesses)
    }
}
