//! Runs pairs of trials, one on each side, that share a task, a seed and a fault.

use anyhow::Result;
use bulwark_common::seed;
use bulwark_core::aim::{Aim, AimedDraw};
use bulwark_core::choice::Choices;
use bulwark_runner::{Aims, Profile, RunEvent, Runner, SeedSchedule, TrialSet, aims};

use crate::alignment::SharedFault;
use crate::grading::grader_input;
use crate::leads::PairScenario;
use crate::observation::{Observation, TrialPair};
use crate::options::GateOptions;
use crate::report::PairId;

pub struct PairRunner<'a> {
    pub base: &'a Runner,
    pub change: &'a Runner,
    pub options: &'a GateOptions,
    pub faults: &'a [SharedFault],
    pub common_rules: usize,
}

fn fault_name(fault: Option<&SharedFault>) -> Option<&str> {
    fault.map(|shared| shared.base.name())
}

impl PairRunner<'_> {
    /// Runs the clean pairs, and then the pairs of each fault.
    pub fn first_round(&self) -> Result<Vec<TrialPair>> {
        let (change, options) = (self.change, self.options);
        let faults = self.faults.iter().map(|shared| &shared.change);
        let trials = TrialSet::new(options.seed, options.pairs);
        let aims = aims::find(change, &change.original_stack, faults, &Profile::default(), trials)?;
        let seeds = self.seeds(None, None, options.pairs.max(change.target.tasks.len() as u64));
        let mut all = self.run(None, &seeds, options.grader.as_ref().map_or(0, |grader| grader.pairs))?;
        for shared in self.faults {
            let seeds = self.seeds(Some(shared), aims.get(shared.base.name()), options.pairs);
            all.extend(self.run(Some(shared), &seeds, 0)?);
        }
        Ok(all)
    }

    /// Runs a new pair for each scenario. `drawn` counts the seeds tried so far, so that none is used twice.
    pub fn rerun(
        &self,
        fault: Option<&str>,
        scenarios: &[PairScenario],
        drawn: &mut u64,
    ) -> Result<Vec<TrialPair>> {
        let shared = self.faults.iter().find(|shared| fault_name(Some(shared)) == fault);
        let part = shared.and_then(|shared| shared.change.aimable_part()).map(|part| &part.part.name);
        let mut seed_for = |(task, strike): &PairScenario| loop {
            *drawn += 1;
            let random = seed::derive(self.options.seed, "gate lead", *drawn);
            // A fault that decides once for the whole trial is aimed at no endpoint.
            let (draw, anywhere) = (AimedDraw::new(random, None), Aim { endpoint: None, call: 1 });
            let aim = strike.as_ref().map(|strike| if strike.call == 0 { &anywhere } else { strike });
            let seed = part.zip(aim).map_or(random, |(part, aim)| aim.seed(part, draw));
            if task.is_none() || self.task(shared, seed) == *task {
                break seed;
            }
        };
        self.run(shared, &scenarios.iter().map(&mut seed_for).collect::<Vec<_>>(), 0)
    }

    fn task(&self, fault: Option<&SharedFault>, seed: u64) -> Option<usize> {
        let seed = fault.map_or(seed, |shared| shared.change.clean_seed(seed));
        Choices::new(seed).task(self.change.target.tasks.len())
    }

    /// Picks seeds that strike each call once and then cycle through the tasks. Each still replays by itself.
    fn seeds(&self, fault: Option<&SharedFault>, aims: Option<&Aims>, count: u64) -> Vec<u64> {
        let schedule =
            SeedSchedule::at_own_rate(TrialSet::new(seed::derive(self.options.seed, "gate", 0), count), aims);
        let (tasks, opening) = (self.change.target.tasks.len(), schedule.initial_aimed_trials());
        let (mut uses, mut taken) = (vec![0; tasks], 0);
        let is_due = |seed: &u64| {
            let Some(task) = self.task(fault, *seed) else { return true };
            let is_due = uses[task] == taken / tasks;
            if is_due {
                (uses[task], taken) = (uses[task] + 1, taken + 1);
            }
            is_due
        };
        let name = fault_name(fault);
        let rest = (opening..).flat_map(|number| schedule.seeds(name, number..number + 1)).filter(is_due);
        let mut seeds = schedule.seeds(name, 0..opening);
        // Run more than `count` seeds only if the aimed ones would otherwise leave no room for every task.
        seeds.extend(rest.take(count.saturating_sub(opening).max(count.min(tasks as u64)) as usize));
        seeds
    }

    /// Runs one pair for each seed. The first `graded` pairs keep what the grader needs.
    fn run(&self, shared: Option<&SharedFault>, seeds: &[u64], graded: usize) -> Result<Vec<TrialPair>> {
        let (fault, graded) = (fault_name(shared), &seeds[..graded.min(seeds.len())]);
        self.change.emit(RunEvent::Batch { purpose: "gate", fault, trials: seeds.len() as u64 });
        let observe = |is_change: bool, seed| -> Result<Observation> {
            let runner = if is_change { self.change } else { self.base };
            let loaded = shared.map(|shared| if is_change { &shared.change } else { &shared.base });
            let (trace, verdict) = runner.run_trial(runner.unchanged(loaded), seed)?;
            if is_change {
                runner.emit_trial(seed, &trace, &verdict);
            }
            let mut observation = Observation::of(&runner.target, self.common_rules, &trace, &verdict);
            if graded.contains(&seed) {
                observation.grader_input = grader_input(&runner.target, &trace);
            }
            Ok(observation)
        };
        self.change.in_parallel(seeds, |&seed| {
            // Run the sides back to back in varying order, so that caches and load favour neither.
            let change_runs_first = seed % 2 == 0;
            let (first, second) = (observe(change_runs_first, seed)?, observe(!change_runs_first, seed)?);
            let (change, base) = if change_runs_first { (first, second) } else { (second, first) };
            Ok(TrialPair { trial: PairId { fault: fault.map(Into::into), seed }, base, change })
        })
    }
}
