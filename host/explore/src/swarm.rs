//! Swarm search: each trial has a few of the faults, at random rates. With all of them on at once,
//! the first to strike would hide the others, and at their real rates they would hardly ever meet.

use anyhow::Result;
use bulwark_common::seed;
use bulwark_core::choice::{Choices, Steer};
use bulwark_runner::attack::sample;
use bulwark_runner::event::Event;

use crate::finding::Findings;
use crate::roster::{Orders, Roster};

const MOST_FAULTS: usize = 8;
const RATES: [f64; 4] = [0.15, 0.4, 0.7, 1.0];
/// The share of the time that the swarm may use. The rest is for shrinking or the exhaustive search.
const SHARE_OF_TIME: f64 = 0.5;
const BATCH_TRIALS: usize = 256;

fn orders(roster: &Roster, seed: u64) -> Orders {
    let mut choices = Choices::new(seed);
    let size = choices
        .choose("swarm", "", "size", &vec![1.0; roster.len().min(MOST_FAULTS)])
        .map_or(0, |index| index + 1);
    let present = sample(&mut choices, roster.len(), size);
    let mut rate = || RATES[choices.choose("swarm", "", "rate", &[1.0; RATES.len()]).unwrap_or_default()];
    present.into_iter().map(|actor| (actor, (!roster.is_blunt(actor)).then(|| Steer::Rate(rate())))).collect()
}

/// Runs the swarm search, and returns how many trials ran and how many failed.
pub fn run(roster: &Roster, findings: &mut Findings) -> Result<(u64, u64)> {
    let (arena, plan) = (roster.search.arena, roster.search.plan);
    arena.emit(Event::Batch { purpose: "swarm", fault: Some("several at once"), trials: plan.swarm_trials });
    let is_over = || (plan.time_used)() >= SHARE_OF_TIME;
    let (mut ran, mut failed) = (0, 0);
    for start in (0..plan.swarm_trials).step_by(BATCH_TRIALS).take_while(|_| !is_over()) {
        let numbers = start..plan.swarm_trials.min(start + BATCH_TRIALS as u64);
        let seeds: Vec<_> = numbers.map(|number| seed::derive(plan.seed, "swarm", number)).collect();
        // Shrink each failure at once, so that none is left unshrunk when time runs out.
        let trials = arena.in_parallel(&seeds, |&seed| {
            if is_over() {
                return Ok(None);
            }
            let (trace, verdict) = roster.run(seed, &orders(roster, seed))?;
            arena.announce(seed, &trace, &verdict);
            roster
                .case(seed, &trace, &verdict)
                .map_or(Ok(Vec::new()), |case| findings.shrink(&case))
                .map(Some)
        })?;
        for shrunk in trials.into_iter().flatten() {
            (ran, failed) = (ran + 1, failed + u64::from(!shrunk.is_empty()));
            shrunk.into_iter().for_each(|case| findings.merge(case));
        }
    }
    Ok((ran, failed))
}
