//! Searches for failures that no single fault shows: by swarm, and by trying every placement.

mod exhaustive;
mod finding;
mod pool;
mod shrink;
mod shrunk_failure;
mod swarm;
mod timeouts;

use std::collections::BTreeSet;

use anyhow::Result;
use bulwark_common::{InputError, SCHEMA, seed};
use bulwark_core::choice::Choices;
use bulwark_core::conclusion::Conclusion;
use bulwark_rules::coverage::{Coverage, RuleCoverage};
use bulwark_runner::Runner;
use bulwark_runner::clean_trial::check_clean_trial;
use bulwark_runner::diagnosis::Profile;
use bulwark_runner::loaded_fault::LoadedFault;
use bulwark_runner::runner::{LoadedStack, TrialSpec};
use serde::Serialize;

use self::exhaustive::ExhaustiveSearch;
use self::finding::FindingSet;
pub use self::finding::{ExploreFinding, NamedInjection};
use self::pool::FaultPool;
pub use self::shrunk_failure::shrunk_failure;
pub use self::timeouts::ObservedTimeout;

/// How many seeds to scan per scenario, looking for distinct tasks.
const SEEDS_PER_SCENARIO: u64 = 200;

const FINDINGS_SHOWN: usize = 20;

pub struct ExploreOptions<'a> {
    pub seed: u64,
    /// How many trials the swarm search runs. 0 skips it.
    pub swarm_trials: u64,
    /// The most injections per trial of the exhaustive search. It is skipped at 0, or after a finding.
    pub max_faults: usize,
    pub scenarios: usize,
    pub max_schedules: u64,
    /// Returns the time used so far, as a share of the time allowed.
    pub time_used: &'a (dyn Fn() -> f64 + Sync),
}

impl ExploreOptions<'_> {
    fn is_out_of_time(&self) -> bool {
        (self.time_used)() >= 1.0
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum ExploreVerdict {
    Verified,
    Violated,
    Timeout,
    /// Nothing failed, but some trials met a gap in the backend, or some fault never struck.
    Inconclusive,
}

/// What `explore --json` prints.
#[derive(Serialize)]
pub struct ExploreReport {
    pub schema: u32,
    pub target: String,
    pub seed: u64,
    pub hermetic: bool,
    pub verdict: ExploreVerdict,
    pub conclusion: Conclusion,
    pub swarm: Option<SwarmReport>,
    pub exhaustive: Option<ExhaustiveReport>,
    /// How many schedules the exhaustive search ran, or 0 if it was skipped.
    pub schedules: u64,
    pub faults: Vec<String>,
    /// Faults that struck in no trial, and of which nothing is known.
    pub never_struck: Vec<String>,
    #[serde(flatten)]
    pub gaps: Gaps,
    pub rules: Vec<RuleCoverage>,
    /// The findings, those with the fewest injections first.
    pub findings: Vec<ExploreFinding>,
}

#[derive(Serialize, Default, Clone)]
pub struct Gaps {
    /// How many trials met a gap, and so neither passed nor failed.
    pub gaps: u64,
    /// A description of one of the gaps.
    pub gap: Option<String>,
}

impl Gaps {
    /// Counts a gap. Keeps the description that sorts first, so that the order of trials does not matter.
    fn add(&mut self, gap: &String) {
        self.gaps += 1;
        self.gap = self.gap.iter().chain([gap]).min().cloned();
    }
}

#[derive(Serialize)]
pub struct SwarmReport {
    pub trials: u64,
    pub failed: u64,
    /// The agent's timeouts, around which the faults' delays were varied.
    pub timeouts: Vec<ObservedTimeout>,
}

#[derive(Serialize)]
pub struct ExhaustiveReport {
    pub max_faults: usize,
    /// How many schedules ran with 0 injections, with 1, and so on.
    pub schedules_by_size: Vec<u64>,
    pub failed: u64,
    /// Every placement of up to this many injections was tried. `None` if the clean trials did not finish.
    pub complete_to: Option<usize>,
    pub scenario_seeds: Vec<u64>,
    pub held_fixed: Vec<String>,
}

/// What all the trials of a search share.
struct Search<'a> {
    runner: &'a Runner,
    options: &'a ExploreOptions<'a>,
    stack: &'a LoadedStack,
    faults: &'a [LoadedFault],
    profile: Profile,
    coverage: Coverage<'a>,
    struck: std::sync::Mutex<BTreeSet<String>>,
    gaps: std::sync::Mutex<Gaps>,
}

