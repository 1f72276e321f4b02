//! Tries every placement of up to K injections, the fewest first.
//!
//! A trial's record shows every draw that its faults made. A schedule's successors each overrule one
//! more draw, later than any that it overruled itself, so that every placement comes up exactly once.

use std::collections::{BTreeSet, VecDeque};

use anyhow::Result;
use bulwark_common::text::count;
use bulwark_core::choice::Choice;
use bulwark_core::trace::Trace;
use bulwark_runner::RunEvent;

use crate::pool::{FailedTrial, FaultPool, Injection, set_parameter};

const BATCH_SCHEDULES: usize = 256;

pub struct ExhaustiveSearch<'a> {
    pub pool: &'a FaultPool<'a>,
    /// The indexes of the parts that may be injected.
    pub candidates: Vec<usize>,
    /// If set, only breaking this rule counts as a failure.
    pub rule: Option<&'a String>,
    pub max_faults: usize,
    pub max_schedules: u64,
}

#[derive(Default)]
pub struct ExhaustiveCounts {
    pub schedules_by_size: Vec<u64>,
    pub failed: u64,
    pub complete_to: Option<usize>,
}

struct Schedule {
    seed: u64,
    injections: Vec<Injection>,
    /// The last draw that this schedule overrules.
    last_overruled: Option<DrawKey>,
}

/// Identifies a draw by its part, endpoint, label and occurrence.
type DrawKey = (usize, String, String, u64);

fn draw_key(part: usize, choice: &Choice) -> DrawKey {
    (part, choice.endpoint.clone(), choice.label.clone(), choice.occurrence)
}

impl ExhaustiveSearch<'_> {
    /// Runs the search. `report` receives each batch of failures, and returns whether to go on.
    pub fn run(
        &self,
        purpose: &str,
        seeds: &[u64],
        mut report: impl FnMut(Vec<FailedTrial>) -> Result<bool>,
    ) -> Result<ExhaustiveCounts> {
        let (runner, mut tally) = (self.pool.search.runner, ExhaustiveCounts::default());
        let clean = |&seed: &u64| Schedule { seed, injections: Vec::new(), last_overruled: None };
        let mut waiting: VecDeque<_> = seeds.iter().map(clean).collect();
        // The fewest injections in any schedule that was dropped to stay within `max_schedules`.
        let mut dropped_at = usize::MAX;
        for size in 0..=self.max_faults {
            let mut larger = VecDeque::new();
            tally.schedules_by_size.push(0);
            let label = count(size as u64, "injection");
            runner.emit(RunEvent::Batch { purpose, fault: Some(&label), trials: waiting.len() as u64 });
            while !waiting.is_empty() {
                let batch: Vec<_> = waiting.drain(..waiting.len().min(BATCH_SCHEDULES)).collect();
                let results = runner.in_parallel(&batch, |schedule| self.try_one(schedule))?;
                let (is_whole, mut failures) = (results.iter().all(Option::is_some), Vec::new());
                for (failure, successors) in results.into_iter().flatten() {
                    tally.schedules_by_size[size] += 1;
                    failures.extend(failure);
                    for successor in successors {
                        let queue =
                            if successor.injections.len() == size { &mut waiting } else { &mut larger };
                        queue.push_back(successor);
                    }
                }
                // Drop the schedules that exceed `max_schedules`, the larger ones first.
                let budget = self.max_schedules.saturating_sub(tally.schedules_by_size.iter().sum()) as usize;
                let spare = budget.saturating_sub(waiting.len());
                for (queue, kept, size) in [(&mut larger, spare, size + 1), (&mut waiting, budget, size)] {
                    dropped_at = if queue.len() > kept { dropped_at.min(size) } else { dropped_at };
                    queue.truncate(kept);
                }
                tally.failed += failures.len() as u64;
                if !report(failures)? || !is_whole {
                    return Ok(tally);
                }
            }
            if size < dropped_at {
                tally.complete_to = Some(size);
            }
            if larger.is_empty() && dropped_at != usize::MAX {
                break;
            }
            waiting = larger;
        }
        Ok(tally)
    }

    /// Runs one schedule, and returns any failure and its successors. Returns `None` if time has run out.
    fn try_one(&self, schedule: &Schedule) -> Result<Option<(Option<FailedTrial>, Vec<Schedule>)>> {
        let (pool, seed) = (self.pool, schedule.seed);
        if pool.search.is_out_of_time() {
            return Ok(None);
        }
        // Most schedules can take no more injections, so they need no instances of the other faults.
        let observers = if schedule.injections.len() < self.max_faults { &self.candidates[..] } else { &[] };
        let (trace, verdict) = pool.run(seed, &pool.steering(&schedule.injections, observers))?;
        pool.search.runner.emit_trial(seed, &trace, &verdict);
        let failure = pool.failure(seed, &trace, &verdict);
        let failure = failure.filter(|failure| self.rule.is_none_or(|rule| failure.rules.contains(rule)));
        let successors = self.successors(schedule, &trace, failure.is_none());
        Ok(Some((failure, successors)))
    }

    /// Lists the schedules to try next. One that failed gets no more injections, only other parameters.
    fn successors(&self, schedule: &Schedule, trace: &Trace, passed: bool) -> Vec<Schedule> {
        let Schedule { seed, injections, last_overruled: last } = schedule;
        let (pool, may_grow) = (self.pool, passed && injections.len() < self.max_faults);
        let with = |injection| [injections.clone(), vec![injection]].concat();
        let mut successors = Vec::new();
        let mut add = |injections, last_overruled| {
            successors.push(Schedule { seed: *seed, injections, last_overruled })
        };
        if may_grow && last.is_none() {
            let is_later = |part: usize| injections.last().is_none_or(|latest| latest.part < part);
            for &part in self.candidates.iter().filter(|&&part| pool.is_unsteerable(part) && is_later(part)) {
                add(with(Injection { part, site: None }), None);
            }
        }
        // A parameter belongs to a strike, and is drawn once for it however often it is asked for.
        let (mut has_struck, mut parameters) = (BTreeSet::new(), BTreeSet::new());
        let mut is_open = last.is_none();
        for choice in &trace.choices {
            let Some(part) = pool.part_index(choice) else { continue };
            match choice.site() {
                Some(_) if choice.chosen == 1 => {
                    has_struck.insert(part);
                    parameters.retain(|(owner, _)| *owner != part);
                }
                site @ Some(_) if is_open && may_grow && choice.is_possible(1) => {
                    add(with(Injection { part, site }), Some(draw_key(part, choice)));
                }
                None if has_struck.contains(&part) && parameters.insert((part, &choice.label)) && is_open => {
                    for option in (choice.chosen + 1..choice.options).filter(|&n| choice.is_possible(n)) {
                        let mut injections = injections.clone();
                        set_parameter(&mut injections, part, choice, option);
                        add(injections, Some(draw_key(part, choice)));
                    }
                }
                _ => {}
            }
            is_open = is_open || last.as_ref() == Some(&draw_key(part, choice));
        }
        successors
    }
}
