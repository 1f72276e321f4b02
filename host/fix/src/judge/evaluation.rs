//! The conditions that one proposal must meet, in the order in which they are checked.

use std::iter::once;

use anyhow::Result;
use bulwark_core::stats::{ALPHA, fisher};
use bulwark_red::more_trials_needed;
use bulwark_runner::{LoadedFault, LoadedStack, TrialSummary, format_p_value};
use itertools::Itertools;

use super::comparison::{Comparison, FIRST_BATCH, TrialGroup, got_worse};
use super::healthy::HealthCheck;
use super::judgement::{Judge, JudgeRequest, Judgement, KnownHarm};
use super::overhead::Overhead;
use crate::limits::{MAX_NATIVE_SIGNIFICANCE_TRIALS, MAX_SIGNIFICANCE_TRIALS};

/// Trials run in growing batches, so a poor proposal stops early, at the same point for any number of jobs.
const BATCH_GROWTH: u64 = 4;

pub struct ProposalEvaluation<'a> {
    judge: &'a Judge<'a>,
    request: JudgeRequest<'a>,
    comparison: Comparison<'a>,
    judgement: Judgement,
}

impl<'a> ProposalEvaluation<'a> {
    pub fn new(judge: &'a Judge, request: JudgeRequest<'a>, proposed: &'a LoadedStack, seed: u64) -> Self {
        let comparison = Comparison::new(judge, &request.proposal.name, request.current, proposed, seed);
        Self { judge, request, comparison, judgement: Judgement::default() }
    }

    /// Runs every check. Returns whether the proposal passes, and the reasons and measurements.
    pub fn evaluate(mut self) -> Result<(bool, Judgement)> {
        let mut holds = false;
        if let Some((own, shown)) = self.check_fault_is_fixed()? {
            self.check_no_harm(own)?;
            holds = self.judgement.reasons.is_empty();
            if holds {
                let rest =
                    "No other fault gets worse, the goal is still met, and healthy traffic is unharmed.";
                self.judgement.reasons = vec![shown, rest.into()];
            }
        }
        self.judgement.trials += self.comparison.trials_run;
        Ok((holds, self.judgement))
    }

    fn reject(&mut self, reason: String) {
        self.judgement.reasons.push(reason);
    }

    /// Runs trials until `wanted` are struck or a limit is reached. Returns whether all served the user.
    fn run_until_struck(&mut self, own: &mut TrialGroup, wanted: u64) -> Result<bool> {
        let least = wanted.max(self.comparison.schedule(own.fault).initial_aimed_trials());
        loop {
            let done = own.count();
            let more = match done < least {
                true => (done * BATCH_GROWTH).max(FIRST_BATCH).min(least) - done,
                false => more_trials_needed(&self.judge.runner.target, wanted, own.struck(), done),
            };
            if more == 0 {
                return Ok(true);
            }
            self.comparison.extend(own, done + more)?;
            if !own.trials.iter().all(TrialSummary::served) {
                return Ok(false);
            }
        }
    }

