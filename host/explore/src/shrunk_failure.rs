//! Finds one failing trial of a stack and shrinks it, to show to a model.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use bulwark_core::trace::Trace;
use bulwark_runner::{LoadedFault, LoadedStack, Runner, TrialSpec};

use crate::finding::FindingSet;
use crate::pool::FaultPool;
use crate::search::{ExploreOptions, Search};

/// The most trials to spend on shrinking.
const MAX_TRIALS: u32 = 200;
const MAX_NATIVE_TRIALS: u32 = 4;
/// How many seeds to try, since a native agent may pass on a seed that it once failed.
const SEEDS_TRIED: usize = 3;

/// Returns a shrunk failing trial and the rules that it breaks, or `None` if the first seeds all pass.
pub fn shrunk_failure(
    runner: &Runner,
    stack: &LoadedStack,
    fault: &LoadedFault,
    seeds: &[u64],
) -> Result<Option<(Trace, Vec<String>)>> {
    let target = &runner.target;
    let (used, allowed) = (AtomicU32::new(0), target.by_trial_cost(MAX_TRIALS, MAX_NATIVE_TRIALS));
    // The budget is in trials, so that a model is shown the same on any machine.
    let time_used = &|| f64::from(used.fetch_add(1, Relaxed)) / f64::from(allowed);
    let options =
        ExploreOptions { seed: 0, swarm_trials: 0, max_faults: 0, scenarios: 0, max_schedules: 0, time_used };
    let search = Search::new(runner, &options, stack);
    for &seed in seeds.iter().take(SEEDS_TRIED) {
        let (trace, verdict) = runner.run_trial(TrialSpec { stack, fault: Some(fault) }, seed)?;
        let pool = FaultPool::new(&search, std::slice::from_ref(fault), &[seed])?;
        let Some(failure) = pool.failure(seed, &trace, &verdict) else { continue };
        let smallest = FindingSet::new(&pool).shrink(&failure)?.remove(0);
        let shrunk = pool.run(seed, &pool.steering(&smallest.injections, &[]))?;
        let (trace, verdict) = if shrunk.1.failed() { shrunk } else { (trace, verdict) };
        return Ok(Some((trace, verdict.broken_rules(target))));
    }
    Ok(None)
}
