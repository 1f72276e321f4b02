//! Swarm search: each trial has a few of the faults, at random rates. With all of them on at once,
//! the first to strike would hide the others, and at their real rates they would hardly ever meet.

use anyhow::Result;
use bulwark_common::seed;
use bulwark_core::choice::{Choices, Steer};
use bulwark_runner::event::RunEvent;
use bulwark_runner::loaded_fault::sample_indexes;

use crate::finding::FindingSet;
use crate::pool::{FaultPool, PartSteering};

const MAX_FAULTS_PER_TRIAL: usize = 8;
const RATES: [f64; 4] = [0.15, 0.4, 0.7, 1.0];
/// The share of the time that the swarm may use. The rest is for shrinking or the exhaustive search.
const SHARE_OF_TIME: f64 = 0.5;
const BATCH_TRIALS: usize = 256;

fn random_steering(pool: &FaultPool, seed: u64) -> PartSteering {
    let mut choices = Choices::new(seed);
    let size = choices
        .choose("swarm", "", "size", &vec![1.0; pool.len().min(MAX_FAULTS_PER_TRIAL)])
        .map_or(0, |index| index + 1);
    let present = sample_indexes(&mut choices, pool.len(), size);
    let mut rate = || RATES[choices.choose("swarm", "", "rate", &[1.0; RATES.len()]).unwrap_or_default()];
    present
        .into_iter()
        .map(|part| (part, (!pool.is_unsteerable(part)).then(|| Steer::Rate(rate()))))
        .collect()
}

/// Runs the swarm search, and returns how many trials ran and how many failed.
pub fn run(pool: &FaultPool, findings: &mut FindingSet) -> Result<(u64, u64)> {
    let (runner, options) = (pool.search.runner, pool.search.options);
    runner.emit(RunEvent::Batch {
        purpose: "swarm",
        fault: Some("several at once"),
        trials: options.swarm_trials,
    });
    let is_over = || (options.time_used)() >= SHARE_OF_TIME;
    let (mut ran, mut failed) = (0, 0);
    for start in (0..options.swarm_trials).step_by(BATCH_TRIALS).take_while(|_| !is_over()) {
        let numbers = start..options.swarm_trials.min(start + BATCH_TRIALS as u64);
        let seeds: Vec<_> = numbers.map(|number| seed::derive(options.seed, "swarm", number)).collect();
        // Shrink each failure at once, so that none is left unshrunk when time runs out.
        let trials = runner.in_parallel(&seeds, |&seed| {
            if is_over() {
                return Ok(None);
            }
            let (trace, verdict) = pool.run(seed, &random_steering(pool, seed))?;
            runner.emit_trial(seed, &trace, &verdict);
            pool.failure(seed, &trace, &verdict)
                .map_or(Ok(Vec::new()), |failure| findings.shrink(&failure))
                .map(Some)
        })?;
        for shrunk in trials.into_iter().flatten() {
            (ran, failed) = (ran + 1, failed + u64::from(!shrunk.is_empty()));
            shrunk.into_iter().for_each(|failure| findings.merge(failure));
        }
    }
    Ok((ran, failed))
}
