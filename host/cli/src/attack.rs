//! `chaos` and `fix`.

use std::path::PathBuf;

use anyhow::Result;
use bulwark_common::InputError;
use bulwark_common::text::count;
use bulwark_fix::blue::FixMemory;
use bulwark_fix::judge::{AcceptanceCriteria, OverheadLimits};
use bulwark_fix::{FixOptions, FixResult};
use bulwark_red::Red;
use bulwark_report::chat::ChatSummary;
use bulwark_report::{patch, run_folder, terminal};
use bulwark_runner::clean_trial::gap_error;
use bulwark_runner::schedule::TrialSet;
use bulwark_runner::scorecard::Scorecard;
use bulwark_store::{RunId, Store, run_files};

use crate::args::{self, OverheadPolicy};
use crate::delivery::Notifier;
use crate::session::{DEFAULT_TRIALS, Selection, Session};
use crate::ship::{Shipped, Shipper};
use crate::{fixers, provenance, shards};

/// What `fix --json` prints with `--apply`.
#[derive(serde::Serialize)]
struct WithShipping<'a> {
    #[serde(flatten)]
    result: &'a FixResult,
    shipped: Option<&'a Shipped>,
}

/// `further_trials` is about how many each fault gets after Red's attack.
fn begin(args: &args::Chaos, further_trials: u64, packs: Vec<PathBuf>) -> Result<(Session, Store, u64)> {
    let selection = Selection {
        packs,
        is_fed: args.feed.is_some(),
        ..Selection::of(&args.attack, args.trials.unwrap_or(DEFAULT_TRIALS) + further_trials)
    };
    let session = Session::open(&args.attack.run.common, selection)?;
    let store = Store::create(&session.out)?;
    let trials = session.trials(args.trials);
    Ok((session, store, trials))
}

pub fn chaos(args: &args::Chaos) -> Result<bool> {
    let notifier = Notifier::new(&args.notify)?;
    let (id, (session, store, trials)) =
        (RunId::new("chaos").with_name(args.feed.as_ref()), begin(args, 0, Vec::new())?);
    if let Some(slice) = args.shard {
        return shards::run(&session, &store, id, TrialSet::new(args.attack.seed, trials), slice);
    }
    let runner = &session.runner;
    let (_, scorecard) = Red::attack(runner, args.attack.seed, trials)?;
    // The table was shown as soon as the attack ended.
    session.print(&scorecard, |_| String::new())?;
    session.save(
        &store,
        id,
        args.attack.seed,
        &runner.original_stack,
        run_folder::for_chaos(&scorecard)?,
        scorecard.label(),
    )?;
    notifier.send(&ChatSummary::of_chaos(&scorecard));
    verdict(&scorecard)
}

/// Whether the run held. With gaps and no failure, nobody can say.
pub fn verdict(scorecard: &Scorecard) -> Result<bool> {
    let first_gap = scorecard.scores().find_map(|score| score.unanswered.first());
    if let Some(first) = first_gap.filter(|_| !scorecard.conclusion.failed()) {
        let what =
            format!("no rule broke, but {} met a gap in the backend", count(scorecard.gaps(), "trial"));
        return Err(gap_error(&what, &first.gap).into());
    }
    Ok(scorecard.held())
}

pub fn fix(args: &args::Fix) -> Result<bool> {
    if args.chaos.shard.is_some() {
        let error = InputError::new("`fix` cannot be sharded, since each attempt builds on the one before");
        return Err(error
            .hint(
                "keep its fixes in the manifest, then shard `chaos` with many `--trials` and a new `--seed`",
            )
            .into());
    }
    let overhead = OverheadLimits {
        latency: args.max_latency_overhead,
        steps: args.max_step_overhead,
        reject: args.overhead_policy == OverheadPolicy::Reject,
    };
    let (notifier, entrants) = (Notifier::new(&args.chaos.notify)?, fixers::entrants(args)?);
    let (id, standard) = (
        RunId::new("fix").with_name(args.chaos.feed.as_ref()),
        AcceptanceCriteria { slo: args.slo, overhead },
    );
    let (session, store, trials) = begin(
        &args.chaos,
        standard.attempt_trials() + standard.last_run_trials(1),
        fixers::playbooks(&entrants),
    )?;
    let (runner, commands) = (&session.runner, &session.commands);
    let shipper = Shipper::new(&args.shipping, &runner.target)?;
    let plan = FixOptions { seed: args.chaos.attack.seed, trials, criteria: standard };
    if runner.target.has_live_model() {
        let (samples, cap) =
            (plan.criteria.last_run_trials(1), args.chaos.attack.run.common.outside.max_live_calls);
        terminal::note(&format!(
            "the proof takes {samples} samples of the live model, each a whole conversation; those not yet kept count against `--max-live-calls {cap}`"
        ));
    }
    let memory = if args.no_memory { Ok(FixMemory::default()) } else { store.memory() };
    let memory = memory
        .inspect_err(|error| terminal::warn(&format!("going on without strategy memory: {error}")))
        .unwrap_or_default();
    let (result, build, wins) =
        bulwark_fix::run(runner, &plan, &mut fixers::lineup(&session, entrants, memory)?, &|event| {
            session.observe_fix(event)
        })?;
    // Printed first, so that a full disk cannot lose the result. JSON that is to say what was shipped must wait.
    let waits = session.json && shipper.is_some();
    if !waits {
        session.print(&result, |result| terminal::fix(result, commands, &id.name))?;
    }
    let origins = provenance::of_weak_links(&runner.target, &result.before);
    let files = run_folder::for_fix(&runner.target, &result, &build, &origins, commands, &id.name)?;
    let path = session.save(
        &store,
        id,
        plan.seed,
        &build,
        files.clone(),
        if result.proven { "proven" } else { "not proven" },
    )?;
    if let Err(error) = store.remember(wins) {
        terminal::warn(&format!("this run's wins were not remembered: {error:#}"));
    }
    let shipped = shipper.map_or(Ok(None), |shipper| shipper.ship(&session, &result, &files));
    let done = shipped.as_ref().ok().and_then(Option::as_ref);
    if waits {
        session.print(&WithShipping { result: &result, shipped: done }, |_| String::new())?;
    }
    if done.is_none() && files.contains_key(run_files::PATCH) {
        mention_patch(&session, &result, &path.join(run_files::PATCH));
    }
    if let Some(steps) = bulwark_report::page::rollout(&runner.target, &result, commands)
        .filter(|_| runner.target.files.folder().is_some())
    {
        session.mention(&steps.terminal());
    }
    notifier.send(&ChatSummary::of_fix(&result, done.and_then(|done| done.pull_request.as_deref())));
    Ok(shipped.map(|_| result.proven)?)
}

fn mention_patch(session: &Session, result: &FixResult, patch: &std::path::Path) {
    let Some(folder) = session.runner.target.files.folder() else { return };
    session.mention(&format!("  To keep the fixes: {}\n", session.commands.apply(folder, patch)));
    for pack in patch::external_packs(&session.runner.target, result).filter(|pack| pack.is_component()) {
        let (from, to) = (pack.external_path.clone().unwrap_or_default(), folder.join(&pack.file));
        session.mention(&format!(
            "  A patch cannot hold a component, so also copy {} to {}\n",
            from.display(),
            to.display()
        ));
    }
}
