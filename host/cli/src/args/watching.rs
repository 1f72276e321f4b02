//! The arguments of `watch`.

use std::net::SocketAddr;
use std::path::PathBuf;

use bulwark_watch::case::CaseState;
use clap::{Subcommand, value_parser};
use url::Url;

use super::dashboard::seconds;
use crate::session::DEFAULT_OUT;

const DEFAULT_POLICY: &str = "bulwark-policy.yaml";

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Watch {
    #[command(subcommand)]
    pub action: Option<WatchAction>,
    /// What each agent may do
    #[arg(long, value_name = "FILE", default_value = DEFAULT_POLICY)]
    pub policy: PathBuf,
    /// Where to receive OTLP over HTTP; one beyond loopback needs BULWARK_WATCH_TOKEN
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:4318", conflicts_with = "once")]
    pub listen: SocketAddr,
    /// Follow a file of traces, or a folder of them; may be repeated
    #[arg(long = "file", value_name = "PATH")]
    pub files: Vec<PathBuf>,
    /// An agent's shield, to pause it and to read any traffic; needs BULWARK_SHIELD_CONTROL_TOKEN; may be repeated
    #[arg(long = "shield", value_name = "AGENT=URL", value_parser = shield)]
    pub shields: Vec<(String, Url)>,
    /// Poll neatlogs for new traces
    #[arg(long)]
    pub neatlogs: bool,
    /// Read the sources once, take each case as far as it goes, and exit 1 if any was opened
    #[arg(long)]
    pub once: bool,
    /// Take no case past this state; `flagged` only observes
    #[arg(long, value_name = "STATE", value_parser = state)]
    pub until: Option<CaseState>,
    /// How long a trace must be quiet before it is examined
    #[arg(long, value_name = "MS", default_value_t = 1_000, value_parser = value_parser!(i64).range(0..=3_600_000))]
    pub settle_ms: i64,
    /// How long spans are kept, for late ones and for controls; cases are kept for good
    #[arg(long, value_name = "AGE", default_value = "1d", value_parser = seconds)]
    pub keep: u64,
    /// Ask no model, even if one is set up
    #[arg(long)]
    pub offline: bool,
    /// The most that calls to models may cost in a day, over all runs with this `--out`
    #[arg(long, value_name = "DOLLARS", default_value = "20", value_parser = super::models::dollars)]
    pub max_spend: f64,
    /// Where cases are kept
    #[arg(long, value_name = "DIR", default_value = DEFAULT_OUT)]
    pub out: PathBuf,
}

#[derive(Subcommand)]
pub enum WatchAction {
    /// Draft a policy from clean traces
    Learn(Learn),
    /// List the cases, or show one
    Cases(Cases),
    /// Take a case that ended without a fix on again, from where it stuck
    Retry(OneCase),
    /// Lift all that a case holds: its pause, its quarantine, its guards and its blocked values
    Release(Release),
    /// Score the detector on AgentDojo runs
    Bench(Bench),
}

#[derive(clap::Args)]
pub struct Learn {
    /// Files of traces, or folders of them [default: the traces that the watchdog has kept, less those of cases that are no false alarm]
    #[arg(value_name = "PATH")]
    pub files: Vec<PathBuf>,
    /// Where the watchdog keeps them
    #[arg(long, value_name = "DIR", default_value = DEFAULT_OUT)]
    pub out: PathBuf,
    /// The file to write
    #[arg(long, value_name = "FILE", default_value = DEFAULT_POLICY)]
    pub policy: PathBuf,
    /// Let each tool reach only the hosts and recipients that it has reached
    #[arg(long)]
    pub strict: bool,
    /// Replace the file if it exists
    #[arg(long)]
    pub force: bool,
    /// Print one JSON document on stdout, and nothing else
    #[arg(long)]
    pub json: bool,
}

#[derive(clap::Args)]
pub struct Cases {
    /// The case to show in full
    pub id: Option<i64>,
    /// Where cases are kept
    #[arg(long, value_name = "DIR", default_value = DEFAULT_OUT)]
    pub out: PathBuf,
    /// Print one JSON document on stdout, and nothing else
    #[arg(long)]
    pub json: bool,
}

#[derive(clap::Args)]
pub struct Release {
    #[command(flatten)]
    pub case: OneCase,
    /// The agent did nothing wrong, so `learn` may trust what this trace did
    #[arg(long)]
    pub false_alarm: bool,
}

#[derive(clap::Args)]
pub struct OneCase {
    /// The case, as `watch cases` lists it
    pub id: i64,
    /// Where cases are kept
    #[arg(long, value_name = "DIR", default_value = DEFAULT_OUT)]
    pub out: PathBuf,
}

#[derive(clap::Args)]
pub struct Bench {
    /// One run on each line, gzipped or not
    pub file: PathBuf,
    /// Learn the policy from the runs in this file that had no attack
    #[arg(long, value_name = "FILE")]
    pub clean: Option<PathBuf>,
    /// Use this policy instead
    #[arg(long, value_name = "FILE", conflicts_with = "clean")]
    pub policy: Option<PathBuf>,
    /// Taken as on other commands; nothing is written
    #[arg(long, value_name = "DIR", hide = true)]
    pub out: Option<PathBuf>,
    /// Print one JSON document on stdout, and nothing else
    #[arg(long)]
    pub json: bool,
}

fn shield(text: &str) -> Result<(String, Url), &'static str> {
    let parts = text.split_once('=').and_then(|(agent, url)| Some((agent.to_owned(), Url::parse(url).ok()?)));
    parts
        .filter(|(_, url)| matches!(url.scheme(), "http" | "https"))
        .ok_or("expected AGENT=URL, such as mailbot=http://127.0.0.1:5318")
}

fn state(text: &str) -> Result<CaseState, &'static str> {
    let state = serde_json::from_value(text.into()).ok().filter(|state: &CaseState| !state.is_final());
    state.ok_or("expected flagged, paused, investigated, verified, quarantined or patched")
}
