//! `bulwark merge`.

use std::path::PathBuf;

use anyhow::Result;
use bulwark_session::{DEFAULT_OUT, attack};

#[derive(clap::Args)]
pub struct Merge {
    /// Each shard's `--json` output
    ///
    /// Give files or pipes in any order. They may be gzipped, and each may hold up to 256 MiB.
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Where runs are stored [default: .bulwark]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Print one JSON document on stdout
    #[arg(long)]
    json: bool,
}

pub fn run(args: Merge) -> Result<bool> {
    attack::merge(&args.files, &args.out.unwrap_or(DEFAULT_OUT.into()), args.json)
}
