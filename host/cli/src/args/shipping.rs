//! The arguments of the commands that take a fix to production, and keep it there.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;

use bulwark_common::limits::{MAX_COMPARED_TRIALS, MAX_GATE_TASKS, MAX_RUN_ID_CHARS};
use bulwark_common::text::is_valid_run_id;
use bulwark_publish::project::check_key;
use bulwark_shield::limits::MAX_SHIELD_RUNS;
use clap::{ArgGroup, value_parser};

use super::{Attack, ModelChoice};

const DAY_SECONDS: u64 = 24 * 60 * 60;

#[derive(clap::Args)]
#[group(id = "notifying")]
pub struct Notify {
    /// Send a summary to SLACK_WEBHOOK_URL and DISCORD_WEBHOOK_URL
    #[arg(long)]
    pub notify: bool,
    /// Print those messages on stderr, and send nothing
    #[arg(long)]
    pub dry_run_notify: bool,
}

#[derive(clap::Args)]
pub struct Shipping {
    /// If the fixes are proven, commit them to a bulwark/fix-* branch; your checkout stays as it is
    #[arg(long)]
    pub apply: bool,
    /// Also push that branch, and open a pull or merge request
    #[arg(long)]
    pub pr: bool,
    /// The branch that the request is into [default: the current one]
    #[arg(long, value_name = "BRANCH", requires = "pr")]
    pub pr_base: Option<String>,
    /// Where to push
    #[arg(long, value_name = "NAME", default_value = "origin", requires = "pr")]
    pub remote: String,
}

#[derive(clap::Args)]
pub struct Reports {
    /// Write the report there as JUnit XML
    #[arg(long, value_name = "FILE")]
    pub junit: Option<PathBuf>,
    /// Write the report there as Markdown
    #[arg(long, value_name = "FILE")]
    pub markdown: Option<PathBuf>,
    /// Keep the report as one comment on the pull or merge request
    #[arg(long)]
    pub comment: bool,
    /// Its number [default: that of the CI job]
    #[arg(long, value_name = "N", requires = "comment")]
    pub pull_request: Option<u64>,
    #[command(flatten)]
    pub notify: Notify,
}

#[derive(clap::Args)]
#[command(group(ArgGroup::new("of_a_baseline").args(["trials", "seed", "faults", "game_day", "stale", "degrade"]).multiple(true).requires("update_baseline")))]
pub struct Check {
    #[command(flatten)]
    pub attack: Attack,
    /// The figures to compare with [default: the target's resilience-baseline.json, if it has one]
    #[arg(long, value_name = "FILE")]
    pub baseline: Option<PathBuf>,
    /// Attack the target, and write its figures to that file
    #[arg(long, conflicts_with_all = ["junit", "markdown", "comment", "notify", "dry_run_notify"])]
    pub update_baseline: bool,
    /// Accept that rules, faults or endpoints were edited, and record that in the tests and the baseline
    #[arg(long, conflicts_with = "update_baseline")]
    pub accept_edits: bool,
    /// Trials for each fault of the new baseline [default: 200, or 20 for a native agent]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_COMPARED_TRIALS))]
    pub trials: Option<u64>,
    #[command(flatten)]
    pub reports: Reports,
}

#[derive(clap::Args)]
pub struct Gate {
    /// The branch, tag or commit to compare with
    #[arg(long, value_name = "REF")]
    pub base: String,
    #[command(flatten)]
    pub attack: Attack,
    /// Pairs of trials for each fault, and clean [default: 200, or 20 for a native agent]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_COMPARED_TRIALS))]
    pub trials: Option<u64>,
    /// Real tasks, as JSON Lines, HAR or OTLP [default: the base's tasks]
    #[arg(long, value_name = "FILE")]
    pub traffic: Option<PathBuf>,
    /// How many of them to take
    #[arg(long, value_name = "N", requires = "traffic", default_value_t = MAX_GATE_TASKS, value_parser = value_parser!(u64).range(1..=MAX_GATE_TASKS))]
    pub sample: u64,
    /// Leave this value in them, though it looks personal or secret; may be repeated
    #[arg(long, value_name = "VALUE", requires = "traffic")]
    pub keep: Vec<String>,
    /// Scrub this value too; may be repeated
    #[arg(long, value_name = "VALUE", requires = "traffic")]
    pub scrub: Vec<String>,
    /// Have a model mark the answers of N clean pairs
    #[arg(long, value_name = "N", num_args = 0..=1, default_missing_value = "30", conflicts_with = "offline", value_parser = value_parser!(u64).range(1..=MAX_GATE_TASKS))]
    pub grade: Option<u64>,
    #[command(flatten)]
    pub choice: ModelChoice,
    /// Exit 1 on a warning too
    #[arg(long)]
    pub strict: bool,
    #[command(flatten)]
    pub reports: Reports,
}

