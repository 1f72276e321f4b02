//! `bulwark leaderboard`.

use anyhow::Result;
use bulwark_common::limits::MAX_COMPARED_TRIALS;
use clap::value_parser;

use crate::flags::AttackFlags;

#[derive(clap::Args)]
pub struct Leaderboard {
    /// The models, each as PROVIDER:NAME or either part alone
    ///
    /// Separate the models with spaces or commas.
    #[arg(required = true, value_name = "MODEL", value_delimiter = ',')]
    models: Vec<String>,
    #[command(flatten)]
    attack: AttackFlags,
    /// Trials per model
    ///
    /// Each trial is a whole conversation with the model.
    #[arg(long, value_name = "N", default_value_t = 30, value_parser = value_parser!(u64).range(1..=MAX_COMPARED_TRIALS))]
    trials: u64,
}

pub fn run(args: Leaderboard) -> Result<()> {
    bulwark_session::leaderboard::run(args.attack.options(0), &args.models, args.trials)
}
