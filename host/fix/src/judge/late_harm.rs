//! Traces what went wrong in a last run to an accepted fix, whose harm was too rare for its attempt to meet.
//! The fixes that were accepted after a withdrawn one are withdrawn too, since they were judged on top of it.

use std::iter::once;

use anyhow::Result;
use bulwark_common::seed;
use bulwark_runner::{LoadedFault, LoadedStack, Score, Scorecard, TrialSummary};
use itertools::{Itertools, izip};

use super::comparison::{Comparison, TrialGroup, got_worse};
use super::healthy::HealthCheck;
use super::judgement::{Judge, KnownHarm};
use super::last_run::LastRun;
use crate::limits::{MAX_LATE_HARM_TRIALS, MAX_NATIVE_LATE_HARM_TRIALS};

/// How many of a fault's bad trials are run on each earlier stack, to find the fix that made them so.
const TRACED_TRIALS: usize = 16;
/// A comparison is sized to meet a harm this often. Its test needs about 8, but the rate is only a rough guess.
const EXPECTED_LOSSES: u64 = 32;

/// An accepted fix that the last run has shown to do harm.
pub struct LateHarm<'a> {
    /// The fix's place among the accepted ones.
    pub index: usize,
    pub reasons: Vec<String>,
    /// How many trials the comparison took.
    pub trials: u64,
    pub known: KnownHarm<'a>,
}

/// An accepted fix, with the stack that it was added to and the stack that it made.
pub struct StackChange<'a> {
    pub fix: &'a str,
    pub before: &'a LoadedStack,
    pub after: &'a LoadedStack,
}

impl<'a> Judge<'a> {
    /// Finds a fix that made a trial of the last run worse, and that fails the full comparison under that fault.
    /// `changes` are in the order of their acceptance, and `before` is Red's attack on the original target.
    pub fn find_late_harm(
        &self,
        run: &LastRun,
        before: &Scorecard,
        changes: &[StackChange],
    ) -> Result<Option<LateHarm<'a>>> {
        let Some(first) = changes.first() else { return Ok(None) };
        let unserved = run.scorecard.baseline.unserved_trials().map(|trial| trial.seed);
        let clean_seeds = run.harmed_seed.into_iter().chain(unserved).take(TRACED_TRIALS).collect_vec();
        for (index, change) in changes.iter().enumerate() {
            if let Some((seed, reason)) =
                self.harm_to_clean_trials(change.before, change.after, &clean_seeds)?
            {
                let known = KnownHarm::Clean { seed };
                return Ok(Some(LateHarm { index, reasons: vec![reason], trials: 0, known }));
            }
        }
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
                    let size = self.trials_to_show(&worse, original, last);
                    let (reasons, trials) = self.compare_in_full(change, &worse, size, seed)?;
                    if !reasons.is_empty() {
                        let seeds = worse.trials.iter().map(|trial| trial.seed).collect();
                        let known = KnownHarm::Rare { fault, seeds, trials: size };
                        return Ok(Some(LateHarm { index, reasons, trials, known }));
                    }
                }
                earlier = later;
            }
        }
        Ok(None)
    }

    /// Finds a clean seed that `after` harms and `before` does not. One is enough, since healthy traffic must not change.
    pub(super) fn harm_to_clean_trials(
        &self,
        before: &LoadedStack,
        after: &LoadedStack,
        seeds: &[u64],
    ) -> Result<Option<(u64, String)>> {
        let harm = HealthCheck::on_seeds(self.runner, after, before, seeds)?;
        Ok(harm.map(|(seed, what)| (seed, format!("It harms healthy traffic: {what}."))))
    }

    /// Returns how many trials it takes to show the harm that the `worse` trials of the last run met.
    fn trials_to_show(&self, worse: &TrialGroup, original: &Score, last: &Score) -> u64 {
        let (target, usual) = (&self.runner.target, self.criteria.compared_trials());
        // Under a fault that the original fails, a rare hand-off is a fair price for the fix.
        let is_fair_price = original.unserved() > 0 && worse.trials.iter().all(TrialSummary::served);
        // Where a seed does not repeat, a worse trial may be chance, and trials are slow.
        if is_fair_price || !target.is_repeatable() {
            return usual;
        }
        let most = target.by_trial_cost(MAX_LATE_HARM_TRIALS, MAX_NATIVE_LATE_HARM_TRIALS);
        (EXPECTED_LOSSES * last.trials / worse.count()).min(most).max(usual)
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

    /// Makes the comparison that an attempt makes when its screen meets harm. The seeds are new, since `worse` were picked.
    fn compare_in_full(
        &self,
        change: &StackChange,
        worse: &TrialGroup,
        size: u64,
        seed: u64,
    ) -> Result<(Vec<String>, u64)> {
        if let Some(failure) = worse.fix_failure() {
            return Ok((vec![failure], 0));
        }
        let mut comparison = Comparison::new(self, change.fix, change.before, change.after, seed);
        let mut group = TrialGroup::new(worse.fault);
        comparison.extend(&mut group, size)?;
        // The other faults join with no trials, so that the p-value is corrected as it is in an attempt.
        let others = self.runner.faults.iter().map(|_| TrialGroup::new(None));
        let groups = once(group).chain(others).collect_vec();
        let reasons = [comparison.new_failures(&groups)?, comparison.missed_goals(&groups)?].concat();
        Ok((reasons, comparison.trials_run))
    }
}
