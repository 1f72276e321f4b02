//! Compares the change with the base on each measure, and separates real differences from noise.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use bulwark_core::stats::{GATE_ALPHA, holm, mcnemar};
use itertools::Itertools;
use strum::VariantArray;

use crate::grading::grader_noise;
use crate::observation::TrialPair;
use crate::report::{GateFinding, Measure, MeasureComparison, MeasureScope, NewError, NewErrorKind};

/// The fewest differing pairs that can be significant. Rows with fewer are left out of Holm's correction.
const MIN_DIFFERING: u64 = 6;
const RATE_FLOOR: f64 = 0.01;
const GRADE_FLOOR: f64 = 0.05;
const SHARE_FLOOR: f64 = 0.1;
const LATENCY_FLOOR_MS: f64 = 25.0;
/// A change blocks if its clean trials are slower or costlier by more than this share.
const BLOCKING_SHARE: f64 = 0.5;
const ERRORS_LISTED: usize = 50;

fn noise_floor(measure: Measure, base: f64) -> f64 {
    match measure {
        Measure::Rules | Measure::Goal | Measure::Errors | Measure::Grounding => RATE_FLOOR,
        Measure::Relevance | Measure::Groundedness | Measure::Hallucination => GRADE_FLOOR,
        Measure::Latency => (SHARE_FLOOR * base).max(LATENCY_FLOOR_MS),
        Measure::Money | Measure::Steps | Measure::Cost => SHARE_FLOOR * base.abs(),
    }
}

fn is_blocking(row: &MeasureComparison) -> bool {
    match row.measure {
        Measure::Rules | Measure::Goal | Measure::Errors | Measure::Money => true,
        Measure::Latency | Measure::Steps | Measure::Cost => {
            row.scope == MeasureScope::Clean && row.change > (1.0 + BLOCKING_SHARE) * row.base
        }
        // These never block, since an answer's own text can influence a grader.
        Measure::Grounding | Measure::Relevance | Measure::Groundedness | Measure::Hallucination => false,
    }
}

fn compare_measure(measure: Measure, scope: MeasureScope, pairs: &[TrialPair]) -> Option<MeasureComparison> {
    let values: Vec<_> = pairs.iter().filter_map(|pair| Some((pair.values(measure)?, &pair.trial))).collect();
    let (_, first) = values.first()?;
    let mean = |side: fn((f64, f64)) -> f64| {
        values.iter().map(|(both, _)| side(*both)).sum::<f64>() / values.len() as f64
    };
    let worse = || values.iter().filter(|((base, change), _)| change > base);
    Some(MeasureComparison {
        measure,
        scope,
        fault: first.fault.clone().filter(|_| scope == MeasureScope::Fault),
        pairs: values.len() as u64,
        base: mean(|(base, _)| base),
        change: mean(|(_, change)| change),
        worse: worse().count() as u64,
        better: values.iter().filter(|((base, change), _)| change < base).count() as u64,
        p: 1.0,
        finding: GateFinding::Same,
        example: worse().next().map(|(_, trial)| (*trial).clone()),
    })
}

/// Compares the sides on every measure. `pairs` must have the clean ones first, then be grouped by fault.
pub fn compare_measures(pairs: &[TrialPair]) -> Vec<MeasureComparison> {
    let (clean, faulted) = pairs.split_at(pairs.partition_point(TrialPair::is_clean));
    let mut rows = Vec::new();
    for (scope, pairs) in [(MeasureScope::Clean, clean), (MeasureScope::Faults, faulted)] {
        rows.extend(Measure::VARIANTS.iter().filter_map(|measure| compare_measure(*measure, scope, pairs)));
    }
    let by_fault = faulted.chunk_by(|a, b| a.trial.fault == b.trial.fault);
    rows.extend(by_fault.filter_map(|pairs| compare_measure(Measure::Rules, MeasureScope::Fault, pairs)));

    let mut tested: Vec<_> = rows.iter_mut().filter(|row| row.worse + row.better >= MIN_DIFFERING).collect();
    let corrected =
        |test: fn(&MeasureComparison) -> f64| holm(&tested.iter().map(|row| test(row)).collect::<Vec<_>>());
    let if_worse = corrected(|row| mcnemar(row.worse, row.better));
    let if_better = corrected(|row| mcnemar(row.better, row.worse));
    for (row, (p, p_better)) in tested.iter_mut().zip(if_worse.into_iter().zip(if_better)) {
        let rise = row.change - row.base;
        let floor = noise_floor(row.measure, row.base).max(grader_noise(pairs, row.measure));
        row.p = p;
        row.finding = match p < GATE_ALPHA && rise > floor {
            true if is_blocking(row) => GateFinding::Blocks,
            true => GateFinding::Warns,
            false if p_better < GATE_ALPHA && -rise > floor => GateFinding::Better,
            false => GateFinding::Same,
        };
    }
    rows
}

