//! `bulwark build`.

use std::path::PathBuf;

use anyhow::Result;
use bulwark_common::SCHEMA;
use bulwark_report::setup::BuildSummary;
use bulwark_report::terminal;
use bulwark_session::{Session, components, print, targets};

#[derive(clap::Args)]
#[command(after_help = "A build runs the target's own code and its dependencies', outside any sandbox.")]
pub struct Build {
    /// A folder with a bulwark.toml
    #[arg(long, default_value = ".")]
    target: PathBuf,
    /// Also rebuild components that are up to date
    #[arg(long)]
    force: bool,
    // For a model's patch, which is built in a process of its own.
    #[arg(long, hide = true)]
    agent_only: bool,
    /// Print one JSON document on stdout
    #[arg(long)]
    json: bool,
}

pub fn run(args: Build) -> Result<()> {
    let components = components::build_all(&targets::find(&args.target)?, args.force, args.agent_only)?;
    if !args.agent_only {
        // Loading shows that each component fits the contract, and fills the compilation cache.
        Session::as_built(&args.target)?;
    }
    print(args.json, &BuildSummary { schema: SCHEMA, components }, terminal::built)
}
