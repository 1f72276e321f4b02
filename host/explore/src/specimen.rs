//! Finds one failing trial of a stack and shrinks it, to show to a model.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use bulwark_core::trace::Trace;
use bulwark_runner::Arena;
use bulwark_runner::arena::{Bout, Build};
use bulwark_runner::attack::Attack;

use crate::finding::Findings;
use crate::roster::Roster;
use crate::{Plan, Search};

const SHRINKING_TRIALS: u32 = 200;
const NATIVE_SHRINKING_TRIALS: u32 = 4;
/// How many seeds to try, since a native agent may pass on a seed that it once failed.
const SEEDS_TRIED: usize = 3;

/// Returns a shrunk failing trial and the rules that it breaks, or `None` if the first seeds all pass.
pub fn specimen(
    arena: &Arena,
    build: &Build,
    attack: &Attack,
    seeds: &[u64],
) -> Result<Option<(Trace, Vec<String>)>> {
    let target = &arena.target;
    let (used, allowed) =
        (AtomicU32::new(0), target.by_trial_cost(SHRINKING_TRIALS, NATIVE_SHRINKING_TRIALS));
    // The budget is in trials, so that a model is shown the same on any machine.
    let time_used = || f64::from(used.fetch_add(1, Relaxed)) / f64::from(allowed);
    let plan = Plan {
        seed: 0,
        swarm_trials: 0,
        max_faults: 0,
        scenarios: 0,
        max_schedules: 0,
        time_used: &time_used,
    };
    let search = Search::new(arena, &plan, build, std::slice::from_ref(attack));
    for &seed in seeds.iter().take(SEEDS_TRIED) {
        let (trace, verdict) = arena.trial(Bout { build, attack: Some(attack) }, seed)?;
        let roster = Roster::new(&search, &[seed])?;
        let Some(case) = roster.case(seed, &trace, &verdict) else { continue };
        let smallest = Findings::new(&roster).shrink(&case)?.remove(0);
        let shrunk = roster.run(seed, &roster.orders(&smallest.injections, &[]))?;
        let (trace, verdict) = if shrunk.1.failed() { shrunk } else { (trace, verdict) };
        return Ok(Some((trace, verdict.broken_rules(target))));
    }
    Ok(None)
}
