//! Follows up leads: worse pairs too few to be significant, whose tasks and faults are rerun on new seeds.
//!
//! Only the new pairs count as evidence. The likelihood-ratio test is sequential, so it may stop at any time.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use bulwark_core::Target;
use bulwark_core::aim::Aim;
use bulwark_core::stats::GATE_ALPHA;

use crate::observation::{Observation, Pair};
use crate::report::{Finding, Lead};

const ROUND_PAIRS: u64 = 8;
const MOST_PAIRS: u64 = 4_000;
const MOST_NATIVE_PAIRS: u64 = 400;
/// A lead with no better pairs is dropped after this many times the pairs that it took to see a worse one.
const PATIENCE: u64 = 4;
/// The alternative hypotheses: the chance that a differing pair is a worse one, if the change is worse.
const ALTERNATIVES: [f64; 3] = [0.7, 0.9, 1.0];
/// A lead is dropped once its likelihood ratio is below this, even with more worse pairs than better ones.
const FUTILE: f64 = 0.2;
/// A lead that ends without blocking is a warning if its likelihood ratio is at least this.
const SUSPECT: f64 = 20.0;

/// What a rerun keeps from a pair: the task, and where the fault struck.
pub type Cell = (Option<usize>, Option<Aim>);

/// One way in which a trial can be worse than the other trial of its pair.
#[derive(Clone, Copy, PartialEq)]
enum Symptom {
    Rule(usize),
    Misleads,
    Fails,
    MissesGoal,
    Crashes,
}

impl Symptom {
    /// Returns 1 if only the change has the symptom, -1 if only the base has it, and otherwise 0.
    fn in_pair(self, pair: &Pair) -> i64 {
        let (base, change) = (&pair.base, &pair.change);
        // A call that only one side makes is struck only there, so some symptoms need both sides alike.
        let is_even = !pair.has_gap() && base.fired == change.fired;
        let (counts, has): (bool, &dyn Fn(&Observation) -> bool) = match self {
            Self::Rule(rule) => (true, &move |side| side.broken.contains(&rule)),
            Self::Misleads => (!pair.has_gap(), &|side| side.misled),
            Self::Fails => (is_even, &|side| side.broke),
            Self::MissesGoal => (is_even && !base.broke && !change.broke, &|side| !side.goal_met),
            Self::Crashes => (is_even && !base.broke && !change.broke, &|side| side.crashed),
        };
        if counts { i64::from(has(change)) - i64::from(has(base)) } else { 0 }
    }

    fn says(self, target: &Target) -> String {
        match self {
            Self::Rule(rule) => format!("breaks \"{}\"", target.rules[rule].says),
            Self::Misleads => "misses the goal and answers as usual".into(),
            Self::Fails => "fails".into(),
            Self::MissesGoal => "misses the goal".into(),
            Self::Crashes => "crashes".into(),
        }
    }
}

fn cell(pair: &Pair) -> Cell {
    (pair.change.task, pair.change.strike.clone())
}

/// Returns the likelihood ratio: how much likelier these counts are if the change is worse than if not.
/// If the change is not worse, the chance that the ratio ever reaches `1 / α` is at most α.
fn evidence(worse: u64, better: u64) -> f64 {
    let ratio = |chance: &f64| (2.0 * chance).powi(worse as i32) * (2.0 - 2.0 * chance).powi(better as i32);
    ALTERNATIVES.iter().map(ratio).sum::<f64>() / ALTERNATIVES.len() as f64
}

/// A callback that runs one pair on a new seed for each scenario, under the named fault.
pub type Retry<'a> = &'a mut dyn FnMut(Option<&str>, &[Cell]) -> Result<Vec<Pair>>;

