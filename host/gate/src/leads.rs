//! Follows up leads: worse pairs too few to be significant, whose tasks and faults are rerun on new seeds.
//!
//! Only the new pairs count as evidence. The likelihood-ratio test is sequential, so it may stop at any time.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use bulwark_core::Target;
use bulwark_core::aim::Aim;
use bulwark_core::stats::GATE_ALPHA;
use itertools::Itertools;

use crate::observation::{Observation, TrialPair};
use crate::report::{GateFinding, GateLead};

const ROUND_PAIRS: u64 = 8;
const MAX_PAIRS: u64 = 4_000;
const MAX_NATIVE_PAIRS: u64 = 400;
/// A lead with no better pairs is dropped after this many times the pairs that it took to see a worse one.
const PAIR_BUDGET_FACTOR: u64 = 4;
/// The alternative hypotheses: the chance that a differing pair is a worse one, if the change is worse.
const ALTERNATIVES: [f64; 3] = [0.7, 0.9, 1.0];
/// A lead is dropped once its likelihood ratio is below this, even with more worse pairs than better ones.
const DROP_BELOW_RATIO: f64 = 0.2;
/// A lead that ends without blocking is a warning if its likelihood ratio is at least this.
const WARN_AT_RATIO: f64 = 20.0;

/// What a rerun keeps from a pair: the task, and where the fault struck.
pub type PairScenario = (Option<usize>, Option<Aim>);

/// One way in which a trial can be worse than the other trial of its pair.
#[derive(Clone, Copy, PartialEq)]
enum Symptom {
    Rule(usize),
    SilentFailure,
    Fails,
    MissesGoal,
    Crashes,
}

impl Symptom {
    /// Returns 1 if only the change has the symptom, -1 if only the base has it, and otherwise 0.
    fn difference(self, pair: &TrialPair) -> i64 {
        let (base, change) = (&pair.base, &pair.change);
        // A call that only one side makes is struck only there, so some symptoms need both sides alike.
        let is_even = !pair.has_gap() && base.fired == change.fired;
        let (counts, has): (bool, &dyn Fn(&Observation) -> bool) = match self {
            Self::Rule(rule) => (true, &move |side| side.broken_rules.contains(&rule)),
            Self::SilentFailure => (!pair.has_gap(), &|side| side.failed_silently),
            Self::Fails => (is_even, &|side| side.failed),
            Self::MissesGoal => (is_even && !base.failed && !change.failed, &|side| !side.goal_met),
            Self::Crashes => (is_even && !base.failed && !change.failed, &|side| side.crashed),
        };
        if counts { i64::from(has(change)) - i64::from(has(base)) } else { 0 }
    }

    fn describe(self, target: &Target) -> String {
        match self {
            Self::Rule(rule) => format!("breaks \"{}\"", target.rules[rule].says),
            Self::SilentFailure => "misses the goal and answers as usual".into(),
            Self::Fails => "fails".into(),
            Self::MissesGoal => "misses the goal".into(),
            Self::Crashes => "crashes".into(),
        }
    }
}

fn scenario_of(pair: &TrialPair) -> PairScenario {
    (pair.change.task, pair.change.strike.clone())
}

/// Returns the likelihood ratio: how much likelier these counts are if the change is worse than if not.
/// If the change is not worse, the chance that the ratio ever reaches `1 / α` is at most α.
fn likelihood_ratio(worse: u64, better: u64) -> f64 {
    let ratio = |chance: &f64| (2.0 * chance).powi(worse as i32) * (2.0 - 2.0 * chance).powi(better as i32);
    ALTERNATIVES.iter().map(ratio).sum::<f64>() / ALTERNATIVES.len() as f64
}

/// A callback that runs one pair on a new seed for each scenario, under the named fault.
pub type RerunPairs<'a> = &'a mut dyn FnMut(Option<&str>, &[PairScenario]) -> Result<Vec<TrialPair>>;

/// Tests each lead in the pairs, and stops at the first that blocks. `pairs` must be grouped by fault.
pub fn test_leads(
    target: &Target,
    common_rules: usize,
    pairs: &[TrialPair],
    rerun: RerunPairs,
) -> Result<Vec<GateLead>> {
    let others = [Symptom::SilentFailure, Symptom::Fails, Symptom::MissesGoal, Symptom::Crashes];
    let mut open = Vec::new();
    for pairs in pairs.chunk_by(|a, b| a.trial.fault == b.trial.fault) {
        // Symptoms that occur in exactly the same pairs count as one lead.
        let mut patterns = BTreeSet::new();
        for symptom in (0..common_rules).map(Symptom::Rule).chain(others) {
            let pattern: Vec<_> = pairs.iter().map(|pair| symptom.difference(pair)).collect();
            if pattern.contains(&1) && patterns.insert(pattern) {
                open.push((symptom, pairs));
            }
        }
    }
    open.sort_by_key(|(symptom, pairs)| -pairs.iter().map(|pair| symptom.difference(pair)).sum::<i64>());
    let most = target.by_trial_cost(MAX_PAIRS, MAX_NATIVE_PAIRS);
    let mut leads = Vec::new();
    for (symptom, pairs) in &open {
        leads.push(test_lead(*symptom, symptom.describe(target), pairs, (open.len(), most), rerun)?);
        if leads.last().is_some_and(|lead| lead.finding == GateFinding::Blocks) {
            break;
        }
    }
    Ok(leads)
}

