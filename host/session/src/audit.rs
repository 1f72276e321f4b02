//! Runs an agent's audit, or reads back the one that is stored.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use bulwark_audit::{
    AGENT_PASSES, AuditContext, AuditFinding, AuditOptions, AuditPass, AuditProgress, AuditReport,
    CheckpointStore, PassStatus,
};
use bulwark_common::InputError;
use bulwark_common::files::Files;
use bulwark_common::limits::MAX_TEXT_FILE_BYTES;
use bulwark_common::text::slug;
use bulwark_core::conclusion::Conclusion;
use bulwark_core::target::AUDIT_CONTEXT_FILE;
use bulwark_report::command::SuggestedCommands;
use bulwark_report::{page, sarif, terminal};
use bulwark_runner::{Fingerprint, packs};
use bulwark_store::{AUDITS, Headline, RunId, Store, TargetFolder, run_files};

use crate::examples::{self, Example};
use crate::options::SessionOptions;
use crate::session::Session;
use crate::{disk, machine, stores, targets};

/// Reads the context that the user named, or else the target's own.
pub fn read_context(named: Option<&Path>, files: &Files) -> Result<AuditContext, InputError> {
    match named {
        Some(path) => AuditContext::read(&disk::read_text(path, MAX_TEXT_FILE_BYTES)?),
        None if files.has(AUDIT_CONTEXT_FILE) => AuditContext::read(&files.read_source(AUDIT_CONTEXT_FILE)?),
        None => Ok(AuditContext::default()),
    }
}

fn pack_file(finding: &AuditFinding) -> String {
    format!("finding-{}.toml", slug(&finding.id))
}

/// Keeps each finding's trial. An audit that goes on from stored passes has run none of them itself.
fn keep_examples(session: &Session, report: &AuditReport, folder: &TargetFolder) {
    let journal = &session.progress.journal;
    let findings = report.findings.iter().chain(&report.accepted).map(|listed| &listed.finding);
    let missing =
        Vec::from_iter(findings.filter(|finding| !journal.has_trial(finding.fault.as_deref(), finding.seed)));
    let examples = missing.iter().map(|finding| Example::new(finding.fault.as_ref(), finding.seed));
    // A fault that the audit made up is defined only by its findings' packs.
    let with_packs = missing.iter().filter(|finding| finding.pack_text.is_some());
    let packs: BTreeMap<_, _> =
        with_packs.map(|finding| (&finding.fault, folder.path().join(pack_file(finding)))).collect();
    if packs.is_empty() {
        return examples::keep(&session.runner, journal, examples);
    }
    match Session::open(SessionOptions {
        extra_packs: packs.into_values().collect(),
        ..session.options.clone()
    }) {
        Ok(other) => examples::keep(&other.runner, journal, examples),
        Err(error) => terminal::warn(&format!("report.html lacks the findings' trials: {error:#}")),
    }
}

/// Writes each finding's pack, and gives it the command that replays it.
fn write_findings(report: &mut AuditReport, folder: &TargetFolder, commands: &SuggestedCommands) {
    for listed in report.findings.iter_mut().chain(&mut report.accepted) {
        let (finding, mut packs) = (&listed.finding, Vec::new());
        if let Some(text) = &finding.pack_text {
            let file = pack_file(finding);
            if folder.get(&file).ok().flatten().as_ref() != Some(text)
                && let Err(error) = folder.put(&file, text)
            {
                terminal::warn(&format!("{file} cannot be written, and is only in the JSON: {error}"));
            }
            packs.push(folder.path().join(file));
        }
        listed.replay = commands.with_packs(&packs).replay(finding.fault.as_deref(), finding.seed, None);
    }
}

/// Renders a report as SARIF. Its paths start at the working folder, if the target is below that.
pub fn to_sarif(report: &AuditReport, files: &Files) -> Result<String> {
    let here = std::env::current_dir().unwrap_or_default();
    let folder = files.folder().map(|folder| folder.strip_prefix(&here).unwrap_or(folder));
    let folder = folder.filter(|folder| folder.is_relative()).unwrap_or(Path::new(""));
    run_files::json(&sarif::audit(report, folder))
}

