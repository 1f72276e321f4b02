//! `bulwark audit`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use bulwark_audit::{AuditOptions, AuditPass, AuditReport, AuditSeverity, PassChoice};
use bulwark_common::InputError;
use bulwark_common::limits::{MAX_COMPARED_TRIALS, MAX_INJECTIONS};
use bulwark_core::conclusion::{Conclusion, ConclusionStatus};
use bulwark_llm::ModelRole;
use bulwark_report::{page, terminal};
use bulwark_session::contract_audit::{self, ContractFlags, Project};
use bulwark_session::{Session, SessionOptions, audit, explore, targets};
use bulwark_store::{RunId, run_files};
use clap::{ValueEnum, value_parser};

use crate::flags::{AttackFlags, ModelFlag};

const DEFAULT_TRIALS: u64 = 100;
const DEFAULT_NATIVE_TRIALS: u64 = 5;
const DEFAULT_TIMEOUT_S: u32 = 300;

#[derive(Clone, Copy, ValueEnum)]
enum AuditView {
    /// Which passes are done
    Status,
    /// The confirmed findings
    Findings,
    /// The whole report
    Report,
}

#[derive(Clone, Copy, ValueEnum)]
enum Severity {
    High,
    Medium,
    Low,
}

#[derive(Clone, Copy, ValueEnum)]
enum AuditFormat {
    Markdown,
    Json,
    Sarif,
}

#[derive(Clone)]
struct Passes(Vec<AuditPass>);

#[derive(clap::Args)]
pub struct Audit {
    /// Show the stored audit instead of running one
    #[arg(value_enum, conflicts_with_all = ["passes", "fresh", "trials"])]
    view: Option<AuditView>,
    #[command(flatten)]
    attack: AttackFlags,
    /// Run only these passes, such as 1-3 or 4,6
    ///
    /// Pass 1 also runs if pass 2 or 3 needs it.
    #[arg(long = "pass", value_name = "LIST", default_value = "1-6", value_parser = passes)]
    passes: Passes,
    /// Repeat passes that are already done
    ///
    /// Use this after you change the model, `--timeout`, or something outside the target that the agent
    /// reads.
    #[arg(long)]
    fresh: bool,
    /// Trials per fault and suspected bug [default: 100; native agent: 5]
    ///
    /// Pass 4 gets 10 times as many trials, and pass 5 gets 100 times as many. For a native agent, they get 2
    /// and 5 times as many. For contracts, this is the number of the fuzzer's runs.
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_COMPARED_TRIALS))]
    trials: Option<u64>,
    /// The most injections that pass 5 combines
    #[arg(long, value_name = "K", default_value_t = 2, value_parser = value_parser!(u64).range(1..=MAX_INJECTIONS))]
    max_faults: u64,
    /// The time limit of each search [default: 300]
    ///
    /// No trial starts after this time. For contracts, this is the time limit of each test.
    #[arg(long, value_name = "SECONDS", value_parser = value_parser!(u32).range(1..))]
    timeout: Option<u32>,
    /// Run the test of a finding in contracts again, and show its trace
    ///
    /// The test runs on today's files. The exit code is 1 while it shows the bug.
    #[arg(long, value_name = "ID", conflicts_with_all = ["view", "passes", "fresh", "trials", "format"])]
    replay: Option<String>,
    /// Let a Foundry project's own tests run commands
    #[arg(long)]
    allow_ffi: bool,
    /// Background for the models, and accepted risks [default: the target's audit.toml]
    ///
    /// If the file's name does not end in .toml, all of it is taken as background.
    #[arg(long, value_name = "FILE")]
    context: Option<PathBuf>,
    /// Show only findings at least this severe [default: low]
    ///
    /// Findings below this severity do not fail the audit.
    #[arg(long, value_enum)]
    severity: Option<Severity>,
    /// The report's format
    #[arg(long, value_enum, conflicts_with = "json")]
    format: Option<AuditFormat>,
    #[command(flatten)]
    choice: ModelFlag,
}

