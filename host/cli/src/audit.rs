//! `audit`, and its views.

use std::path::{Path, PathBuf};

use anyhow::Result;
use bulwark_audit::{
    AuditContext, AuditOptions, AuditPass, AuditProgress, AuditReport, AuditSeverity, CheckpointStore,
    PassStatus, ReportedFinding,
};
use bulwark_common::InputError;
use bulwark_common::files::Files;
use bulwark_common::limits::MAX_TEXT_FILE_BYTES;
use bulwark_core::conclusion::{Conclusion, ConclusionStatus};
use bulwark_core::target::AUDIT_CONTEXT_FILE;
use bulwark_llm::{ModelClient, ModelConfig, ModelRole};
use bulwark_report::command::SuggestedCommands;
use bulwark_report::{page, sarif, terminal};
use bulwark_runner::fingerprint::Fingerprint;
use bulwark_runner::packs;
use bulwark_store::{AUDITS, RunId, Store, TargetFolder, run_files};

use crate::args::{self, AuditFormat, AuditView};
use crate::session::{self, Selection, Session};
use crate::{disk, explore, opening};

const DEFAULT_TRIALS: u64 = 100;
const DEFAULT_NATIVE_TRIALS: u64 = 5;

fn context(args: &args::Audit, files: &Files) -> Result<AuditContext, InputError> {
    match &args.context {
        Some(path) => AuditContext::read(&disk::text(path, MAX_TEXT_FILE_BYTES)?),
        None if files.has(AUDIT_CONTEXT_FILE) => AuditContext::read(&files.read_source(AUDIT_CONTEXT_FILE)?),
        None => Ok(AuditContext::default()),
    }
}

/// Writes each finding's pack, and gives it the command that replays it.
fn place_findings(report: &mut AuditReport, shelf: &TargetFolder, commands: &SuggestedCommands) {
    for listed in report.findings.iter_mut().chain(&mut report.accepted) {
        let (finding, mut packs) = (&listed.finding, Vec::new());
        if let Some(text) = &finding.pack_text {
            let file = format!("finding-{}.toml", bulwark_common::text::slug(&finding.id));
            if shelf.get(&file).ok().flatten().as_ref() != Some(text) {
                shelf.put(&file, text).unwrap_or_else(|error| {
                    terminal::warn(&format!("{file} cannot be written, and is only in the JSON: {error}"))
                });
            }
            packs.push(shelf.path().join(file));
        }
        listed.replay = commands.with_packs(&packs).replay(finding.fault.as_deref(), finding.seed, None);
    }
}

/// Where SARIF's paths start: at the working folder, if the target is below it.
fn folder_of(files: &Files) -> PathBuf {
    let here = std::env::current_dir().unwrap_or_default();
    let folder = files.folder().map(|folder| folder.strip_prefix(&here).unwrap_or(folder));
    folder.filter(|folder| folder.is_relative()).unwrap_or(Path::new("")).into()
}

/// Returns the conclusion of what is left to show.
fn show(args: &args::Audit, mut report: AuditReport, files: &Files) -> Result<Conclusion> {
    let least = [AuditSeverity::High, AuditSeverity::Medium, AuditSeverity::Low]
        [args.severity.unwrap_or(args::Severity::Low) as usize];
    report.filter_by_severity(least);
    let page = match args.view {
        Some(AuditView::Status) => page::audit_status(&report),
        Some(AuditView::Findings) => page::audit_findings(&report),
        Some(AuditView::Report) | None => page::audit(&report),
    };
    terminal::print(&match args.format.or(args.attack.run.common.json.then_some(AuditFormat::Json)) {
        Some(AuditFormat::Json) => run_files::json(&report)?,
        Some(AuditFormat::Sarif) => run_files::json(&sarif::audit(&report, &folder_of(files)))?,
        Some(AuditFormat::Markdown) => page.markdown(),
        None => page.terminal(),
    });
    Ok(report.conclusion)
}

