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
    /// Winch for a large component and few trials, and otherwise Cranelift
    #[default]
    Auto,
    /// Compiles slowly, for the fastest trials
    Cranelift,
    /// Compiles quickly, on x86-64
    Winch,
}

#[derive(clap::Args)]
pub struct TargetFlags {
    /// A folder with a bulwark.toml, or the name of a built-in target
    #[arg(long, default_value = ".")]
    target: PathBuf,
    /// Add a pack or a playbook: a built-in one by name, a .toml or .wasm file, or a folder of those; may be repeated
    #[arg(long = "pack", visible_alias = "playbook", value_name = "PATH")]
    packs: Vec<PathBuf>,
    /// Add the faults that `bulwark generate` kept
    #[arg(long)]
    generated: bool,
    /// Where runs and strategy memory are kept [default: .bulwark]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Print one JSON document on stdout, and nothing else
    #[arg(long)]
    json: bool,
    /// What compiles components; results are the same
    #[arg(long, value_enum, default_value_t)]
    compiler: Compiler,
    /// First build what is stale, as `bulwark build` does
    #[arg(long)]
    build: bool,
    /// Use a stale component as it is
    #[arg(long, conflicts_with = "build")]
    as_built: bool,
    /// Call no live model; a request with no kept sample is a gap
    #[arg(long)]
    offline: bool,
    /// Call the real model in place of a simulated one; a component's target needs this to call any
    #[arg(long)]
    live: bool,
    /// Stop the run rather than make more live calls than this
    #[arg(long, value_name = "N", default_value_t = 200, value_parser = value_parser!(u64).range(..=MAX_LIVE_CALLS))]
    max_live_calls: u64,
    /// The most that calls to models may cost in a day, over all runs with this `--out`
    #[arg(long, value_name = "DOLLARS", default_value = "20", value_parser = dollars)]
    max_spend: f64,
    /// Let a model's patch run outside Wasm, isolated and with no sight of your files
    #[arg(long)]
    run_model_code: bool,
    /// Run a native agent, or a model's patch, even where the system cannot keep it from the network and your files
    #[arg(long)]
    allow_network: bool,
    /// Run a native agent on the real clock, with nothing preloaded into it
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
    /// How many trials run at once [default: one for each core]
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
    /// Use only this fault; may be repeated
    #[arg(long = "fault", value_name = "NAME")]
    faults: Vec<String>,
    /// Add trials with several faults at once
    #[arg(long)]
    game_day: bool,
    /// Add faults that serve old data
    #[arg(long)]
    stale: bool,
    /// Add faults that swap the model for a weaker one
    #[arg(long)]
    degrade: bool,
    /// The seed that every trial's seed derives from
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
    /// The trial's fault; leave it out for a clean trial
    #[arg(long, value_name = "NAME")]
    fault: Option<String>,
    /// For a fault with `pick`: use this part, whatever the seed picks; may be repeated
    #[arg(long = "part", value_name = "NAME", requires = "fault")]
    parts: Vec<String>,
    /// The trial's seed, as a failure lists it
    #[arg(long, value_name = "S", value_parser = value_parser!(u64).range(..=MAX_SEED))]
    seed: u64,
    /// Use the fixes of this `fix` run: its name, its folder, or `latest`
    #[arg(long, value_name = "RUN")]
    run: Option<PathBuf>,
    /// Take the tasks from this file, such as a gate's tasks.jsonl, as they are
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
    /// As PROVIDER:NAME, or either alone [default: BULWARK_MODEL, or that of the provider that is set up]
    #[arg(long, value_name = "MODEL")]
    pub model: Option<String>,
}

#[derive(clap::Args)]
#[group(id = "notifying")]
pub struct NotifyFlags {
    /// Send a summary to SLACK_WEBHOOK_URL and DISCORD_WEBHOOK_URL
    #[arg(long)]
    notify: bool,
    /// Print those messages on stderr, and send nothing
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
    /// Write the report there as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Write the report there as Markdown
    #[arg(long, value_name = "FILE")]
    markdown: Option<PathBuf>,
    /// Keep the report as one comment on the pull or merge request
    #[arg(long)]
    comment: bool,
    /// Its number [default: that of the CI job]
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
    /// The trace in neatlogs [default: that of the target's latest run]
    #[arg(long, value_name = "ID")]
    trace: Option<String>,
    /// How long to wait for neatlogs to finish it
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
    /// The folder to write; a target that is already there is added to
    #[arg(long, default_value = ".")]
    target: PathBuf,
    /// Leave this value as it is, though it looks personal or secret; may be repeated
    #[arg(long, value_name = "VALUE")]
    keep: Vec<String>,
    /// Scrub this value too; may be repeated
    #[arg(long, value_name = "VALUE")]
    scrub: Vec<String>,
    /// Print one JSON document on stdout, and nothing else
    #[arg(long)]
    pub json: bool,
    /// The agent, which runs in this folder [default: the target's own]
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
