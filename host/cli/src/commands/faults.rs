//! `bulwark faults`.

use anyhow::Result;
use bulwark_report::listing::FaultListing;
use bulwark_report::terminal;
use bulwark_session::{Session, SessionOptions, targets};

use crate::flags::TargetFlags;

#[derive(clap::Args)]
pub struct Faults {
    #[command(flatten)]
    common: TargetFlags,
    /// Also list built-in faults that the target does not use
    #[arg(long)]
    all: bool,
}

/// Lists the target's faults, or outside any target those of the packs alone.
pub fn run(args: Faults) -> Result<()> {
    let options = SessionOptions { jobs: Some(1), runs_no_trial: true, ..args.common.options() };
    let files = targets::find_optional(&options.target)?;
    let has_target = files.is_some();
    let session = Session::from_files(files, options)?;
    session.print(&FaultListing::new(&session.runner.target, has_target, args.all), terminal::faults)
}
