//! Compares a proposed stack with the current one and the original, on shared seeds.
//! A few trials screen each fault, and the full number is run only where one of them got worse.
//!
//! A screen can only ask for more trials, and a statistical test decides. One harmed clean trial needs no
//! test.

use std::collections::BTreeMap;

use anyhow::Result;
use bulwark_common::text::count;
use bulwark_core::stats::{ALPHA, holm, mcnemar};
use bulwark_runner::{
    LoadedFault, LoadedStack, SeedSchedule, TrialFailure, TrialSet, TrialSpec, TrialSummary, format_p_value,
};
use itertools::Itertools;

use super::judgement::Judge;

/// The size of the first batch under any fault. It is enough to show that a fault is not mended at all.
pub const FIRST_BATCH: u64 = 8;

/// The proposed stack's trials under one fault, or under none.
pub struct TrialGroup<'a> {
    pub fault: Option<&'a LoadedFault>,
    pub trials: Vec<TrialSummary>,
}

impl<'a> TrialGroup<'a> {
    pub fn new(fault: Option<&'a LoadedFault>) -> Self {
        Self { fault, trials: Vec::new() }
    }

    pub fn count(&self) -> u64 {
        self.trials.len() as u64
    }

    pub fn struck(&self) -> u64 {
        self.trials.iter().filter(|trial| trial.fired).count() as u64
    }

    pub fn failures(&self) -> impl Iterator<Item = &TrialFailure> {
        self.trials.iter().filter_map(|trial| trial.failure.as_deref())
    }

    pub fn name(&self) -> String {
        self.fault.map_or("clean trials".into(), |fault| format!("trials under `{}`", fault.name()))
    }

    /// Describes the first trial in which a fix itself trapped or passed a limit.
    pub fn fix_failure(&self) -> Option<String> {
        let cause = self.failures().find(|failure| failure.fix_failed)?.cause.as_deref();
        Some(format!("On {}, {}.", self.name(), cause.unwrap_or("a fix failed")))
    }
}

/// A paired test of one property.
#[derive(Clone, Copy)]
struct PairedTest {
    /// Whether a trial has the property.
    has_property: fn(&TrialSummary) -> bool,
    /// Whether a trial is included in the test. A pair is included if both of its trials are.
    is_included: fn(&TrialSummary) -> bool,
}

const PASSES: PairedTest =
    PairedTest { has_property: TrialSummary::passed, is_included: |trial| trial.gap.is_none() };
const SERVES: PairedTest =
    PairedTest { has_property: TrialSummary::served, is_included: TrialSummary::passed };
/// Compares goals only where no rule broke, so that mended rules cannot hide work that a fix drops.
/// A kill just before a write with no key looks the same as one just after it, so a hand-off is then no loss.
const MEETS_GOAL: PairedTest = PairedTest {
    has_property: |trial| trial.goal_met,
    is_included: |trial| trial.rules_held && !trial.is_handed_off_after_kill,
};

impl PairedTest {
    /// Returns whether the trial has the property, or `None` if the test leaves it out.
    fn result(self, trial: &TrialSummary) -> Option<bool> {
        (self.is_included)(trial).then(|| (self.has_property)(trial))
    }
}

/// Whether one seed's trial went worse on a later stack than on an earlier one, by any of the paired tests.
pub fn got_worse(earlier: &TrialSummary, later: &TrialSummary) -> bool {
    let is_lost = |test: PairedTest| test.result(earlier) == Some(true) && test.result(later) == Some(false);
    [PASSES, SERVES, MEETS_GOAL].into_iter().any(is_lost)
}

/// How many pairs of the named group got worse and better, with the p-value of the loss.
struct Loss {
    name: String,
    worse: u64,
    better: u64,
    p: f64,
}

pub struct Comparison<'a> {
    judge: &'a Judge<'a>,
    /// What progress reports call these trials.
    purpose: String,
    pub current: &'a LoadedStack,
    pub proposed: &'a LoadedStack,
    pub seed: u64,
    /// Cached trials of the current and original stacks, keyed by (is it the current stack, seed).
    cache: BTreeMap<(bool, u64), TrialSummary>,
    pub trials_run: u64,
}

impl<'a> Comparison<'a> {
    /// `fix` names what the proposed stack adds to the current one.
    pub fn new(
        judge: &'a Judge,
        fix: &str,
        current: &'a LoadedStack,
        proposed: &'a LoadedStack,
        seed: u64,
    ) -> Self {
        let purpose = format!("judge {fix}");
        Self { judge, purpose, current, proposed, seed, cache: BTreeMap::new(), trials_run: 0 }
    }

    /// Returns the schedule of seeds for a fault, which forces it to strike.
    pub fn schedule(&self, fault: Option<&LoadedFault>) -> SeedSchedule {
        let aims = fault.and_then(|fault| self.judge.profile.aims.get(fault.name()));
        SeedSchedule::forced(TrialSet::new(self.seed, 0), aims)
    }

    fn run(
        &mut self,
        stack: &LoadedStack,
        fault: Option<&LoadedFault>,
        seeds: &[u64],
    ) -> Result<Vec<TrialSummary>> {
        self.trials_run += seeds.len() as u64;
        self.judge.run_batch(&self.purpose, TrialSpec { stack, fault }, seeds)
    }

    /// Runs the proposed stack on the group's next seeds, until the group has at least `total` trials.
    pub fn extend(&mut self, group: &mut TrialGroup, total: u64) -> Result<()> {
        let seeds =
            self.schedule(group.fault).seeds(group.fault.map(LoadedFault::name), group.count()..total);
        group.trials.extend(self.run(self.proposed, group.fault, &seeds)?);
        Ok(())
    }

