//! `replay` and `diff`.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use bulwark_common::InputError;
use bulwark_report::terminal;
use bulwark_report::timeline::{FinishedTrial, ReplayDiff, ReplayReport};
use bulwark_runner::clean_trial::{check_clean_trial, gap_error};
use bulwark_runner::runner::{LoadedStack, TrialSpec};
use bulwark_runner::stack::Stack;
use bulwark_store::{Store, StoredFix};

use crate::opening::Opening;
use crate::session::{self, Selection, Session};
use crate::{args, gate};

const DEFAULT_NATIVE_TRIES: u64 = 3;
const LATEST: &str = "latest";

fn open(args: &args::Trial) -> Result<Session> {
    let selection =
        Selection { jobs: Some(1), faults: args.fault.iter().cloned().collect(), ..Selection::default() };
    let opening = Opening::new(&args.common, selection)?;
    let mut target = opening.load(Some(session::find(&args.common.target)?))?;
    if let Some(path) = &args.traffic {
        target.tasks = gate::read_traffic(path)?.tasks;
    }
    opening.session(target)
}

fn play(session: &Session, args: &args::Trial, build: &LoadedStack) -> Result<ReplayReport> {
    let runner = &session.runner;
    let attack = args.fault.as_ref().map(|name| runner.load_fault(name, &args.parts)).transpose()?;
    let (trace, verdict) = runner.run_trial(TrialSpec { stack: build, fault: attack.as_ref() }, args.seed)?;
    if attack.is_none() && args.run.is_none() {
        check_clean_trial(&runner.target, &trace, &verdict)?;
    }
    let fixes = build
        .config
        .fixes
        .iter()
        .map(|fix| fix.label().into())
        .chain(build.config.edits.keys().map(|path| format!("an edit to {path}")));
    Ok(ReplayReport::new(
        &runner.target,
        FinishedTrial {
            fault: args.fault.as_deref(),
            seed: args.seed,
            fixes: fixes.collect(),
            trace,
            verdict,
        },
    ))
}

fn latest_run(session: &Session, wanted: impl Fn(&StoredFix) -> bool) -> Option<StoredFix> {
    Store::open(&session.out)?.fix_runs(&session.runner.target).find(wanted)
}

fn no_fixes(session: &Session) -> InputError {
    InputError::new(format!("no run in {} has fixes for this manifest", session.out.display()))
        .hint("run `bulwark fix` first, or name a run with `--run`")
}

/// `run` is a name in the store, or the path of a run's folder in any store.
fn named_run(session: &Session, run: &Path) -> Result<StoredFix, InputError> {
    if run == Path::new(LATEST) {
        return latest_run(session, |_| true).ok_or_else(|| no_fixes(session));
    }
    let elsewhere = run.canonicalize().ok().filter(|folder| folder.is_dir());
    let root = elsewhere.as_ref().and_then(|folder| folder.ancestors().nth(2)).unwrap_or(&session.out);
    let store = Store::open(root)
        .ok_or_else(|| InputError::new(format!("there are no runs in {}", root.display())))?;
    store.fix_run(&elsewhere.as_deref().unwrap_or(run).file_name().unwrap_or_default().to_string_lossy())
}

/// A seed repeats a trial only on the same components, so any that changed since the run is named.
fn rebuild(session: &Session, StoredFix { record, stack }: StoredFix) -> Result<Arc<LoadedStack>> {
    let (runner, target) = (&session.runner, &session.runner.target);
    if record.target != target.name {
        return Err(InputError::new(format!(
            "the run `{}` is of the target `{}`, not `{}`",
            record.id, record.target, target.name
        ))
        .into());
    }
    let build = runner.load_stack(stack)?;
    let pins = runner.component_digests(&build);
    let components = record
        .components
        .iter()
        .map(|(file, digest)| (file.as_str(), pins.get(file).is_none_or(|now| now == digest)));
    let others = [
        ("the manifest", record.manifest == target.digest()),
        (
            "a file of the target",
            record.manifest != target.digest() || record.fingerprint.matches(runner.fingerprint()),
        ),
        ("the engine", record.engine == bulwark_sim::ENGINE),
    ];
    for (what, _) in components.chain(others).filter(|(_, same)| !same) {
        terminal::warn(&format!(
            "{what} has changed since that run, so this trial may differ from the one it saw"
        ));
    }
    Ok(build)
}

fn verdict(replay: &ReplayReport) -> Result<bool> {
    replay
        .gap
        .as_ref()
        .map_or(Ok(replay.conclusion.held()), |gap| Err(gap_error("the trial has no verdict", gap).into()))
}

pub fn replay(args::Replay { trial: args, tries }: &args::Replay) -> Result<bool> {
    let session = open(args)?;
    let build = match &args.run {
        Some(run) => rebuild(&session, named_run(&session, run)?)?,
        None => session.runner.original_stack.clone(),
    };
    let tries = tries.unwrap_or(if args.fault.is_some() && !session.runner.target.is_repeatable() {
        DEFAULT_NATIVE_TRIES
    } else {
        1
    });
    let mut shown = play(&session, args, &build)?;
    let mut reproduced = shown.reproduced;
    for _ in 1..tries {
        let again = play(&session, args, &build)?;
        reproduced += again.reproduced;
        if (again.reproduced, !again.passed) > (shown.reproduced, !shown.passed) {
            shown = again;
        }
    }
    let replay = ReplayReport { tries, reproduced, ..shown };
    session.print(&replay, terminal::replay)?;
    verdict(&replay)
}

/// Compares the target with a run's fixes or, if there is no such run, the target without its own fixes and with them.
pub fn diff(args: &args::Trial) -> Result<bool> {
    let session = open(args)?;
    let (runner, original) = (&session.runner, session.runner.original_stack.clone());
    let manifest = runner.target.digest();
    let is_unapplied = |run: &StoredFix| run.record.manifest == manifest && run.stack != original.config;
    let run = args
        .run
        .as_ref()
        .map(|run| named_run(&session, run))
        .transpose()?
        .or_else(|| latest_run(&session, is_unapplied));
    let (before, after) = match run {
        Some(run) if run.stack != original.config => (original, rebuild(&session, run)?),
        _ if runner.target.fixes.is_empty() => return Err(no_fixes(&session).into()),
        _ => (runner.load_stack(Stack::default())?, original),
    };
    let diff = ReplayDiff::new(play(&session, args, &before)?, play(&session, args, &after)?);
    session.print(&diff, terminal::diff)?;
    verdict(&diff.after)
}
