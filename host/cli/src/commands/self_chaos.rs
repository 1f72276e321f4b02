//! `bulwark self-chaos`.

use anyhow::Result;
use bulwark_common::seed::MAX_SEED;
use bulwark_report::page;
use bulwark_session::{SessionOptions, print, self_chaos};
use clap::value_parser;

use crate::flags::RunFlags;

#[derive(clap::Args)]
pub struct SelfChaos {
    #[command(flatten)]
    run: RunFlags,
    /// The random seed of the whole run
    ///
    /// Every trial's seed is derived from this one. It must be below 2^53.
    #[arg(long, value_name = "S", default_value_t = 42, value_parser = value_parser!(u64).range(..=MAX_SEED))]
    seed: u64,
}

pub fn run(args: SelfChaos) -> Result<bool> {
    let options = SessionOptions { seed: args.seed, ..args.run.options() };
    let report = self_chaos::run(&options)?;
    print(options.json, &report, |report| page::self_chaos(report).terminal())?;
    Ok(report.recovered == report.scenarios.len())
}
