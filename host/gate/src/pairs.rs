//! Runs pairs of trials, one on each side, that share a task, a seed and a fault.

use std::collections::BTreeMap;

use anyhow::Result;
use bulwark_common::seed;
use bulwark_core::aim::{Aim, Draw};
use bulwark_core::choice::Choices;
use bulwark_runner::arena::Bout;
use bulwark_runner::diagnosis::Profile;
use bulwark_runner::event::Event;
use bulwark_runner::schedule::{Aims, Schedule, Trials};
use bulwark_runner::{Arena, aims};

use crate::leads::Cell;
use crate::observation::{Observation, Pair};
use crate::terms::Shared;
use crate::{Example, Plan, grading};

pub struct Sides<'a> {
    pub base: &'a Arena,
    pub change: &'a Arena,
    pub plan: &'a Plan,
    pub faults: &'a [Shared],
    pub common_rules: usize,
}

fn name(fault: Option<&Shared>) -> Option<&str> {
    fault.map(|shared| shared.base.fault.name.as_str())
}

impl Sides<'_> {
    /// Runs the clean pairs, and then the pairs of each fault.
    pub fn first_round(&self) -> Result<Vec<Pair>> {
        let (change, plan) = (self.change, self.plan);
        let attacks: Vec<_> = self.faults.iter().map(|shared| &shared.change).collect();
        let aims: BTreeMap<_, _> =
            aims::find(change, &change.original, &attacks, &Profile::default(), (plan.seed, plan.pairs))?;
        let seeds = self.seeds(None, None, plan.pairs.max(change.target.tasks.len() as u64));
        let mut all = self.run(None, &seeds, plan.grader.as_ref().map_or(0, |grader| grader.pairs))?;
        for shared in self.faults {
            let seeds = self.seeds(Some(shared), aims.get(&shared.base.fault.name), plan.pairs);
            all.extend(self.run(Some(shared), &seeds, 0)?);
        }
        Ok(all)
    }

    /// Runs a new pair for each scenario. `drawn` counts the seeds tried so far, so that none is used twice.
    pub fn again(&self, fault: Option<&str>, cells: &[Cell], drawn: &mut u64) -> Result<Vec<Pair>> {
        let shared = self.faults.iter().find(|shared| name(Some(shared)) == fault);
        let part = shared.and_then(|shared| shared.change.aimable()).map(|actor| &actor.part.name);
        let mut seed_for = |(task, strike): &Cell| loop {
            *drawn += 1;
            let random = seed::derive(self.plan.seed, "gate lead", *drawn);
            // A fault that decides once for the whole trial is aimed at no endpoint.
            let aim = |strike: &Aim| {
                if strike.call == 0 { Aim { endpoint: None, call: 1 } } else { strike.clone() }
            };
            let seed = part
                .zip(strike.as_ref())
                .map_or(random, |(part, strike)| aim(strike).seed(part, Draw::new(random, None)));
            if task.is_none() || self.task(shared, seed) == *task {
                break seed;
            }
        };
        self.run(shared, &cells.iter().map(&mut seed_for).collect::<Vec<_>>(), 0)
    }

    fn task(&self, fault: Option<&Shared>, seed: u64) -> Option<usize> {
        let seed = fault.map_or(seed, |shared| shared.change.clean_seed(seed));
        Choices::new(seed).task(self.change.target.tasks.len())
    }

    /// Picks seeds that strike each call once and then cycle through the tasks. Each still replays by itself.
    fn seeds(&self, fault: Option<&Shared>, aims: Option<&Aims>, count: u64) -> Vec<u64> {
        let schedule = Schedule::natural(Trials::new(seed::derive(self.plan.seed, "gate", 0), count), aims);
        let (tasks, opening) = (self.change.target.tasks.len(), schedule.opening());
        let (mut uses, mut taken) = (vec![0; tasks], 0);
        let is_due = |seed: &u64| {
            let Some(task) = self.task(fault, *seed) else { return true };
            let is_due = uses[task] == taken / tasks;
            if is_due {
                (uses[task], taken) = (uses[task] + 1, taken + 1);
            }
            is_due
        };
        let rest =
            (opening..).flat_map(|number| schedule.seeds(name(fault), number..number + 1)).filter(is_due);
        let mut seeds = schedule.seeds(name(fault), 0..opening);
        // Run more than `count` seeds only if the aimed ones would otherwise leave no room for every task.
        seeds.extend(rest.take(count.saturating_sub(opening).max(count.min(tasks as u64)) as usize));
        seeds
    }

    /// Runs one pair for each seed. The first `graded` pairs keep what the grader needs.
    fn run(&self, shared: Option<&Shared>, seeds: &[u64], graded: usize) -> Result<Vec<Pair>> {
        let (fault, graded) = (name(shared), &seeds[..graded.min(seeds.len())]);
        self.change.emit(Event::Batch { purpose: "gate", fault, trials: seeds.len() as u64 });
        let observe = |is_change: bool, seed| -> Result<Observation> {
            let arena = if is_change { self.change } else { self.base };
            let attack = shared.map(|shared| if is_change { &shared.change } else { &shared.base });
            let (trace, verdict) = arena.trial(Bout { build: &arena.original, attack }, seed)?;
            if is_change {
                arena.announce(seed, &trace, &verdict);
            }
            let exhibit = graded.contains(&seed).then(|| grading::exhibit(&arena.target, &trace)).flatten();
            Ok(Observation { exhibit, ..Observation::of(&arena.target, self.common_rules, &trace, &verdict) })
        };
        self.change.in_parallel(seeds, |&seed| {
            // Run the sides back to back in varying order, so that caches and load favour neither.
            let change_leads = seed % 2 == 0;
            let (first, second) = (observe(change_leads, seed)?, observe(!change_leads, seed)?);
            let (change, base) = if change_leads { (first, second) } else { (second, first) };
            Ok(Pair { trial: Example { fault: fault.map(Into::into), seed }, base, change })
        })
    }
}
