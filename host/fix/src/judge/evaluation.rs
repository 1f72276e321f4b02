//! Runs the trials and statistical tests for one proposal. Compared trials always share their seeds.

use std::collections::BTreeMap;
use std::iter::once;
use std::ops::Range;

use anyhow::Result;
use bulwark_common::text::count;
use bulwark_core::stats::{ALPHA, fisher, holm, mcnemar};
use bulwark_red::more_trials_needed;
use bulwark_runner::{
    LoadedFault, LoadedStack, SeedSchedule, TrialFailure, TrialSet, TrialSpec, TrialSummary, format_p_value,
};
use itertools::Itertools;

use super::healthy::HealthCheck;
use super::judgement::{Judge, JudgeRequest, Judgement};
use crate::limits::{MAX_NATIVE_SIGNIFICANCE_TRIALS, MAX_SIGNIFICANCE_TRIALS};

/// Trials run in growing batches, so a poor proposal stops early, at the same point for any number of jobs.
const FIRST_BATCH: u64 = 8;
const BATCH_GROWTH: u64 = 4;

/// The proposal's trials under one fault, or under none.
struct TrialGroup<'a> {
    fault: Option<&'a LoadedFault>,
    trials: Vec<TrialSummary>,
}

impl TrialGroup<'_> {
    fn struck(&self) -> u64 {
        self.trials.iter().filter(|trial| trial.fired).count() as u64
    }

    fn failures(&self) -> impl Iterator<Item = &TrialFailure> {
        self.trials.iter().filter_map(|trial| trial.failure.as_deref())
    }

    fn name(&self) -> String {
        self.fault.map_or("clean trials".into(), |fault| format!("trials under `{}`", fault.name()))
    }
}

/// A paired test of one property.
struct PairedTest {
    /// Whether a trial has the property.
    has_property: fn(&TrialSummary) -> bool,
    /// Whether a trial is included in the test. A pair is included if both of its trials are.
    is_included: fn(&TrialSummary) -> bool,
}

/// How many pairs of the named group got worse and better, with the p-value of the loss.
struct Loss {
    name: String,
    worse: u64,
    better: u64,
    p: f64,
}

const PASSES: PairedTest =
    PairedTest { has_property: TrialSummary::passed, is_included: |trial| trial.gap.is_none() };
const SERVES: PairedTest =
    PairedTest { has_property: TrialSummary::served, is_included: TrialSummary::passed };
/// Compares goals only where no rule broke, so that mended rules cannot hide work that a fix drops.
const MEETS_GOAL: PairedTest =
    PairedTest { has_property: |trial| trial.goal_met, is_included: |trial| trial.rules_held };

pub struct ProposalEvaluation<'a> {
    judge: &'a Judge<'a>,
    request: JudgeRequest<'a>,
    proposed: &'a LoadedStack,
    seed: u64,
    /// Cached trials of the current and original stacks, keyed by (is it the current stack, seed).
    cache: BTreeMap<(bool, u64), TrialSummary>,
    judgement: Judgement,
}

impl<'a> ProposalEvaluation<'a> {
    pub fn new(judge: &'a Judge, request: JudgeRequest<'a>, proposed: &'a LoadedStack, seed: u64) -> Self {
        Self { judge, request, proposed, seed, cache: BTreeMap::new(), judgement: Judgement::default() }
    }

    /// Runs every check. Returns whether the proposal passes, and the reasons and measurements.
    pub fn evaluate(mut self) -> Result<(bool, Judgement)> {
        let Some((own, shown)) = self.check_fault_is_fixed()? else { return Ok((false, self.judgement)) };
        let tested = self.request.fault.name();
        let others = self.judge.runner.faults.iter().filter(|fault| fault.name() != tested);
        let mut groups = Vec::new();
        for fault in once(None).chain(others.map(Some)) {
            let seeds = self.seeds(fault, 0..self.judge.criteria.compared_trials());
            groups.push(TrialGroup { fault, trials: self.run(self.proposed, fault, &seeds)? });
        }
        self.check_no_fix_failed(&groups);
        self.check_no_gap(&groups[0]);
        self.check_nothing_worse(&groups)?;
        self.check_overhead(&groups[0])?;
        groups.push(own);
        self.check_goal_still_met(&groups)?;
        if self.judgement.reasons.is_empty() {
            self.check_healthy_traffic()?;
        }
        let holds = self.judgement.reasons.is_empty();
        if holds {
            let rest = "No other fault gets worse, the goal is still met, and healthy traffic is unharmed.";
            self.judgement.reasons = vec![shown, rest.into()];
        }
        Ok((holds, self.judgement))
    }

    fn reject(&mut self, reason: String) {
        self.judgement.reasons.push(reason);
    }

    /// Returns the schedule of seeds for an attempt, which forces the fault to strike.
    fn schedule(&self, fault: Option<&LoadedFault>) -> SeedSchedule {
        let aims = fault.and_then(|fault| self.judge.profile.aims.get(fault.name()));
        SeedSchedule::forced(TrialSet::new(self.seed, 0), aims)
    }

