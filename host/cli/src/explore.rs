//! `explore`.

use std::time::Instant;

use anyhow::Result;
use bulwark_audit::TimeUsed;
use bulwark_explore::{ExploreOptions, ExploreVerdict};
use bulwark_report::{explore_files, terminal};
use bulwark_runner::clean_trial::gap_error;
use bulwark_store::{RunId, Store};

use crate::args;
use crate::session::{Selection, Session};

/// For the exhaustive search that follows a swarm that finds nothing.
const DEFAULT_MAX_FAULTS: u64 = 2;

#[expect(
    clippy::disallowed_methods,
    reason = "`--timeout` is in real time, and a search that it cuts short says so"
)]
pub fn clock(seconds: u32) -> TimeUsed {
    let started = Instant::now();
    Box::new(move || started.elapsed().as_secs_f64() / f64::from(seconds))
}

pub fn explore(args: &args::Explore) -> Result<bool> {
    let (id, session) = (
        RunId::new("explore"),
        Session::open(&args.attack.run.common, Selection::of(&args.attack, args.max_schedules))?,
    );
    let (runner, store) = (&session.runner, Store::create(&session.out)?);
    let time_used = clock(args.timeout);
    let (fewest_scenarios, most_scenarios) = session.runner.target.by_trial_cost((4, 16), (1, 4));
    let plan = ExploreOptions {
        seed: args.attack.seed,
        swarm_trials: args.trials.unwrap_or(if args.max_faults.is_some() {
            0
        } else {
            session.runner.target.by_trial_cost(2_000, 200)
        }),
        max_faults: args.max_faults.unwrap_or(DEFAULT_MAX_FAULTS) as usize,
        scenarios: args
            .scenarios
            .map_or(runner.target.tasks.len().clamp(fewest_scenarios, most_scenarios), |count| {
                count as usize
            }),
        max_schedules: args.max_schedules,
        time_used: &*time_used,
    };
    let mut exploration = bulwark_explore::run(runner, &plan)?;
    let files = explore_files::files(
        &runner.target,
        &mut exploration,
        &session.commands,
        &store.run_folder(&id.name),
    )?;
    session.print(&exploration, terminal::explore)?;
    session.save(
        &store,
        id,
        plan.seed,
        &runner.original_stack,
        files,
        serde_json::json!(exploration.verdict).as_str().unwrap_or_default(),
    )?;
    if let Some(gap) = exploration.gaps.gap.filter(|_| exploration.verdict == ExploreVerdict::Inconclusive) {
        return Err(gap_error("the search met a gap in the backend", &gap).into());
    }
    Ok(exploration.conclusion.held())
}
