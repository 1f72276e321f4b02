//! `bulwark costs`.

use std::path::PathBuf;

use anyhow::{Result, bail};
use bulwark_common::InputError;
use bulwark_report::{page, terminal};
use bulwark_session::{DEFAULT_OUT, stores, targets};
use bulwark_store::{costs, run_files};
use clap::ValueEnum;

use crate::flags::dollars;

#[derive(Clone, Copy, ValueEnum)]
enum CostsFormat {
    Markdown,
    Csv,
}

#[derive(clap::Args)]
pub struct Costs {
    /// Count only this target's runs
    ///
    /// Give a folder, or the name of a built-in target.
    #[arg(long)]
    target: Option<PathBuf>,
    /// Where runs are stored [default: .bulwark]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// The assumed price of one core for an hour
    #[arg(long, value_name = "DOLLARS", default_value = "0.05", value_parser = dollars)]
    core_hour: f64,
    /// The tables' format
    #[arg(long, value_enum, conflicts_with = "json")]
    format: Option<CostsFormat>,
    /// Print one JSON document on stdout
    #[arg(long)]
    json: bool,
}

pub fn run(args: Costs) -> Result<()> {
    let out = args.out.unwrap_or(DEFAULT_OUT.into());
    let only = args.target.as_deref().map(targets::name_of).transpose()?;
    let costs = stores::open(&out)?.map(|store| costs::Costs::of(&store, only.as_deref(), args.core_hour));
    let Some(costs) = costs.filter(|costs| !costs.rows.is_empty()) else {
        let error = InputError::new(format!("{} holds no run to count", out.display()));
        bail!(error.hint("run `bulwark chaos` or `bulwark fix` first"));
    };
    terminal::print(&match args.format {
        Some(CostsFormat::Csv) => page::costs_csv(&costs),
        Some(CostsFormat::Markdown) => page::costs(&costs).markdown(),
        None if args.json => run_files::json(&costs)?,
        None => page::costs(&costs).terminal(),
    });
    Ok(())
}
