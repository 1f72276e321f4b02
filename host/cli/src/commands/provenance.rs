//! `bulwark provenance`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use bulwark_publish::git::LineProvenance;
use bulwark_report::page;
use bulwark_session::print;

#[derive(clap::Args)]
pub struct Provenance {
    /// The line, such as agent.py:15
    #[arg(value_name = "FILE:LINE", value_parser = place)]
    place: (String, u64),
    /// The folder that FILE is relative to
    #[arg(long, default_value = ".")]
    target: PathBuf,
    /// Print one JSON document on stdout
    #[arg(long)]
    json: bool,
}

fn place(text: &str) -> Result<(String, u64)> {
    let parsed = text.rsplit_once(':').and_then(|(file, line)| Some((file.into(), line.parse().ok()?)));
    parsed.context("expected a file and a line, as in agent.py:15")
}

pub fn run(args: Provenance) -> Result<()> {
    let provenance = LineProvenance::of_line(&args.target, &args.place.0, args.place.1)?;
    print(args.json, &provenance, |provenance| page::provenance(provenance).terminal())
}