impl<'a> Search<'a> {
    fn new(
        runner: &'a Runner,
        options: &'a ExploreOptions<'a>,
        stack: &'a LoadedStack,
        faults: &'a [LoadedFault],
    ) -> Self {
        let (profile, coverage) = (Profile::default(), Coverage::new(&runner.target));
        Self {
            runner,
            options,
            stack,
            faults,
            profile,
            coverage,
            struck: Default::default(),
            gaps: Default::default(),
        }
    }
}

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
    let spec = TrialSpec { stack: &runner.original_stack, fault: loaded.as_ref() };
    runner.run_batch("finding", spec, &Profile::default(), &[finding.seed]).map(drop)
}

pub fn run(runner: &Runner, options: &ExploreOptions) -> Result<ExploreReport> {
    runner.require_faults()?;
    let (target, (seeds, tasks_covered)) = (&*runner.target, scenario_seeds(runner, options));
    let mut search = Search::new(runner, options, &runner.original_stack, &runner.faults);
    let clean = runner.run_trials(
        TrialSpec { stack: &runner.original_stack, fault: None },
        &seeds,
        |_, trace, verdict| {
            check_clean_trial(target, trace, verdict)?;
            Ok(Profile::from_trace(target, trace))
        },
    )?;
    clean.into_iter().for_each(|profile| search.profile.merge(profile));
    let pool = FaultPool::new(&search, &seeds)?;

    let (mut swarm, mut exhaustive, mut findings) = (None, None, Vec::new());
    if options.swarm_trials > 0 {
        let timeouts = timeouts::probe(&pool, &seeds)?;
        let varied = timeouts::vary(&pool, &timeouts)?;
        let mut found = FindingSet::new(&varied);
        let (trials, failed) = swarm::run(&varied, &mut found)?;
        (swarm, findings) = (Some(SwarmReport { trials, failed, timeouts }), found.conclude()?);
    }
    if findings.is_empty() && options.max_faults > 0 {
        let mut found = FindingSet::new(&pool);
        let candidates: Vec<_> = (0..pool.len()).collect();
        let walk = ExhaustiveSearch {
            pool: &pool,
            candidates: &candidates,
            rule: None,
            max_faults: options.max_faults,
            max_schedules: options.max_schedules,
        };
        let tally = walk.run("every placement", &seeds, |failures| found.add(failures).map(|()| true))?;
        exhaustive = Some(ExhaustiveReport {
            max_faults: options.max_faults,
            schedules_by_size: tally.schedules_by_size,
            failed: tally.failed,
            complete_to: tally.complete_to,
            held_fixed: held_fixed(&pool, tasks_covered, tally.failed),
            scenario_seeds: seeds,
        });
        findings = found.conclude()?;
    }

    findings.iter().take(FINDINGS_SHOWN).try_for_each(|finding| replay_finding(runner, finding))?;
    let gaps = search.gaps.lock().expect("no holder panics").clone();
    let (faults, struck) = (pool.names(), search.struck.lock().expect("no holder panics"));
    let never_struck: Vec<_> = faults.iter().filter(|name| !struck.contains(*name)).cloned().collect();
    let is_complete =
        exhaustive.as_ref().is_some_and(|report| report.complete_to == Some(options.max_faults));
    let verdict = match () {
        () if !findings.is_empty() => ExploreVerdict::Violated,
        () if gaps.gaps > 0 => ExploreVerdict::Inconclusive,
        () if !is_complete => ExploreVerdict::Timeout,
        () if !never_struck.is_empty() => ExploreVerdict::Inconclusive,
        () => ExploreVerdict::Verified,
    };
    if is_complete && findings.is_empty() && gaps.gaps == 0 && struck.is_empty() {
        let error = InputError::new("no fault struck in any trial, so there is nothing to verify");
        return Err(error
            .hint("`bulwark faults` shows what each would hit; check its `on`, `when` and `rate`")
            .into());
    }
    Ok(ExploreReport {
        schema: SCHEMA,
        target: target.name.clone(),
        seed: options.seed,
        hermetic: target.is_repeatable(),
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

fn conclude(
    findings: &[ExploreFinding],
    gaps: &Gaps,
    never_struck: &[String],
    is_complete: bool,
) -> Conclusion {
    let broken: BTreeSet<_> = findings.iter().flat_map(|finding| &finding.rules).collect();
    let mut doubts: Vec<_> =
        gaps.gap.iter().map(|gap| format!("A trial met a gap in the backend: {gap}.")).collect();
    doubts
        .extend(never_struck.iter().map(|name| format!("`{name}` never struck, so nothing is known of it.")));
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
    held.extend(
        target.has_live_model().then(|| {
            "The model gives each request one of its kept samples, and might answer otherwise.".into()
        }),
    );
    held.extend((failed > 0).then(|| "A schedule that fails is not extended.".into()));
    held.extend((!target.is_repeatable()).then(|| {
        "The agent is native: each schedule ran once, and its timing may differ another time.".into()
    }));
    held
}