    fn seeds(&self, fault: Option<&LoadedFault>, numbers: Range<u64>) -> Vec<u64> {
        self.schedule(fault).seeds(fault.map(LoadedFault::name), numbers)
    }

    fn run(
        &mut self,
        stack: &LoadedStack,
        fault: Option<&LoadedFault>,
        seeds: &[u64],
    ) -> Result<Vec<TrialSummary>> {
        self.judgement.trials += seeds.len() as u64;
        let purpose = format!("judge {}", self.request.proposal.name);
        self.judge.runner.run_batch(&purpose, TrialSpec { stack, fault }, self.judge.profile, seeds)
    }

    /// Returns another stack's trials on the seeds of `ours`, and runs only those that are not cached.
    fn paired_trials(
        &mut self,
        stack: &LoadedStack,
        fault: Option<&LoadedFault>,
        ours: &[&TrialSummary],
    ) -> Result<Vec<TrialSummary>> {
        let is_current = std::ptr::eq(stack, self.request.current);
        let seeds = ours.iter().map(|trial| trial.seed);
        let unknown = seeds.filter(|seed| !self.cache.contains_key(&(is_current, *seed))).collect_vec();
        for trial in self.run(stack, fault, &unknown)? {
            self.cache.insert((is_current, trial.seed), trial);
        }
        Ok(ours.iter().map(|trial| self.cache[&(is_current, trial.seed)].clone()).collect())
    }

    /// Runs trials until `wanted` are struck or a limit is reached. Returns whether all served the user.
    fn run_until_struck(&mut self, own: &mut TrialGroup, wanted: u64) -> Result<bool> {
        let least = wanted.max(self.schedule(own.fault).initial_aimed_trials());
        loop {
            let done = own.trials.len() as u64;
            let more = match done < least {
                true => (done * BATCH_GROWTH).max(FIRST_BATCH).min(least) - done,
                false => more_trials_needed(&self.judge.runner.target, wanted, own.struck(), done),
            };
            if more == 0 {
                return Ok(true);
            }
            let seeds = self.seeds(own.fault, done..done + more);
            own.trials.extend(self.run(self.proposed, own.fault, &seeds)?);
            if !own.trials.iter().all(TrialSummary::served) {
                return Ok(false);
            }
        }
    }

    /// Checks that all trials under the fault serve the user, and significantly more than without the fix.
    fn check_fault_is_fixed(&mut self) -> Result<Option<(TrialGroup<'a>, String)>> {
        let fault = Some(self.request.fault);
        let Judge { runner, criteria, .. } = self.judge;
        let (least, mut compared) = (criteria.attempt_trials(), criteria.compared_trials());
        let cap =
            runner.target.by_trial_cost(MAX_SIGNIFICANCE_TRIALS, MAX_NATIVE_SIGNIFICANCE_TRIALS).max(least);
        let mut own = TrialGroup { fault, trials: Vec::new() };
        loop {
            if !self.run_until_struck(&mut own, least.max(compared))? {
                self.record_remaining_failures(&own);
                return Ok(None);
            }
            let (wanted, struck) = (own.trials.len() as u64, own.struck());
            let first: Vec<_> = own.trials.iter().take(compared as usize).collect();
            let without = self.paired_trials(self.request.current, fault, &first)?;
            self.judgement.fixed_seeds =
                without.iter().filter(|trial| trial.unserved()).map(|trial| trial.seed).collect();
            let failed = self.judgement.fixed_seeds.len() as u64;
            // A gap counts as a pass here, which can only make the test harder.
            let p = fisher(0, failed, compared);
            let passed = without.iter().filter(|trial| trial.served()).count() as u64;
            let shown = format!(
                "All {wanted} {}{} serve the user, against {passed} of {} without it (Fisher, {})",
                own.name(),
                if struck == wanted { String::new() } else { format!(", which struck {struck},") },
                if compared == wanted { "them".into() } else { format!("the first {compared}") },
                format_p_value(p)
            );
            if p < ALPHA {
                own.trials.truncate(compared as usize);
                return Ok(Some((own, format!("{shown}."))));
            }
            if let Some(gap) = without.iter().find_map(|trial| trial.gap.as_ref()).filter(|_| failed == 0) {
                self.reject(format!("{shown}: the others met a gap in the backend. {gap}."));
                return Ok(None);
            }
            if compared == cap {
                self.reject(format!("{shown}: no significant improvement, at the cap on trials."));
                return Ok(None);
            }
            compared = cap.min(compared * 2);
        }
    }

    fn record_remaining_failures(&mut self, own: &TrialGroup) {
        let failures = own.failures().collect_vec();
        if failures.is_empty() {
            return self.check_no_gap(own);
        }
        let (first, verb) = (failures[0], if failures.len() == 1 { "fails" } else { "fail" });
        let cause = first.cause.as_ref().map_or(String::new(), |cause| format!(" ({cause})"));
        let (failed, ran, rule) = (failures.len(), own.trials.len(), &first.rules[0]);
        self.reject(format!("{failed} of {ran} {} still {verb}: \"{rule}\"{cause}", own.name()));
        let proposed = |name: &String| self.request.proposal.fixes.iter().any(|fix| fix.label() == name);
        self.judgement.fell_short = failures.iter().all(|failure| !failure.fix_failed)
            && failures.iter().any(|failure| failure.fixes_that_acted.iter().any(proposed));
        self.judgement.weak_links = failures.iter().flat_map(|failure| failure.weak_links.clone()).collect();
    }

