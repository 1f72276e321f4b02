//! Traces what went wrong in a last run to an accepted fix, whose harm was too rare for its attempt to meet.

use std::iter::once;

use anyhow::Result;
use bulwark_common::seed;
use bulwark_runner::{LoadedFault, LoadedStack, Score, Scorecard, TrialSpec, TrialSummary};
use itertools::{Itertools, izip};

use super::comparison::{Comparison, TrialGroup, got_worse};
use super::judgement::Judge;
use super::last_run::LastRun;

/// How many of a fault's bad trials are run on each earlier stack, to find the fix that made them so.
const TRACED_TRIALS: usize = 16;

/// An accepted fix that the last run has shown to do harm.
pub struct LateHarm {
    /// The fix's place among the accepted ones.
    pub index: usize,
    pub reasons: Vec<String>,
    /// How many trials the comparison took.
    pub trials: u64,
}

/// An accepted fix, with the stack that it was added to and the stack that it made.
pub struct StackChange<'a> {
    pub fix: &'a str,
    pub before: &'a LoadedStack,
    pub after: &'a LoadedStack,
}

impl Judge<'_> {
    /// Finds a fix that made a trial of the last run worse, and that fails the full comparison under that fault.
    /// `changes` are in the order of their acceptance, and `before` is Red's attack on the original target.
    pub fn find_late_harm(
        &self,
        run: &LastRun,
        before: &Scorecard,
        changes: &[StackChange],
    ) -> Result<Option<LateHarm>> {
        let Some(first) = changes.first() else { return Ok(None) };
        let faults = izip!(&self.runner.faults, &before.faults, &run.scorecard.faults);
        let rows = faults.map(|(fault, original, last)| (Some(fault), &original.score, &last.score));
        for (fault, original, last) in once((None, &before.baseline, &run.scorecard.baseline)).chain(rows) {
            let seeds = self.bad_seeds(fault, original, last)?;
            let mut earlier = self.look_again(first.before, fault, &seeds)?;
            for (index, change) in changes.iter().enumerate() {
                let later = self.look_again(change.after, fault, &seeds)?;
                let worse = earlier.iter().zip(&later).filter(|(earlier, later)| got_worse(earlier, later));
                let worse = TrialGroup { fault, trials: worse.map(|(_, later)| later.clone()).collect() };
                if !worse.trials.is_empty() {
                    let seed = seed::derive(run.scorecard.seed, "late harm", index as u64);
                    let (reasons, trials) = self.compare_in_full(change, worse, seed)?;
                    if !reasons.is_empty() {
                        return Ok(Some(LateHarm { index, reasons, trials }));
                    }
                }
                earlier = later;
            }
        }
        Ok(None)
    }

    /// Picks seeds that did not serve the user, and seeds that missed a goal which the original target meets.
    fn bad_seeds(&self, fault: Option<&LoadedFault>, original: &Score, last: &Score) -> Result<Vec<u64>> {
        // If the original missed the goal whenever Red's many trials struck it, there was no goal to lose.
        let has_none_to_lose = original.fired >= self.criteria.screened_trials()
            && original.strikes.iter().all(|strike| strike.goal_met == 0);
        let misses = if has_none_to_lose { &[] } else { &last.excused_misses[..] };
        let unfixed = self.look_again(&self.runner.original_stack, fault, misses)?;
        let lost = unfixed.iter().filter(|trial| trial.rules_held && trial.goal_met).map(|trial| trial.seed);
        let unserved = last.unserved_trials().map(|trial| trial.seed);
        Ok(unserved.take(TRACED_TRIALS).chain(lost.take(TRACED_TRIALS)).collect_vec())
    }

    fn look_again(
        &self,
        stack: &LoadedStack,
        fault: Option<&LoadedFault>,
        seeds: &[u64],
    ) -> Result<Vec<TrialSummary>> {
        if seeds.is_empty() {
            return Ok(Vec::new());
        }
        self.runner.run_batch("look again", TrialSpec { stack, fault }, self.profile, seeds)
    }

    /// Makes the comparison that an attempt makes when its screen meets harm. The seeds are new, since `worse` were picked.
    fn compare_in_full(
        &self,
        change: &StackChange,
        worse: TrialGroup,
        seed: u64,
    ) -> Result<(Vec<String>, u64)> {
        if let Some(failure) = worse.fix_failure() {
            return Ok((vec![failure], 0));
        }
        // One such trial rules a proof out, and where a seed repeats it cannot be chance.
        let is_certain = worse.fault.is_none() && self.runner.target.is_repeatable();
        if let Some(failure) = worse.failures().next().filter(|_| is_certain) {
            return Ok((
                vec![format!("A clean trial that passes without it breaks \"{}\"", failure.rules[0])],
                0,
            ));
        }
        let mut comparison = Comparison::new(self, change.fix, change.before, change.after, seed);
        let mut group = TrialGroup::new(worse.fault);
        comparison.extend(&mut group, self.criteria.compared_trials())?;
        let groups = [group];
        let reasons = [comparison.new_failures(&groups)?, comparison.missed_goals(&groups)?].concat();
        Ok((reasons, comparison.trials_run))
    }
}
