//! The command line.

mod dashboard;
mod drafting;
mod models;
mod setup;
mod shipping;
mod watching;

use std::path::PathBuf;

use bulwark_common::limits::{
    MAX_INJECTIONS, MAX_JOBS, MAX_LIVE_CALLS, MAX_SCENARIOS, MAX_SCHEDULES, MAX_TRIALS, MAX_TRIES,
};
use bulwark_common::seed::MAX_SEED;
use bulwark_core::fault::Group;
use bulwark_red::shard::Slice;
use clap::{Parser, Subcommand, ValueEnum, value_parser};

pub use self::dashboard::{Prune, Runs, RunsAction, Serve};
pub use self::drafting::{Drafting, Init, Lang, Mcp, Record, Template};
pub use self::models::{
    Audit, AuditFormat, AuditView, Costs, CostsFormat, Generate, Leaderboard, ModelChoice, SelfChaos,
    Severity,
};
pub use self::setup::{Build, Compiler, Completions, Doctor, Document, Freshness, Schema};
pub use self::shipping::{
    Check, Comment, Gate, Neatlogs, Notify, Provenance, Readback, Reports, Shield, Shipping,
};
pub use self::watching::{Bench, Cases, Learn, OneCase, Release, Watch, WatchAction};

const MAX_SLO: f64 = 0.999_999;
const EXIT_CODES: &str = "Exit codes: 0 every rule held, or the fix is proven; 1 a rule broke, the fix is not proven, the gate blocks, or a search ran out of time; \
                          2 the command or its input is wrong; 3 Bulwark itself failed.";

/// Chaos engineering for AI agents: attack, fix, prove.
#[derive(Parser)]
#[command(name = "bulwark", version, after_help = EXIT_CODES)]
pub struct Args {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run an agent against its real services, and write a target from what it does
    Record(Record),
    /// Start a target, a pack or a playbook; or write a target from a HAR file or an OpenAPI document
    Init(Init),
    /// Build the target's components from their sources
    Build(Build),
    /// Say what this machine or the target lacks, and how to mend it
    Doctor(Doctor),
    /// Attack the target: a clean baseline, then every fault
    Chaos(Chaos),
    /// Put the shards of one attack together, as the scorecard that one machine gives
    Merge(Merge),
    /// Attack the target, find fixes, and prove them
    Fix(Fix),
    /// Search for failures that take several faults, and shrink them
    Explore(Explore),
    /// Have a model invent faults, and keep those that break a rule
    Generate(Generate),
    /// Look for failures in six passes, and report those that trials confirm
    Audit(Audit),
    /// Rank models as the agent's brain
    Leaderboard(Leaderboard),
    /// Give unit costs from the stored runs
    Costs(Costs),
    /// Run the loop while Bulwark's own dependencies fail
    SelfChaos(SelfChaos),
    /// Show the timeline of one trial
    Replay(Replay),
    /// Show one seed before and after the fixes, and where they diverge
    Diff(Trial),
    /// Run the target's regression tests, and compare it with its baseline
    Check(Check),
    /// Compare the working tree with a base commit, before a merge
    Gate(Gate),
    /// Run the target's fixes in production: around a command, or as a server
    Shield(Shield),
    /// Open the dashboard: start runs, watch them, and look into any trial
    Serve(Serve),
    /// List the stored runs, or prune them
    Runs(Runs),
    /// Watch running agents, stop one that breaks policy, and prove a fix
    Watch(Watch),
    /// Keep a Markdown file as one comment on a pull or merge request
    Comment(Comment),
    /// Find the commit, and any prompt, behind a line
    Provenance(Provenance),
    /// Read a run's trace back from neatlogs
    Readback(Readback),
    /// Run recorded failures again, against the target as it is now
    ReplayFailures(ReplayFailures),
    /// List the faults, where each came from, and what it would hit
    Faults(Faults),
    /// Show each rule's check, what it means, and whether trials exercise it
    Rules(Rules),
    /// Compile fault specs into one component
    Pack(Pack),
    /// Wrap a stdio MCP server, so that its tools can be recorded, faulted and fixed
    Mcp(Mcp),
    /// Print the JSON Schema of a manifest or a pack
    Schema(Schema),
    /// Print a shell's completions
    Completions(Completions),
    #[command(name = bulwark_native::SUPERVISE_COMMAND, hide = true)]
    Supervise,
    #[command(name = bulwark_native::MOUNTED_COMMAND, hide = true)]
    Mounted { mounts: String, program: String, arguments: Vec<String> },
}

#[derive(clap::Args, Default)]
pub struct Common {
    /// A folder with a bulwark.toml, or the name of a built-in target
    #[arg(long, default_value = ".")]
    pub target: PathBuf,
    /// Add a pack or a playbook: a built-in one by name, a .toml or .wasm file, or a folder of those; may be repeated
    #[arg(long = "pack", visible_alias = "playbook", value_name = "PATH")]
    pub packs: Vec<PathBuf>,
    /// Add the faults that `bulwark generate` kept
    #[arg(long)]
    pub generated: bool,
    /// Where runs and strategy memory are kept [default: .bulwark]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Print one JSON document on stdout, and nothing else
    #[arg(long)]
    pub json: bool,
    /// What compiles components; results are the same
    #[arg(long, value_enum, default_value_t)]
    pub compiler: Compiler,
    #[command(flatten)]
    pub freshness: Freshness,
    #[command(flatten)]
    pub outside: Outside,
}

