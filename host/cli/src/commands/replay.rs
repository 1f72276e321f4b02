//! `bulwark replay`.

use anyhow::Result;
use bulwark_common::limits::MAX_TRIES;
use clap::value_parser;

use crate::flags::TrialFlags;

#[derive(clap::Args)]
pub struct Replay {
    #[command(flatten)]
    trial: TrialFlags,
    /// Run the seed this often, and show the first try that fails [default: 1, or 3 for a native agent under a fault]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_TRIES))]
    tries: Option<u64>,
}

pub fn run(args: Replay) -> Result<bool> {
    args.trial.open()?.replay(args.tries)
}
