//! Runs the audit of a Foundry project, or reads back the one that is stored.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use bulwark_audit::{
    AuditContext, AuditPass, AuditProgress, AuditReport, AuditedTarget, CheckpointStore, PassChoice,
    run_passes,
};
use bulwark_common::seed::Digest;
use bulwark_common::text::{printable, slug};
use bulwark_common::{InputError, SCHEMA};
use bulwark_contracts::{
    ContractAuditor, ContractOptions, PASS_NAMES, Rerun, Tool, ToolOptions, forge_variables, rerun,
};
pub use bulwark_contracts::{Project, is_project};
use bulwark_core::conclusion::Conclusion;
use bulwark_llm::{ModelClient, ModelConfig, ModelRole, SpendLedger};
use bulwark_report::journal::Journal;
use bulwark_report::{page, terminal};
use bulwark_runner::Fingerprint;
use bulwark_sandbox::{Isolation, best_isolation};
use bulwark_store::{AUDITS, Headline, RunId, RunRecord, RunUsage, Store, TargetFolder, run_files};
use serde_json::json;

use crate::options::SessionOptions;
use crate::{audit, machine, session};

/// The flags of `bulwark audit` that apply to contracts.
pub struct ContractFlags<'a> {
    pub choice: PassChoice<'a>,
    pub runs: Option<u64>,
    pub timeout_s: Option<u32>,
    pub allows_ffi: bool,
    pub model: Option<&'a str>,
}

/// Returns the folder of the project's checkpoints. An agent of the same name has another.
fn audit_folder<'a>(store: &'a Store, project: &Project) -> TargetFolder<'a> {
    store.target_folder(AUDITS, &format!("{} contracts", project.name))
}

fn test_folder(id: &str) -> String {
    format!("finding-{}", slug(id))
}

/// Writes each finding's test, and gives it the command that runs that.
fn write_findings(report: &mut AuditReport, folder: &TargetFolder, options: &SessionOptions) -> Result<()> {
    let commands = options.commands()?;
    for listed in report.findings.iter_mut().chain(&mut report.accepted) {
        let Some(test) = &listed.finding.test else { continue };
        let name = test_folder(&listed.finding.id);
        for (file, text) in test.files.iter().map(|(file, text)| (format!("{name}/{file}"), text)) {
            if folder.get(&file).ok().flatten().as_ref() != Some(text)
                && let Err(error) = folder.put(&file, text)
            {
                terminal::warn(&format!("{file} cannot be written, and is only in the JSON: {error}"));
            }
        }
        listed.replay = commands.rerun_finding(&listed.finding.id);
    }
    Ok(())
}

/// Reports on the passes that are stored, and runs none.
pub fn stored(options: &SessionOptions, project: &Project, context: &AuditContext) -> Result<AuditReport> {
    let store = audit::store_with_audit(options, &project.name)?;
    let folder = audit_folder(&store, project);
    let (progress, now) =
        (AuditProgress::load(&folder, None, &terminal::warn), Fingerprint::from(project.digest()?));
    let is_current = progress.audited_target.as_ref().is_some_and(|audited| audited.fingerprint.matches(now));
    let mut report = AuditReport::new(&project.name, &PASS_NAMES, &progress, context, !is_current);
    ensure!(report.has_begun(), audit::no_audit(options, &project.name));
    write_findings(&mut report, &folder, options)?;
    Ok(report)
}

fn isolation(options: &SessionOptions) -> Result<Isolation> {
    const RISK: &str =
        "a test could reach the network, and the project's configuration could run any program";
    match best_isolation(&machine::own_program()?) {
        Ok(isolation) => Ok(isolation),
        Err(cause) if options.allow_network => {
            terminal::warn(&format!("the tools are not isolated ({cause}), so {RISK}"));
            Ok(Isolation::None)
        }
        Err(cause) => bail!(
            InputError::new(format!("the tools cannot be isolated ({cause}), so {RISK}"))
                .hint("if you trust the project, add `--allow-network`")
        ),
    }
}

fn tool_options(options: &SessionOptions, allows_ffi: bool) -> Result<ToolOptions> {
    Ok(ToolOptions { supervisor: machine::own_program()?, isolation: isolation(options)?, allows_ffi })
}

