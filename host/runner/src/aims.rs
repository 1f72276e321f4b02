//! Finds the calls at which each fault could strike, by clean trials in which the faults only observe.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use bulwark_common::limits::MAX_AIMED_CALLS;
use bulwark_common::seed;
use bulwark_core::aim::{Aim, AimedDraw};
use bulwark_core::choice::{Choice, Choices, PICKS_ENDPOINT_LABEL, Steer, fault_chooser};
use bulwark_core::fault::FaultPart;
use bulwark_core::trace::Trace;
use itertools::Itertools;

use crate::diagnosis::{Profile, by_endpoint};
use crate::loaded_fault::{LoadedFault, LoadedPart, TrialFaults};
use crate::runner::{LoadedStack, Runner};
use crate::schedule::{AimedCall, Aims, Rotation, TrialSet};

/// The most faults that observe one trial, since each is a component instance in it.
const MAX_OBSERVERS: usize = 32;
/// How many tasks to probe, even in a run of fewer trials.
const TASKS_PROBED: u64 = 200;
/// The most probes to run beyond one per task, to find calls that only some seeds make.
const EXTRA_PROBES: u64 = 32;
/// How many extra probes of a native agent run at a time, until they have made every known call.
const NATIVE_BATCH: usize = 4;

/// The faults that observe one trial, each with its only part.
type Observers<'a> = Vec<(&'a LoadedFault, &'a LoadedPart)>;

/// What one clean trial showed.
struct ProbeTrial {
    draw: AimedDraw,
    task: Option<usize>,
    /// How often it called each endpoint.
    calls: BTreeMap<usize, usize>,
    /// Every draw that was made, including each chance to strike that an observing fault had.
    choices: Vec<Choice>,
}

/// Finds where each fault can be aimed on this stack, by name. `trials` is the size of the run to follow.
pub fn find<'a>(
    runner: &Runner,
    stack: &LoadedStack,
    faults: impl IntoIterator<Item = &'a LoadedFault>,
    profile: &Profile,
    TrialSet { seed: run_seed, count: trials, .. }: TrialSet,
) -> Result<BTreeMap<String, Aims>> {
    let for_tasks: Vec<_> = task_draws(runner.target.tasks.len(), run_seed, trials).into_values().collect();
    let extra_draw = |number| AimedDraw::new(seed::derive(run_seed, "extra probe", number), None);
    let extra = (0..trials.min(EXTRA_PROBES)).map(extra_draw).collect_vec();
    let mut found = BTreeMap::new();
    for group in observer_groups(faults) {
        let mut faults = TrialFaults::default();
        group.iter().for_each(|(_, part)| faults.add(part, Some(Steer::At(Vec::new()))));
        let run = |draws: &[AimedDraw]| -> Result<Vec<ProbeTrial>> {
            let probes = runner.in_parallel(draws, |draw| {
                Ok(ProbeTrial::of(runner, *draw, &runner.run_unjudged(stack, &faults, draw.unaimed_seed())?))
            })?;
            Ok(probes.into_iter().flatten().collect())
        };
        let mut probes = run(&for_tasks)?;
        if runner.target.has_cheap_trials() {
            probes.extend(run(&extra)?);
        } else {
            for batch in extra.chunks(NATIVE_BATCH) {
                if covers(&probes, profile) {
                    break;
                }
                probes.extend(run(batch)?);
            }
        }
        for (fault, part) in group {
            found.extend(aims_of(runner, part, &probes).map(|aims| (fault.name().into(), aims)));
        }
    }
    Ok(found)
}

impl ProbeTrial {
    /// Reads a trace. Returns `None` after a gap or a strike: a fault that strikes unasked cannot be aimed.
    fn of(runner: &Runner, draw: AimedDraw, trace: &Trace) -> Option<Self> {
        (!trace.fired() && trace.gap(&runner.target).is_none()).then(|| Self {
            draw,
            task: trace.task_number(),
            calls: by_endpoint(&trace.sent).into_iter().map(|(index, calls)| (index, calls.len())).collect(),
            choices: trace.choices.clone(),
        })
    }
}

