//! The result of the whole loop: what `fix --json` prints.

use bulwark_common::text::count;
use bulwark_core::Target;
use bulwark_core::conclusion::Conclusion;
use bulwark_red::BlastRadius;
use bulwark_runner::scorecard::{ModelKind, Scorecard};
use bulwark_runner::stack::{Proposal, Stack};
use bulwark_runner::tally::EXACT_DISTINCT;
use serde::Serialize;

use crate::ProofClaim;
use crate::guard::RegressionTest;
use crate::judge::Overhead;

#[derive(Debug, Serialize)]
pub struct FixResult {
    pub schema: u32,
    pub proven: bool,
    pub conclusion: Conclusion,
    pub slo: f64,
    /// What the last run shows, if the run is proven.
    pub claim: Option<ProofClaim>,
    /// The reasons why the run is not proven.
    pub obstacles: Vec<String>,
    pub before: Scorecard,
    /// The scorecard of the final stack, on the same seeds as `before`.
    pub after: Scorecard,
    /// The last run's scorecard, on unused seeds. `None` if the baseline fails or a cap was reached.
    pub proof: Option<Scorecard>,
    pub attempts: Vec<Attempt>,
    pub outlasted: Vec<SurvivingFault>,
    /// The target's own fixes, followed by the accepted ones.
    pub stack: Stack,
    pub regressions: Vec<RegressionTest>,
    /// The blast radius of each endpoint that has a weak link in `before`.
    pub blast_radius: Vec<BlastRadius>,
    pub remaining_risk: Vec<String>,
}

#[derive(Debug, Clone, Serialize)]
pub struct Attempt {
    pub fault: String,
    pub fix: String,
    /// Who proposed it: a playbook or a model.
    pub fixer: String,
    pub accepted: bool,
    pub reasons: Vec<String>,
    pub flags: Vec<String>,
    pub trials: u64,
    pub overhead: Option<Overhead>,
    pub proposal: Proposal,
}

/// A combined fault that still caused failures with the fixes accepted for other faults in place.
#[derive(Debug, Clone, Serialize)]
pub struct SurvivingFault {
    pub fault: String,
    pub fixes: Vec<String>,
    /// How many of its failing trials were run again with those fixes.
    pub trials: u64,
    pub failed: u64,
}

impl FixResult {
    pub fn accepted(&self) -> impl Iterator<Item = &Attempt> {
        self.attempts.iter().filter(|attempt| attempt.accepted)
    }

    /// Lists the remaining risks: what this run did not test or prove.
    pub(super) fn remaining_risks(
        &self,
        target: &Target,
        untested: impl Iterator<Item = String>,
    ) -> Vec<String> {
        let mut risks = self.obstacles.clone();
        let latest = self.proof.as_ref().unwrap_or(&self.after);
        for fault in &latest.faults {
            let (name, score) = (&fault.name, &fault.score);
            if score.fired == 0 && fault.implied {
                risks.push(format!("`{name}` never fired, so nothing is claimed for it."));
            }
            if fault.permanent && score.gave_up > 0 {
                risks.push(format!(
                    "No agent can outlast `{name}`. In {} of {} trials this one gives up and says so.",
                    score.gave_up, score.trials
                ));
            }
            if score.handed_off > 0 {
                risks.push(format!(
                    "Under `{name}`, {} of {} trials are handed to a person; it fired in {}.",
                    score.handed_off, score.trials, score.fired
                ));
            }
        }
        risks.extend(bulwark_rules::coverage::untested_rules(&self.before.rules, |rule| {
            format!("No trial of Red's attack put this rule to the test: \"{}\"", rule.says)
        }));
        let untested: Vec<_> = untested.map(|name| format!("`{name}`")).collect();
        if !untested.is_empty() {
            risks.push(format!(
                "The fixes were not tried against these faults, which this run left out: {}.",
                untested.join(", ")
            ));
        }
        risks.extend(self.accepted().flat_map(|attempt| {
            attempt.flags.iter().map(|flag| format!("`{}` is flagged. {flag}", attempt.fix))
        }));
        let guarded = |attempt: &Attempt| {
            self.regressions
                .iter()
                .any(|test| (test.fault.as_ref(), &test.fix) == (Some(&attempt.fault), &attempt.fix))
        };
        let unguarded = self.accepted().filter(|attempt| !guarded(attempt));
        risks.extend(unguarded.map(|attempt| {
            format!("`{}` has no regression test: its failing trials did not repeat.", attempt.fix)
        }));
        risks.extend(self.stack.fixes.iter().filter_map(crate::cutoffs::describe));
        if !target.has_goal() {
            risks.push(
                "The target has no `goal`, so a fix that drops work but still answers would go unnoticed."
                    .into(),
            );
        }
        if latest.model == ModelKind::Replayed {
            risks.push(
                "The model's answers were replayed, so nothing is claimed for others that it might give."
                    .into(),
            );
        }
        if !latest.hermetic {
            risks.push(
                "The agent ran natively, in real time, so a seed does not repeat a trial exactly.".into(),
            );
        }
        if let Some(claim) = &self.claim {
            risks.push(format!(
                "The bound holds per fault, as this run staged it, for the modelled backend and fault rates. Its faulted trials produced {}{}.",
                if claim.distinct_traces < EXACT_DISTINCT { "" } else { "about " },
                count(claim.distinct_traces, "distinct trace"),
            ));
        }
        risks
    }
}