    /// Checks that all trials under the fault serve the user, and significantly more than without the fix.
    ///
    /// With no failure on one side, five on the other are significant at every size that is tried here.
    /// So to stop at the first size that has five is the same test as to run the largest.
    fn check_fault_is_fixed(&mut self) -> Result<Option<(TrialGroup<'a>, String)>> {
        let fault = Some(self.request.fault);
        let Judge { runner, criteria, .. } = self.judge;
        let (least, mut compared) = (criteria.attempt_trials(), criteria.screened_trials());
        let cap =
            runner.target.by_trial_cost(MAX_SIGNIFICANCE_TRIALS, MAX_NATIVE_SIGNIFICANCE_TRIALS).max(least);
        let mut own = TrialGroup::new(fault);
        loop {
            if !self.run_until_struck(&mut own, least.max(compared))? {
                self.record_remaining_failures(&own);
                return Ok(None);
            }
            let (wanted, struck) = (own.count(), own.struck());
            let first: Vec<_> = own.trials.iter().take(compared as usize).collect();
            let without = self.comparison.paired_trials(self.request.current, fault, &first)?;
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
            let gap = without.iter().find_map(|trial| trial.gap.as_ref());
            if let Some(gap) = gap.filter(|_| failed == 0 && compared >= criteria.compared_trials()) {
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

    /// Checks that the proposal harms neither clean trials, nor those of another fault, nor healthy traffic.
    fn check_no_harm(&mut self, mut own: TrialGroup<'a>) -> Result<()> {
        let tested = self.request.fault.name();
        let others = self.judge.runner.faults.iter().filter(|fault| fault.name() != tested);
        let mut groups = Vec::new();
        for fault in once(None).chain(others.map(Some)) {
            let mut group = self.comparison.screen(fault)?;
            self.extend_if_harmed(&mut group)?;
            groups.push(group);
        }
        let (overhead, excesses) = self.measure_overhead(&mut groups[0])?;
        self.judgement.reasons.extend(groups.iter().find_map(TrialGroup::fix_failure));
        self.check_no_gap(&groups[0]);
        self.judgement.reasons.extend(self.comparison.new_failures(&groups)?);
        self.record_still_failing(&groups)?;
        self.judgement.overhead = Some(overhead);
        match self.judge.criteria.overhead.reject {
            true => self.judgement.reasons.extend(excesses),
            false => self.judgement.flags.extend(excesses),
        }
        self.extend_if_harmed(&mut own)?;
        groups.push(own);
        self.judgement.reasons.extend(self.comparison.missed_goals(&groups)?);
        if self.judgement.reasons.is_empty() {
            self.check_healthy_traffic()?;
        }
        Ok(())
    }

    /// Gives the group enough trials for a test, if one of its own got worse or one that a withdrawn fix harmed.
    fn extend_if_harmed(&mut self, group: &mut TrialGroup) -> Result<()> {
        let Comparison { current, proposed, .. } = self.comparison;
        for known in self.request.known_harms {
            if let KnownHarm::Rare { fault, seeds, trials } = known
                && fault.map(LoadedFault::name) == group.fault.map(LoadedFault::name)
            {
                let without = self.judge.look_again(current, *fault, seeds)?;
                let with = self.judge.look_again(proposed, *fault, seeds)?;
                if without.iter().zip(&with).any(|(without, with)| got_worse(without, with)) {
                    self.comparison.extend(group, *trials)?;
                }
            }
        }
        self.comparison.extend_if_worse(group)
    }

    fn check_no_gap(&mut self, group: &TrialGroup) {
        if let Some(gap) = group.trials.iter().find_map(|trial| trial.gap.as_ref()) {
            self.reject(format!(
                "It cannot be judged, since {} meet a gap in the backend: {gap}.",
                group.name()
            ));
        }
    }

    /// Records the trials that serve the user neither with the proposal nor without it.
    fn record_still_failing(&mut self, groups: &[TrialGroup]) -> Result<()> {
        for group in groups {
            let failed = group.trials.iter().filter(|trial| trial.unserved()).collect_vec();
            let without = self.comparison.paired_trials(self.request.current, group.fault, &failed)?;
            let both = failed.into_iter().zip(without).filter(|(_, without)| without.unserved());
            let both = both.map(|(ours, _)| ours.clone()).collect_vec();
            if let Some(fault) = group.fault.filter(|_| !both.is_empty()) {
                self.judgement.still_failing.insert(fault.name().into(), both);
            }
        }
        Ok(())
    }

    fn check_healthy_traffic(&mut self) -> Result<()> {
        let (runner, Comparison { current, proposed, seed, .. }) = (self.judge.runner, &self.comparison);
        let harmed_before = self.request.known_harms.iter().filter_map(|known| match known {
            KnownHarm::Clean { seed } => Some(*seed),
            KnownHarm::Rare { .. } => None,
        });
        if let Some((_, harm)) =
            self.judge.harm_to_clean_trials(current, proposed, &harmed_before.collect_vec())?
        {
            self.reject(harm);
            return Ok(());
        }
        let (harm, trials) = HealthCheck::run(runner, proposed, &runner.original_stack, *seed)?;
        self.judgement.trials += trials;
        self.judgement.reasons.extend(harm);
        Ok(())
    }

    /// Measures the overhead, and describes each limit that it passes. Near a limit it takes the full number of pairs.
    fn measure_overhead(&mut self, clean: &mut TrialGroup) -> Result<(Overhead, Vec<String>)> {
        let Judge { runner, criteria, .. } = self.judge;
        loop {
            let ours = clean.trials.iter().collect_vec();
            let original = self.comparison.paired_trials(&runner.original_stack, None, &ours)?;
            let pairs = original.iter().zip(ours).collect_vec();
            let (overhead, excesses) = criteria.overhead.measure(&pairs, runner.target.has_virtual_time());
            if criteria.overhead.are_far_above(overhead) || clean.count() >= criteria.compared_trials() {
                return Ok((overhead, excesses));
            }
            self.comparison.extend(clean, criteria.compared_trials())?;
        }
    }
}
