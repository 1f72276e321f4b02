//! `bulwark readback`.

use std::path::PathBuf;

use anyhow::Result;
use bulwark_report::page;
use bulwark_session::{DEFAULT_OUT, print, targets};

use crate::flags::TraceFlags;

#[derive(clap::Args)]
pub struct Readback {
    /// A folder with a bulwark.toml, or a built-in target
    ///
    /// The built-in targets are refundbot, researchbot, payoutbot and bench.
    #[arg(long, default_value = ".")]
    target: PathBuf,
    /// Where runs are stored [default: .bulwark]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    trace: TraceFlags,
    /// Print one JSON document on stdout
    #[arg(long)]
    json: bool,
}

pub fn run(args: Readback) -> Result<()> {
    let trace = args.trace.source().read(&args.out.unwrap_or(DEFAULT_OUT.into()), &args.target)?;
    print(args.json, &trace, |trace| {
        page::readback(trace, &targets::suggested_commands(&args.target)).terminal()
    })
}
