//! Swarm search: each trial has a few of the faults, at random rates. With all of them on at once,
//! the first to strike would hide the others, and at their real rates they would hardly ever meet.

use anyhow::Result;
use bulwark_common::seed;
use bulwark_core::choice::{Choices, Steer};
use bulwark_runner::{RunEvent, sample_indexes};

use crate::finding::FindingSet;
use crate::pool::{FaultPool, PartSteering};
use crate::report::SwarmReport;
use crate::timeouts::ObservedTimeout;

const MAX_FAULTS_PER_TRIAL: usize = 8;
/// Each fault in a trial takes one of these in place of its own rate. Its other triggers stay.
const RATES: [f64; 4] = [0.15, 0.4, 0.7, 1.0];
/// The share of the time that the swarm may use. The rest is for shrinking or the exhaustive search.
const SHARE_OF_TIME: f64 = 0.5;
const BATCH_TRIALS: usize = 256;

fn random_steering(pool: &FaultPool, seed: u64) -> PartSteering {
    let mut choices = Choices::new(seed);
    let sizes = vec![1.0; pool.len().min(MAX_FAULTS_PER_TRIAL)];
    let size = choices.choose("swarm", "", "size", &sizes).map_or(0, |index| index + 1);
    let present = sample_indexes(&mut choices, pool.len(), size);
    let mut rate = || RATES[choices.choose("swarm", "", "rate", &[1.0; RATES.len()]).unwrap_or_default()];
    let steer = |part| (part, (!pool.is_unsteerable(part)).then(|| Steer::Rate(rate())));
    present.into_iter().map(steer).collect()
}

/// Runs the swarm search, on a pool whose waits have been varied around `timeouts`.
pub fn run(pool: &FaultPool, found: &mut FindingSet, timeouts: Vec<ObservedTimeout>) -> Result<SwarmReport> {
    let (runner, options) = (pool.search.runner, pool.search.options);
    let wanted = options.swarm_trials;
    runner.emit(RunEvent::Batch { purpose: "swarm", fault: Some("several at once"), trials: wanted });
    let is_over = || (options.time_used)() >= SHARE_OF_TIME;
    let mut report = SwarmReport { trials: 0, failed: 0, timeouts };
    for start in (0..wanted).step_by(BATCH_TRIALS).take_while(|_| !is_over()) {
        let numbers = start..wanted.min(start + BATCH_TRIALS as u64);
        let seeds: Vec<_> = numbers.map(|number| seed::derive(options.seed, "swarm", number)).collect();
        // Shrink each failure at once, so that none is left unshrunk when time runs out.
        let trials = runner.in_parallel(&seeds, |&seed| {
            if is_over() {
                return Ok(None);
            }
            let (trace, verdict) = pool.run(seed, &random_steering(pool, seed))?;
            runner.emit_trial(seed, &trace, &verdict);
            let failure = pool.failure(seed, &trace, &verdict);
            failure.map_or(Ok(Vec::new()), |failure| found.shrink(&failure)).map(Some)
        })?;
        for shrunk in trials.into_iter().flatten() {
            report.trials += 1;
            report.failed += u64::from(!shrunk.is_empty());
            shrunk.into_iter().for_each(|failure| found.merge(failure));
        }
    }
    Ok(report)
}