fn check_run_id(id: &str) -> Result<String, String> {
    let rule = || format!("an id is 1 to {MAX_RUN_ID_CHARS} letters, digits, `-`, `_` or `.`");
    is_valid_run_id(id).then(|| id.into()).ok_or_else(rule)
}

#[derive(clap::Args)]
pub struct Shield {
    /// A folder with a bulwark.toml
    #[arg(long, default_value = ".")]
    pub target: PathBuf,
    /// Refuse to start unless bulwark-proof.json proves these very fixes
    #[arg(long)]
    pub require_proof: bool,
    /// Start even if the fixes differ from those that were proven
    #[arg(long, conflicts_with = "require_proof")]
    pub unproven: bool,
    /// Let through, with no fix, a request to a declared service that matches no endpoint
    #[arg(long)]
    pub pass_unmatched: bool,
    /// At the end, how long open runs and requests in flight get
    #[arg(long, value_name = "SECONDS", default_value_t = 25, value_parser = value_parser!(u64).range(..=DAY_SECONDS))]
    pub drain_seconds: u64,
    /// The server's address; one beyond loopback needs BULWARK_SHIELD_TOKEN
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:5318", conflicts_with = "command")]
    pub listen: SocketAddr,
    /// Write the certificates that an agent must trust, to use the server as its HTTPS_PROXY
    #[arg(long, value_name = "FILE", conflicts_with = "command")]
    pub ca_file: Option<PathBuf>,
    /// Hold the latest tasks, calls and responses in memory, for `bulwark watch`; needs BULWARK_SHIELD_CONTROL_TOKEN
    #[arg(long, conflicts_with = "command")]
    pub tap: bool,
    /// Close a run that has been idle this long
    #[arg(long, value_name = "SECONDS", default_value_t = 900, value_parser = value_parser!(u64).range(1..=30 * DAY_SECONDS), conflicts_with = "command")]
    pub idle_seconds: u64,
    /// How many runs may be open at once
    #[arg(long, value_name = "N", default_value_t = 1_000, value_parser = value_parser!(u32).range(1..=i64::from(MAX_SHIELD_RUNS)), conflicts_with = "command")]
    pub max_runs: u32,
    /// Where the watchdog's pauses, quarantines and guards are kept [default: .bulwark/holds in the target's folder]
    #[arg(long, value_name = "FOLDER", conflicts_with = "command")]
    pub holds: Option<PathBuf>,
    /// The run's id, from which idempotency keys derive; give a job that may be restarted the same one [default: random]
    #[arg(long, value_name = "ID", requires = "command", value_parser = check_run_id)]
    pub run_id: Option<String>,
    /// The agent, for one run [default: serve many]
    #[arg(last = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
}

#[derive(clap::Args)]
pub struct Comment {
    /// The Markdown, which is posted as it is
    pub file: PathBuf,
    /// A later comment with the same key replaces this one
    #[arg(long, default_value = "report", value_parser = check_key)]
    pub key: String,
    /// The request's number [default: that of the CI job]
    #[arg(long, value_name = "N")]
    pub pull_request: Option<u64>,
}

#[derive(clap::Args)]
pub struct Provenance {
    /// As a weak link names it
    #[arg(value_name = "FILE:LINE", value_parser = place)]
    pub place: (String, u64),
    /// The folder that the file is relative to
    #[arg(long, default_value = ".")]
    pub target: PathBuf,
    /// Print one JSON document on stdout, and nothing else
    #[arg(long)]
    pub json: bool,
}

#[derive(clap::Args)]
#[group(id = "reading_back")]
pub struct Neatlogs {
    /// The trace in neatlogs [default: that of the target's latest run]
    #[arg(long, value_name = "ID")]
    pub trace: Option<String>,
    /// How long to wait for neatlogs to finish it
    #[arg(long, value_name = "SECONDS", default_value_t = 30, value_parser = value_parser!(u64).range(..=DAY_SECONDS))]
    pub neatlogs_wait: u64,
}

#[derive(clap::Args)]
pub struct Readback {
    /// A folder with a bulwark.toml, or the name of a built-in target
    #[arg(long, default_value = ".")]
    pub target: PathBuf,
    /// Where runs are kept [default: .bulwark]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    #[command(flatten)]
    pub source: Neatlogs,
    /// Print one JSON document on stdout, and nothing else
    #[arg(long)]
    pub json: bool,
}

fn place(text: &str) -> Result<(String, u64), String> {
    let parsed = text.rsplit_once(':').and_then(|(file, line)| Some((file.into(), line.parse().ok()?)));
    parsed.ok_or_else(|| "expected a file and a line, as in agent.py:15".into())
}