    /// Runs the few trials that screen a fault. Only those that it strikes count, and each call is struck once.
    pub fn screen(&mut self, fault: Option<&'a LoadedFault>) -> Result<TrialGroup<'a>> {
        let (criteria, mut group) = (self.judge.criteria, TrialGroup::new(fault));
        let most = criteria.compared_trials();
        let calls = self.schedule(fault).initial_aimed_trials();
        let wanted = criteria.screened_trials().max(calls).min(most);
        self.extend(&mut group, FIRST_BATCH.max(calls).min(most))?;
        if self.fails_either_way(&group)? {
            return Ok(group);
        }
        self.extend(&mut group, wanted)?;
        let total = match (fault, group.struck()) {
            (None, _) => wanted,
            // A fault of a general pack often has nothing to strike in a target.
            (Some(fault), 0) if fault.definition.implicit => wanted,
            (_, 0) => most,
            (_, struck) => (wanted * wanted / struck).min(most),
        };
        self.extend(&mut group, total)?;
        Ok(group)
    }

    /// Whether every trial fails on both stacks. Such a fault has nothing to lose, and gets an attempt of its own.
    fn fails_either_way(&mut self, group: &TrialGroup) -> Result<bool> {
        let ours = group.trials.iter().collect_vec();
        Ok(ours.iter().all(|trial| trial.failed())
            && self.paired_trials(self.current, group.fault, &ours)?.iter().all(TrialSummary::failed))
    }

    /// Gives the group the full number of trials if any of its pairs got worse, so that a test can decide.
    pub fn extend_if_worse(&mut self, group: &mut TrialGroup) -> Result<()> {
        let original = &*self.judge.runner.original_stack;
        for (test, other) in [(PASSES, self.current), (SERVES, self.current), (MEETS_GOAL, original)] {
            if self.count_flips(group, other, test, true)? > 0 {
                return self.extend(group, self.judge.criteria.compared_trials());
            }
        }
        Ok(())
    }

    /// Returns another stack's trials on the seeds of `ours`, and runs only those that are not cached.
    pub fn paired_trials(
        &mut self,
        stack: &LoadedStack,
        fault: Option<&LoadedFault>,
        ours: &[&TrialSummary],
    ) -> Result<Vec<TrialSummary>> {
        let is_current = std::ptr::eq(stack, self.current);
        let seeds = ours.iter().map(|trial| trial.seed);
        let unknown = seeds.filter(|seed| !self.cache.contains_key(&(is_current, *seed))).collect_vec();
        for trial in self.run(stack, fault, &unknown)? {
            self.cache.insert((is_current, trial.seed), trial);
        }
        Ok(ours.iter().map(|trial| self.cache[&(is_current, trial.seed)].clone()).collect())
    }

    /// Describes each group in which significantly more trials fail, or give up, than on the current stack.
    pub fn new_failures(&mut self, groups: &[TrialGroup]) -> Result<Vec<String>> {
        let mut reasons = Vec::new();
        for (test, what) in [(PASSES, "fail that passed"), (SERVES, "give up that did not")] {
            for Loss { name, worse, better, p } in self.significant_losses(groups, self.current, test)? {
                let counts = format!("{worse} now {what}, and {better} the reverse");
                reasons.push(format!("It makes {name} worse: {counts} (McNemar, {}).", format_p_value(p)));
            }
        }
        Ok(reasons)
    }

    /// Describes each group in which significantly more trials miss the goal than on the original target.
    pub fn missed_goals(&mut self, groups: &[TrialGroup]) -> Result<Vec<String>> {
        let describe = |Loss { name, worse, p, .. }| {
            let (lost, p) = (count(worse, "trial"), format_p_value(p));
            format!(
                "It misses the goal on {name}: {lost} met it on the original target and now do not (McNemar, {p})."
            )
        };
        let losses = self.significant_losses(groups, &self.judge.runner.original_stack, MEETS_GOAL)?;
        Ok(losses.into_iter().map(describe).collect())
    }

    /// Counts the pairs in which only `other` has the property or, if `is_loss` is false, only the proposal.
    fn count_flips(
        &mut self,
        group: &TrialGroup,
        other: &LoadedStack,
        test: PairedTest,
        is_loss: bool,
    ) -> Result<u64> {
        let ours = group.trials.iter().filter(|trial| test.result(trial) == Some(!is_loss)).collect_vec();
        let theirs = self.paired_trials(other, group.fault, &ours)?;
        Ok(theirs.iter().filter(|trial| test.result(trial) == Some(is_loss)).count() as u64)
    }

    /// Finds the groups where the proposal is significantly worse than `other`, by McNemar's test and Holm.
    fn significant_losses(
        &mut self,
        groups: &[TrialGroup],
        other: &LoadedStack,
        test: PairedTest,
    ) -> Result<Vec<Loss>> {
        let mut losses = Vec::new();
        for group in groups {
            let worse = self.count_flips(group, other, test, true)?;
            // Pairs that got better can only raise the p-value, so they are run only if that could matter.
            let better =
                if mcnemar(worse, 0) < ALPHA { self.count_flips(group, other, test, false)? } else { 0 };
            losses.push(Loss { name: group.name(), worse, better, p: mcnemar(worse, better) });
        }
        let corrected = holm(&losses.iter().map(|loss| loss.p).collect_vec());
        let losses = losses.into_iter().zip(corrected).map(|(loss, p)| Loss { p, ..loss });
        Ok(losses.filter(|loss| loss.p < ALPHA).collect())
    }
}
