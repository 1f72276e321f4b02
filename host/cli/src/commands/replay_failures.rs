//! `bulwark replay-failures`.

use anyhow::Result;
use bulwark_common::limits::MAX_TRIALS;
use bulwark_session::{Session, rerun};
use clap::value_parser;

use crate::flags::{RunFlags, TraceFlags};

#[derive(clap::Args)]
pub struct ReplayFailures {
    #[command(flatten)]
    run: RunFlags,
    /// How many recent failures to run [default: 50; native agent: 10]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_TRIALS))]
    last: Option<u64>,
    /// Save the trials as regression tests
    ///
    /// Each trial that fails or passes is saved in the target's regressions/ folder, and any pack that it
    /// needs is copied into faults/. Seeds that already have a test are skipped, and no file is replaced.
    #[arg(long)]
    into_specs: bool,
    /// Take the failures from the latest run's trace in neatlogs
    ///
    /// `--trace` does the same for another trace, so you can replay a failure from CI on your own machine.
    #[arg(long)]
    neatlogs: bool,
    #[command(flatten)]
    trace: TraceFlags,
}

pub fn run(args: ReplayFailures) -> Result<bool> {
    let trace = Some(args.trace.source()).filter(|source| args.neatlogs || source.id.is_some());
    rerun::run(&Session::open(args.run.options())?, args.last, trace, args.into_specs)
}