fn view(args: &args::Audit, files: &Files, context: &AuditContext) -> Result<bool> {
    let (common, name) = (&args.attack.run.common, session::name_of(&args.attack.run.common.target)?);
    let none = || {
        InputError::new(format!("{} holds no audit of `{name}`", common.out().display()))
            .hint("run `bulwark audit`")
    };
    let store = Store::open(&common.out()).ok_or_else(none)?;
    let shelf = store.target_folder(AUDITS, &name);
    let progress = AuditProgress::load(&shelf, None, &terminal::warn);
    let mut report = AuditReport::new(&name, &progress, context, !is_current(&progress, files)?);
    if report.passes.iter().all(|pass| pass.status == PassStatus::Pending) {
        return Err(none().into());
    }
    place_findings(&mut report, &shelf, &opening::commands(common)?);
    // A view that lists findings has done its job. One that shows nothing of today's target has not.
    show(args, report, files).map(|conclusion| conclusion.status != ConclusionStatus::Inconclusive)
}

/// Whether the target, with the packs that it was audited with, is still as it was then.
fn is_current(progress: &AuditProgress, files: &Files) -> Result<bool> {
    let Some(subject) = &progress.audited_target else { return Ok(false) };
    let target = packs::load(&*session::simulator()?, Some(files.clone()), &subject.packs, false);
    Ok(target.is_ok_and(|target| Fingerprint::of(&target).matches(subject.fingerprint)))
}

pub fn audit(args: &args::Audit) -> Result<bool> {
    let (id, common) = (RunId::new("audit"), &args.attack.run.common);
    let files = session::find(&common.target)?;
    let context = context(args, &files)?;
    if args.view.is_some() {
        return view(args, &files, &context);
    }
    let mut session =
        Session::open(common, Selection { is_quiet: true, ..Selection::of(&args.attack, u64::MAX) })?;
    session.json |= args.format.is_some();
    let client = |role| -> Result<_> {
        let model = if common.outside.offline {
            None
        } else {
            ModelConfig::for_role(role, args.choice.model.as_deref())?
        };
        model.map(|model| ModelClient::new(model, role, session.ledger())).transpose()
    };
    let (analyst, reviewer, store) =
        (client(ModelRole::Analyst)?, client(ModelRole::Reviewer)?, Store::create(&session.out)?);
    let plan = AuditOptions {
        seed: args.attack.seed,
        trials: args
            .trials
            .unwrap_or(session.runner.target.by_trial_cost(DEFAULT_TRIALS, DEFAULT_NATIVE_TRIALS)),
        max_faults: args.max_faults as usize,
        passes: &args.passes.0,
        fresh: args.fresh,
        context: &context,
        packs: session::whole_paths(&session.packs)?,
        analyst: analyst.as_ref(),
        reviewer: reviewer.as_ref(),
        start_timer: &|| explore::clock(args.timeout),
    };
    let (runner, shelf) = (&session.runner, store.target_folder(AUDITS, &session.runner.target.name));
    let announce =
        |pass: AuditPass| session.progress.live.note(&format!("pass {}: {}", pass.number(), pass.name()));
    let mut report = bulwark_audit::run(runner, &plan, &shelf, &announce)?;
    place_findings(&mut report, &shelf, &session.commands);
    let kept = [
        ("audit.json".into(), run_files::json(&report)?),
        ("audit.sarif".into(), run_files::json(&sarif::audit(&report, &folder_of(&files)))?),
        ("report.md".into(), page::audit(&report).markdown()),
    ];
    let packs = report.findings.iter().chain(&report.accepted).filter_map(
        |ReportedFinding { finding: found, .. }| {
            Some((run_files::finding_path(found.fault.as_ref()?), found.pack_text.clone()?))
        },
    );
    let kept = packs.chain(kept).collect();
    session.progress.live.finish();
    let was_asked = analyst.is_some() && plan.passes.contains(&AuditPass::Analysts);
    let has_a_hole = was_asked && report.status(AuditPass::Analysts) == PassStatus::Incomplete;
    let conclusion = show(args, report, &files)?;
    if !conclusion.failed() && has_a_hole {
        session.save(&store, id, plan.seed, &runner.original_stack, kept, "incomplete")?;
        let error = InputError::new("nothing was found, but an analyst gave no usable answer");
        return Err(error.hint("run it again to ask only for what is missing, or use `--offline`").into());
    }
    session.save(&store, id, plan.seed, &runner.original_stack, kept, conclusion.label())?;
    Ok(conclusion.held())
}
