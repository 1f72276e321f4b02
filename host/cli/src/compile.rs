//! `rules --compile`.

use anyhow::Result;
use bulwark_common::SCHEMA;
use bulwark_core::target::CheckAuthor;
use bulwark_generate::checks;
use bulwark_generate::checks::CompilationReport;
use bulwark_llm::{ModelClient, ModelRole};
use bulwark_manifest::{LockedRule, RULES_LOCK, lock_text, locked_rules};
use bulwark_report::page;
use bulwark_store::{RunId, Store, run_files};

use crate::session::{Selection, Session};
use crate::{args, disk, outside};

pub fn compile(args: &args::Rules) -> Result<bool> {
    let (id, common) = (RunId::new("rules"), &args.attack.run.common);
    let session = Session::open(common, Selection { defers_rules: true, ..Selection::of(&args.attack, 0) })?;
    let (runner, target) = (&session.runner, &session.runner.target);
    let show = |compilation: &CompilationReport| {
        session.print(compilation, |compilation| page::compilation(compilation).terminal())
    };
    let Some(folder) = target.files.folder().filter(|_| checks::pending_rules(target).next().is_some())
    else {
        return show(&CompilationReport { schema: SCHEMA, target: target.name.clone(), rules: Vec::new() })
            .map(|()| true);
    };
    let model = outside::require_model(ModelRole::Rules, args.choice.model.as_deref(), &common.outside)?;
    let (store, client) =
        (Store::create(&session.out)?, ModelClient::new(model, ModelRole::Rules, session.ledger())?);
    let is_used = |locked: &LockedRule| {
        target
            .rules
            .iter()
            .any(|rule| matches!(rule.author, CheckAuthor::Model(_)) && rule.says == locked.says)
    };
    let mut locked: Vec<_> =
        locked_rules(&target.files)?.into_iter().map(|(rule, _)| rule).filter(is_used).collect();
    let keep = |rule: &LockedRule| {
        locked.push(rule.clone());
        Ok(disk::write(&folder.join(RULES_LOCK), lock_text(locked.clone()).as_bytes())?)
    };
    let compilation = checks::run(
        runner,
        &client,
        (args.attack.seed, args.trials.unwrap_or(session.runner.target.by_trial_cost(20, 2))),
        keep,
    )?;
    show(&compilation)?;
    let (files, is_whole) = (
        [("rules.json".into(), run_files::json(&compilation)?)],
        compilation.rules.iter().all(|rule| rule.locked.is_some()),
    );
    session.save(
        &store,
        id,
        args.attack.seed,
        &runner.original_stack,
        files.into(),
        if is_whole { "compiled" } else { "not compiled" },
    )?;
    Ok(is_whole)
}
