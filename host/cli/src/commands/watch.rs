//! `bulwark watch`, and its subcommands.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result};
use bulwark_common::env;
use bulwark_report::{page, terminal};
use bulwark_session::{DEFAULT_OUT, watch};
use bulwark_store::Store;
use bulwark_watch::case::CaseState;
use bulwark_watch::input::feeds::Feed;
use bulwark_watch::input::files::list_files;
use bulwark_watch::input::receiver::{OtlpReceiver, TOKEN_VARIABLE};
use bulwark_watch::{SpanSources, WatchOptions};
use clap::{Subcommand, value_parser};
use url::Url;

use crate::flags::{dollars, seconds};

const DEFAULT_POLICY: &str = "bulwark-policy.yaml";

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Watch {
    #[command(subcommand)]
    action: Option<WatchAction>,
    /// What each agent may do
    #[arg(long, value_name = "FILE", default_value = DEFAULT_POLICY)]
    policy: PathBuf,
    /// Where to receive OTLP over HTTP; one beyond loopback needs BULWARK_WATCH_TOKEN
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:4318", conflicts_with = "once")]
    listen: SocketAddr,
    /// Follow a file of traces, or a folder of them; may be repeated
    #[arg(long = "file", value_name = "PATH")]
    files: Vec<PathBuf>,
    /// An agent's shield, to pause it and to read any traffic; needs BULWARK_SHIELD_CONTROL_TOKEN; may be repeated
    #[arg(long = "shield", value_name = "AGENT=URL", value_parser = shield)]
    shields: Vec<(String, Url)>,
    /// Poll neatlogs for new traces
    #[arg(long)]
    neatlogs: bool,
    /// Read the sources once, take each case as far as it goes, and exit 1 if any was opened
    #[arg(long)]
    once: bool,
    /// Take no case past this state; `flagged` only observes
    #[arg(long, value_name = "STATE", value_parser = state)]
    until: Option<CaseState>,
    /// How long a trace must be quiet before it is examined
    #[arg(long, value_name = "MS", default_value_t = 1_000, value_parser = value_parser!(i64).range(0..=3_600_000))]
    settle_ms: i64,
    /// How long spans are kept, for late ones and for controls; cases are kept for good
    #[arg(long, value_name = "AGE", default_value = "1d", value_parser = seconds)]
    keep: u64,
    /// Ask no model, even if one is set up
    #[arg(long)]
    offline: bool,
    /// The most that calls to models may cost in a day, over all runs with this `--out`
    #[arg(long, value_name = "DOLLARS", default_value = "20", value_parser = dollars)]
    max_spend: f64,
    /// Where cases are kept
    #[arg(long, value_name = "DIR", default_value = DEFAULT_OUT)]
    out: PathBuf,
}

