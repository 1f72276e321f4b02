//! `bulwark rules`.

use anyhow::Result;
use bulwark_common::limits::MAX_TRIALS;
use bulwark_red::Red;
use bulwark_report::listing::{PatternListing, RuleListing};
use bulwark_report::terminal;
use bulwark_session::{Session, SessionOptions, generate, print};
use clap::value_parser;

use crate::flags::{AttackFlags, ModelFlag};

const DEFAULT_TRIALS: u64 = 50;
const DEFAULT_NATIVE_TRIALS: u64 = 2;

#[derive(clap::Args)]
pub struct Rules {
    #[command(flatten)]
    attack: AttackFlags,
    /// Trials per fault, or 0 for none [default: 50; native agent: 2]
    ///
    /// As many trials run with no fault. With `--compile`, the default is 20, or 2 for a native agent, and
    /// the most is 50.
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(..=MAX_TRIALS))]
    trials: Option<u64>,
    /// List the English sentence patterns that Bulwark understands
    #[arg(long)]
    patterns: bool,
    /// Have a model write checks for rules that match no pattern
    ///
    /// A check is saved only if it passes Bulwark's tests of it. The exit code is 1 if a rule is left without
    /// a check.
    #[arg(long, conflicts_with = "patterns")]
    compile: bool,
    #[command(flatten)]
    choice: ModelFlag,
}

/// Only `--compile` can fail. The listing shows a broken rule, and leaves failing on it to `chaos`.
pub fn run(args: Rules) -> Result<bool> {
    if args.compile {
        return generate::checks(args.attack.options(0), args.choice.model.as_deref(), args.trials);
    }
    let options = args.attack.options(args.trials.unwrap_or(DEFAULT_TRIALS));
    if args.patterns {
        return print(options.json, &PatternListing::default(), terminal::patterns).map(|()| true);
    }
    let session =
        Session::open(SessionOptions { is_quiet: true, runs_no_trial: args.trials == Some(0), ..options })?;
    let (runner, seed) = (&session.runner, session.options.seed);
    let trials = args.trials.unwrap_or(runner.target.by_trial_cost(DEFAULT_TRIALS, DEFAULT_NATIVE_TRIALS));
    let scorecard = if trials == 0 { None } else { Some(Red::attack(runner, seed, trials)?.1) };
    session.print(&RuleListing::new(&runner.target, scorecard.as_ref())?, terminal::rules).map(|()| true)
}
