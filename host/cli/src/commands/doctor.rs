//! `bulwark doctor`.

use std::path::PathBuf;

use anyhow::Result;
use bulwark_report::terminal;
use bulwark_session::{doctor, print};

#[derive(clap::Args)]
#[command(after_help = "The exit code is 1 if the target lacks something that it needs.")]
pub struct Doctor {
    /// A folder with a bulwark.toml
    ///
    /// If the folder has none, only the machine is checked.
    #[arg(long, default_value = ".")]
    target: PathBuf,
    /// Print one JSON document on stdout
    #[arg(long)]
    json: bool,
}

pub fn run(args: Doctor) -> Result<bool> {
    let report = doctor::run(&args.target)?;
    print(args.json, &report, terminal::doctor).map(|()| report.ok)
}
