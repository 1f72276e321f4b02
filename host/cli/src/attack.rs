//! `chaos`, `fix` and `check`.

use anyhow::Result;
use bulwark_campaign::arena::Build;
use bulwark_campaign::blue::{Memory, PlaybookFixer};
use bulwark_campaign::fix::Plan;
use bulwark_campaign::judge::{OverheadLimits, Standard};
use bulwark_campaign::red::Red;
use bulwark_campaign::{Arena, fix, guard};
use bulwark_core::SCHEMA;
use bulwark_core::seed::Digest;
use bulwark_report::store::{RunId, RunRecord, Store};
use bulwark_report::{folder, terminal};

use crate::args::{self, Fixer, OverheadPolicy};
use crate::session::Session;

const DEFAULT_TRIALS: u64 = 200;
/// Each takes real time.
const DEFAULT_NATIVE_TRIALS: u64 = 20;

fn begin(args: &args::Chaos) -> Result<(Session, Store, u64)> {
    let session = Session::open(&args.run.common, args.run.jobs, &args.faults)?;
    let store = Store::create(&session.out)?;
    let trials = args.trials.unwrap_or(if session.arena.target.is_hermetic() {
        DEFAULT_TRIALS
    } else {
        DEFAULT_NATIVE_TRIALS
    });
    Ok((session, store, trials))
}

fn record(command: &str, id: RunId, seed: u64, arena: &Arena, build: &Build) -> RunRecord {
    RunRecord {
        schema: SCHEMA,
        id: id.name,
        command: command.into(),
        started: id.started,
        target: arena.target.name.clone(),
        seed,
        bulwark: env!("CARGO_PKG_VERSION").into(),
        engine: bulwark_sim::ENGINE.into(),
        manifest: Digest::of(&arena.target.manifest.text),
        components: arena.pins(build),
    }
}

pub fn chaos(args: &args::Chaos) -> Result<bool> {
    let (id, (session, store, trials)) = (RunId::new("chaos"), begin(args)?);
    let arena = &session.arena;
    let (_, scorecard) = Red::attack(arena, args.seed, trials)?;
    // The table was shown as soon as the attack ended.
    session.print(&scorecard, |_| String::new())?;
    let path = store
        .save(&record("chaos", id, args.seed, arena, &arena.original), folder::for_chaos(&scorecard)?)?;
    session.mention(&format!("\n  Saved in {}\n", path.display()));
    Ok(scorecard.held())
}

pub fn fix(args: &args::Fix) -> Result<bool> {
    let (id, (session, store, trials)) = (RunId::new("fix"), begin(&args.chaos)?);
    let (arena, commands) = (&session.arena, &session.commands);
    let overhead = OverheadLimits {
        latency: args.max_latency_overhead,
        steps: args.max_step_overhead,
        reject: args.overhead_policy == OverheadPolicy::Reject,
    };
    let plan = Plan { seed: args.chaos.seed, trials, standard: Standard { slo: args.slo, overhead } };
    let memory = if args.no_memory { Ok(Memory::default()) } else { store.memory() };
    let memory = memory
        .inspect_err(|error| terminal::warn(&format!("going on without strategy memory: {error}")))
        .unwrap_or_default();
    let mut fixer = match args.fixer {
        Fixer::Playbook => PlaybookFixer { memory },
    };
    let (result, build, wins) = fix::run(arena, &plan, &mut fixer)?;
    // Printed first, so that a full disk cannot lose the result.
    session.print(&result, |result| terminal::fix(result, commands, &id.name))?;
    let files = folder::for_fix(&arena.target, &result, &build, commands, &id.name)?;
    let has_patch = files.contains_key(folder::PATCH);
    let path = store.save(&record("fix", id, plan.seed, arena, &build), files)?;
    if let Err(error) = store.remember(wins) {
        terminal::warn(&format!("this run's wins were not remembered: {error:#}"));
    }
    session.mention(&format!("\n  Saved in {}\n", path.display()));
    if let Some(target) = arena.target.files.folder().filter(|_| has_patch) {
        session.mention(&format!(
            "  To keep the fixes: {}\n",
            commands.apply(target, &path.join(folder::PATCH))
        ));
    }
    Ok(result.proven)
}

pub fn check(args: &args::Check) -> Result<bool> {
    let session = Session::open(&args.common, args.jobs, &[])?;
    let report = guard::check(&session.arena)?;
    session.print(&report, |report| terminal::check(report, &session.commands))?;
    Ok(report.passed)
}
