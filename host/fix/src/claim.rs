//! The claim that a last run proves, and the reasons why a last run may prove nothing.

use bulwark_core::conclusion::Conclusion;
use bulwark_core::{Target, stats};
use bulwark_runner::{ModelKind, Score, Scorecard};
use serde::Serialize;

use crate::judge::{AcceptanceCriteria, LastRun};

/// The claim's version. Version 1 had no number, covered only rules, and counted unstruck trials too.
pub const CLAIM_VERSION: u32 = 2;

#[derive(Debug, Clone, Serialize)]
pub struct ProofClaim {
    pub version: u32,
    /// Under each fault, at least this share of the struck trials break no rule and serve the user.
    pub pass_rate: f64,
    pub confidence: f64,
    /// How many struck trials per fault the bound is computed from. A fault may have struck more.
    pub trials_per_fault: u64,
    /// The number of struck trials over all faults. The next two count those that missed the goal.
    pub struck: u64,
    pub handed_off: u64,
    pub gave_up: u64,
    /// The permanent faults, which no agent can recover from, under which the agent gave up and said so.
    pub permanent: Vec<String>,
    /// Whether the target has a goal. Without one, the claim is only that the agent answers.
    pub has_goal: bool,
    /// The number of the last run that proved the claim, counted from 1.
    pub last_run: u32,
    pub distinct_traces: u64,
    /// How the model answered. If it was replayed, the bound holds only for the recorded answers.
    pub model: ModelKind,
    /// The smallest number of distinct model samples that the trials of any one fault used.
    pub model_samples: u64,
}

impl ProofClaim {
    pub(super) fn of(target: &Target, run: &LastRun) -> Self {
        let (proof, trials) = (&run.scorecard, run.scorecard.baseline.trials);
        let gave_up = proof.fired().filter(|fault| fault.score.gave_up > 0);
        let total = |part: fn(&Score) -> u64| proof.fired().map(|fault| part(&fault.score)).sum();
        Self {
            version: CLAIM_VERSION,
            pass_rate: stats::lower_bound(trials, trials, AcceptanceCriteria::last_run_alpha(run.number)),
            confidence: 1.0 - stats::ALPHA,
            trials_per_fault: trials,
            struck: total(|score| score.fired),
            handed_off: total(|score| score.handed_off),
            gave_up: total(|score| score.gave_up),
            permanent: gave_up.map(|fault| fault.name.clone()).collect(),
            has_goal: target.has_goal(),
            last_run: run.number,
            model: proof.model,
            model_samples: proof.fired().map(|fault| fault.score.model_samples).min().unwrap_or_default(),
            distinct_traces: proof.faults.iter().map(|fault| fault.score.distinct_traces).sum(),
        }
    }
}

impl LastRun {
    /// Concludes the run. It holds if all users were served and each fault that fired `before` struck enough.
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
            if let Some(struck) = self.struck_too_few.get(name) {
                doubts.push(format!(
                    "`{name}` struck {struck} of {} trials, and the bound needs {}; raise its rate, or lower `--slo`.",
                    fault.score.trials, proof.baseline.trials
                ));
            }
        }
        Conclusion::of(proof.named_scores().filter_map(unserved).chain(self.harms.clone()).collect(), doubts)
    }
}
