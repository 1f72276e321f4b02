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
    /// How many failures to take, from the newest run back [default: 50, or 10 for a native agent]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_TRIALS))]
    last: Option<u64>,
    /// Keep them as regression tests in the target's folder
    #[arg(long)]
    into_specs: bool,
    /// Take them from the latest run's trace in neatlogs
    #[arg(long)]
    neatlogs: bool,
    #[command(flatten)]
    trace: TraceFlags,
}

pub fn run(args: ReplayFailures) -> Result<bool> {
    let trace = Some(args.trace.source()).filter(|source| args.neatlogs || source.id.is_some());
    rerun::run(&Session::open(args.run.options())?, args.last, trace, args.into_specs)
}
