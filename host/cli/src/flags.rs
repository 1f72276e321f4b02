//! The flags that several commands share.
//!
//! Their structs have no doc comments, since clap would show one as a command's description.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use bulwark_common::limits::{MAX_JOBS, MAX_LIVE_CALLS};
use bulwark_common::seed::MAX_SEED;
use bulwark_core::fault::Group;
use bulwark_session::SessionOptions;
use bulwark_session::delivery::{Delivery, Notifier};
use bulwark_session::new_target::DraftOptions;
use bulwark_session::replay::Replayer;
use bulwark_session::traces::TraceSource;
use bulwark_sim::WasmCompiler;
use clap::{ValueEnum, value_parser};

const MAX_DOLLARS: f64 = 1e6;
pub const DAY_SECONDS: u64 = 24 * 60 * 60;

#[derive(Clone, Copy, Default, ValueEnum)]
enum Compiler {
    /// Winch for a large component with few trials, and otherwise Cranelift
    #[default]
    Auto,
    /// Compiles slowly, and gives the fastest trials
    Cranelift,
    /// Compiles quickly, and works on x86-64
    Winch,
}

#[derive(clap::Args)]
pub struct TargetFlags {
    /// A folder with a bulwark.toml, or a built-in target
    ///
    /// The built-in targets are refundbot, researchbot, payoutbot and bench.
    #[arg(long, default_value = ".")]
    target: PathBuf,
    /// Add a pack of faults or a playbook of fixes; repeatable
    ///
    /// Give the name of a built-in one, a .toml or .wasm file, or a folder of such files.
    #[arg(long = "pack", visible_alias = "playbook", value_name = "PATH")]
    packs: Vec<PathBuf>,
    /// Add the faults that `bulwark generate` kept
    #[arg(long)]
    generated: bool,
    /// Where runs are stored [default: .bulwark]
    ///
    /// This folder also holds the list of fixes that worked before, the progress of audits, generated faults,
    /// and the record of spending on models.
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Print one JSON document on stdout
    #[arg(long)]
    json: bool,
    /// The compiler for WebAssembly components
    ///
    /// The results are the same with each compiler, unless a component nearly overflows its stack.
    #[arg(long, value_enum, default_value_t)]
    compiler: Compiler,
    /// First rebuild components whose source has changed
    ///
    /// Without this flag or `--as-built`, an out-of-date component is an error (exit code 2). With this flag,
    /// `fix` may also build a proposed edit to the agent's source.
    #[arg(long)]
    build: bool,
    /// Use out-of-date components, with a warning
    #[arg(long, conflicts_with = "build")]
    as_built: bool,
    /// Never call a real model
    ///
    /// Saved answers of a real model are still used. A request with no saved answer is a gap, so its trial
    /// does not pass.
    #[arg(long)]
    offline: bool,
    /// Call the real model instead of the simulated one
    ///
    /// If the agent is a WebAssembly component, it can reach a real model only with this flag. With
    /// `--offline`, only the real model's saved answers are used.
    #[arg(long)]
    live: bool,
    /// The most calls to real models in one run
    ///
    /// A run that needs more calls stops with exit code 2. If `fix` reaches the limit during its proof, it
    /// ends as not proven and keeps its patch. The answers so far are saved, so the same command resumes from
    /// there. The limit applies separately to each side of `gate`, each model of `leaderboard`, and each
    /// shard.
    #[arg(long, value_name = "N", default_value_t = 200, value_parser = value_parser!(u64).range(..=MAX_LIVE_CALLS))]
    max_live_calls: u64,
    /// The daily limit on spending on models
    ///
    /// The limit covers one day in UTC, over all the runs that share an `--out` folder.
    #[arg(long, value_name = "DOLLARS", default_value = "20", value_parser = dollars)]
    max_spend: f64,
    /// Let code that a model wrote run natively, in isolation
    ///
    /// A patch from `--fixer model` or `--fixer command` needs this flag, unless it only edits the scripts of
    /// a Python or TypeScript component. The patched code cannot read your own files.
    #[arg(long)]
    run_model_code: bool,
    /// Run the agent even where Bulwark cannot isolate it
    ///
    /// On such a system, a native agent or a model's patch can reach the network and change your files. Put
    /// real API keys out of its reach first.
    #[arg(long)]
    allow_network: bool,
    /// Run a native agent on the real clock, not virtual time
    ///
    /// The agent then starts afresh for each trial with nothing preloaded into it, as it does outside
    /// Bulwark.
    #[arg(long)]
    real_time: bool,
}

