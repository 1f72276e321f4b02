//! Runs the swarm and then the exhaustive search, and concludes.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use bulwark_common::{InputError, SCHEMA, seed};
use bulwark_core::choice::Choices;
use bulwark_core::conclusion::Conclusion;
use bulwark_runner::{LoadedFault, Profile, Runner, check_clean_trial};
use itertools::Itertools;

use crate::exhaustive::ExhaustiveSearch;
use crate::finding::{ExploreFinding, FindingSet};
use crate::pool::FaultPool;
use crate::report::{ExhaustiveReport, ExploreReport, ExploreVerdict};
use crate::search::{ExploreOptions, Gaps, Search};
use crate::{swarm, timeouts};

/// How many seeds to scan per scenario, looking for distinct tasks.
const SEEDS_PER_SCENARIO: u64 = 200;

const FINDINGS_SHOWN: usize = 20;

/// Picks the scenario seeds, preferring distinct tasks. Also returns how many tasks they cover.
fn scenario_seeds(runner: &Runner, options: &ExploreOptions) -> (Vec<u64>, usize) {
    let (mut tasks, numbers) = (BTreeSet::new(), 0..SEEDS_PER_SCENARIO * options.scenarios as u64);
    let seeds = numbers.map(|number| seed::derive(options.seed, "scenario", number));
    let (new, others): (Vec<_>, Vec<_>) =
        seeds.partition(|seed| tasks.insert(Choices::new(*seed).task(runner.target.tasks.len())));
    let covered = new.len().min(options.scenarios);
    (new.into_iter().chain(others).take(options.scenarios).collect(), covered)
}

/// Reruns a finding under its own name, so that the run's views show it.
fn replay_finding(runner: &Runner, finding: &ExploreFinding) -> Result<()> {
    let loaded = finding.fault().map(|fault| LoadedFault::load(&runner.world, fault)).transpose()?;

    runner
        .run_batch("finding", runner.unchanged(loaded.as_ref()), &Profile::default(), &[finding.seed])
        .map(drop)
}

pub fn run(runner: &Runner, options: &ExploreOptions) -> Result<ExploreReport> {
    runner.require_faults()?;
    let (target, (seeds, tasks_covered)) = (&*runner.target, scenario_seeds(runner, options));
    let mut search = Search::new(runner, options, &runner.original_stack);
    let clean = runner.run_trials(runner.unchanged(None), &seeds, |_, trace, verdict| {
        check_clean_trial(target, trace, verdict)?;
        Ok(Profile::from_trace(target, trace))
    })?;
    clean.into_iter().for_each(|profile| search.profile.merge(profile));
    let pool = FaultPool::new(&search, &runner.faults, &seeds)?;

    let (mut swarm, mut exhaustive, mut findings) = (None, None, Vec::new());
    if options.swarm_trials > 0 {
        let timeouts = timeouts::probe(&pool, &seeds)?;
        let varied = timeouts::vary(&pool, &timeouts)?;
        let mut found = FindingSet::new(&varied);
        swarm = Some(swarm::run(&varied, &mut found, timeouts)?);
        findings = found.conclude()?;
    }
    if findings.is_empty() && options.max_faults > 0 {
        let mut found = FindingSet::new(&pool);
        let ExploreOptions { max_faults, max_schedules, .. } = *options;
        let candidates = (0..pool.len()).collect();
        let walk = ExhaustiveSearch { pool: &pool, candidates, rule: None, max_faults, max_schedules };
        let tally = walk.run("every placement", &seeds, |failures| found.add(failures).map(|()| true))?;
        exhaustive = Some(ExhaustiveReport {
            max_faults,
            schedules_by_size: tally.schedules_by_size,
            failed: tally.failed,
            complete_to: tally.complete_to,
            held_fixed: held_fixed(&pool, tasks_covered, tally.failed),
            scenario_seeds: seeds,
        });
        findings = found.conclude()?;
    }

    findings.iter().take(FINDINGS_SHOWN).try_for_each(|finding| replay_finding(runner, finding))?;
    let gaps = search.gaps.lock().clone();
    let struck = search.struck.lock();
    let faults = pool.parts.iter().map(|part| part.part.name.clone()).collect_vec();
    let never_struck = faults.iter().filter(|name| !struck.contains(*name)).cloned().collect_vec();
    let is_complete =
        exhaustive.as_ref().is_some_and(|report| report.complete_to == Some(options.max_faults));
    let verdict = if !findings.is_empty() {
        ExploreVerdict::Violated
    } else if gaps.gaps > 0 || (is_complete && !never_struck.is_empty()) {
        ExploreVerdict::Inconclusive
    } else if is_complete {
        ExploreVerdict::Verified
    } else {
        ExploreVerdict::Timeout
    };
    if is_complete && findings.is_empty() && gaps.gaps == 0 && struck.is_empty() {
        let error = InputError::new("no fault struck in any trial, so there is nothing to verify");
        bail!(error.hint("`bulwark faults` shows what each would hit; check its `on`, `when` and `rate`"));
    }
    Ok(ExploreReport {
        schema: SCHEMA,
        target: target.name.clone(),
        seed: options.seed,
        hermetic: target.is_repeatable(),
        native: target.native.clone(),
        verdict,
        conclusion: conclude(&findings, &gaps, &never_struck, is_complete),
        gaps,
        swarm,
        schedules: exhaustive.iter().flat_map(|report| &report.schedules_by_size).sum(),
        exhaustive,
        never_struck,
        faults,
        rules: search.coverage.evidence(false).conclude()?,
        findings,
    })
}

fn conclude(findings: &[ExploreFinding], gaps: &Gaps, unstruck: &[String], is_complete: bool) -> Conclusion {
    let broken: BTreeSet<_> = findings.iter().flat_map(|finding| &finding.rules).collect();
    let gap = gaps.gap.iter().map(|gap| format!("A trial met a gap in the backend: {gap}."));
    let unknown = unstruck.iter().map(|name| format!("`{name}` never struck, so nothing is known of it."));
    let mut doubts = gap.chain(unknown).collect_vec();
    if !is_complete && findings.is_empty() {
        doubts.push("The search ended before it had tried every placement.".into());
    }
    Conclusion::of(broken.into_iter().map(|rule| format!("A trial breaks \"{rule}\"")).collect(), doubts)
}

/// Describes what the exhaustive search did not vary, and so says nothing about.
fn held_fixed(pool: &FaultPool, tasks_covered: usize, failed: u64) -> Vec<String> {
    let target = &pool.search.runner.target;
    let tasks = match target.tasks.len() {
        0 => "The task".into(),
        all => format!("The task ({tasks_covered} of the {all} listed)"),
    };
    let mut held = vec![
        format!("{tasks}, the backend's choices and the agent's random numbers are those of the scenario seeds."),
        "Each fault keeps its triggers and its values, and every option of a `one_of` is tried. Its rate is ignored, unless it is 0.".into(),
        "Faults that meet the same call act in the order in which they are listed.".into(),
    ];
    held.extend(pool.unsteerable_names().map(|name| format!("`{name}` decides for itself when to strike, so it is either in a trial or not, and counts as one injection.")));
    if target.has_live_model() {
        held.push("The model gives each request one of its kept samples, and might answer otherwise.".into());
    }
    if failed > 0 {
        held.push("A schedule that fails is not extended.".into());
    }
    if !target.is_repeatable() {
        held.push(
            "The agent is native: each schedule ran once, and its timing may differ another time.".into(),
        );
    }
    held
}
