//! What a last run proves, and what stands in the way when it proves nothing.

use bulwark_core::conclusion::Conclusion;
use bulwark_core::{Target, stats};
use serde::Serialize;

use crate::judge::{LastRun, Standard};
use crate::scorecard::{ModelKind, Score, Scorecard};

/// Version 1, which is not written down, claimed only that no rule broke, and counted trials that no fault struck.
pub const CLAIM_VERSION: u32 = 2;

#[derive(Debug, Clone, Serialize)]
pub struct Claim {
    pub version: u32,
    /// Under each fault, at least this share of the struck trials break no rule and serve the user.
    pub pass_rate: f64,
    pub confidence: f64,
    /// The struck trials that the bound rests on. A fault may have struck more.
    pub trials_per_fault: u64,
    /// The struck trials of all faults together, and how those that missed the goal ended.
    pub struck: u64,
    pub handed_off: u64,
    pub gave_up: u64,
    /// The faults that no agent can outlast and under which this one gave up, and said so.
    pub permanent: Vec<String>,
    /// Without a goal, the claim is only that the agent answers.
    pub has_goal: bool,
    /// Which last run this was, from 1.
    pub last_run: u32,
    pub distinct_traces: u64,
    /// If it is replayed, the bound holds only for the recorded answers.
    pub model: ModelKind,
    /// The fewest that any fault's trials had between them.
    pub model_samples: u64,
}

impl Claim {
    pub(super) fn of(target: &Target, run: &LastRun) -> Self {
        let (proof, trials) = (&run.scorecard, run.scorecard.baseline.trials);
        let fired = || proof.faults.iter().filter(|fault| fault.score.fired > 0);
        let total = |count: fn(&Score) -> u64| fired().map(|fault| count(&fault.score)).sum();
        Self {
            version: CLAIM_VERSION,
            pass_rate: stats::lower_bound(trials, trials, Standard::last_run_alpha(run.number)),
            confidence: 1.0 - stats::ALPHA,
            trials_per_fault: trials,
            struck: total(|score| score.fired),
            handed_off: total(|score| score.handed_off),
            gave_up: total(|score| score.gave_up),
            permanent: fired()
                .filter(|fault| fault.score.gave_up > 0)
                .map(|fault| fault.name.clone())
                .collect(),
            has_goal: target.has_goal(),
            last_run: run.number,
            model: proof.model,
            model_samples: fired().map(|fault| fault.score.model_samples).min().unwrap_or_default(),
            distinct_traces: proof.faults.iter().map(|fault| fault.score.distinct_traces).sum(),
        }
    }
}

impl LastRun {
    /// It holds if every user was served, and each fault that fired `before` struck enough trials for the bound.
    pub(super) fn conclusion(&self, before: &Scorecard) -> Conclusion {
        let proof = &self.scorecard;
        let unserved = |(under, score): (String, &Score)| {
            let what = match (score.failed(), score.gave_up_needlessly()) {
                (0, 0) => return None,
                (_, 0) => "fail",
                (0, _) => "give up",
                _ => "fail or give up",
            };
            Some(format!("{under}, {} of {} trials {what} in the last run.", score.unserved(), score.trials))
        };
        let mut doubts = proof.doubts();
        for (fault, earlier) in proof.faults.iter().zip(&before.faults) {
            let name = &fault.name;
            if fault.score.fired == 0 && earlier.score.fired > 0 {
                doubts.push(format!(
                    "`{name}` fired only without the fixes; see whether they avoid its trigger."
                ));
            }
            if let Some(struck) = self.short.get(name) {
                doubts.push(format!(
                    "`{name}` struck {struck} of {} trials, and the bound needs {}; raise its rate, or lower `--slo`.",
                    fault.score.trials, proof.baseline.trials
                ));
            }
        }
        let harm =
            self.harm.iter().map(|harm| format!("The target's own fixes harm healthy traffic: {harm}."));
        Conclusion::of(proof.named_scores().filter_map(unserved).chain(harm).collect(), doubts)
    }
}