impl TargetFlags {
    pub fn options(self) -> SessionOptions {
        SessionOptions {
            target: self.target,
            packs: self.packs,
            generated: self.generated,
            out: self.out,
            json: self.json,
            compiler: match self.compiler {
                Compiler::Auto => None,
                Compiler::Cranelift => Some(WasmCompiler::Cranelift),
                Compiler::Winch => Some(WasmCompiler::Winch),
            },
            build: self.build,
            as_built: self.as_built,
            offline: self.offline,
            live: self.live,
            max_live_calls: self.max_live_calls,
            max_spend: self.max_spend,
            run_model_code: self.run_model_code,
            allow_network: self.allow_network,
            real_time: self.real_time,
            ..SessionOptions::default()
        }
    }
}

#[derive(clap::Args)]
pub struct RunFlags {
    #[command(flatten)]
    common: TargetFlags,
    /// How many trials run at once [default: one per core]
    ///
    /// This never changes the result of a deterministic run.
    #[arg(long, value_name = "J", value_parser = value_parser!(u16).range(1..=MAX_JOBS as i64))]
    jobs: Option<u16>,
}

impl RunFlags {
    pub fn options(self) -> SessionOptions {
        SessionOptions { jobs: self.jobs, ..self.common.options() }
    }
}

#[derive(clap::Args)]
pub struct AttackFlags {
    #[command(flatten)]
    run: RunFlags,
    /// Use only this fault; repeatable
    ///
    /// The fault may be the target's own or come from any pack. By default, all of the target's faults are
    /// used.
    #[arg(long = "fault", value_name = "NAME")]
    faults: Vec<String>,
    /// Add trials with several faults at once
    #[arg(long)]
    game_day: bool,
    /// Add faults that serve stale data
    #[arg(long)]
    stale: bool,
    /// Add faults that imitate a weaker model
    #[arg(long)]
    degrade: bool,
    /// The random seed of the whole run
    ///
    /// Every trial's seed is derived from this one. It must be below 2^53.
    #[arg(long, value_name = "S", default_value_t = 42, value_parser = value_parser!(u64).range(..=MAX_SEED))]
    seed: u64,
}

impl AttackFlags {
    /// Returns the options for a run that gives each fault about `expected_trials`.
    pub fn options(self, expected_trials: u64) -> SessionOptions {
        let flags =
            [(self.game_day, Group::GameDay), (self.stale, Group::Stale), (self.degrade, Group::Degrade)];
        let groups = flags.into_iter().filter_map(|(is_set, group)| is_set.then_some(group)).collect();
        SessionOptions { faults: self.faults, groups, seed: self.seed, expected_trials, ..self.run.options() }
    }
}

#[derive(clap::Args)]
pub struct TrialFlags {
    #[command(flatten)]
    common: TargetFlags,
    /// The trial's fault [default: no fault]
    #[arg(long, value_name = "NAME")]
    fault: Option<String>,
    /// For a fault with `pick`, force this part; repeatable
    ///
    /// Without this flag, the seed picks the parts.
    #[arg(long = "part", value_name = "NAME", requires = "fault")]
    parts: Vec<String>,
    /// The trial's seed, as printed with a failure
    #[arg(long, value_name = "S", value_parser = value_parser!(u64).range(..=MAX_SEED))]
    seed: u64,
    /// Use the fixes of a `fix` run: its name, its folder, or `latest`
    ///
    /// `latest` means the latest run of this target. Bulwark warns if the target has changed since that run.
    ///
    /// Without this flag, `diff` uses the latest `fix` run of exactly this manifest. If there is no such run,
    /// it compares the target without and with its own `[[fixes]]`.
    #[arg(long, value_name = "RUN")]
    run: Option<PathBuf>,
    /// Take the tasks from a file, such as a gate's tasks.jsonl
    ///
    /// The tasks are used as they are, without sampling or scrubbing.
    #[arg(long, value_name = "FILE")]
    traffic: Option<PathBuf>,
}

impl TrialFlags {
    pub fn open(self) -> Result<Replayer> {
        let faults = Vec::from_iter(self.fault);
        let options = SessionOptions { jobs: Some(1), faults, seed: self.seed, ..self.common.options() };
        Replayer::open(options, self.parts, self.run, self.traffic.as_deref())
    }
}