/// Tests each lead in the pairs, and stops at the first that blocks. `pairs` must be grouped by fault.
pub fn follow(target: &Target, common_rules: usize, pairs: &[Pair], retry: Retry) -> Result<Vec<Lead>> {
    let others = [Symptom::Misleads, Symptom::Fails, Symptom::MissesGoal, Symptom::Crashes];
    let mut open = Vec::new();
    for pairs in pairs.chunk_by(|a, b| a.trial.fault == b.trial.fault) {
        // Symptoms that occur in exactly the same pairs count as one lead.
        let mut patterns = BTreeSet::new();
        for symptom in (0..common_rules).map(Symptom::Rule).chain(others) {
            let pattern: Vec<_> = pairs.iter().map(|pair| symptom.in_pair(pair)).collect();
            if pattern.contains(&1) && patterns.insert(pattern) {
                open.push((symptom, pairs));
            }
        }
    }
    open.sort_by_key(|(symptom, pairs)| -pairs.iter().map(|pair| symptom.in_pair(pair)).sum::<i64>());
    let most = target.by_trial_cost(MOST_PAIRS, MOST_NATIVE_PAIRS);
    let mut leads = Vec::new();
    for (symptom, pairs) in &open {
        leads.push(test(*symptom, symptom.says(target), pairs, (open.len(), most), retry)?);
        if leads.last().is_some_and(|lead| lead.finding == Finding::Blocks) {
            break;
        }
    }
    Ok(leads)
}

/// Tests one lead on at most `most` new pairs. The gate's α is divided among `leads` leads.
fn test(
    symptom: Symptom,
    says: String,
    first: &[Pair],
    (leads, most): (usize, u64),
    retry: Retry,
) -> Result<Lead> {
    let mut net = BTreeMap::<Cell, i64>::new();
    first.iter().for_each(|pair| *net.entry(cell(pair)).or_default() += symptom.in_pair(pair));
    let worse: Vec<_> = first.iter().filter(|pair| symptom.in_pair(pair) > 0).collect();
    let has_wins = first.iter().any(|pair| symptom.in_pair(pair) < 0);
    let patience = if has_wins { ROUND_PAIRS } else { PATIENCE * (first.len() / worse.len()) as u64 };
    let mut lead =
        Lead { says, example: worse[0].trial.clone(), pairs: 0, worse: 0, better: 0, finding: Finding::Same };
    loop {
        // The scenarios that look worst so far get the new pairs.
        let worst = net.values().copied().max().unwrap_or_default();
        let cells: Vec<_> =
            net.iter().filter(|(_, net)| **net > 0 && 2 * **net > worst).map(|(cell, _)| cell).collect();
        let strength = evidence(lead.worse, lead.better);
        let has_faded = strength < FUTILE || (lead.pairs >= patience && lead.worse <= lead.better);
        if cells.is_empty() || has_faded || lead.pairs >= most {
            lead.finding = if strength >= SUSPECT { Finding::Warns } else { Finding::Same };
            return Ok(lead);
        }
        let round: Vec<_> = (lead.pairs..lead.pairs + ROUND_PAIRS)
            .map(|turn| cells[turn as usize % cells.len()].clone())
            .collect();
        for (cell, pair) in round.iter().zip(retry(lead.example.fault.as_deref(), &round)?) {
            let sign = symptom.in_pair(&pair);
            *net.entry(cell.clone()).or_default() += sign;
            (lead.pairs, lead.worse, lead.better) =
                (lead.pairs + 1, lead.worse + u64::from(sign > 0), lead.better + u64::from(sign < 0));
        }
        if evidence(lead.worse, lead.better) >= leads as f64 / GATE_ALPHA {
            return Ok(Lead { finding: Finding::Blocks, ..lead });
        }
    }
}

#[cfg(test)]
mod tests {
    use bulwark_common::seed::derive;

    use super::super::report::Example;
    use super::*;

    /// Counts how many of 200 gates, with two pairs for each of ten tasks, find a lead that blocks.
    /// `fails` gives the chance in percent that a side fails a task.
    fn blocked(fails: impl Fn(usize, bool) -> u64) -> usize {
        let is_blocked = |gate: &u64| {
            let mut number = 0;
            let mut pair = |task: usize| {
                number += 1;
                let side = |is_change: bool| Observation {
                    broke: derive(*gate, "side", 2 * number + u64::from(is_change)) % 100
                        < fails(task, is_change),
                    task: Some(task),
                    ..Default::default()
                };
                Pair { trial: Example { fault: None, seed: number }, base: side(false), change: side(true) }
            };
            let first: Vec<_> = (0..20).map(|turn| pair(turn % 10)).collect();
            let retry: Retry =
                &mut |_, cells| Ok(cells.iter().map(|(task, _)| pair(task.unwrap())).collect());
            first.iter().any(|pair| Symptom::Fails.in_pair(pair) > 0)
                && test(Symptom::Fails, String::new(), &first, (1, MOST_NATIVE_PAIRS), retry).unwrap().finding
                    == Finding::Blocks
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
