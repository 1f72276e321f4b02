//! Searches for failures that no single fault shows: by swarm, and by trying every placement.

mod exhaustive;
mod finding;
mod roster;
mod shrink;
mod specimen;
mod swarm;
mod timeouts;

use std::collections::BTreeSet;

use anyhow::Result;
use bulwark_common::{InputError, SCHEMA, seed};
use bulwark_core::choice::Choices;
use bulwark_core::conclusion::Conclusion;
use bulwark_rules::coverage::{Coverage, RuleCoverage};
use bulwark_runner::Arena;
use bulwark_runner::arena::{Bout, Build};
use bulwark_runner::attack::Attack;
use bulwark_runner::clean_trial::check_clean_trial;
use bulwark_runner::diagnosis::Profile;
use serde::Serialize;

use self::exhaustive::Exhaustive;
use self::finding::Findings;
pub use self::finding::{Finding, Placed};
use self::roster::Roster;
pub use self::specimen::specimen;
pub use self::timeouts::Timeout;

/// How many seeds to scan per scenario, looking for distinct tasks.
const SEEDS_PER_SCENARIO: u64 = 200;

const FINDINGS_SHOWN: usize = 20;

pub struct Plan<'a> {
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

impl Plan<'_> {
    fn is_out_of_time(&self) -> bool {
        (self.time_used)() >= 1.0
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    Verified,
    Violated,
    Timeout,
    /// Nothing failed, but some trials met a gap in the backend, or some fault never struck.
    Inconclusive,
}

/// What `explore --json` prints.
#[derive(Serialize)]
pub struct Exploration {
    pub schema: u32,
    pub target: String,
    pub seed: u64,
    pub hermetic: bool,
    pub verdict: Outcome,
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
    pub findings: Vec<Finding>,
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
    pub timeouts: Vec<Timeout>,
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
    arena: &'a Arena,
    plan: &'a Plan<'a>,
    build: &'a Build,
    attacks: &'a [Attack],
    profile: Profile,
    coverage: Coverage<'a>,
    struck: std::sync::Mutex<BTreeSet<String>>,
    gaps: std::sync::Mutex<Gaps>,
}

impl<'a> Search<'a> {
    fn new(arena: &'a Arena, plan: &'a Plan<'a>, build: &'a Build, attacks: &'a [Attack]) -> Self {
        let (profile, coverage) = (Profile::default(), Coverage::new(&arena.target));
        Self {
            arena,
            plan,
            build,
            attacks,
            profile,
            coverage,
            struck: Default::default(),
            gaps: Default::default(),
        }
    }
}

/// Picks the scenario seeds, preferring distinct tasks. Also returns how many tasks they cover.
fn scenario_seeds(arena: &Arena, plan: &Plan) -> (Vec<u64>, usize) {
    let (mut tasks, numbers) = (BTreeSet::new(), 0..SEEDS_PER_SCENARIO * plan.scenarios as u64);
    let seeds = numbers.map(|number| seed::derive(plan.seed, "scenario", number));
    let (new, others): (Vec<_>, Vec<_>) =
        seeds.partition(|seed| tasks.insert(Choices::new(*seed).task(arena.target.tasks.len())));
    let covered = new.len().min(plan.scenarios);
    (new.into_iter().chain(others).take(plan.scenarios).collect(), covered)
}

/// Reruns a finding under its own name, so that the run's views show it.
fn show(arena: &Arena, finding: &Finding) -> Result<()> {
    let attack = finding.fault().map(|fault| Attack::load(&arena.world, fault)).transpose()?;
    let bout = Bout { build: &arena.original, attack: attack.as_ref() };
    arena.summaries("finding", bout, &Profile::default(), &[finding.seed]).map(drop)
}

