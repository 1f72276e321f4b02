//! The seed of each trial in a row: a pure function of the trial's number, so that any one can be replayed.

use std::collections::BTreeSet;
use std::ops::Range;

use bulwark_common::seed;
use bulwark_core::aim::{Aim, AimedDraw};
use bulwark_core::choice::Choices;
use bulwark_core::live::with_own_sample;
use serde::{Deserialize, Serialize};

/// The most draws that a forced trial makes to find a task in which the fault has a call to strike.
const REDRAWS: u64 = 64;
/// One forced trial in this many keeps its first draw, since the probes may have missed a call.
const KEPT_DRAW_PERIOD: u64 = 8;

/// The seed and number of each fault's trials. Equal values give equal seeds on any stack.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct TrialSet {
    pub seed: u64,
    pub count: u64,
    /// If set, each trial gets its own sample of the live model, numbered from this one.
    pub first_sample: Option<u64>,
}

/// The calls at which a fault can strike, as clean trials show them.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Aims {
    pub(super) part: String,
    pub(super) calls: Vec<AimedCall>,
    /// How many tasks the target has.
    pub(super) tasks: usize,
    /// For each task that was tried, in order: its number, and indexes into `calls`.
    pub(super) by_task: Vec<(usize, Vec<usize>)>,
    pub(super) rotation: Rotation,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct AimedCall {
    #[serde(flatten)]
    pub aim: Aim,
    /// A draw whose clean trial makes the call.
    pub witness: AimedDraw,
}

/// What successive trials are aimed at in turn, while the fault keeps its own rate.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Rotation {
    None,
    /// Each call: for a fault that always strikes, and would otherwise be used up on the first.
    Calls,
    /// Each endpoint: for a fault that keeps to one, and might otherwise pick one that is never called.
    Endpoints,
}

/// Determines the seeds of the trials under one fault, or of the clean ones.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SeedSchedule {
    #[serde(flatten)]
    pub trials: TrialSet,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    aims: Option<Aims>,
    /// The fault is made to strike in every trial, whatever its rate.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_forced: bool,
}

impl TrialSet {
    pub fn new(seed: u64, count: u64) -> Self {
        Self { seed, count, first_sample: None }
    }
}

impl Aims {
    /// Lists the calls that the trial of this draw may make.
    fn reachable_calls(&self, draw: AimedDraw) -> Vec<&Aim> {
        let task = Choices::new(draw.unaimed_seed()).task(self.tasks).unwrap_or_default();
        match self.by_task.binary_search_by_key(&task, |(task, _)| *task) {
            Ok(found) => {
                self.by_task[found].1.iter().filter_map(|index| Some(&self.calls.get(*index)?.aim)).collect()
            }
            Err(_) => self.calls.iter().map(|call| &call.aim).collect(),
        }
    }
}

impl SeedSchedule {
    /// Schedules trials in which the fault keeps its own rate, with at least one per call it can strike.
    pub fn at_own_rate(trials: TrialSet, aims: Option<&Aims>) -> Self {
        let mut schedule = Self { trials, aims: aims.cloned(), is_forced: false };
        schedule.trials.count = trials.count.max(schedule.initial_aimed_trials());
        schedule
    }

    /// Schedules trials that force a strike: first one for each call, and then the count asked for.
    pub fn forced(trials: TrialSet, aims: Option<&Aims>) -> Self {
        let mut schedule = Self { trials, aims: aims.cloned(), is_forced: true };
        schedule.trials.count += schedule.initial_aimed_trials();
        schedule
    }

    /// How many trials come first to strike each call once, if there are several.
    /// They are not picked at random, so a proof needs them to serve the user but omits them from its bound.
    pub fn initial_aimed_trials(&self) -> u64 {
        self.aims.as_ref().map(|aims| aims.calls.len() as u64).filter(|calls| *calls > 1).unwrap_or_default()
    }

    /// Returns the endpoints that the first trials are aimed at.
    pub fn aimed_endpoints(&self) -> BTreeSet<String> {
        let calls = self.aims.iter().filter(|_| self.initial_aimed_trials() > 0).flat_map(|aims| &aims.calls);
        calls.filter_map(|call| call.aim.endpoint.clone()).collect()
    }

    pub fn seeds(&self, fault: Option<&str>, numbers: Range<u64>) -> Vec<u64> {
        let plain = seeds(fault, self.trials.seed, numbers.clone());
        let seed = |(random, number): (u64, u64)| {
            let own_sample = self.trials.first_sample.map(|first| first + number);
            self.aimed_seed(random, number, own_sample)
                .unwrap_or_else(|| own_sample.map_or(random, |sample| with_own_sample(random, sample)))
        };
        plain.into_iter().zip(numbers).map(seed).collect()
    }

