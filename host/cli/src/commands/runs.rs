//! `bulwark runs`.

use std::path::PathBuf;

use anyhow::Result;
use bulwark_common::SCHEMA;
use bulwark_common::text::count;
use bulwark_report::{page, terminal};
use bulwark_session::{DEFAULT_OUT, print, runs, stores};
use clap::{ArgGroup, Subcommand};
use serde_json::json;

use crate::flags::seconds;

#[derive(clap::Args)]
pub struct Runs {
    #[command(subcommand)]
    action: Option<RunsAction>,
    /// Only this target's runs, by name or folder
    #[arg(long, global = true)]
    target: Option<PathBuf>,
    /// Where runs are stored
    #[arg(long, global = true, value_name = "DIR", default_value = DEFAULT_OUT)]
    out: PathBuf,
    /// Print one JSON document on stdout
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum RunsAction {
    /// List stored runs, newest first (the default)
    List,
    /// Delete old runs
    ///
    /// With both `--keep` and `--older-than`, a run is deleted only if it is past both limits.
    Prune(Prune),
}

#[derive(clap::Args)]
#[command(group(ArgGroup::new("limit").args(["keep", "older_than"]).multiple(true).required(true)))]
struct Prune {
    /// Keep each target's N newest runs
    #[arg(long, value_name = "N")]
    keep: Option<usize>,
    /// Delete runs older than this, such as 30d or 12h
    #[arg(long, value_name = "AGE", value_parser = seconds)]
    older_than: Option<u64>,
    /// Only list what would be deleted
    #[arg(long)]
    dry_run: bool,
}

pub fn run(args: Runs) -> Result<()> {
    let store = stores::open(&args.out)?;
    let mut listed = runs::list(store.as_ref(), args.target.as_deref())?;
    if listed.is_empty() && !args.json {
        terminal::hint("`bulwark chaos` stores its runs in the folder where it was run, or in its `--out`");
    }
    let mut verb = "";
    if let (Some(RunsAction::Prune(limits)), Some(store)) = (&args.action, &store) {
        runs::retain_expired(&mut listed, limits.keep.unwrap_or(0), limits.older_than.unwrap_or(0));
        if !limits.dry_run {
            listed.iter().try_for_each(|run| store.remove(&run.id))?;
        }
        verb = if limits.dry_run { "Would remove " } else { "Removed " };
    }
    let title = format!("{verb}{} in {}", count(listed.len() as u64, "run"), args.out.display());
    print(args.json, &json!({"schema": SCHEMA, "runs": listed}), |_| page::runs(title, &listed).terminal())
}
