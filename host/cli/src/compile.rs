//! `rules --compile`.

use anyhow::Result;
use bulwark_common::SCHEMA;
use bulwark_core::target::Authorship;
use bulwark_generate::checks;
use bulwark_generate::checks::Compilation;
use bulwark_llm::{Client, Role};
use bulwark_manifest::{LockedRule, RULES_LOCK, lock_text, locked_rules};
use bulwark_report::page;
use bulwark_store::{RunId, Store, run_files};

use crate::session::{Selection, Session};
use crate::{args, disk, outside};

pub fn compile(args: &args::Rules) -> Result<bool> {
    let (id, common) = (RunId::new("rules"), &args.attack.run.common);
    let session = Session::open(common, Selection { defers_rules: true, ..Selection::of(&args.attack, 0) })?;
    let (arena, target) = (&session.arena, &session.arena.target);
    let show = |compilation: &Compilation| {
        session.print(compilation, |compilation| page::compilation(compilation).terminal())
    };
    let Some(folder) = target.files.folder().filter(|_| checks::pending(target).next().is_some()) else {
        return show(&Compilation { schema: SCHEMA, target: target.name.clone(), rules: Vec::new() })
            .map(|()| true);
    };
    let model = outside::require_model(Role::Rules, args.choice.model.as_deref(), &common.outside)?;
    let (store, client) = (Store::create(&session.out)?, Client::new(model, Role::Rules, session.ledger())?);
    let is_used = |locked: &LockedRule| {
        target.rules.iter().any(|rule| matches!(rule.by, Authorship::Model(_)) && rule.says == locked.says)
    };
    let mut locked: Vec<_> =
        locked_rules(&target.files)?.into_iter().map(|(rule, _)| rule).filter(is_used).collect();
    let keep = |rule: &LockedRule| {
        locked.push(rule.clone());
        Ok(disk::write(&folder.join(RULES_LOCK), lock_text(locked.clone()).as_bytes())?)
    };
    let compilation = checks::run(
        arena,
        &client,
        (args.attack.seed, args.trials.unwrap_or(session.arena.target.by_trial_cost(20, 2))),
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
        &arena.original,
        files.into(),
        if is_whole { "compiled" } else { "not compiled" },
    )?;
    Ok(is_whole)
}
