//! Tries every placement of up to K injections, the fewest first.
//!
//! A trial's record shows every draw that its faults made. A schedule's successors each overrule one
//! more draw, later than any that it overruled itself, so that every placement comes up exactly once.

use std::collections::{BTreeSet, VecDeque};

use anyhow::Result;
use bulwark_core::choice::Choice;
use bulwark_core::trace::Trace;
use bulwark_runner::event::Event;

use crate::roster::{Case, Injection, Roster, pick};

const BATCH_SCHEDULES: usize = 256;

pub struct Exhaustive<'a> {
    pub roster: &'a Roster<'a>,
    /// The indexes of the parts that may be injected.
    pub cast: &'a [usize],
    /// If set, only breaking this rule counts as a failure.
    pub rule: Option<&'a String>,
    pub max_faults: usize,
    pub max_schedules: u64,
}

#[derive(Default)]
pub struct Tally {
    pub schedules_by_size: Vec<u64>,
    pub failed: u64,
    pub complete_to: Option<usize>,
}

struct Schedule {
    seed: u64,
    injections: Vec<Injection>,
    /// The last draw that this schedule overrules.
    last: Option<Draw>,
}

/// Identifies a draw by its part, endpoint, label and occurrence.
type Draw = (usize, String, String, u64);

fn draw(actor: usize, choice: &Choice) -> Draw {
    (actor, choice.endpoint.clone(), choice.label.clone(), choice.occurrence)
}

impl Exhaustive<'_> {
    /// Runs the search. `report` receives each batch of failures, and returns whether to go on.
    pub fn run(
        &self,
        purpose: &str,
        seeds: &[u64],
        mut report: impl FnMut(Vec<Case>) -> Result<bool>,
    ) -> Result<Tally> {
        let (arena, mut tally) = (self.roster.search.arena, Tally::default());
        let mut waiting: VecDeque<_> =
            seeds.iter().map(|&seed| Schedule { seed, injections: Vec::new(), last: None }).collect();
        // The fewest injections in any schedule that was dropped to stay within `max_schedules`.
        let mut dropped_at = usize::MAX;
        for size in 0..=self.max_faults {
            let mut larger = VecDeque::new();
            tally.schedules_by_size.push(0);
            arena.emit(Event::Batch {
                purpose,
                fault: Some(&bulwark_common::text::count(size as u64, "injection")),
                trials: waiting.len() as u64,
            });
            while !waiting.is_empty() {
                let batch: Vec<_> = waiting.drain(..waiting.len().min(BATCH_SCHEDULES)).collect();
                let results: Vec<_> = arena
                    .in_parallel(&batch, |schedule| self.try_one(schedule))?
                    .into_iter()
                    .flatten()
                    .collect();
                let (is_whole, mut failures) = (results.len() == batch.len(), Vec::new());
                for (failure, successors) in results {
                    tally.schedules_by_size[size] += 1;
                    failures.extend(failure);
                    for successor in successors {
                        if successor.injections.len() == size { &mut waiting } else { &mut larger }
                            .push_back(successor);
                    }
                }
                // Drop the schedules that exceed `max_schedules`, the larger ones first.
                let room = self.max_schedules.saturating_sub(tally.schedules_by_size.iter().sum()) as usize;
                let spare = room.saturating_sub(waiting.len());
                for (queue, kept, size) in [(&mut larger, spare, size + 1), (&mut waiting, room, size)] {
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
    fn try_one(&self, schedule: &Schedule) -> Result<Option<(Option<Case>, Vec<Schedule>)>> {
        let (roster, seed) = (self.roster, schedule.seed);
        if roster.search.plan.is_out_of_time() {
            return Ok(None);
        }
        // Most schedules can take no more injections, so they need no instances of the other faults.
        let bystanders = if schedule.injections.len() < self.max_faults { self.cast } else { &[] };
        let (trace, verdict) = roster.run(seed, &roster.orders(&schedule.injections, bystanders))?;
        roster.search.arena.announce(seed, &trace, &verdict);
        let failure = roster
            .case(seed, &trace, &verdict)
            .filter(|case| self.rule.is_none_or(|rule| case.rules.contains(rule)));
        let successors = self.successors(schedule, &trace, failure.is_none());
        Ok(Some((failure, successors)))
    }

    /// Lists the schedules to try next. One that failed gets no more injections, only other parameters.
    fn successors(
        &self,
        Schedule { seed, injections, last }: &Schedule,
        trace: &Trace,
        passed: bool,
    ) -> Vec<Schedule> {
        let (roster, may_grow) = (self.roster, passed && injections.len() < self.max_faults);
        let with = |injection, last| Schedule {
            seed: *seed,
            injections: [injections.clone(), vec![injection]].concat(),
            last,
        };
        let mut successors = Vec::new();
        if may_grow && last.is_none() {
            let is_later = |actor: &&usize| injections.last().is_none_or(|latest| latest.actor < **actor);
            let blunt = self.cast.iter().filter(|actor| roster.is_blunt(**actor)).filter(is_later);
            successors.extend(blunt.map(|&actor| with(Injection { actor, site: None }, None)));
        }
        // A parameter belongs to a strike, and is drawn once for it however often it is asked for.
        let (mut is_open, mut has_struck, mut parameters) =
            (last.is_none(), BTreeSet::new(), BTreeSet::new());
        for choice in &trace.choices {
            let Some(actor) = roster.actor(choice).filter(|actor| !roster.is_blunt(*actor)) else { continue };
            match choice.site() {
                Some(_) if choice.chosen == 1 => {
                    has_struck.insert(actor);
                    parameters.retain(|(owner, _)| *owner != actor);
                }
                site @ Some(_) if is_open && may_grow && choice.is_possible(1) => {
                    successors.push(with(Injection { actor, site }, Some(draw(actor, choice))));
                }
                None if has_struck.contains(&actor)
                    && parameters.insert((actor, &choice.label))
                    && is_open =>
                {
                    for option in
                        (choice.chosen + 1..choice.options).filter(|option| choice.is_possible(*option))
                    {
                        let mut injections = injections.clone();
                        pick(&mut injections, actor, choice, option);
                        successors.push(Schedule {
                            seed: *seed,
                            injections,
                            last: Some(draw(actor, choice)),
                        });
                    }
                }
                _ => {}
            }
            is_open = is_open || last.as_ref() == Some(&draw(actor, choice));
        }
        successors
    }
}
