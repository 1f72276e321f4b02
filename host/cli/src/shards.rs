//! `chaos --shard` and `merge`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use bulwark_common::SCHEMA;
use bulwark_common::limits::MAX_SHARD_BYTES;
use bulwark_red::shard;
use bulwark_red::shard::{Invocation, MergedShards, Slice};
use bulwark_report::command::SuggestedCommands;
use bulwark_report::{run_folder, terminal};
use bulwark_runner::schedule::TrialSet;
use bulwark_store::{RunId, RunRecord, Store, run_files};

use crate::session::{self, DEFAULT_OUT, Session};
use crate::{args, attack, disk};

/// Whether no trial of the slice failed. Gaps, and faults that never fired, are for the merge to judge.
pub fn run(session: &Session, store: &Store, id: RunId, trials: TrialSet, slice: Slice) -> Result<bool> {
    let SuggestedCommands { target, packs, .. } = session.commands.clone();
    let report = shard::run(&session.runner, trials, slice, Invocation { target, packs })?;
    let file = store.run_folder(&id.name).join(run_files::SCORECARD);
    session.print(&report, |report| terminal::shard(report, &file))?;
    let files = [(run_files::SCORECARD.into(), run_files::json(&report)?)].into();
    let conclusion = &report.scorecard.conclusion;
    session.save(store, id, trials.seed, &session.runner.original_stack, files, conclusion.label())?;
    Ok(conclusion.held())
}

pub fn merge(args: &args::Merge) -> Result<bool> {
    let read = |path: &PathBuf| disk::text(path, MAX_SHARD_BYTES);
    let (id, MergedShards { scorecard, run, invocation }) =
        (RunId::new("merge"), shard::merge(args.files.iter().map(read))?);
    let store = Store::create(args.out.as_deref().unwrap_or(Path::new(DEFAULT_OUT)))?;
    let commands = SuggestedCommands {
        target: invocation.target,
        packs: invocation.packs,
        ..SuggestedCommands::default()
    };
    session::print(args.json, &scorecard, |scorecard| terminal::scorecard(scorecard, &commands))?;
    let record = RunRecord {
        schema: SCHEMA,
        id: id.name,
        command: id.command.into(),
        started: id.started,
        target: run.target,
        seed: run.seed,
        bulwark: run.bulwark,
        engine: run.engine,
        manifest: run.manifest,
        fingerprint: run.fingerprint,
        components: run.components,
        packs: session::whole_paths(&commands.packs)?,
        usage: None,
    };
    session::say_saved(
        args.json,
        &session::keep(
            &store,
            &record,
            run_folder::for_chaos(&scorecard)?,
            scorecard.label(),
            &terminal::warn,
        )?,
    );
    attack::verdict(&scorecard)
}