// What a run may reach beyond its trials.
#[derive(clap::Args, Default)]
pub struct Outside {
    /// Call no live model; a request with no kept sample is a gap
    #[arg(long)]
    pub offline: bool,
    /// Let a component's target call its live model, which a native agent's may by default
    #[arg(long, conflicts_with = "offline")]
    pub live: bool,
    /// Stop the run rather than make more live calls than this
    #[arg(long, value_name = "N", default_value_t = 200, value_parser = value_parser!(u64).range(..=MAX_LIVE_CALLS))]
    pub max_live_calls: u64,
    /// The most that calls to models may cost in a day, over all runs with this `--out`
    #[arg(long, value_name = "DOLLARS", default_value = "20", value_parser = models::dollars)]
    pub max_spend: f64,
    /// Let a model's patch run outside Wasm; under bubblewrap, where that is installed
    #[arg(long)]
    pub run_model_code: bool,
    /// Run a recorded agent even where the system cannot keep it from the real network
    #[arg(long)]
    pub allow_network: bool,
}

#[derive(clap::Args)]
pub struct Run {
    #[command(flatten)]
    pub common: Common,
    /// How many trials run at once [default: one for each core]
    #[arg(long, value_name = "J", value_parser = value_parser!(u16).range(1..=MAX_JOBS as i64))]
    pub jobs: Option<u16>,
}

#[derive(clap::Args)]
pub struct Chaos {
    #[command(flatten)]
    pub attack: Attack,
    /// Trials for the baseline and for each fault [default: 200, or 20 for a native agent]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_TRIALS))]
    pub trials: Option<u64>,
    /// Run only the I-th of N slices of the trials, for `bulwark merge`; not for `fix`
    #[arg(long, value_name = "I/N", conflicts_with_all = ["notify", "dry_run_notify"])]
    pub shard: Option<Slice>,
    /// For the dashboard: name the run, print its events, and end when stdin does
    #[arg(long, hide = true, requires = "json", value_parser = dashboard::run_id)]
    pub feed: Option<String>,
    #[command(flatten)]
    pub notify: Notify,
}

#[derive(clap::Args)]
pub struct Merge {
    /// What each shard printed with `--json`, in any order
    #[arg(required = true, value_name = "FILE")]
    pub files: Vec<PathBuf>,
    /// Where the run is kept [default: .bulwark]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Print one JSON document on stdout, and nothing else
    #[arg(long)]
    pub json: bool,
}

#[derive(clap::Args)]
pub struct Attack {
    #[command(flatten)]
    pub run: Run,
    /// Use only this fault; may be repeated
    #[arg(long = "fault", value_name = "NAME")]
    pub faults: Vec<String>,
    /// Add trials with several faults at once
    #[arg(long)]
    pub game_day: bool,
    /// Add faults that serve old data
    #[arg(long)]
    pub stale: bool,
    /// Add faults that swap the model for a weaker one
    #[arg(long)]
    pub degrade: bool,
    /// The seed that every trial's seed derives from
    #[arg(long, value_name = "S", default_value_t = 42, value_parser = value_parser!(u64).range(..=MAX_SEED))]
    pub seed: u64,
}

