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
    /// The policy, which says what each agent may do
    #[arg(long, value_name = "FILE", default_value = DEFAULT_POLICY)]
    policy: PathBuf,
    /// Where to receive OTLP traces over HTTP
    ///
    /// An address other than loopback needs a token in BULWARK_WATCH_TOKEN.
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:4318", conflicts_with = "once")]
    listen: SocketAddr,
    /// Follow a file or folder of traces; repeatable
    #[arg(long = "file", value_name = "PATH")]
    files: Vec<PathBuf>,
    /// The shield through which to pause an agent; repeatable
    ///
    /// AGENT is the agent's name in the policy. If that shield has `--tap`, the watchdog also reads its
    /// traffic. This needs a token in BULWARK_SHIELD_CONTROL_TOKEN.
    #[arg(long = "shield", value_name = "AGENT=URL", value_parser = shield)]
    shields: Vec<(String, Url)>,
    /// Poll neatlogs for new traces
    ///
    /// This needs NEATLOGS_API_KEY, NEATLOGS_TOKEN and NEATLOGS_PROJECT_ID.
    #[arg(long)]
    neatlogs: bool,
    /// Process new traces once, and exit 1 if a case was opened
    #[arg(long)]
    once: bool,
    /// Stop each case at this state; `flagged` only observes
    ///
    /// In order, the states are flagged, paused, investigated, verified, quarantined and patched.
    #[arg(long, value_name = "STATE", value_parser = state)]
    until: Option<CaseState>,
    /// How long to wait for more spans before examining a trace
    ///
    /// A trace that keeps growing is examined after five times this long, and again when more of it arrives.
    #[arg(long, value_name = "MS", default_value_t = 1_000, value_parser = value_parser!(i64).range(0..=3_600_000))]
    settle_ms: i64,
    /// How long spans are stored
    ///
    /// Stored spans complete the traces that arrive late, and supply clean runs to test a guard against.
    /// Cases are stored forever.
    #[arg(long, value_name = "AGE", default_value = "1d", value_parser = seconds)]
    keep: u64,
    /// Never send traces to a model
    #[arg(long)]
    offline: bool,
    /// The daily limit on spending on models
    ///
    /// The limit covers one day in UTC, over all the runs that share an `--out` folder.
    #[arg(long, value_name = "DOLLARS", default_value = "20", value_parser = dollars)]
    max_spend: f64,
    /// Where cases and traces are stored
    #[arg(long, value_name = "DIR", default_value = DEFAULT_OUT)]
    out: PathBuf,
}

#[derive(Subcommand)]
enum WatchAction {
    /// Draft a policy from traces of good behavior
    Learn(Learn),
    /// List the incidents (cases), or show one
    ///
    /// The list holds the latest 1,000 cases.
    Cases(Cases),
    /// Resume a case that ended without a fix
    Retry(OneCase),
    /// Undo a case's pause, quarantine, guards and blocked values
    Release(Release),
    /// Score the watchdog's detection on AgentDojo runs
    Bench(Bench),
}

#[derive(clap::Args)]
struct Learn {
    /// Files or folders of traces [default: the watchdog's stored traces]
    ///
    /// The default leaves out the trace of each case, unless you released that case as a false alarm.
    #[arg(value_name = "PATH")]
    files: Vec<PathBuf>,
    /// Where cases and traces are stored
    #[arg(long, value_name = "DIR", default_value = DEFAULT_OUT)]
    out: PathBuf,
    /// The policy file to write
    #[arg(long, value_name = "FILE", default_value = DEFAULT_POLICY)]
    policy: PathBuf,
    /// Allow each tool only the hosts and recipients in the traces
    ///
    /// This also leaves `requested_tools` off in the policy.
    #[arg(long)]
    strict: bool,
    /// Replace the file if it exists
    #[arg(long)]
    force: bool,
    /// Print one JSON document on stdout
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
struct Cases {
    /// The case to show in full
    id: Option<i64>,
    /// Where cases and traces are stored
    #[arg(long, value_name = "DIR", default_value = DEFAULT_OUT)]
    out: PathBuf,
    /// Print one JSON document on stdout
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
struct Release {
    #[command(flatten)]
    case: OneCase,
    /// Mark the trace as harmless, so that `watch learn` trusts it
    #[arg(long)]
    false_alarm: bool,
}

#[derive(clap::Args)]
struct OneCase {
    /// The case's ID in `watch cases`
    id: i64,
    /// Where cases and traces are stored
    #[arg(long, value_name = "DIR", default_value = DEFAULT_OUT)]
    out: PathBuf,
}

#[derive(clap::Args)]
struct Bench {
    /// A file with one AgentDojo run per line
    ///
    /// The file may be gzipped.
    file: PathBuf,
    /// Learn the policy from this file's attack-free runs
    #[arg(long, value_name = "FILE")]
    clean: Option<PathBuf>,
    /// Use this policy instead of learning one
    #[arg(long, value_name = "FILE", conflicts_with = "clean")]
    policy: Option<PathBuf>,
    /// Taken as on other commands; nothing is written
    #[arg(long, value_name = "DIR", hide = true)]
    out: Option<PathBuf>,
    /// Print one JSON document on stdout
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
    if args.once && args.files.is_empty() && args.shields.is_empty() && !args.neatlogs {
        terminal::note(
            "no `--file`, `--shield` or `--neatlogs` gives traces to read, so only open cases go on",
        );
    }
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