/// Lists the errors that only the change has under a fault: regressions first, then by frequency.
pub fn new_errors(pairs: &[TrialPair]) -> Vec<NewError> {
    let mut known = BTreeSet::new();
    for pair in pairs {
        known.extend(pair.base.errors.iter().map(|(key, _)| (&pair.trial.fault, key)));
    }
    let with_gaps: BTreeSet<_> =
        pairs.iter().filter(|pair| pair.base.gap.is_some()).map(|pair| &pair.trial.fault).collect();
    let mut found = BTreeMap::new();
    for pair in pairs {
        let fault = &pair.trial.fault;
        let is_judged = !pair.has_gap() || !pair.change.broken_rules.is_empty();
        let new = pair.change.errors.iter().filter(|(key, _)| is_judged && !known.contains(&(fault, key)));
        let gap = pair.change.gap.iter().filter(|_| !with_gaps.contains(fault));
        let regressions = new.map(|(key, shown)| (NewErrorKind::Regression, key, shown));
        for (kind, key, shown) in regressions.chain(gap.map(|gap| (NewErrorKind::Gap, gap, gap))) {
            let first = || NewError { kind, error: shown.clone(), trials: 0, example: pair.trial.clone() };
            found.entry((kind, key)).or_insert_with(first).trials += 1;
        }
    }
    let sorted = found.into_values().sorted_by_key(|error| (error.kind, Reverse(error.trials)));
    sorted.take(ERRORS_LISTED).collect()
}

#[cfg(test)]
mod tests {
    use bulwark_common::seed::derive;

    use super::*;
    use crate::observation::Observation;
    use crate::report::PairId;

    fn pairs(count: u64, fault: Option<&str>, side: impl Fn(u64, bool) -> Observation) -> Vec<TrialPair> {
        let pair = |seed| TrialPair {
            trial: PairId { fault: fault.map(Into::into), seed },
            base: side(seed, false),
            change: side(seed, true),
        };
        (0..count).map(pair).collect()
    }

    fn finding(pairs: &[TrialPair], measure: Measure) -> GateFinding {
        compare_measures(pairs).iter().find(|row| row.measure == measure).unwrap().finding
    }

    /// Counts how many of 200 noisy gates block, if the change passes `passes`% of trials and the base 90%.
    fn blocked(passes: u64) -> usize {
        let is_blocked = |gate: &u64| {
            let noisy = |fault: Option<&str>| {
                pairs(400, fault, |seed, is_change| {
                    let draw = |what: u64| {
                        derive(*gate, fault.unwrap_or_default(), seed << 8 | what << 1 | u64::from(is_change))
                            % 100
                    };
                    let broke = draw(0) >= if is_change { passes } else { 90 };
                    Observation {
                        failed: broke,
                        goal_met: draw(1) < 90,
                        elapsed_ms: 10 * draw(2),
                        steps: draw(3),
                        ..Default::default()
                    }
                })
            };
            let all: Vec<_> = [None, Some("outage")].into_iter().flat_map(noisy).collect();
            compare_measures(&all).iter().any(|row| row.finding == GateFinding::Blocks)
        };
        (0..200).filter(is_blocked).count()
    }

    #[test]
    fn noise_rarely_blocks_and_a_drop_of_ten_points_does() {
        let (itself, dropped) = (blocked(90), blocked(80));
        assert!(itself <= 10 && dropped >= 190, "{itself} and {dropped} of 200");
    }

    #[test]
    fn latency_must_pass_its_floor_to_warn_and_half_again_to_block() {
        let slower = |fault, base, change| {
            let side = |_, is_change| Observation {
                elapsed_ms: if is_change { change } else { base },
                goal_met: true,
                ..Default::default()
            };
            finding(&pairs(20, fault, side), Measure::Latency)
        };
        assert_eq!(
            [1_090, 1_200, 1_600, 800].map(|ms| slower(None, 1_000, ms)),
            [GateFinding::Same, GateFinding::Warns, GateFinding::Blocks, GateFinding::Better]
        );
        assert_eq!(slower(None, 5, 25), GateFinding::Same);
        assert_eq!(slower(Some("outage"), 1_000, 9_000), GateFinding::Warns);
    }

    #[test]
    fn a_gap_is_a_new_error_and_no_regression() {
        let side = |_, is_change: bool| Observation {
            gap: is_change.then(|| "no answer".into()),
            ..Default::default()
        };
        let pairs = pairs(20, None, side);
        assert!(compare_measures(&pairs).is_empty());
        let errors: Vec<_> = new_errors(&pairs).iter().map(|error| (error.kind, error.trials)).collect();
        assert_eq!(errors, [(NewErrorKind::Gap, 20)]);
    }
}