#[derive(clap::Args)]
pub struct ModelFlag {
    /// The model that Bulwark asks, as PROVIDER:NAME or either part alone
    ///
    /// The default is the environment variable for the model's role, such as BULWARK_MODEL_BLUE, then
    /// BULWARK_MODEL, and then the default model of the provider that is set up.
    #[arg(long, value_name = "MODEL")]
    pub model: Option<String>,
}

#[derive(clap::Args)]
#[group(id = "notifying")]
pub struct NotifyFlags {
    /// Send a summary to Slack or Discord
    ///
    /// Set SLACK_WEBHOOK_URL, DISCORD_WEBHOOK_URL or both. With neither, the exit code is 2. A message that
    /// cannot be sent is only a warning.
    #[arg(long)]
    notify: bool,
    /// Print the Slack and Discord messages without sending them
    ///
    /// They go to stderr, as the lines `slack: JSON` and `discord: JSON`.
    #[arg(long)]
    dry_run_notify: bool,
}

impl NotifyFlags {
    pub fn notifier(&self) -> Result<Notifier> {
        Ok(Notifier::new(self.notify, self.dry_run_notify)?)
    }
}

#[derive(clap::Args)]
pub struct ReportFlags {
    /// Write the report as JUnit XML
    ///
    /// The run's folder always has a copy, named junit.xml.
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Write the report as Markdown
    ///
    /// The run's folder always has a copy, named report.md.
    #[arg(long, value_name = "FILE")]
    markdown: Option<PathBuf>,
    /// Post the report as a pull request comment
    ///
    /// There is one comment for each command and target, and later runs update it. This works on GitHub and
    /// GitLab.
    #[arg(long)]
    comment: bool,
    /// The pull request's number [default: the CI job's]
    #[arg(long, value_name = "N", requires = "comment")]
    pull_request: Option<u64>,
    #[command(flatten)]
    notify: NotifyFlags,
}

impl ReportFlags {
    pub fn delivery(self) -> Result<Delivery> {
        let Self { junit, markdown, comment, pull_request, notify } = self;
        Ok(Delivery { junit, markdown, comment, pull_request, notifier: notify.notifier()? })
    }
}

#[derive(clap::Args)]
#[group(id = "reading_back")]
pub struct TraceFlags {
    /// The trace's ID in neatlogs [default: the latest run's]
    #[arg(long, value_name = "ID")]
    trace: Option<String>,
    /// How long to wait for neatlogs to finish the trace
    ///
    /// If the trace is not ready by then, the exit code is 2.
    #[arg(long, value_name = "SECONDS", default_value_t = 30, value_parser = value_parser!(u64).range(..=DAY_SECONDS))]
    neatlogs_wait: u64,
}

impl TraceFlags {
    pub fn source(self) -> TraceSource {
        TraceSource { id: self.trace, wait: Duration::from_secs(self.neatlogs_wait) }
    }
}

#[derive(clap::Args)]
pub struct DraftFlags {
    /// The folder to write the target in
    ///
    /// If the folder already holds a target, Bulwark adds to that target.
    #[arg(long, default_value = ".")]
    target: PathBuf,
    /// Do not scrub this value; repeatable
    ///
    /// Bulwark replaces values that look personal or secret. `--keep @corp.example` keeps every address at
    /// that domain.
    #[arg(long, value_name = "VALUE")]
    keep: Vec<String>,
    /// Also scrub this value, such as a name; repeatable
    #[arg(long, value_name = "VALUE")]
    scrub: Vec<String>,
    /// Print one JSON document on stdout
    #[arg(long)]
    pub json: bool,
    /// The command that starts your agent [default: the manifest's]
    ///
    /// The command runs in the current folder, and replaces the `command` in the manifest.
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<String>,
}

impl DraftFlags {
    pub fn options(self) -> DraftOptions {
        DraftOptions { folder: self.target, command: self.command, keep: self.keep, scrub: self.scrub }
    }
}

pub fn dollars(text: &str) -> Result<f64> {
    let amount = text.trim_start_matches('$').parse().ok().filter(|sum| (0.0..=MAX_DOLLARS).contains(sum));
    amount.with_context(|| format!("expected dollars, from 0 to {MAX_DOLLARS}"))
}

pub fn seconds(text: &str) -> Result<u64> {
    let units = [('s', 1), ('m', 60), ('h', 3_600), ('d', 86_400)];
    let parse =
        |(unit, seconds): (char, u64)| text.strip_suffix(unit)?.parse::<u64>().ok()?.checked_mul(seconds);
    units.into_iter().find_map(parse).context("expected a whole number with s, m, h or d, such as 30d")
}
