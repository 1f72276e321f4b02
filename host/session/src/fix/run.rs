//! Runs the fix loop, and then saves, ships and announces its result.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::Result;
use bulwark_common::InputError;
use bulwark_common::atomic::WriteOptions;
use bulwark_common::text::{NAMES_LISTED, join_limited};
use bulwark_core::Target;
use bulwark_core::target::PROOF_FILE;
use bulwark_fix::blue::{FixMemory, keyless_recorded_writes};
use bulwark_fix::rerun::RecordedFailure;
use bulwark_fix::{FixEvent, FixOptions, FixResult};
use bulwark_publish::git::LineProvenance;
use bulwark_report::chat::ChatSummary;
use bulwark_report::notices::{self, NoticeLevel};
use bulwark_report::page::{Page, next_step};
use bulwark_report::run_folder::{self, WeakLinkProvenance};
use bulwark_report::{command, page, patch, terminal};
use bulwark_runner::{Runner, Scorecard, source_folder};
use bulwark_store::run_files::{self, Files};
use bulwark_store::{Headline, RunId, Store};

use super::fixers::{self, FixerChoice};
use super::ship::{Shipped, Shipper};
use crate::delivery::Notifier;
use crate::session::{Session, mention_next_step, mention_saved};

pub struct FixRun {
    pub options: FixOptions,
    /// Who proposes fixes beside the playbook. With `None` nobody does, and the agent is proven as it stands.
    pub fixers: Option<Vec<FixerChoice>>,
    /// Whether past winners are tried first.
    pub uses_memory: bool,
    pub shipper: Option<Shipper>,
    pub notifier: Notifier,
}

/// What `fix --json` prints with `--apply`.
#[derive(serde::Serialize)]
struct WithShipping<'a> {
    #[serde(flatten)]
    result: &'a FixResult,
    shipped: Option<&'a Shipped>,
}

impl FixRun {
    /// Returns whether the fixes are proven.
    pub fn run(self, session: &Session, store: &Store, id: RunId) -> Result<bool> {
        let (runner, target, commands) = (&session.runner, &session.runner.target, &session.commands);
        if target.has_live_model() {
            let (samples, cap) = (self.options.criteria.last_run_trials(1), session.options.max_live_calls);
            session.check_live_budget(|_| samples)?;
            terminal::note(&format!(
                "the proof takes {samples} samples of the live model, each a whole conversation; those not yet kept count against `--max-live-calls {cap}`"
            ));
        }
        let observe = |event: &FixEvent| session.progress.observe_fix(event);
        let is_as_it_stands = self.fixers.is_none();
        if let Some(keyless) = keyless_recorded_writes(target).filter(|_| !is_as_it_stands) {
            terminal::note(&format!("a lost reply may stand in the way of a proof. {keyless}"));
        }
        let (result, stack, wins) = match self.fixers {
            Some(choices) => {
                let memory = if self.uses_memory { store.memory() } else { Ok(FixMemory::default()) };
                if let Err(error) = &memory {
                    terminal::warn(&format!("going on without strategy memory: {error}"));
                }
                let mut fixer = fixers::combine(session, choices, memory.unwrap_or_default())?;
                bulwark_fix::run(runner, &self.options, &mut fixer, &observe)?
            }
            None => bulwark_fix::prove(runner, &self.options, earlier_failures(runner, store), &observe)?,
        };
        // Printed first, so that a full disk cannot lose the result. JSON that lists what was shipped must wait.
        let prints_last = session.options.json && self.shipper.is_some();
        if !prints_last {
            session.print(&result, |result| terminal::fix(result, commands, &id.name))?;
        }
        let provenance = weak_link_provenance(target, &result.before);
        let mut files = run_folder::for_fix(target, &result, &stack, &provenance, commands, &id.name)?;
        // With no fix to review, the tests and the proof go straight into the target, and only if they hold.
        let writes_into = target.files.folder().filter(|_| is_as_it_stands && self.shipper.is_none());
        if writes_into.is_some() {
            files.remove(run_files::PATCH);
        }
        let folder = store.run_folder(&id.name);
        let step = next_step::after_fix(&result, commands, &id.name, &folder);
        add_guidance(session, &result, &files, &folder, step.as_ref(), self.shipper.is_some());
        let verdict = match result.before.could_not_start {
            Some(_) => result.before.label(),
            None if result.proven => "proven",
            None => "not proven",
        };
        let headline = Headline::new(verdict).with_fix(&result);
        let path = session.save_silently(store, &session.record(id, &stack)?, files.clone(), &headline)?;
        mention_saved(session.options.json, &path);
        if let Some(folder) = writes_into.filter(|_| result.proven) {
            write_into_target(session, folder, &patch::changed_files(target, &result, &stack)?)?;
        }
        if let Err(error) = store.remember(wins) {
            terminal::warn(&format!("this run's wins were not remembered: {error:#}"));
        }
        let shipping = self.shipper.map_or(Ok(None), |shipper| shipper.ship(session, &result, &files));
        let shipped = shipping.as_ref().ok().and_then(Option::as_ref);
        if prints_last {
            session.print(&WithShipping { result: &result, shipped }, |_| String::new())?;
        }
        if let Some(folder) = target.files.folder() {
            if shipped.is_none() && files.contains_key(run_files::PATCH) {
                mention_patch(session, &result, folder, &path.join(run_files::PATCH));
            }
            if let Some(steps) = page::rollout(target, &result, commands) {
                session.mention(&steps.terminal());
            }
        }
        mention_next_step(session.options.json, step.as_ref());
        let pull_request = shipped.and_then(|shipped| shipped.pull_request.as_deref());
        self.notifier.send(&ChatSummary::of_fix(&result, pull_request));
        Ok(shipping.map(|_| result.proven)?)
    }
}