/// Finds a draw for each task, or for as many tasks as a run of `trials` can afford.
pub fn task_draws(tasks: usize, run_seed: u64, trials: u64) -> BTreeMap<Option<usize>, AimedDraw> {
    let (mut by_task, wanted) = (BTreeMap::new(), trials.max(TASKS_PROBED).min(tasks.max(1) as u64));
    let mut draws = (0..).map(|number| AimedDraw::new(seed::derive(run_seed, "probe", number), None));
    while (by_task.len() as u64) < wanted
        && let Some(draw) = draws.next()
    {
        by_task.entry(Choices::new(draw.unaimed_seed()).task(tasks)).or_insert(draw);
    }
    by_task
}

/// Groups the faults that can observe one trial. A custom component is alone, as it may strike unasked.
fn observer_groups<'a>(faults: impl IntoIterator<Item = &'a LoadedFault>) -> Vec<Observers<'a>> {
    let mut groups: Vec<Observers> = Vec::new();
    for (fault, part) in faults.into_iter().filter_map(|fault| Some((fault, fault.aimable_part()?))) {
        let fits =
            |other: &FaultPart| !part.part.is_code() && !other.is_code() && other.name != part.part.name;
        let can_join = |group: &&mut Observers| {
            group.len() < MAX_OBSERVERS && group.iter().all(|(_, other)| fits(&other.part))
        };
        match groups.iter_mut().find(can_join) {
            Some(group) => group.push((fault, part)),
            None => groups.push(vec![(fault, part)]),
        }
    }
    groups
}

/// Whether the probes called each endpoint as often as any clean trial did.
fn covers(probes: &[ProbeTrial], profile: &Profile) -> bool {
    profile.endpoints.iter().all(|(index, stats)| {
        probes.iter().any(|probe| probe.calls.get(index).is_some_and(|calls| *calls >= stats.most_calls))
    })
}

fn aims_of(runner: &Runner, part: &LoadedPart, probes: &[ProbeTrial]) -> Option<Aims> {
    let chooser = fault_chooser(&part.part.name);
    let (mut first_draws, mut by_task) = (BTreeMap::new(), BTreeMap::<_, BTreeSet<_>>::new());
    let mut is_certain = true;
    for probe in probes {
        let reached = by_task.entry(probe.task.unwrap_or_default()).or_default();
        for choice in probe.choices.iter().filter(|choice| choice.chooser == chooser && choice.is_possible(1))
        {
            let Some(site) = choice.site().filter(|site| site.chance <= MAX_AIMED_CALLS) else { continue };
            let aim = Aim { endpoint: site.endpoint, call: site.chance };
            first_draws.entry(aim.clone()).or_insert(probe.draw);
            reached.insert(aim);
            is_certain &= !choice.is_possible(0);
        }
    }
    let order: Vec<_> = first_draws.keys().cloned().collect();
    let spec = part.part.layer().filter(|_| !part.part.is_code()).map(|layer| &layer.with);
    // A compiled pack hides its spec, but a fault that keeps to one endpoint reveals that by a draw.
    let mut draws = probes.iter().flat_map(|probe| &probe.choices);
    let picks_an_endpoint =
        draws.any(|choice| choice.chooser == chooser && choice.label == PICKS_ENDPOINT_LABEL);
    let has_one_endpoint = picks_an_endpoint || spec.is_some_and(|spec| spec["one_endpoint"] == true);
    let is_limited = has_one_endpoint || spec.is_some_and(|spec| !spec["times"].is_null());
    let rotation = if order.len() == 1 && !picks_an_endpoint {
        Rotation::None
    } else if is_certain && is_limited {
        Rotation::Calls
    } else if has_one_endpoint {
        Rotation::Endpoints
    } else {
        Rotation::None
    };
    let indexes = |aims: BTreeSet<Aim>| aims.iter().filter_map(|aim| order.binary_search(aim).ok()).collect();
    (!order.is_empty()).then(|| Aims {
        part: part.part.name.clone(),
        calls: first_draws.into_iter().map(|(aim, witness)| AimedCall { aim, witness }).collect(),
        tasks: runner.target.tasks.len(),
        by_task: by_task.into_iter().map(|(task, aims)| (task, indexes(aims))).collect(),
        rotation,
    })
}
