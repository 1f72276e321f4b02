//! `bulwark generate`.

use anyhow::Result;
use bulwark_common::limits::{MAX_COMPARED_TRIALS, MAX_GENERATED_FAULTS};
use bulwark_session::{DEFAULT_TRIALS, generate};
use clap::value_parser;

use crate::flags::{AttackFlags, ModelFlag};

#[derive(clap::Args)]
pub struct Generate {
    #[command(flatten)]
    attack: AttackFlags,
    /// How many faults to ask for
    ///
    /// The most is 50.
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = value_parser!(u64).range(1..=MAX_GENERATED_FAULTS))]
    count: u64,
    /// Trials per new fault [default: as for `chaos`]
    ///
    /// The default is 200. For a native agent, the default is 100 in virtual time if Bulwark can fork its
    /// process, 50 in virtual time otherwise, and 20 in real time.
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_COMPARED_TRIALS))]
    trials: Option<u64>,
    #[command(flatten)]
    choice: ModelFlag,
}

pub fn run(args: Generate) -> Result<bool> {
    let options = args.attack.options(args.trials.unwrap_or(DEFAULT_TRIALS));
    generate::faults(options, args.choice.model.as_deref(), args.count as usize, args.trials)
}