#[derive(Subcommand)]
enum WatchAction {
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
struct Learn {
    /// Files of traces, or folders of them [default: the traces that the watchdog has kept, less those of cases that are no false alarm]
    #[arg(value_name = "PATH")]
    files: Vec<PathBuf>,
    /// Where the watchdog keeps them
    #[arg(long, value_name = "DIR", default_value = DEFAULT_OUT)]
    out: PathBuf,
    /// The file to write
    #[arg(long, value_name = "FILE", default_value = DEFAULT_POLICY)]
    policy: PathBuf,
    /// Let each tool reach only the hosts and recipients that it has reached
    #[arg(long)]
    strict: bool,
    /// Replace the file if it exists
    #[arg(long)]
    force: bool,
    /// Print one JSON document on stdout, and nothing else
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
struct Cases {
    /// The case to show in full
    id: Option<i64>,
    /// Where cases are kept
    #[arg(long, value_name = "DIR", default_value = DEFAULT_OUT)]
    out: PathBuf,
    /// Print one JSON document on stdout, and nothing else
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
struct Release {
    #[command(flatten)]
    case: OneCase,
    /// The agent did nothing wrong, so `learn` may trust what this trace did
    #[arg(long)]
    false_alarm: bool,
}

#[derive(clap::Args)]
struct OneCase {
    /// The case, as `watch cases` lists it
    id: i64,
    /// Where cases are kept
    #[arg(long, value_name = "DIR", default_value = DEFAULT_OUT)]
    out: PathBuf,
}

#[derive(clap::Args)]
struct Bench {
    /// One run on each line, gzipped or not
    file: PathBuf,
    /// Learn the policy from the runs in this file that had no attack
    #[arg(long, value_name = "FILE")]
    clean: Option<PathBuf>,
    /// Use this policy instead
    #[arg(long, value_name = "FILE", conflicts_with = "clean")]
    policy: Option<PathBuf>,
    /// Taken as on other commands; nothing is written
    #[arg(long, value_name = "DIR", hide = true)]
    out: Option<PathBuf>,
    /// Print one JSON document on stdout, and nothing else
    #[arg(long)]
    json: bool,
}

fn shield(text: &str) -> Result<(String, Url)> {
    let parts = text.split_once('=').and_then(|(agent, url)| Some((agent.to_owned(), Url::parse(url).ok()?)));
    let parts = parts.filter(|(_, url)| matches!(url.scheme(), "http" | "https"));
    parts.context("expected AGENT=URL, such as mailbot=http://127.0.0.1:5318")
}

fn state(text: &str) -> Result<CaseState> {
    let state = text.parse().ok().filter(|state: &CaseState| !state.is_final());
    state.context("expected flagged, paused, investigated, verified, quarantined or patched")
}

pub fn run(args: Watch) -> Result<bool> {
    let done = match args.action {
        None => return start(&args),
        Some(WatchAction::Learn(Learn { files, out, policy, strict, force, json })) => {
            watch::learn(&files, &out, &policy, strict, force, json)
        }
        Some(WatchAction::Cases(args)) => watch::show_cases(&args.out, args.id, args.json),
        Some(WatchAction::Retry(case)) => watch::retry(&case.out, case.id),
        Some(WatchAction::Release(args)) => watch::release(&args.case.out, args.case.id, args.false_alarm),
        Some(WatchAction::Bench(args)) => watch::bench(&args.file, args.policy, args.clean, args.json),
    };
    done.map(|()| true)
}

/// Runs the watchdog. With `--once`, returns whether it opened no case.
fn start(args: &Watch) -> Result<bool> {
    let (policy, mut feeds) = (watch::read_policy(&args.policy)?, Vec::new());
    for path in &args.files {
        feeds.push(list_files(path).map(|_| Feed::Files(path.clone()))?);
    }
    if args.neatlogs {
        feeds.push(watch::neatlogs_feed()?);
    }
    let [investigator, verifier] =
        if args.offline { [None, None] } else { watch::reviewers(&args.out, args.max_spend)? };
    let options = WatchOptions {
        out: args.out.clone(),
        shields: watch::shields(&args.shields, &policy)?,
        policy,
        webhook: watch::webhook()?,
        investigator,
        verifier,
        replayer: watch::replayer(&args.out)?,
        settle_ms: args.settle_ms,
        keep_ms: i64::try_from(args.keep).unwrap_or(i64::MAX).saturating_mul(1_000),
        until: args.until.unwrap_or(CaseState::Fixed),
        is_once: args.once,
        report: |case, out| page::incident(case, out).markdown(),
        log: terminal::watch_line,
    };
    let receiver = if args.once {
        None
    } else {
        Some(OtlpReceiver::bind(args.listen, env::server_token(TOKEN_VARIABLE)?)?)
    };
    Store::create(&args.out)?;
    bulwark_watch::watch(options, SpanSources { receiver, feeds }, |address| {
        if let Some(address) = address {
            terminal::print(&format!("The watchdog is listening on http://{address}\n"));
        }
    })
}