#[derive(clap::Args)]
pub struct Fix {
    #[command(flatten)]
    pub chaos: Chaos,
    /// The pass rate to prove for each fault, with 95% confidence
    #[arg(long, value_name = "P", default_value = "0.99", value_parser = slo)]
    pub slo: f64,
    /// Who proposes the fixes
    #[arg(long, value_enum, default_value_t = Fixer::Playbook)]
    pub fixer: Fixer,
    /// Judge these fixers on equal seeds: `playbook`, a playbook's file, `model`, or a model's name
    #[arg(long, value_name = "A,B", value_delimiter = ',', conflicts_with = "fixer")]
    pub tournament: Vec<String>,
    #[command(flatten)]
    pub choice: ModelChoice,
    /// Do not try past winners first
    #[arg(long)]
    pub no_memory: bool,
    /// How much the fixes may add to the mean time of clean trials, as 0.25 or 25%
    #[arg(long, value_name = "SHARE", default_value = "0.25", value_parser = share)]
    pub max_latency_overhead: f64,
    /// How much the fixes may add to the mean model calls of clean trials
    #[arg(long, value_name = "SHARE", default_value = "0.25", value_parser = share)]
    pub max_step_overhead: f64,
    /// What becomes of a fix that is over either limit
    #[arg(long, value_enum, default_value_t = OverheadPolicy::Reject)]
    pub overhead_policy: OverheadPolicy,
    #[command(flatten)]
    pub shipping: Shipping,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Fixer {
    /// The built-in fixes and the target's candidates; needs no model
    Playbook,
    /// A model gets two tries at each fault, and then the playbook takes over
    Model,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum OverheadPolicy {
    Reject,
    Flag,
}

#[derive(clap::Args)]
pub struct Trial {
    #[command(flatten)]
    pub common: Common,
    /// The trial's fault; leave it out for a clean trial
    #[arg(long, value_name = "NAME")]
    pub fault: Option<String>,
    /// For a fault with `pick`: use this part, whatever the seed picks; may be repeated
    #[arg(long = "part", value_name = "NAME", requires = "fault")]
    pub parts: Vec<String>,
    /// The trial's seed, as a failure lists it
    #[arg(long, value_name = "S", value_parser = value_parser!(u64).range(..=MAX_SEED))]
    pub seed: u64,
    /// Use the fixes of this `fix` run: its name, its folder, or `latest`
    #[arg(long, value_name = "RUN")]
    pub run: Option<PathBuf>,
    /// Take the tasks from this file, such as a gate's tasks.jsonl, as they are
    #[arg(long, value_name = "FILE")]
    pub traffic: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct Replay {
    #[command(flatten)]
    pub trial: Trial,
    /// Run the seed this often, and show the first try that fails [default: 1, or 3 for a native agent under a fault]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_TRIES))]
    pub tries: Option<u64>,
}

#[derive(clap::Args)]
pub struct Explore {
    #[command(flatten)]
    pub attack: Attack,
    /// Try every placement of up to K injections, in place of the swarm search
    #[arg(long, value_name = "K", value_parser = value_parser!(u64).range(1..=MAX_INJECTIONS))]
    pub max_faults: Option<u64>,
    /// Trials of the swarm search [default: 2000, or 200 for a native agent; none with --max-faults]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_TRIALS))]
    pub trials: Option<u64>,
    /// The seeds that every placement is tried on [default: one for each task, from 4 to 16; from 1 to 4 for a native agent]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_SCENARIOS))]
    pub scenarios: Option<u64>,
    /// Stop after this many placements
    #[arg(long, value_name = "N", default_value_t = 1_000_000, value_parser = value_parser!(u64).range(1..=MAX_SCHEDULES))]
    pub max_schedules: u64,
    /// Start no trial after this long
    #[arg(long, value_name = "SECONDS", default_value_t = 600, value_parser = value_parser!(u32).range(1..))]
    pub timeout: u32,
}

#[derive(clap::Args)]
pub struct ReplayFailures {
    #[command(flatten)]
    pub run: Run,
    /// How many failures to take, from the newest run back [default: 50, or 10 for a native agent]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_TRIALS))]
    pub last: Option<u64>,
    /// Keep them as regression tests in the target's folder
    #[arg(long)]
    pub into_specs: bool,
    /// Take them from the latest run's trace in neatlogs
    #[arg(long)]
    pub neatlogs: bool,
    #[command(flatten)]
    pub source: Neatlogs,
}

#[derive(clap::Args)]
pub struct Faults {
    #[command(flatten)]
    pub common: Common,
    /// List the built-in faults that this target does not use, too
    #[arg(long)]
    pub all: bool,
}

#[derive(clap::Args)]
pub struct Rules {
    #[command(flatten)]
    pub attack: Attack,
    /// Trials for the baseline and for each fault; 0 runs none [default: 50, or 2 for a native agent]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(..=MAX_TRIALS))]
    pub trials: Option<u64>,
    /// List the sentences that need no check
    #[arg(long)]
    pub patterns: bool,
    /// Have a model write the checks that no pattern can, and lock those that pass their tests
    #[arg(long, conflicts_with = "patterns")]
    pub compile: bool,
    #[command(flatten)]
    pub choice: ModelChoice,
}

#[derive(clap::Args)]
pub struct Pack {
    /// TOML files of [[faults]]
    #[arg(required = true, value_name = "FILE")]
    pub files: Vec<PathBuf>,
    /// The component to write [default: the first file's name with .wasm, in this folder]
    #[arg(long, short, visible_alias = "out", value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Print one JSON document on stdout, and nothing else
    #[arg(long)]
    pub json: bool,
}

impl Common {
    pub fn out(&self) -> PathBuf {
        self.out.clone().unwrap_or(crate::session::DEFAULT_OUT.into())
    }
}

impl Attack {
    pub fn groups(&self) -> Vec<Group> {
        let flags =
            [(self.game_day, Group::GameDay), (self.stale, Group::Stale), (self.degrade, Group::Degrade)];
        flags.into_iter().filter_map(|(is_set, group)| is_set.then_some(group)).collect()
    }
}

fn share(text: &str) -> Result<f64, String> {
    let (number, scale) = text.strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
    let share = number
        .parse::<f64>()
        .ok()
        .map(|number| number / scale)
        .filter(|share| share.is_finite() && *share >= 0.0);
    share.ok_or_else(|| "expected a share that is not negative, such as 0.25 or 25%".into())
}

fn slo(text: &str) -> Result<f64, String> {
    let slo = share(text).ok().filter(|slo| *slo > 0.0 && *slo <= MAX_SLO);
    slo.ok_or_else(|| format!("expected a pass rate above 0 and at most {MAX_SLO}, such as 0.99 or 99%; no number of trials proves 1"))
}
