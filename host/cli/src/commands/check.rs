//! `bulwark check`.

use std::path::PathBuf;

use anyhow::Result;
use bulwark_common::limits::MAX_COMPARED_TRIALS;
use bulwark_session::{DEFAULT_TRIALS, Session, check};
use bulwark_store::RunId;
use clap::{ArgGroup, value_parser};

use crate::flags::{AttackFlags, ReportFlags};

#[derive(clap::Args)]
#[command(group(ArgGroup::new("of_a_baseline").args(["trials", "seed", "faults", "game_day", "stale", "degrade"]).multiple(true).requires("update_baseline")))]
pub struct Check {
    #[command(flatten)]
    attack: AttackFlags,
    /// The baseline to compare with [default: the target's resilience-baseline.json]
    ///
    /// The output of `bulwark chaos --json` also works as a baseline.
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// Run every fault, and save the results as the baseline
    ///
    /// `check` takes `--trials`, `--seed`, `--fault`, `--game-day`, `--stale` and `--degrade` only with this
    /// flag.
    #[arg(long, conflicts_with_all = ["junit", "markdown", "comment", "notify", "dry_run_notify"])]
    update_baseline: bool,
    /// Accept your edits to rules, faults or endpoints
    ///
    /// This writes the edits into the regression tests and the baseline, and then checks as usual. Commit
    /// those files.
    #[arg(long, conflicts_with = "update_baseline")]
    accept_edits: bool,
    /// Trials per fault in a new baseline [default: as for `chaos`]
    ///
    /// The default is 200. For a native agent, the default is 100 in virtual time if Bulwark can fork its
    /// process, 50 in virtual time otherwise, and 20 in real time.
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_COMPARED_TRIALS))]
    trials: Option<u64>,
    #[command(flatten)]
    reports: ReportFlags,
}

pub fn run(args: Check) -> Result<bool> {
    let id = RunId::new("check");
    if args.update_baseline {
        let session = Session::open(args.attack.options(args.trials.unwrap_or(DEFAULT_TRIALS)))?;
        return check::update_baseline(&session, id, args.baseline, session.trials(args.trials))
            .map(|()| true);
    }
    let delivery = args.reports.delivery()?;
    check::run(Session::open(args.attack.options(0))?, id, args.baseline, args.accept_edits, &delivery)
}