/// Runs a stored finding's test on today's files, and prints its trace. Returns whether the bug is gone.
pub fn replay(options: &SessionOptions, project: &Project, id: &str, allows_ffi: bool) -> Result<bool> {
    let store = audit::store_with_audit(options, &project.name)?;
    let folder = audit_folder(&store, project);
    let progress = AuditProgress::load(&folder, None, &terminal::warn);
    let findings = || {
        AuditPass::ALL
            .into_iter()
            .filter_map(|pass| progress.last_saved(pass))
            .flat_map(|work| &work.findings)
    };
    let found = findings()
        .find(|finding| finding.id == id)
        .and_then(|finding| Some((finding, finding.test.as_ref()?)));
    let (finding, test) = found.ok_or_else(|| {
        InputError::new(format!("the stored audit has no finding `{id}`"))
            .suggest(id, findings().map(|finding| &finding.id))
    })?;
    if Tool::Forge.find().is_none() {
        bail!(
            InputError::new("`forge` is not on PATH")
                .hint(format!("run `{}`", Tool::Forge.install_command()))
        );
    }
    let Rerun { trace, shows_the_bug } =
        rerun(project, &tool_options(options, allows_ffi)?, finding.found_by, test)?;
    let verdict = if shows_the_bug { "still shows the bug" } else { "no longer shows the bug" };
    let place = folder.path().join(test_folder(id));
    terminal::print(&match options.json {
        true => run_files::json(
            &json!({"schema": SCHEMA, "id": id, "shows_the_bug": shows_the_bug, "trace": trace}),
        )?,
        false => {
            let trace: String = trace.lines().map(|line| printable(line) + "\n").collect();
            format!("{trace}\nThe test of finding {id} {verdict}. Its files are in {}\n", place.display())
        }
    });
    Ok(!shows_the_bug)
}

/// Creates a client for each pass that has a model. `--model` comes before the settings.
fn models(
    options: &SessionOptions,
    project: &Project,
    chosen: Option<&str>,
    ledger: &Arc<SpendLedger>,
) -> Result<BTreeMap<AuditPass, ModelClient>> {
    let mut clients = BTreeMap::new();
    for pass in AuditPass::ALL.into_iter().skip(1).filter(|_| !options.offline) {
        let role = if pass == AuditPass::Review { ModelRole::Reviewer } else { ModelRole::Analyst };
        if let Some(model) = ModelConfig::for_role(role, chosen.or(project.model_for(pass)))? {
            clients.insert(pass, ModelClient::new(model, role, ledger.clone())?);
        }
    }
    Ok(clients)
}

/// Runs the audit and saves it. `show` prints the report, and returns the conclusion of what it showed.
pub fn run(
    id: RunId,
    options: &SessionOptions,
    (project, context): (&Project, &AuditContext),
    flags: &ContractFlags,
    show: impl FnOnce(AuditReport) -> Result<Conclusion>,
) -> Result<bool> {
    if !(options.faults.is_empty() && options.packs.is_empty() && options.groups.is_empty()) {
        bail!(InputError::new("faults and packs are for agents, and this target is a Foundry project"));
    }
    let (store, digest) = (Store::create(options.out())?, project.digest()?);
    let ledger = Arc::new(SpendLedger::new(options.out(), options.max_spend));
    let ContractFlags { choice, runs, timeout_s, allows_ffi, model } = *flags;
    let contract_options = ContractOptions {
        seed: options.seed,
        runs,
        timeout_s,
        tools: tool_options(options, allows_ffi)?,
        context: &context.text,
        models: models(options, project, model, &ledger)?,
        note: &terminal::status,
        warn: &terminal::warn,
    };
    let version = env!("CARGO_PKG_VERSION");
    let basis = Digest::of(
        json!([version, digest, options.seed, runs, timeout_s, allows_ffi, context.text, forge_variables()])
            .to_string(),
    );
    let folder = audit_folder(&store, project);
    let mut progress = AuditProgress::load(&folder, Some(basis), &terminal::warn);
    progress.audited_target = Some(AuditedTarget { fingerprint: digest.into(), packs: Vec::new() });
    let announce =
        |pass: AuditPass| terminal::status(&format!("pass {}: {}", pass.number(), pass.name(&PASS_NAMES)));
    run_passes(&ContractAuditor::new(project, &contract_options), &mut progress, choice, &folder, &announce)?;

    // The copy is made when the first pass needs it, so an edit before then would pass for what was tested.
    let is_stale = project.digest()? != digest;
    let mut report = AuditReport::new(&project.name, &PASS_NAMES, &progress, context, is_stale);
    write_findings(&mut report, &folder, options)?;
    let mut files = audit::report_files(&report, &project.files)?;
    let (findings, step) = (report.findings.len(), page::next_step::after_audit(&report));
    let conclusion = show(report)?;
    let (step, journal) = (step.filter(|_| conclusion.failed()), Journal::new(None));
    step.iter().for_each(|step| journal.add_next_step(step));
    files.insert(run_files::JOURNAL.into(), journal.to_file(&|_| Default::default(), &id.name)?);
    let record = RunRecord {
        schema: SCHEMA,
        usage: Some(RunUsage { seconds: id.elapsed_seconds(), jobs: 1, trials: 0, models: ledger.spent() }),
        id: id.name,
        command: id.command.into(),
        started: id.started,
        target: project.name.clone(),
        seed: options.seed,
        bulwark: version.into(),
        engine: "forge".into(),
        manifest: digest,
        fingerprint: digest.into(),
        components: BTreeMap::new(),
        packs: Vec::new(),
        live: false,
    };
    let headline = Headline::new(conclusion.label()).with_findings(findings);
    let path = session::save_or_rescue(&store, &record, files, &headline, &terminal::warn)?;
    session::mention_saved(options.json, &path);
    session::mention_next_step(options.json, step.as_ref());
    Ok(conclusion.held())
}
