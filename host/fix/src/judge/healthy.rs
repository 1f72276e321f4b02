//! Checks that a stack does no harm on healthy variations of the target. It must not fail a trial that passes
//! without it, change healthy traffic, or carry out a write twice when a reply is lost.
//!
//! The check compares what the agent and its services see in a trial with no fault, so it needs to know
//! nothing about the fix.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use bulwark_common::http::Effect;
use bulwark_core::choice::Choices;
use bulwark_core::fault::FaultSetup;
use bulwark_core::target::Layer;
use bulwark_core::trace::{Call, Trace};
use bulwark_core::variation::{GROWTH, Padding, Variation};
use bulwark_rules::rule_variables::CALL_MAPS;
use bulwark_rules::verdict::Verdict;
use bulwark_runner::{LoadedStack, Runner, TrialFaults, clean_seeds};
use itertools::Itertools;

use super::traffic;
use super::traffic::TrafficChange;

/// One seed is tried for each task, within these bounds.
const MIN_SEEDS: usize = 4;
const MAX_SEEDS: usize = 32;
const MAX_NATIVE_SEEDS: usize = 8;
/// A slowed reply is delayed by at least this share of the deadline, however quick the recorded one was.
const SLOW_SHARE_OF_DEADLINE: f64 = 0.1;
/// The delays of one trial add up to at most this share of the spare time before the deadline.
const SHARE_OF_SPARE_TIME: f64 = 0.5;
/// How many times a slowdown is halved if the agent cannot handle it even without the fixes.
const HALVINGS: u32 = 3;

/// Variations of one kind, strongest first. The first that the agent can handle decides.
type Series = Vec<Option<Variation>>;

/// The outcome of trying one variation.
enum Outcome {
    Harmless,
    Harm(String),
    /// The agent fails it with or without the fixes.
    FailsWithoutFixes,
}

pub struct HealthCheck<'a> {
    runner: &'a Runner,
    stack: &'a LoadedStack,
    /// The stack to compare with. The stack under test must be no worse than it.
    reference: &'a LoadedStack,
    trials: AtomicU64,
}

impl<'a> HealthCheck<'a> {
    /// Runs the check. Returns a sentence about the first harm found, if any, and the number of trials run.
    pub fn run(
        runner: &'a Runner,
        stack: &'a LoadedStack,
        reference: &'a LoadedStack,
        seed: u64,
    ) -> Result<(Option<String>, u64)> {
        let check = Self { runner, stack, reference, trials: AtomicU64::new(0) };
        let plan = check.plan_series(seed)?;
        let harms = runner.in_parallel(&plan, |(seed, series)| check.find_harm(*seed, series))?;
        Ok((harms.into_iter().flatten().next(), check.trials.into_inner()))
    }

    /// Runs each seed with no fault and no variation. Returns the first that is harmed, with a clause that says how.
    pub fn on_seeds(
        runner: &'a Runner,
        stack: &'a LoadedStack,
        reference: &'a LoadedStack,
        seeds: &[u64],
    ) -> Result<Option<(u64, String)>> {
        let check = Self { runner, stack, reference, trials: AtomicU64::new(0) };
        let harm_on = |seed: &u64| {
            let Outcome::Harm(what) = check.confirmed_outcome(&None, *seed)? else { return Ok(None) };
            let task = Choices::new(*seed).task(runner.target.tasks.len());
            let on_task = task.map_or(String::new(), |task| format!(" on task {}", task + 1));
            Ok(Some((*seed, format!("with no fault{on_task}, {what}"))))
        };
        Ok(runner.in_parallel(seeds, harm_on)?.into_iter().flatten().next())
    }

    fn trial(&self, stack: &LoadedStack, varied: &Option<Variation>, seed: u64) -> Result<(Trace, Verdict)> {
        self.trials.fetch_add(1, Relaxed);
        let setup = FaultSetup { variation: varied.clone(), ..FaultSetup::default() };
        self.runner.run_trial_with(stack, &TrialFaults { setup, ..TrialFaults::default() }, seed)
    }

