//! `bulwark replay`.

use anyhow::Result;
use bulwark_common::limits::MAX_TRIES;
use clap::value_parser;

use crate::flags::TrialFlags;

#[derive(clap::Args)]
pub struct Replay {
    #[command(flatten)]
    trial: TrialFlags,
    /// Run the trial N times, and show the first failure [default: 1]
    ///
    /// The default is 3 under a fault if the agent is not deterministic. Bulwark also checks whether all the
    /// tries do the same thing.
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_TRIES))]
    tries: Option<u64>,
}

pub fn run(args: Replay) -> Result<bool> {
    args.trial.open()?.replay(args.tries)
}