    fn check_no_gap(&mut self, group: &TrialGroup) {
        if let Some(gap) = group.trials.iter().find_map(|trial| trial.gap.as_ref()) {
            self.reject(format!(
                "It cannot be judged, since {} meet a gap in the backend: {gap}.",
                group.name()
            ));
        }
    }

    /// Rejects the proposal if a fix itself failed in any trial, however rarely.
    fn check_no_fix_failed(&mut self, groups: &[TrialGroup]) {
        for group in groups {
            if let Some(failure) = group.failures().find(|failure| failure.fix_failed) {
                let cause = failure.cause.as_deref().unwrap_or("a fix failed");
                return self.reject(format!("On {}, {cause}.", group.name()));
            }
        }
    }

    fn check_nothing_worse(&mut self, groups: &[TrialGroup]) -> Result<()> {
        let current = self.request.current;
        for (test, what) in [(PASSES, "fail that passed"), (SERVES, "give up that did not")] {
            for Loss { name, worse, better, p } in self.significant_losses(groups, current, &test)? {
                let counts = format!("{worse} now {what}, and {better} the reverse");
                self.reject(format!("It makes {name} worse: {counts} (McNemar, {}).", format_p_value(p)));
            }
        }
        for group in groups {
            let failed = group.trials.iter().filter(|trial| trial.unserved()).collect_vec();
            let without = self.paired_trials(current, group.fault, &failed)?;
            let both = failed.into_iter().zip(without).filter(|(_, without)| without.unserved());
            let both = both.map(|(ours, _)| ours.clone()).collect_vec();
            if let Some(fault) = group.fault.filter(|_| !both.is_empty()) {
                self.judgement.still_failing.insert(fault.name().into(), both);
            }
        }
        Ok(())
    }

    fn check_goal_still_met(&mut self, groups: &[TrialGroup]) -> Result<()> {
        let original = &self.judge.runner.original_stack;
        for Loss { name, worse, p, .. } in self.significant_losses(groups, original, &MEETS_GOAL)? {
            let (lost, p) = (count(worse, "trial"), format_p_value(p));
            self.reject(format!("It misses the goal on {name}: {lost} met it on the original target and now do not (McNemar, {p})."));
        }
        Ok(())
    }

    fn check_healthy_traffic(&mut self) -> Result<()> {
        let runner = self.judge.runner;
        let (harm, trials) = HealthCheck::run(runner, self.proposed, &runner.original_stack, self.seed)?;
        self.judgement.trials += trials;
        self.judgement.reasons.extend(harm);
        Ok(())
    }

    fn check_overhead(&mut self, clean: &TrialGroup) -> Result<()> {
        let (runner, limits) = (self.judge.runner, self.judge.criteria.overhead);
        let original =
            self.paired_trials(&runner.original_stack, None, &clean.trials.iter().collect_vec())?;
        let pairs = original.iter().zip(&clean.trials).collect_vec();
        let (overhead, excesses) = limits.measure(&pairs, runner.target.has_virtual_time());
        self.judgement.overhead = Some(overhead);
        let list = if limits.reject { &mut self.judgement.reasons } else { &mut self.judgement.flags };
        list.extend(excesses);
        Ok(())
    }

    /// Finds the groups where the proposal is significantly worse than `other`, by McNemar's test and Holm.
    fn significant_losses(
        &mut self,
        groups: &[TrialGroup],
        other: &LoadedStack,
        test: &PairedTest,
    ) -> Result<Vec<Loss>> {
        let PairedTest { has_property, is_included } = *test;
        let mut losses = Vec::new();
        for group in groups {
            let included = group.trials.iter().filter(|trial| is_included(trial));
            let (good, bad): (Vec<_>, Vec<_>) = included.partition(|trial| has_property(trial));
            let mut flipped = |ours: &[&TrialSummary], were_good: bool| -> Result<u64> {
                let theirs = self.paired_trials(other, group.fault, ours)?;
                let is_flipped =
                    |trial: &&TrialSummary| is_included(trial) && has_property(trial) == were_good;
                Ok(theirs.iter().filter(is_flipped).count() as u64)
            };
            let worse = flipped(&bad, true)?;
            // Pairs that got better can only raise the p-value, so they are run only if that could matter.
            let better = if mcnemar(worse, 0) < ALPHA { flipped(&good, false)? } else { 0 };
            losses.push(Loss { name: group.name(), worse, better, p: mcnemar(worse, better) });
        }
        let corrected = holm(&losses.iter().map(|loss| loss.p).collect_vec());
        let losses = losses.into_iter().zip(corrected).map(|(loss, p)| Loss { p, ..loss });
        Ok(losses.filter(|loss| loss.p < ALPHA).collect())
    }
}
