//! Attacks a target, whole or in shards, and merges the shards.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use bulwark_common::SCHEMA;
use bulwark_common::limits::MAX_SHARD_BYTES;
use bulwark_common::text::count;
use bulwark_red::Red;
use bulwark_red::shard::{self, Invocation, MergedShards, Slice};
use bulwark_report::chat::ChatSummary;
use bulwark_report::command::SuggestedCommands;
use bulwark_report::journal::Journal;
use bulwark_report::page::{Page, next_step};
use bulwark_report::{run_folder, terminal};
use bulwark_runner::{ModelKind, Scorecard, TrialSet, gap_error};
use bulwark_store::{Headline, RunId, RunRecord, Store, run_files};

use crate::delivery::Notifier;
use crate::disk;
use crate::session::{self, Session};

fn headline(scorecard: &Scorecard) -> Headline {
    Headline::new(scorecard.label()).with_scorecard(scorecard)
}

/// Whether the run held. With gaps and no failure nobody can say, which is an error.
fn verdict(scorecard: &Scorecard) -> Result<bool> {
    let first_gap = scorecard.scores().find_map(|score| score.unanswered.first());
    if let Some(first) = first_gap.filter(|_| !scorecard.conclusion.failed()) {
        let trials = count(scorecard.gaps(), "trial");
        bail!(gap_error(&format!("no rule broke, but {trials} met a gap in the backend"), &first.gap));
    }
    Ok(scorecard.held())
}

pub(crate) fn save(
    session: &Session,
    store: &Store,
    id: RunId,
    card: &Scorecard,
    step: Option<Page>,
) -> Result<()> {
    run_folder::keep_notices(card, &session.commands);
    session.save_with_next_step(store, id, run_folder::for_chaos(card)?, headline(card), step)
}

pub fn run(session: &Session, id: RunId, trials: u64, notifier: &Notifier) -> Result<bool> {
    // The recording is the first sample, and trials share the others.
    session.check_live_budget(|live| (live.samples - 1).min(trials))?;
    let store = session.create_store()?;
    let (_, scorecard) = Red::attack(&session.runner, session.options.seed, trials)?;
    // The table was shown as soon as the attack ended.
    session.print(&scorecard, |_| String::new())?;
    save(session, &store, id, &scorecard, next_step::after_attack(&scorecard, &session.commands))?;
    notifier.send(&ChatSummary::of_chaos(&scorecard));
    verdict(&scorecard)
}

/// Runs one slice, and says whether no trial failed. The merge judges gaps, and faults that never fired.
pub fn run_shard(session: &Session, id: RunId, trials: u64, slice: Slice) -> Result<bool> {
    let (store, trials) = (session.create_store()?, TrialSet::new(session.options.seed, trials));
    let SuggestedCommands { target, packs, .. } = session.commands.clone();
    let report = shard::run(&session.runner, trials, slice, Invocation { target, packs })?;
    let file = store.run_folder(&id.name).join(run_files::SCORECARD);
    session.print(&report, |report| terminal::shard(report, &file))?;
    let files = [(run_files::SCORECARD.into(), run_files::json(&report)?)];
    let headline = Headline::new(report.scorecard.conclusion.label()).with_scorecard(&report.scorecard);
    session.save(&store, id, files.into(), headline.of_shard(&slice.to_string()))?;
    Ok(report.scorecard.held())
}

pub fn merge(files: &[PathBuf], out: &Path, json: bool) -> Result<bool> {
    let id = RunId::new("merge");
    let shards = files.iter().map(|path| disk::read_text(path, MAX_SHARD_BYTES));
    let MergedShards { scorecard, run, invocation: Invocation { target, packs } } = shard::merge(shards)?;
    let store = Store::create(out)?;
    // Shards do not say how their faults were chosen, so the next step names those that need a fix.
    let failing = scorecard.faults.iter().filter(|fault| fault.score.unserved() > 0);
    let selection = failing.flat_map(|fault| ["--fault".into(), fault.name.clone()]).collect();
    let commands = SuggestedCommands { target, packs, selection, ..SuggestedCommands::default() };
    session::print(json, &scorecard, |scorecard| terminal::scorecard(scorecard, &commands))?;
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
        packs: session::absolute_packs(&commands.packs)?,
        live: scorecard.model == ModelKind::Live,
        usage: None,
    };
    let (journal, step) = (Journal::new(None), next_step::after_attack(&scorecard, &commands));
    run_folder::keep_notices(&scorecard, &commands);
    step.iter().for_each(|step| journal.add_next_step(step));
    let mut files = run_folder::for_chaos(&scorecard)?;
    files.insert(run_files::JOURNAL.into(), journal.to_file(&|_| commands.clone(), &record.id)?);
    let path = session::save_or_rescue(&store, &record, files, &headline(&scorecard), &terminal::warn)?;
    session::mention_saved(json, &path);
    session::mention_next_step(json, step.as_ref());
    verdict(&scorecard)
}
