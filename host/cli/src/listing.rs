//! `faults` and `rules`.

use std::path::Path;

use anyhow::Result;
use bulwark_red::Red;
use bulwark_report::listing::{FaultListing, PatternListing, RuleListing};
use bulwark_report::terminal;

use crate::args;
use crate::session::{self, Selection, Session};

const DEFAULT_TRIALS: u64 = 50;
const DEFAULT_NATIVE_TRIALS: u64 = 2;

/// Outside any target it lists the packs alone.
pub fn faults(args: &args::Faults) -> Result<bool> {
    let common = &args.common;
    let files = match session::find(&common.target) {
        Err(_) if common.target == Path::new(".") => None,
        files => Some(files?),
    };
    let is_real = files.is_some();
    let session = Session::over(
        files,
        common,
        Selection { jobs: Some(1), runs_no_trial: true, ..Selection::default() },
    )?;
    session.print(&FaultListing::new(&session.runner.target, is_real, args.all), terminal::faults)?;
    Ok(true)
}

/// A broken rule is only news here, and `chaos` is what fails on it.
pub fn rules(args: &args::Rules) -> Result<bool> {
    let common = &args.attack.run.common;
    if args.patterns {
        return session::print(common.json, &PatternListing::default(), terminal::patterns).map(|()| true);
    }
    let session = Session::open(
        common,
        Selection {
            is_quiet: true,
            runs_no_trial: args.trials == Some(0),
            ..Selection::of(&args.attack, args.trials.unwrap_or(DEFAULT_TRIALS))
        },
    )?;
    let trials =
        args.trials.unwrap_or(session.runner.target.by_trial_cost(DEFAULT_TRIALS, DEFAULT_NATIVE_TRIALS));
    let attack = (trials > 0).then(|| Red::attack(&session.runner, args.attack.seed, trials)).transpose()?;
    session.print(
        &RuleListing::new(&session.runner.target, attack.as_ref().map(|(_, scorecard)| scorecard))?,
        terminal::rules,
    )?;
    Ok(true)
}
