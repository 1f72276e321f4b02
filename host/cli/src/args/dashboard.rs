//! The arguments of `serve` and `runs`.

use std::net::IpAddr;
use std::path::PathBuf;

use bulwark_common::limits::MAX_TRIALS;
use bulwark_store::is_run_id;
use clap::{ArgGroup, Subcommand, value_parser};

use crate::session::DEFAULT_OUT;

#[derive(clap::Args)]
pub struct Serve {
    /// A folder or a built-in target to offer; may be repeated [default: this folder if it is a target, or else the built-in ones]
    #[arg(long = "target", value_name = "TARGET")]
    pub targets: Vec<PathBuf>,
    /// 0 takes any that is free
    #[arg(long, value_name = "P", default_value_t = 5317)]
    pub port: u16,
    /// The address to listen on; one beyond loopback needs BULWARK_SERVE_TOKEN
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1")]
    pub host: IpAddr,
    /// Where runs are kept
    #[arg(long, value_name = "DIR", default_value = DEFAULT_OUT)]
    pub out: PathBuf,
    /// Where a reverse proxy offers the dashboard, as https://HOST; may be repeated
    #[arg(long = "origin", value_name = "URL", value_parser = origin)]
    pub origins: Vec<String>,
    /// Another site whose pages may call the API; may be repeated
    #[arg(long, value_name = "URL", value_parser = origin)]
    pub cors: Vec<String>,
    /// For strangers: only component targets, small runs, no model, and a history of its own
    #[arg(long)]
    pub public: bool,
    /// The most trials for each fault that a run may ask for [default: 1000000, or 200 with --public]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_TRIALS))]
    pub max_trials: Option<u64>,
    /// How many runs may be under way at once [default: 2, or 1 with --public]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=64))]
    pub max_runs: Option<u8>,
}

#[derive(clap::Args)]
pub struct Runs {
    #[command(subcommand)]
    pub action: Option<RunsAction>,
    /// Only the runs of this target: its name, or its folder
    #[arg(long, global = true)]
    pub target: Option<PathBuf>,
    /// Where runs are kept
    #[arg(long, global = true, value_name = "DIR", default_value = DEFAULT_OUT)]
    pub out: PathBuf,
    /// Print one JSON document on stdout, and nothing else
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum RunsAction {
    /// List them, the newest first; the default
    List,
    /// Remove old runs; with both limits, those that are past both
    Prune(Prune),
}

#[derive(clap::Args)]
#[command(group(ArgGroup::new("limit").args(["keep", "older_than"]).multiple(true).required(true)))]
pub struct Prune {
    /// Keep this many of each target's newest runs
    #[arg(long, value_name = "N")]
    pub keep: Option<usize>,
    /// Remove runs older than this, such as 30d or 12h
    #[arg(long, value_name = "AGE", value_parser = seconds)]
    pub older_than: Option<u64>,
    /// List them, and remove nothing
    #[arg(long)]
    pub dry_run: bool,
}

pub fn run_id(text: &str) -> Result<String, &'static str> {
    is_run_id(text).then(|| text.into()).ok_or("expected letters, digits and `-`")
}

/// As a browser spells it.
fn origin(text: &str) -> Result<String, &'static str> {
    let url = url::Url::parse(text)
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https") && url.path() == "/" && !text.contains('*'));
    url.map(|url| url.origin().ascii_serialization())
        .ok_or("expected a scheme and a host with no path, such as https://bulwark.example.com")
}

pub fn seconds(text: &str) -> Result<u64, &'static str> {
    let units = [('s', 1), ('m', 60), ('h', 3_600), ('d', 86_400)];
    let parse =
        |(unit, seconds): (char, u64)| text.strip_suffix(unit)?.parse::<u64>().ok()?.checked_mul(seconds);
    units.into_iter().find_map(parse).ok_or("expected a whole number with s, m, h or d, such as 30d")
}
