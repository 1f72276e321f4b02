//! Has a model write faults or checks, and keeps those that trials confirm.

use anyhow::{Context, Result, bail};
use bulwark_audit::CheckpointStore;
use bulwark_common::seed::Digest;
use bulwark_common::{InputError, SCHEMA};
use bulwark_core::target::CheckAuthor;
use bulwark_generate::checks::{self, CompilationReport};
use bulwark_generate::faults::{self, GenerateOptions};
use bulwark_llm::ModelRole;
use bulwark_manifest::{LockedRule, RULES_LOCK, lock_text, locked_rules, pack_text};
use bulwark_report::page;
use bulwark_store::{GENERATED, Headline, RunId, run_files};

use crate::disk;
use crate::options::SessionOptions;
use crate::session::Session;

/// Asks for `count` faults, and stores those that break a rule, for `--generated`.
pub fn faults(
    mut options: SessionOptions,
    model: Option<&str>,
    count: usize,
    trials: Option<u64>,
) -> Result<bool> {
    let (id, model) = (RunId::new("generate"), options.require_model(ModelRole::Red, model)?);
    // Those kept earlier are part of the catalogue, so that no run finds them again.
    options.extra_packs.extend(options.generated_pack()?);
    let session = Session::open(options)?;
    let (store, target) = (session.create_store()?, &session.runner.target);
    let options = GenerateOptions { seed: session.options.seed, count, trials: session.trials(trials) };
    let mut result = faults::run(&session.runner, &session.client(model, ModelRole::Red)?, &options)?;
    let mut files = run_files::Files::new();
    if !result.kept.is_empty() {
        let faults: Vec<_> = result.kept.iter().map(|kept| &kept.fault).collect();
        let (model, pack) = (&result.model, pack_text::render(target, &faults));
        let text = format!("# Written by {model}. Each fault has broken a rule in a trial.\n{pack}");
        let file = format!("generated-{}.toml", &Digest::of(&text).to_string()[..8]);
        let folder = store.target_folder(GENERATED, &target.name);
        let path = folder.path();
        folder.put(&file, &text).with_context(|| format!("cannot keep the faults in {}", path.display()))?;
        result.pack = Some(path.join(&file).to_string_lossy().into());
        files.insert(file, text);
    }
    session.print(&result, |result| page::generation(result, &session.commands).terminal())?;
    files.insert("generate.json".into(), run_files::json(&result)?);
    if result.is_void {
        session.save(&store, id, files, Headline::new("incomplete"))?;
        bail!(
            InputError::new("the model gave no usable answer, so no fault was tried")
                .hint("name another model with `--model`")
        );
    }
    if result.kept.is_empty() {
        for doubt in &result.conclusion.reasons {
            session.mention(&format!("  INCONCLUSIVE {doubt}\n"));
        }
    }
    session.save(&store, id, files, Headline::new(result.conclusion.label()))?;
    Ok(result.conclusion.held())
}

/// Asks for the checks that rules lack, and locks those that pass their tests. Returns whether all did.
pub fn checks(options: SessionOptions, model: Option<&str>, trials: Option<u64>) -> Result<bool> {
    let id = RunId::new("rules");
    let session = Session::open(SessionOptions { defers_rules: true, ..options })?;
    let target = &session.runner.target;
    let show = |report: &CompilationReport| session.print(report, |_| page::compilation(report).terminal());
    let (Some(folder), Some(_)) = (target.files.folder(), checks::pending_rules(target).next()) else {
        show(&CompilationReport { schema: SCHEMA, target: target.name.clone(), rules: Vec::new() })?;
        return Ok(true);
    };
    let model = session.options.require_model(ModelRole::Rules, model)?;
    let (store, client) = (session.create_store()?, session.client(model, ModelRole::Rules)?);
    let by_model = || target.rules.iter().filter(|rule| matches!(rule.author, CheckAuthor::Model(_)));
    let mut locked: Vec<_> = locked_rules(&target.files)?.into_iter().map(|(rule, _)| rule).collect();
    locked.retain(|locked| by_model().any(|rule| rule.says == locked.says));
    let lock = |rule: &LockedRule| {
        locked.push(rule.clone());
        Ok(disk::write(&folder.join(RULES_LOCK), lock_text(locked.clone()))?)
    };
    let trials = trials.unwrap_or(target.by_trial_cost(20, 2));
    let report = checks::run(&session.runner, &client, (session.options.seed, trials), lock)?;
    show(&report)?;
    let files = [("rules.json".into(), run_files::json(&report)?)];
    let is_complete = report.rules.iter().all(|rule| rule.locked.is_some());
    let headline = Headline::new(if is_complete { "compiled" } else { "not compiled" });
    session.save(&store, id, files.into(), headline)?;
    Ok(is_complete)
}
