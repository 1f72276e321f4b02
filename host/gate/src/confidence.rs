//! How far a gate's verdict can be trusted, and what it could not test.

use std::collections::BTreeSet;

use bulwark_common::http::Effect;
use bulwark_common::text::count;
use bulwark_core::Target;
use itertools::Itertools;

use crate::alignment::Alignment;
use crate::observation::TrialPair;
use crate::report::{Deduction, GateConfidence, GradingSummary, Measure};

const ENOUGH_TASKS: usize = 50;
/// The gate loses confidence if it could miss a drop in the pass rate of more than this many points.
const MAX_MISSABLE_DROP: f64 = 10.0;
/// The sum of the normal quantiles for α = 0.02 over ten tests and for 95% power.
const QUANTILES: f64 = 2.878 + 1.645;
const FAULTS_NAMED: usize = 10;

pub struct GateEvidence<'a> {
    pub target: &'a Target,
    pub alignment: &'a Alignment,
    pub pairs: &'a [TrialPair],
    pub has_traffic: bool,
    pub grading: Option<&'a GradingSummary>,
    pub touches_model: bool,
    /// A live model answered both sides.
    pub is_live: bool,
}

/// Estimates the least drop in points found 95% of the time. `noise` is the share of chance differences.
fn detectable_drop(pairs: usize, noise: f64) -> f64 {
    // Solves drop = QUANTILES * sqrt((noise + drop) / pairs).
    let scale = QUANTILES * QUANTILES / pairs.max(1) as f64;
    (50.0 * (scale + (scale * scale + 4.0 * scale * noise).sqrt())).min(100.0)
}

impl GateEvidence<'_> {
    fn missable_drop(&self) -> f64 {
        let drop = |is_clean: bool| {
            let pairs = self.pairs.iter().filter(|pair| pair.is_clean() == is_clean);
            let values: Vec<_> = pairs.filter_map(|pair| pair.values(Measure::Rules)).collect();
            let worse = values.iter().filter(|(base, change)| change > base).count();
            let better = values.iter().filter(|(base, change)| change < base).count();
            detectable_drop(values.len(), 2.0 * worse.min(better) as f64 / values.len().max(1) as f64)
        };
        drop(true).min(drop(false)).round()
    }

    fn unfired_faults(&self) -> Vec<String> {
        let names =
            self.pairs.iter().filter_map(|pair| Some((pair.trial.fault.as_ref()?, pair.change.fired)));
        let fired: BTreeSet<_> = names.clone().filter(|(_, fired)| *fired).map(|(name, _)| name).collect();
        let unfired = names.map(|(name, _)| name).filter(|name| !fired.contains(name));
        unfired.sorted().dedup().map(|name| format!("`{name}`")).collect()
    }

    /// Lists each weakness of this gate's evidence, with the points that it deducts from the score.
    fn deductions(&self) -> Vec<Deduction> {
        let Self { target, pairs, .. } = *self;
        let mut deductions = Vec::new();
        let mut deduct = |points, reason: &str| deductions.push(Deduction { points, reason: reason.into() });
        if !self.has_traffic {
            deduct(15, "Real traffic: the tasks are the target's own. `--traffic` takes real ones.");
        } else if target.tasks.len() < ENOUGH_TASKS {
            let tasks = count(target.tasks.len() as u64, "distinct task");
            deduct(10, &format!("The breadth of real traffic: there were only {tasks}."));
        }
        let drop = self.missable_drop();
        if drop > MAX_MISSABLE_DROP {
            let reason = format!("A drop of less than about {drop} points, which so few pairs could miss.");
            deduct((drop - MAX_MISSABLE_DROP).min(25.0) as u32, &format!("{reason} Raise `--trials`."));
        }
        let (gaps, all) = (pairs.iter().filter(|pair| !pair.is_compared()).count(), pairs.len());
        if gaps > 0 {
            let reason = format!("{gaps} of {all} pairs, in which the backend had no answer for a request.");
            deduct((60 * gaps).div_ceil(all) as u32, &reason);
        }
        if pairs.iter().all(TrialPair::is_clean) {
            deduct(15, "Faults: none ran.");
        }
        let unfired = self.unfired_faults();
        if !unfired.is_empty() {
            let names = unfired.iter().take(FAULTS_NAMED).join(", ");
            let more = if unfired.len() > FAULTS_NAMED { " and others" } else { "" };
            let reason = format!("Faults that never fired on the change: {names}{more}.");
            deduct((2 * unfired.len()).min(10) as u32, &reason);
        }
        if !self.is_live && target.endpoints.iter().any(|endpoint| endpoint.effect == Effect::Model) {
            deduct(10, "The real model: its answers were scripted, replayed or simulated.");
        }
        if !self.is_live && self.touches_model {
            deduct(15, "What the changed prompts or model calls do to a real model's answers.");
        }
        if let Some(grading) = self.grading.filter(|grading| grading.failed > 0 || grading.pairs == 0) {
            let why = grading.trouble.as_deref().unwrap_or("no pair had two answers");
            deduct(10, &format!("Answers that the grader did not mark: {why}."));
        }
        if !target.has_goal() {
            deduct(10, "Whether the work got done: the base has no `goal`.");
        }
        if !self.alignment.edits.is_empty() {
            deduct(10, "The change on its own terms: it edits what judges it.");
        }
        if !target.is_repeatable() {
            deduct(5, "Exact repeats: the agent ran in real time, or does not repeat itself.");
        }
        deductions
    }

    /// Returns the confidence score, and a list of what could not be tested.
    pub fn assess(&self) -> (GateConfidence, Vec<String>) {
        let deductions = self.deductions();
        let services =
            "The real services: each side met its own backend, and only the faults that were staged.";
        let answers = match self.grading.filter(|grading| grading.pairs > 0) {
            Some(_) => {
                "The answers under faults, and any that were not marked. A model's mark is an opinion."
            }
            None => "Whether answers are right or well put, beyond their claims being in a tool's result.",
        };
        let mut untested = deductions.iter().map(|deduction| deduction.reason.clone()).collect_vec();
        untested.extend_from_slice(&self.alignment.untested);
        untested.extend([services.into(), answers.into()]);
        let score = 100u32.saturating_sub(deductions.iter().map(|deduction| deduction.points).sum());
        (GateConfidence { score, deductions }, untested)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fewer_pairs_and_more_noise_hide_a_larger_drop() {
        let drops =
            [(400, 0.0), (400, 0.18), (20, 0.0)].map(|(pairs, noise)| detectable_drop(pairs, noise).round());
        assert_eq!(drops, [5.0, 12.0, 100.0]);
    }
}
