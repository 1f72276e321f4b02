//! The arguments of the commands that ask a model.

use std::path::PathBuf;

use bulwark_audit::AuditPass;
use bulwark_common::limits::{MAX_COMPARED_TRIALS, MAX_GENERATED_FAULTS, MAX_INJECTIONS};
use clap::{ValueEnum, value_parser};

use super::{Attack, Run};

const MAX_DOLLARS: f64 = 1e6;

#[derive(clap::Args)]
pub struct ModelChoice {
    /// As PROVIDER:NAME, or either alone [default: BULWARK_MODEL, or that of the provider that is set up]
    #[arg(long, value_name = "MODEL")]
    pub model: Option<String>,
}

#[derive(clap::Args)]
pub struct Generate {
    #[command(flatten)]
    pub attack: Attack,
    /// How many faults to ask for
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = value_parser!(u64).range(1..=MAX_GENERATED_FAULTS))]
    pub count: u64,
    /// Trials for each of them [default: 200, or 20 for a native agent]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_COMPARED_TRIALS))]
    pub trials: Option<u64>,
    #[command(flatten)]
    pub choice: ModelChoice,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum AuditView {
    /// Which passes are done
    Status,
    /// The confirmed findings
    Findings,
    /// The whole report
    Report,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Severity {
    High,
    Medium,
    Low,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum AuditFormat {
    Markdown,
    Json,
    Sarif,
}

#[derive(Clone)]
pub struct Passes(pub Vec<AuditPass>);

#[derive(clap::Args)]
pub struct Audit {
    /// Show this of the audit so far, and run nothing
    #[arg(value_enum, conflicts_with_all = ["passes", "fresh", "trials"])]
    pub view: Option<AuditView>,
    #[command(flatten)]
    pub attack: Attack,
    /// Run only these passes, as in 1-3 or 4,6
    #[arg(long = "pass", value_name = "LIST", default_value = "1-6", value_parser = passes)]
    pub passes: Passes,
    /// Run them again even if they are done
    #[arg(long)]
    pub fresh: bool,
    /// Trials for each fault and each claim; it also sizes the searches [default: 100, or 5 for a native agent]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_COMPARED_TRIALS))]
    pub trials: Option<u64>,
    /// The exhaustive search places up to K injections
    #[arg(long, value_name = "K", default_value_t = 2, value_parser = value_parser!(u64).range(1..=MAX_INJECTIONS))]
    pub max_faults: u64,
    /// Each search starts no trial after this long
    #[arg(long, value_name = "SECONDS", default_value_t = 300, value_parser = value_parser!(u32).range(1..))]
    pub timeout: u32,
    /// Context for the models, and accepted risks [default: the target's audit.toml, if it has one]
    #[arg(long, value_name = "FILE")]
    pub context: Option<PathBuf>,
    /// Show only findings that are at least this severe
    #[arg(long, value_enum)]
    pub severity: Option<Severity>,
    /// Print the report in this format
    #[arg(long, value_enum, conflicts_with = "json")]
    pub format: Option<AuditFormat>,
    #[command(flatten)]
    pub choice: ModelChoice,
}

#[derive(clap::Args)]
pub struct Leaderboard {
    /// Each as PROVIDER:NAME, or either alone
    #[arg(required = true, value_name = "MODEL", value_delimiter = ',')]
    pub models: Vec<String>,
    #[command(flatten)]
    pub attack: Attack,
    /// Trials for each model; each is a whole conversation with it
    #[arg(long, value_name = "N", default_value_t = 30, value_parser = value_parser!(u64).range(1..=MAX_COMPARED_TRIALS))]
    pub trials: u64,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum CostsFormat {
    Markdown,
    Csv,
}

#[derive(clap::Args)]
pub struct Costs {
    /// Count only this target's runs: a folder, or the name of a built-in one
    #[arg(long)]
    pub target: Option<PathBuf>,
    /// Where runs are kept [default: .bulwark]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// What an hour of one core is assumed to cost
    #[arg(long, value_name = "DOLLARS", default_value = "0.05", value_parser = dollars)]
    pub core_hour: f64,
    /// Print the tables in this format
    #[arg(long, value_enum, conflicts_with = "json")]
    pub format: Option<CostsFormat>,
    /// Print one JSON document on stdout, and nothing else
    #[arg(long)]
    pub json: bool,
}

#[derive(clap::Args)]
pub struct SelfChaos {
    #[command(flatten)]
    pub run: Run,
    /// The seed that every trial's seed derives from
    #[arg(long, value_name = "S", default_value_t = 42, value_parser = value_parser!(u64).range(..=bulwark_common::seed::MAX_SEED))]
    pub seed: u64,
}

pub fn dollars(text: &str) -> Result<f64, String> {
    let amount =
        text.trim_start_matches('$').parse().ok().filter(|amount| (0.0..=MAX_DOLLARS).contains(amount));
    amount.ok_or_else(|| format!("expected dollars, from 0 to {MAX_DOLLARS}"))
}

fn passes(text: &str) -> Result<Passes, String> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let (first, last): (usize, usize) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
        AuditPass::ALL.get(first.checked_sub(1)?..last).filter(|passes| !passes.is_empty())
    };
    let ranges: Option<Vec<_>> = text.split(',').map(range).collect();
    ranges
        .map(|ranges| Passes(ranges.concat()))
        .ok_or_else(|| "expected passes from 1 to 6, as in 1-3 or 4,6".into())
}