/// Whether the target, with the packs that it was audited with, is still as it was then.
fn is_current(progress: &AuditProgress, files: &Files) -> Result<bool> {
    let Some(audited) = &progress.audited_target else { return Ok(false) };
    let target = packs::load(&*machine::simulator()?, Some(files.clone()), &audited.packs, false);
    Ok(target.is_ok_and(|target| Fingerprint::of(&target).matches(audited.fingerprint)))
}

pub(crate) fn no_audit(options: &SessionOptions, name: &str) -> InputError {
    InputError::new(format!("{} holds no audit of `{name}`", options.out().display()))
        .hint("run `bulwark audit`")
}

pub(crate) fn store_with_audit(options: &SessionOptions, name: &str) -> Result<Store, InputError> {
    stores::open(options.out())?.ok_or_else(|| no_audit(options, name))
}

/// Returns the report in each of its formats, as a run's folder holds it.
pub(crate) fn report_files(report: &AuditReport, files: &Files) -> Result<run_files::Files> {
    Ok(run_files::Files::from([
        ("audit.json".into(), run_files::json(report)?),
        ("audit.sarif".into(), to_sarif(report, files)?),
        ("report.md".into(), page::audit(report).markdown()),
    ]))
}

/// Reports on the passes that are stored, and runs none.
pub fn stored(options: &SessionOptions, files: &Files, context: &AuditContext) -> Result<AuditReport> {
    let name = targets::name_of(&options.target)?;
    let store = store_with_audit(options, &name)?;
    let folder = store.target_folder(AUDITS, &name);
    let progress = AuditProgress::load(&folder, None, &terminal::warn);
    let mut report =
        AuditReport::new(&name, &AGENT_PASSES, &progress, context, !is_current(&progress, files)?);
    ensure!(report.has_begun(), no_audit(options, &name));
    write_findings(&mut report, &folder, &options.commands()?);
    Ok(report)
}

/// Runs the audit and saves it. `show` prints the report, and returns the conclusion of what it showed.
pub fn run(
    session: &Session,
    id: RunId,
    options: &AuditOptions,
    show: impl FnOnce(AuditReport) -> Result<Conclusion>,
) -> Result<bool> {
    let (store, target, terminal) =
        (session.create_store()?, &session.runner.target, &session.progress.terminal);
    let folder = store.target_folder(AUDITS, &target.name);
    let announce =
        |pass: AuditPass| terminal.status(&format!("pass {}: {}", pass.number(), pass.name(&AGENT_PASSES)));
    let mut report = bulwark_audit::run(&session.runner, options, &folder, &announce)?;
    write_findings(&mut report, &folder, &session.commands);
    let mut files = report_files(&report, &target.files)?;
    for listed in report.findings.iter().chain(&report.accepted) {
        if let (Some(fault), Some(pack)) = (&listed.finding.fault, &listed.finding.pack_text) {
            files.insert(run_files::finding_path(fault), pack.clone());
        }
    }
    keep_examples(session, &report, &folder);
    terminal.finish();
    let was_asked = options.analyst.is_some() && options.choice.passes.contains(&AuditPass::Analysts);
    let is_incomplete = was_asked && report.pass(AuditPass::Analysts).status == PassStatus::Incomplete;
    let (findings, step) = (report.findings.len(), page::next_step::after_audit(&report));
    let conclusion = show(report)?;
    if is_incomplete && !conclusion.failed() {
        session.save(&store, id, files, Headline::new("incomplete").with_findings(findings))?;
        let error = InputError::new("nothing was found, but an analyst gave no usable answer");
        bail!(error.hint("run it again to ask only for what is missing, or use `--offline`"));
    }
    let headline = Headline::new(conclusion.label()).with_findings(findings);
    session.save_with_next_step(&store, id, files, headline, step.filter(|_| conclusion.failed()))?;
    Ok(conclusion.held())
}