/// Gives the run's page what the terminal says beside the result: warnings, commands and the next steps.
fn add_guidance(
    session: &Session,
    result: &FixResult,
    files: &Files,
    folder: &Path,
    step: Option<&Page>,
    ships: bool,
) {
    let (journal, target, commands) = (&session.progress.journal, &session.runner.target, &session.commands);
    run_folder::keep_notices(&result.before, commands);
    let into = target.files.folder().filter(|_| files.contains_key(run_files::PATCH));
    let apply = into.map(|into| commands.apply(into, &folder.join(run_files::PATCH)));
    apply.iter().for_each(|apply| journal.set_file_command(run_files::PATCH, apply.clone()));
    for path in files.keys().filter(|path| path.ends_with(".md")) {
        let use_it =
            if path == run_files::PULL_REQUEST { command::open_pull_request } else { command::comment };
        journal.set_file_command(path, use_it(&folder.join(path)));
    }
    if let Some(step) = step {
        return journal.add_next_step(step);
    }
    let rollout = target.files.folder().and_then(|_| page::rollout(target, result, commands));
    let keep =
        apply.and_then(|apply| if ships { next_step::merge_branch() } else { next_step::apply_patch(apply) });
    keep.iter().chain(&rollout).for_each(|step| journal.add_next_step(step));
    components_to_copy(target, result).for_each(|says| notices::keep(NoticeLevel::Warning, &says));
}

/// Says which components the fixes need that the patch cannot hold.
fn components_to_copy<'a>(target: &'a Target, result: &'a FixResult) -> impl Iterator<Item = String> + 'a {
    patch::external_packs(target, result).filter(|pack| pack.is_component()).filter_map(|pack| {
        let (from, to) = (pack.external_path.as_ref()?, target.files.folder()?.join(&pack.file));
        Some(format!("A patch cannot hold a component, so also copy {} to {}", from.display(), to.display()))
    })
}

/// Lists the failures that stored runs found, with no fault or under one of this run's.
fn earlier_failures(runner: &Runner, store: &Store) -> Vec<RecordedFailure> {
    let skip = |error| terminal::warn(&format!("leaving out a run: {error}"));
    let all = store.unserved(&runner.target.name, skip).into_iter();
    let is_in_run =
        |failure: &RecordedFailure| failure.fault.as_ref().is_none_or(|name| runner.fault(name).is_ok());
    let (kept, left_out): (Vec<_>, Vec<_>) = all.partition(is_in_run);
    let faults: BTreeSet<_> = left_out.into_iter().filter_map(|failure| failure.fault).collect();
    if !faults.is_empty() {
        let faults = join_limited(&Vec::from_iter(faults), NAMES_LISTED);
        terminal::note(&format!("earlier runs also failed under faults that this one leaves out: {faults}"));
    }
    kept
}

fn write_into_target(session: &Session, folder: &Path, files: &BTreeMap<String, String>) -> Result<()> {
    for (file, text) in files {
        let path = session.runner.target.files.display(file);
        let options = WriteOptions { keep_existing: file != PROOF_FILE, ..WriteOptions::default() };
        options
            .write_below(folder, file, text)
            .map_err(|error| InputError::new(format!("cannot write {path}: {error}")))?;
        session.mention(&format!("  Wrote {path}\n"));
    }
    Ok(())
}

fn mention_patch(session: &Session, result: &FixResult, folder: &Path, patch: &Path) {
    session.mention(&format!("  To keep the fixes: {}\n", session.commands.apply(folder, patch)));
    components_to_copy(&session.runner.target, result)
        .for_each(|says| session.mention(&format!("  {says}\n")));
}

/// Finds the commit behind each weak link. Outside a repository there are none.
fn weak_link_provenance(target: &Target, scorecard: &Scorecard) -> WeakLinkProvenance {
    let links = scorecard.scores().flat_map(|score| &score.weak_links);
    let locations: BTreeSet<_> = links.filter_map(|link| link.location.clone()).collect();
    let find = |location: String| {
        let (file, line) = location.rsplit_once(':')?;
        let provenance = LineProvenance::of_line(&source_folder(target)?, file, line.parse().ok()?).ok()?;
        Some((location, provenance))
    };
    locations.into_iter().filter_map(find).collect()
}
