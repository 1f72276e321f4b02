//! The result of the whole loop: what `fix --json` prints.

use bulwark_common::text::count;
use bulwark_core::conclusion::Conclusion;
use bulwark_core::fault::Selected;
use bulwark_red::BlastRadius;
use bulwark_rules::coverage::untested_rules;
use bulwark_runner::{EXACT_DISTINCT, FaultScore, ModelKind, Proposal, Runner, Score, Scorecard, Stack};
use serde::Serialize;

use crate::advice::Advice;
use crate::claim::ProofClaim;
use crate::cutoffs;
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
    /// How to mend each weak link of `before` in the agent's own code.
    pub advice: Vec<Advice>,
    /// The target's usual faults that this run did not try.
    pub left_out: Vec<String>,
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

pub(crate) fn no_fix_against(fault: &str) -> String {
    format!("Blue has no fix that holds against `{fault}`.")
}

pub(crate) fn left_out_faults(runner: &Runner) -> Vec<String> {
    let usual = runner.target.faults.iter().filter(|fault| fault.selected == Selected::Always);
    usual.map(|fault| fault.name.clone()).filter(|name| runner.fault(name).is_err()).collect()
}

impl FixResult {
    pub fn accepted(&self) -> impl Iterator<Item = &Attempt> {
        self.attempts.iter().filter(|attempt| attempt.accepted)
    }

    /// Returns what keeps Blue from fixing a fault, if it knows.
    pub fn why_unfixed(&self, fault: &str) -> Option<&str> {
        let opening = no_fix_against(fault) + " ";
        self.obstacles.iter().find_map(|obstacle| obstacle.strip_prefix(&opening))
    }

    /// Lists the remaining risks: what this run did not test or prove.
    pub(super) fn remaining_risks(&self, runner: &Runner) -> Vec<String> {
        let mut risks = self.obstacles.clone();
        let latest = self.proof.as_ref().unwrap_or(&self.after);
        for FaultScore { name, implied, permanent, score, .. } in &latest.faults {
            let Score { trials, fired, gave_up, handed_off, .. } = *score;
            if fired == 0 && *implied {
                risks.push(format!("`{name}` never fired, so nothing is claimed for it."));
            }
            if *permanent && gave_up > 0 {
                let what = format!("In {gave_up} of {trials} trials this one gives up and says so.");
                risks.push(format!("No agent can outlast `{name}`. {what}"));
            }
            risks.extend(score.warnings.iter().map(|warning| format!("Under `{name}`: {warning}.")));
            if handed_off > 0 {
                let what = format!("{handed_off} of {trials} trials are handed to a person");
                risks.push(format!("Under `{name}`, {what}; it fired in {fired}."));
            }
        }
        risks.extend(untested_rules(&self.before.rules, |rule| {
            format!("No trial of Red's attack put this rule to the test: \"{}\"", rule.says)
        }));
        let left_out = self.left_out.join("`, `");
        if !left_out.is_empty() {
            risks.push(format!(
                "The fixes were not tried against these faults, which this run left out: `{left_out}`."
            ));
        }
        for Attempt { fix, flags, .. } in self.accepted() {
            risks.extend(flags.iter().map(|flag| format!("`{fix}` is flagged. {flag}")));
        }
        for Attempt { fault, fix, .. } in self.accepted() {
            if !self.regressions.iter().any(|test| test.fault.as_ref() == Some(fault) && test.fix == *fix) {
                risks.push(format!("`{fix}` has no regression test: its failing trials did not repeat."));
            }
        }
        risks.extend(self.stack.fixes.iter().filter_map(cutoffs::describe));
        let mut add = |risk: &str| risks.push(risk.into());
        if !runner.target.has_goal() {
            add("The target has no `goal`, so a fix that drops work but still answers would go unnoticed.");
        }
        if latest.model == ModelKind::Replayed {
            add("The model's answers were replayed, so nothing is claimed for others that it might give.");
        }
        if latest.model == ModelKind::Simulated {
            add(
                "The model was simulated: it kept to the recorded tasks, and after a failed tool it tried again or gave up. Nothing is claimed for what else a real one might do; `--live` tries that.",
            );
        }
        if !latest.hermetic {
            add(if runner.target.has_virtual_time() {
                "The agent does not repeat itself, so a seed does not repeat a trial exactly."
            } else {
                "The agent ran natively, in real time, so a seed does not repeat a trial exactly."
            });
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