pub fn run(arena: &Arena, plan: &Plan) -> Result<Exploration> {
    arena.require_attacks()?;
    let (target, (seeds, tasks_covered)) = (&*arena.target, scenario_seeds(arena, plan));
    let mut search = Search::new(arena, plan, &arena.original, &arena.attacks);
    let clean =
        arena.trials(Bout { build: &arena.original, attack: None }, &seeds, |_, trace, verdict| {
            check_clean_trial(target, trace, verdict)?;
            Ok(Profile::studied(target, trace))
        })?;
    clean.into_iter().for_each(|profile| search.profile.merge(profile));
    let roster = Roster::new(&search, &seeds)?;

    let (mut swarm, mut exhaustive, mut findings) = (None, None, Vec::new());
    if plan.swarm_trials > 0 {
        let timeouts = timeouts::probe(&roster, &seeds)?;
        let varied = timeouts::vary(&roster, &timeouts)?;
        let mut found = Findings::new(&varied);
        let (trials, failed) = swarm::run(&varied, &mut found)?;
        (swarm, findings) = (Some(SwarmReport { trials, failed, timeouts }), found.conclude()?);
    }
    if findings.is_empty() && plan.max_faults > 0 {
        let mut found = Findings::new(&roster);
        let cast: Vec<_> = (0..roster.len()).collect();
        let walk = Exhaustive {
            roster: &roster,
            cast: &cast,
            rule: None,
            max_faults: plan.max_faults,
            max_schedules: plan.max_schedules,
        };
        let tally = walk.run("every placement", &seeds, |failures| found.add(failures).map(|()| true))?;
        exhaustive = Some(ExhaustiveReport {
            max_faults: plan.max_faults,
            schedules_by_size: tally.schedules_by_size,
            failed: tally.failed,
            complete_to: tally.complete_to,
            held_fixed: held_fixed(&roster, tasks_covered, tally.failed),
            scenario_seeds: seeds,
        });
        findings = found.conclude()?;
    }

    findings.iter().take(FINDINGS_SHOWN).try_for_each(|finding| show(arena, finding))?;
    let gaps = search.gaps.lock().expect("no holder panics").clone();
    let (faults, struck) = (roster.names(), search.struck.lock().expect("no holder panics"));
    let never_struck: Vec<_> = faults.iter().filter(|name| !struck.contains(*name)).cloned().collect();
    let is_complete = exhaustive.as_ref().is_some_and(|report| report.complete_to == Some(plan.max_faults));
    let verdict = match () {
        () if !findings.is_empty() => Outcome::Violated,
        () if gaps.gaps > 0 => Outcome::Inconclusive,
        () if !is_complete => Outcome::Timeout,
        () if !never_struck.is_empty() => Outcome::Inconclusive,
        () => Outcome::Verified,
    };
    if is_complete && findings.is_empty() && gaps.gaps == 0 && struck.is_empty() {
        let error = InputError::new("no fault struck in any trial, so there is nothing to verify");
        return Err(error
            .hint("`bulwark faults` shows what each would hit; check its `on`, `when` and `rate`")
            .into());
    }
    Ok(Exploration {
        schema: SCHEMA,
        target: target.name.clone(),
        seed: plan.seed,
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

fn conclude(findings: &[Finding], gaps: &Gaps, never_struck: &[String], is_complete: bool) -> Conclusion {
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
fn held_fixed(roster: &Roster, tasks_covered: usize, failed: u64) -> Vec<String> {
    let target = &roster.search.arena.target;
    let tasks = match target.tasks.len() {
        0 => "The task".into(),
        all => format!("The task ({tasks_covered} of the {all} listed)"),
    };
    let mut held = vec![
        format!("{tasks}, the backend's choices and the agent's random numbers are those of the scenario seeds."),
        "Each fault keeps its triggers and its values, and every option of a `one_of` is tried. Its rate is ignored, unless it is 0.".into(),
        "Faults that meet the same call act in the order in which they are listed.".into(),
    ];
    held.extend(roster.blunt_names().map(|name| format!("`{name}` decides for itself when to strike, so it is either in a trial or not, and counts as one injection.")));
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
