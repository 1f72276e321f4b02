//! `bulwark explore`.

use anyhow::Result;
use bulwark_common::limits::{MAX_INJECTIONS, MAX_SCENARIOS, MAX_SCHEDULES, MAX_TRIALS};
use bulwark_explore::ExploreOptions;
use bulwark_session::{Session, explore};
use bulwark_store::RunId;
use clap::value_parser;

use crate::flags::AttackFlags;

/// For the exhaustive search that follows a swarm that finds nothing.
const DEFAULT_MAX_FAULTS: u64 = 2;

#[derive(clap::Args)]
pub struct Explore {
    #[command(flatten)]
    attack: AttackFlags,
    /// Try every combination of up to K injections, instead of random mixes
    ///
    /// An injection is one fault at one call. Without this flag, a random search that finds nothing is
    /// followed by every combination of up to two injections.
    #[arg(long, value_name = "K", value_parser = value_parser!(u64).range(1..=MAX_INJECTIONS))]
    max_faults: Option<u64>,
    /// Trials with random mixes of faults [default: 2000; native agent: 200]
    ///
    /// With `--max-faults`, the random search runs first only if you also give this flag.
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_TRIALS))]
    trials: Option<u64>,
    /// How many seeds each combination is tried on [default: one per task]
    ///
    /// The default is kept between 4 and 16, or between 1 and 4 for a native agent. The seeds derive from
    /// `--seed`, and cover different tasks first.
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_SCENARIOS))]
    scenarios: Option<u64>,
    /// Stop after this many combinations
    #[arg(long, value_name = "N", default_value_t = 1_000_000, value_parser = value_parser!(u64).range(1..=MAX_SCHEDULES))]
    max_schedules: u64,
    /// The time limit of the search
    ///
    /// No trial starts after this time. The random search gets half of it.
    #[arg(long, value_name = "SECONDS", default_value_t = 600, value_parser = value_parser!(u32).range(1..))]
    timeout: u32,
}

pub fn run(args: Explore) -> Result<bool> {
    let (id, session) = (RunId::new("explore"), Session::open(args.attack.options(args.max_schedules))?);
    let target = &session.runner.target;
    let swarm_trials = if args.max_faults.is_some() { 0 } else { target.by_trial_cost(2_000, 200) };
    let (fewest, most) = target.by_trial_cost((4, 16), (1, 4));
    let options = ExploreOptions {
        seed: session.options.seed,
        swarm_trials: args.trials.unwrap_or(swarm_trials),
        max_faults: args.max_faults.unwrap_or(DEFAULT_MAX_FAULTS) as usize,
        scenarios: args.scenarios.map_or(target.tasks.len().clamp(fewest, most), |count| count as usize),
        max_schedules: args.max_schedules,
        time_used: &*explore::start_timer(args.timeout),
    };
    explore::run(&session, id, &options)
}