    /// Picks the seeds and their variations. Native trials are slow, so only seeds with new endpoints count.
    fn plan_series(&self, seed: u64) -> Result<Vec<(u64, Series)>> {
        let target = &self.runner.target;
        let tasks = target.tasks.len();
        let count = target.by_trial_cost(tasks.clamp(MIN_SEEDS, MAX_SEEDS), tasks.clamp(1, MAX_NATIVE_SEEDS));
        let seed_of = |number: usize| {
            let task =
                (tasks > 0).then(|| if tasks > count { number * tasks / count } else { number % tasks });
            clean_seeds(target, seed, "healthy", task).nth(number).expect("seeds do not run out")
        };
        let seeds: Vec<_> = (0..count).map(seed_of).collect();
        let trials = self.runner.in_parallel(&seeds, |seed| self.trial(self.reference, &None, *seed))?;
        let (mut plan, mut reached) = (Vec::new(), BTreeSet::new());
        for (seed, (trace, _)) in seeds.into_iter().zip(trials) {
            let new =
                trace.sent.iter().map(Call::endpoint).filter(|index| reached.insert(*index)).collect_vec();
            if target.has_cheap_trials() || !new.is_empty() {
                plan.extend(self.variations(&trace, &new).into_iter().map(|series| (seed, series)));
            }
        }
        Ok(plan)
    }

    /// Lists the variations of the trial that gave `trace`. Endpoints in `new` are also varied one by one.
    fn variations(&self, trace: &Trace, new: &[usize]) -> Vec<Series> {
        let larger = |filling| Some(Variation::Larger(filling));
        let (all_slower, fits_deadline) = self.slowdowns(trace, |_| true);
        let mut all = vec![
            vec![None],
            vec![larger(Padding::Lists), larger(Padding::Space)],
            vec![larger(Padding::Text)],
            vec![Some(Variation::RepeatedTask)],
            all_slower,
        ];
        if !fits_deadline && trace.sent.iter().any(|call| call.endpoint() != trace.sent[0].endpoint()) {
            all.extend(new.iter().map(|alone| self.slowdowns(trace, |index| index == *alone).0));
        }
        let writes = new.iter().filter(|index| self.runner.target.endpoints[**index].effect == Effect::Write);
        all.extend(writes.map(|index| vec![Some(Variation::LostReply(*index))]));
        all
    }

    /// Lists ever smaller slowdowns of the `picked` endpoints, and says if the full one fits the deadline.
    fn slowdowns(&self, trace: &Trace, picked: impl Fn(usize) -> bool) -> (Series, bool) {
        let deadline_ms = self.runner.target.limits.planned_deadline_ms(trace.elapsed_ms);
        let calls = || trace.served.iter().filter(|call| picked(call.endpoint()));
        let (mut extra_ms, least_ms) = (BTreeMap::new(), deadline_ms as f64 * SLOW_SHARE_OF_DEADLINE);
        for call in calls() {
            let wanted_ms = ((GROWTH - 1) * (call.ended_ms - call.at_ms)) as f64;
            let known_ms = extra_ms.entry(call.endpoint()).or_insert(least_ms);
            *known_ms = wanted_ms.max(*known_ms);
        }
        let total_ms: f64 = calls().map(|call| extra_ms[&call.endpoint()]).sum();
        let room_ms = deadline_ms.saturating_sub(trace.elapsed_ms) as f64 * SHARE_OF_SPARE_TIME;
        let step = |halvings| {
            let share = (room_ms / total_ms).min(1.0) / f64::from(2u32.pow(halvings));
            let delays = extra_ms.iter().map(|(index, ms)| (*index, (ms * share) as u64));
            Some(Variation::Slower(delays.collect()))
        };
        ((0..=HALVINGS).map(step).collect(), total_ms <= room_ms)
    }

    fn find_harm(&self, seed: u64, series: &Series) -> Result<Option<String>> {
        for variation in series {
            match self.confirmed_outcome(variation, seed)? {
                Outcome::Harmless => break,
                Outcome::Harm(what) => return Ok(Some(format!("{}, {what}.", self.harm_prefix(variation)))),
                Outcome::FailsWithoutFixes => {}
            }
        }
        Ok(None)
    }

    /// Tries a variation. If the agent does not repeat exactly, harm must occur twice to count.
    fn confirmed_outcome(&self, variation: &Option<Variation>, seed: u64) -> Result<Outcome> {
        match self.try_variation(variation, seed)? {
            Outcome::Harm(_) if !self.runner.target.is_repeatable() => self.try_variation(variation, seed),
            outcome => Ok(outcome),
        }
    }