/// Tests one lead on at most `most` new pairs. The gate's α is divided among `leads` leads.
fn test_lead(
    symptom: Symptom,
    says: String,
    first: &[TrialPair],
    (leads, most): (usize, u64),
    rerun: RerunPairs,
) -> Result<GateLead> {
    let mut net = BTreeMap::<PairScenario, i64>::new();
    first.iter().for_each(|pair| *net.entry(scenario_of(pair)).or_default() += symptom.difference(pair));
    let worse: Vec<_> = first.iter().filter(|pair| symptom.difference(pair) > 0).collect();
    let has_wins = first.iter().any(|pair| symptom.difference(pair) < 0);
    let pair_budget =
        if has_wins { ROUND_PAIRS } else { PAIR_BUDGET_FACTOR * (first.len() / worse.len()) as u64 };
    let example = worse[0].trial.clone();
    let mut lead = GateLead { says, example, pairs: 0, worse: 0, better: 0, finding: GateFinding::Same };
    loop {
        // The scenarios that look worst so far get the new pairs.
        let worst = net.values().copied().max().unwrap_or_default();
        let suspects = net.iter().filter(|(_, net)| **net > 0 && 2 * **net > worst);
        let scenarios = suspects.map(|(scenario, _)| scenario).collect_vec();
        let ratio = likelihood_ratio(lead.worse, lead.better);
        let should_drop =
            ratio < DROP_BELOW_RATIO || (lead.pairs >= pair_budget && lead.worse <= lead.better);
        if scenarios.is_empty() || should_drop || lead.pairs >= most {
            lead.finding = if ratio >= WARN_AT_RATIO { GateFinding::Warns } else { GateFinding::Same };
            return Ok(lead);
        }
        let turns = lead.pairs..lead.pairs + ROUND_PAIRS;
        let round = turns.map(|turn| scenarios[turn as usize % scenarios.len()].clone()).collect_vec();
        for (scenario, pair) in round.iter().zip(rerun(lead.example.fault.as_deref(), &round)?) {
            let sign = symptom.difference(&pair);
            *net.entry(scenario.clone()).or_default() += sign;
            lead.pairs += 1;
            lead.worse += u64::from(sign > 0);
            lead.better += u64::from(sign < 0);
        }
        if likelihood_ratio(lead.worse, lead.better) >= leads as f64 / GATE_ALPHA {
            return Ok(GateLead { finding: GateFinding::Blocks, ..lead });
        }
    }
}

#[cfg(test)]
mod tests {
    use bulwark_common::seed::derive;

    use super::*;
    use crate::report::PairId;

    /// Counts how many of 200 gates, with two pairs for each of ten tasks, find a lead that blocks.
    /// `fails` gives the chance in percent that a side fails a task.
    fn blocked(fails: impl Fn(usize, bool) -> u64) -> usize {
        let is_blocked = |gate: &u64| {
            let mut number = 0;
            let mut pair = |task: usize| {
                number += 1;
                let side = |is_change: bool| Observation {
                    failed: derive(*gate, "side", 2 * number + u64::from(is_change)) % 100
                        < fails(task, is_change),
                    task: Some(task),
                    ..Default::default()
                };
                TrialPair {
                    trial: PairId { fault: None, seed: number },
                    base: side(false),
                    change: side(true),
                }
            };
            let first: Vec<_> = (0..20).map(|turn| pair(turn % 10)).collect();
            let rerun: RerunPairs =
                &mut |_, scenarios| Ok(scenarios.iter().map(|(task, _)| pair(task.unwrap())).collect());
            first.iter().any(|pair| Symptom::Fails.difference(pair) > 0)
                && test_lead(Symptom::Fails, String::new(), &first, (1, MAX_NATIVE_PAIRS), rerun)
                    .unwrap()
                    .finding
                    == GateFinding::Blocks
        };
        (0..200).filter(is_blocked).count()
    }

    #[test]
    fn one_task_that_always_fails_blocks_with_or_without_noise() {
        let with_noise = |noise| blocked(|task, is_change| if is_change && task == 3 { 100 } else { noise });
        assert_eq!(with_noise(0), 200);
        assert!(with_noise(10) >= 185, "{}", with_noise(10));
    }

    #[test]
    fn a_few_losses_and_no_wins_block() {
        assert!(blocked(|_, is_change| if is_change { 25 } else { 0 }) >= 190);
    }

    #[test]
    fn noise_alone_seldom_blocks() {
        assert!([5, 20, 50].into_iter().all(|noise| blocked(|_, _| noise) <= 6));
    }
}