    fn aimed_seed(&self, random: u64, number: u64, own_sample: Option<u64>) -> Option<u64> {
        let aims = self.aims.as_ref()?;
        if number < self.initial_aimed_trials() {
            let call = &aims.calls[number as usize];
            return Some(call.aim.seed(&aims.part, call.witness));
        }
        let rotation = if self.is_forced { Rotation::Calls } else { aims.rotation };
        let redraws = if self.is_forced && !number.is_multiple_of(KEPT_DRAW_PERIOD) { REDRAWS } else { 1 };
        let draws = (0..redraws).map(|again| AimedDraw::new(seed::derive(random, "draw", again), own_sample));
        let (reached, draw) =
            draws.map(|draw| (aims.reachable_calls(draw), draw)).find(|(reached, _)| !reached.is_empty())?;
        let at_own_rate = |aim: &Aim| Aim { endpoint: aim.endpoint.clone(), call: 0 };
        let mut turns: Vec<_> = match rotation {
            Rotation::None => return None,
            Rotation::Calls => reached.into_iter().cloned().collect(),
            Rotation::Endpoints => reached.into_iter().map(at_own_rate).collect(),
        };
        turns.dedup();
        Some(turns[number as usize % turns.len()].seed(&aims.part, draw))
    }
}

/// Which of a run's scorecards some trials are for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum AttackStage {
    Before,
    After,
    Proof,
}

impl AttackStage {
    pub fn purpose(self) -> &'static str {
        ["attack", "attack again", "proof"][self as usize]
    }
}

pub(crate) fn seeds(fault: Option<&str>, base: u64, numbers: Range<u64>) -> Vec<u64> {
    let purpose = fault.map_or("clean".into(), |name| format!("fault {name}"));
    numbers.map(|number| seed::derive(base, &purpose, number)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first task looks up an order and refunds twice. The second calls nothing that the fault can strike.
    fn aims(rotation: Rotation) -> Aims {
        let call = |(endpoint, call): (&str, u64)| AimedCall {
            aim: Aim { endpoint: Some(endpoint.into()), call },
            witness: AimedDraw::new(call, None),
        };
        let calls = [("order", 1), ("refund", 1), ("refund", 2)].map(call).into();
        Aims { part: "f".into(), calls, tasks: 2, by_task: vec![(0, vec![0, 1, 2]), (1, vec![])], rotation }
    }

    fn read(schedule: &SeedSchedule) -> Vec<Option<Aim>> {
        let endpoints = ["order", "refund", "unused"].map(String::from);
        let seeds = schedule.seeds(Some("f"), 0..schedule.trials.count);
        seeds.into_iter().map(|seed| Aim::from_seed(seed, "f", &endpoints).map(|(aim, _)| aim)).collect()
    }

    #[test]
    fn a_short_row_grows_until_it_strikes_each_call() {
        let schedule = SeedSchedule::at_own_rate(TrialSet::new(1, 1), Some(&aims(Rotation::None)));
        let expected: Vec<_> = aims(Rotation::None).calls.into_iter().map(|call| Some(call.aim)).collect();
        assert_eq!(read(&schedule), expected);
    }

    #[test]
    fn after_the_opening_a_fault_with_a_rate_is_left_to_it() {
        let schedule = SeedSchedule::at_own_rate(TrialSet::new(1, 50), Some(&aims(Rotation::None)));
        assert_eq!(schedule.seeds(Some("f"), 3..50), seeds(Some("f"), 1, 3..50));
    }

    #[test]
    fn forced_trials_share_the_calls_and_seldom_go_to_a_task_that_makes_none() {
        let found = read(&SeedSchedule::forced(TrialSet::new(1, 300), Some(&aims(Rotation::None))));
        for call in aims(Rotation::None).calls {
            assert!(found.iter().flatten().filter(|aim| **aim == call.aim).count() > 85);
        }
        assert!((1..40).contains(&found.iter().filter(|aim| aim.is_none()).count()));
    }

    #[test]
    fn a_stored_schedule_gives_the_same_seeds() {
        let schedule = SeedSchedule::forced(TrialSet::new(1, 20), Some(&aims(Rotation::Endpoints)));
        let stored: SeedSchedule = serde_json::from_value(serde_json::json!(schedule)).unwrap();
        assert_eq!(stored.seeds(Some("f"), 0..23), schedule.seeds(Some("f"), 0..23));
    }
}