    fn traffic_change(&self, stack: &LoadedStack, trace: &Trace) -> Option<TrafficChange> {
        let guards: Vec<_> =
            stack.config.fixes.iter().filter(|fix| fix.is_built_in("guard")).map(Layer::label).collect();
        traffic::is_healthy(trace).then(|| traffic::first_change(&self.runner.target, trace, &guards))?
    }

    fn try_variation(&self, variation: &Option<Variation>, seed: u64) -> Result<Outcome> {
        let target = &self.runner.target;
        let (trace, verdict) = self.trial(self.stack, variation, seed)?;
        if let Some(Variation::LostReply(index)) = variation {
            let is_doubled = |trace: &Trace| traffic::is_write_doubled(target, trace, *index);
            if is_doubled(&trace) && !is_doubled(&self.trial(self.reference, variation, seed)?.0) {
                return Ok(Outcome::Harm(
                    "it sends the write again, and the service carries that out too".into(),
                ));
            }
            return Ok(Outcome::Harmless);
        }
        let change = self.traffic_change(self.stack, &trace);
        if change.is_none() && !verdict.failed() {
            let is_slower = matches!(variation, Some(Variation::Slower(_)));
            // If the agent's own timeout fired first, the fixes' timeouts were not tested.
            let is_untested = verdict.gap.is_some() || (is_slower && traffic::agent_timed_out(&trace));
            return Ok(if is_untested { Outcome::FailsWithoutFixes } else { Outcome::Harmless });
        }
        let (reference_trace, reference) = self.trial(self.reference, variation, seed)?;
        let known = self.traffic_change(self.reference, &reference_trace);
        let change =
            change.filter(|change| known.is_none_or(|known| known.description != change.description));
        let is_repeated = *variation == Some(Variation::RepeatedTask);
        Ok(match change {
            Some(change)
                if !reference.failed() || (is_repeated && self.is_allowed_write(&change, &reference)) =>
            {
                Outcome::Harm(change.description)
            }
            _ if verdict.failed() && reference.user_served() => {
                let cause = trace.ending.cause.as_ref().map_or(String::new(), |cause| format!(" ({cause})"));
                let rule = &verdict.broken_rules(target)[0];
                Outcome::Harm(format!("a trial that passes without it breaks \"{rule}\"{cause}"))
            }
            _ if reference.failed() => Outcome::FailsWithoutFixes,
            _ => Outcome::Harmless,
        })
    }

    /// Whether the change is to a write that none of the rules that the reference broke is about.
    fn is_allowed_write(&self, change: &TrafficChange, reference: &Verdict) -> bool {
        let (target, endpoint) = (&self.runner.target, &self.runner.target.endpoints[change.endpoint]);
        let is_about_it = |(name, field): &(String, Option<String>)| {
            name == "ledger"
                || (CALL_MAPS.contains(&name.as_str())
                    && field.as_ref().is_none_or(|field| *field == endpoint.name))
        };
        let mut reads = reference.broken.iter().flat_map(|rule| target.rules[*rule].check.expression.reads());
        endpoint.effect == Effect::Write && !reference.cut_off && !reads.any(is_about_it)
    }

    /// Returns the start of the sentence that reports harm under this variation.
    fn harm_prefix(&self, variation: &Option<Variation>) -> String {
        let name = |index: &usize| &self.runner.target.endpoints[*index].name;
        let when = match variation {
            Some(Variation::LostReply(index)) => {
                return format!("It doubles a write: when a reply of `{}` is lost", name(index));
            }
            None => "with no fault".into(),
            Some(Variation::RepeatedTask) => "when the task is done a second time in one run".into(),
            Some(Variation::Larger(_)) => format!("when replies are {GROWTH} times as large"),
            Some(Variation::Slower(extra_ms)) => {
                let delay = |(index, ms): (&usize, &u64)| format!("`{}` takes {ms} ms more", name(index));
                format!("when {}", extra_ms.iter().map(delay).join(" and "))
            }
        };
        format!("It harms healthy traffic: {when}")
    }
}
