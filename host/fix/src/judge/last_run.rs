//! The last run: the trials of the final stack, on which the claim rests.

use std::collections::BTreeMap;

use anyhow::Result;
use bulwark_common::seed;
use bulwark_red::Red;
use bulwark_runner::{LoadedStack, Scorecard, Stack, TrialSet};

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
        // The attempts checked Blue's fixes for harm, but nothing has checked the target's own fixes yet.
        let mut harm = None;
        if !self.runner.original_stack.fixes.is_empty() {
            (harm, _) =
                HealthCheck::run(self.runner, stack, &*self.runner.load_stack(Stack::default())?, seed)?;
        }
        let harms =
            harm.iter().map(|harm| format!("The target's own fixes harm healthy traffic: {harm}.")).collect();
        Ok(LastRun { number, scorecard, struck_too_few, harms, samples_used: samples_used + longest })
    }
}
