//! `bulwark merge`.

use std::path::PathBuf;

use anyhow::Result;
use bulwark_session::{DEFAULT_OUT, attack};

#[derive(clap::Args)]
pub struct Merge {
    /// What each shard printed with `--json`, in any order
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Where the run is kept [default: .bulwark]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Print one JSON document on stdout, and nothing else
    #[arg(long)]
    json: bool,
}

pub fn run(args: Merge) -> Result<bool> {
    attack::merge(&args.files, &args.out.unwrap_or(DEFAULT_OUT.into()), args.json)
}