fn passes(text: &str) -> Result<Passes> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let (first, last): (usize, usize) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
        AuditPass::ALL.get(first.checked_sub(1)?..last).filter(|passes| !passes.is_empty())
    };
    let ranges: Option<Vec<_>> = text.split(',').map(range).collect();
    ranges.map(|ranges| Passes(ranges.concat())).context("expected passes from 1 to 6, as in 1-3 or 4,6")
}

pub fn run(args: Audit) -> Result<bool> {
    let (id, options) = (RunId::new("audit"), args.attack.options(u64::MAX));
    let project =
        contract_audit::is_project(&options.target).then(|| Project::open(&options.target)).transpose()?;
    if let Some(id) = &args.replay {
        let project = project.ok_or_else(|| {
            InputError::new("`--replay` is for a Foundry project, and this target is none")
                .hint("for an agent's finding, run the `bulwark replay` command in its report")
        })?;
        return contract_audit::replay(&options, &project, id, args.allow_ffi);
    }
    let files = match &project {
        Some(project) => project.files.clone(),
        None => targets::find(&options.target)?,
    };
    let context = audit::read_context(args.context.as_deref(), &files)?;
    let format = args.format.or(options.json.then_some(AuditFormat::Json));
    let show = |mut report: AuditReport| -> Result<Conclusion> {
        report.filter_by_severity(match args.severity {
            Some(Severity::High) => AuditSeverity::High,
            Some(Severity::Medium) => AuditSeverity::Medium,
            Some(Severity::Low) | None => AuditSeverity::Low,
        });
        let page = match args.view {
            Some(AuditView::Status) => page::audit_status(&report),
            Some(AuditView::Findings) => page::audit_findings(&report),
            Some(AuditView::Report) | None => page::audit(&report),
        };
        terminal::print(&match format {
            Some(AuditFormat::Json) => run_files::json(&report)?,
            Some(AuditFormat::Sarif) => audit::to_sarif(&report, &files)?,
            Some(AuditFormat::Markdown) => page.markdown(),
            None => page.terminal(),
        });
        Ok(report.conclusion)
    };
    if args.view.is_some() {
        let report = match &project {
            Some(project) => contract_audit::stored(&options, project, &context)?,
            None => audit::stored(&options, &files, &context)?,
        };
        // A view that lists findings has done its job. One that shows nothing of today's target has not.
        return Ok(show(report)?.status != ConclusionStatus::Inconclusive);
    }
    let options = SessionOptions { is_quiet: true, json: format.is_some(), ..options };
    let choice = PassChoice { passes: &args.passes.0, fresh: args.fresh };
    if let Some(project) = &project {
        let (runs, timeout_s, model) = (args.trials, args.timeout, args.choice.model.as_deref());
        let flags = ContractFlags { choice, runs, timeout_s, allows_ffi: args.allow_ffi, model };
        return contract_audit::run(id, &options, (project, &context), &flags, show);
    }
    let session = Session::open(options)?;
    let client = |role| session.optional_client(role, args.choice.model.as_deref());
    let (analyst, reviewer) = (client(ModelRole::Analyst)?, client(ModelRole::Reviewer)?);
    let default_trials = session.runner.target.by_trial_cost(DEFAULT_TRIALS, DEFAULT_NATIVE_TRIALS);
    let options = AuditOptions {
        seed: session.options.seed,
        trials: args.trials.unwrap_or(default_trials),
        max_faults: args.max_faults as usize,
        choice,
        context: &context,
        packs: session.absolute_packs()?,
        analyst: analyst.as_ref(),
        reviewer: reviewer.as_ref(),
        start_timer: &|| explore::start_timer(args.timeout.unwrap_or(DEFAULT_TIMEOUT_S)),
    };
    audit::run(&session, id, &options, show)
}
