//! The last run: the trials of the final stack, on which the claim rests.

use std::collections::BTreeMap;

use anyhow::Result;
use bulwark_common::seed;
use bulwark_core::choice::Choices;
use bulwark_red::Red;
use bulwark_runner::{LoadedStack, Scorecard, Stack, TrialSet, clean_seeds};
use itertools::Itertools;

use super::healthy::HealthCheck;
use super::judgement::Judge;

/// A run of the final stack on unused seeds. The claim rests on its trials.
pub struct LastRun {
    /// Which last run this is, counted from 1.
    pub number: u32,
    pub scorecard: Scorecard,
    /// The faults that struck too few trials for the bound, each with how many it struck.
    pub struck_too_few: BTreeMap<String, u64>,
    /// A sentence for each harm that the stack does, beyond what its scorecard shows.
    pub harms: Vec<String>,
    /// The seed of a clean trial that the stack harms, if the check of each task found one.
    pub(super) harmed_seed: Option<u64>,
    /// How many samples of a live model this run and the earlier last runs have reserved.
    samples_used: u64,
}

impl Judge<'_> {
    /// Runs the final stack on seeds that no attempt used.
    /// If `can_prove` is false, it takes no new samples of a live model, since they cost money.
    pub fn last_run(
        &self,
        red: &Red,
        stack: &LoadedStack,
        earlier: Option<&LastRun>,
        can_prove: bool,
    ) -> Result<LastRun> {
        let (number, samples_used) = earlier.map_or((1, 0), |run| (run.number + 1, run.samples_used));
        let seed = seed::derive(self.seed, &format!("last run {}", stack.config.digest()), number.into());
        // Use new samples: trials that share one are not independent, and Blue has seen the earlier ones.
        let first_sample = (can_prove && self.runner.target.has_live_model()).then_some(samples_used);
        let trials = TrialSet { seed, count: self.criteria.last_run_trials(number), first_sample };
        let (scorecard, struck_too_few) = red.attack_until_struck(stack, trials)?;
        let longest = scorecard.scores().map(|score| score.trials).max().unwrap_or_default();
        let (unfixed, mut harms) = (self.runner.load_stack(Stack::default())?, Vec::new());
        // The attempts checked Blue's fixes for harm, but nothing has checked the target's own fixes yet.
        if !self.runner.original_stack.fixes.is_empty() {
            let (harm, _) = HealthCheck::run(self.runner, stack, &unfixed, seed)?;
            harms.extend(harm.map(|harm| format!("The target's own fixes harm healthy traffic: {harm}.")));
        }
        let mut harmed_seed = None;
        if harms.is_empty() && stack.config.digest() != unfixed.config.digest() {
            let harm = HealthCheck::on_seeds(self.runner, stack, &unfixed, &self.seed_for_each_task(seed))?;
            harmed_seed = harm.as_ref().map(|(seed, _)| *seed);
            harms.extend(harm.map(|(_, what)| format!("The fixes harm healthy traffic: {what}.")));
        }
        let samples_used = samples_used + longest;
        Ok(LastRun { number, scorecard, struck_too_few, harms, harmed_seed, samples_used })
    }

    /// Picks a clean seed for each task, in their order, since an attempt compares the traffic of only a few.
    fn seed_for_each_task(&self, base: u64) -> Vec<u64> {
        let (target, tasks) = (&self.runner.target, self.runner.target.tasks.len());
        let with_task = |seed| Some((Choices::new(seed).task(tasks)?, seed));
        let seeds = clean_seeds(target, base, "each task", None).map_while(with_task);
        seeds.unique_by(|(task, _)| *task).take(tasks).sorted().map(|(_, seed)| seed).collect()
    }
}
