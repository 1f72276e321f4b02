//! Runs the trials and statistical tests for one proposal. Compared trials always share their seeds.

use std::collections::BTreeMap;

use anyhow::Result;
use bulwark_common::limits::{MAX_NATIVE_SIGNIFICANCE_TRIALS, MAX_SIGNIFICANCE_TRIALS};
use bulwark_common::text::count;
use bulwark_core::stats::{ALPHA, fisher, holm, mcnemar};
use bulwark_red::top_up;
use bulwark_runner::arena::{Bout, Build};
use bulwark_runner::attack::Attack;
use bulwark_runner::schedule::{Schedule, Trials};
use bulwark_runner::summary::Summary;

use super::healthy::HealthCheck;
use super::{Judge, Motion, Ruling};

/// Trials run in growing batches, so a poor proposal stops early, at the same point for any number of jobs.
const FIRST_BATCH: u64 = 8;
const BATCH_GROWTH: u64 = 4;

/// The proposal's trials under one fault, or under none.
struct Group<'a> {
    attack: Option<&'a Attack>,
    trials: Vec<Summary>,
}

impl Group<'_> {
    fn struck(&self) -> u64 {
        self.trials.iter().filter(|trial| trial.fired).count() as u64
    }

    fn name(&self) -> String {
        self.attack.map_or("clean trials".into(), |attack| format!("trials under `{}`", attack.fault.name))
    }
}

/// A paired test of one property.
struct Comparison {
    /// Whether a trial has the property.
    good: fn(&Summary) -> bool,
    /// Whether a trial is included in the test. A pair is included if both of its trials are.
    counts: fn(&Summary) -> bool,
}

const PASSES: Comparison = Comparison { good: Summary::passed, counts: |trial| trial.gap.is_none() };
const SERVES: Comparison = Comparison { good: Summary::served, counts: Summary::passed };
/// Compares goals only where no rule broke, so that mended rules cannot hide work that a fix drops.
const MEETS_GOAL: Comparison = Comparison { good: |trial| trial.goal_met, counts: |trial| trial.rules_held };

pub struct Hearing<'a> {
    judge: &'a Judge<'a>,
    motion: Motion<'a>,
    proposed: &'a Build,
    seed: u64,
    /// Cached trials of the current and original stacks, keyed by (is it the current stack, seed).
    others: BTreeMap<(bool, u64), Summary>,
    ruling: Ruling,
}

impl<'a> Hearing<'a> {
    pub fn new(judge: &'a Judge<'a>, motion: Motion<'a>, proposed: &'a Build, seed: u64) -> Self {
        Self { judge, motion, proposed, seed, others: BTreeMap::new(), ruling: Ruling::default() }
    }

    /// Runs every check. Returns whether the proposal passes, and the reasons and measurements.
    pub fn hold(mut self) -> Result<(bool, Ruling)> {
        let Some((own, shown)) = self.mends_its_fault()? else { return Ok((false, self.ruling)) };
        let others = self
            .judge
            .arena
            .attacks
            .iter()
            .filter(|attack| attack.fault.name != self.motion.attack.fault.name);
        let mut groups = Vec::new();
        for attack in std::iter::once(None).chain(others.map(Some)) {
            groups.push(Group {
                attack,
                trials: self.run(
                    self.proposed,
                    attack,
                    &self.seeds(attack, 0..self.judge.standard.compared_trials()),
                )?,
            });
        }
        self.no_fix_failed(&groups);
        self.no_gap_opens(&groups[0]);
        self.nothing_gets_worse(&groups)?;
        self.overhead_is_within_limits(&groups[0])?;
        groups.push(own);
        self.goal_is_still_met(&groups)?;
        if self.ruling.reasons.is_empty() {
            self.healthy_traffic_is_unharmed()?;
        }
        let holds = self.ruling.reasons.is_empty();
        if holds {
            self.ruling.reasons = vec![
                shown,
                "No other fault gets worse, the goal is still met, and healthy traffic is unharmed.".into(),
            ];
        }
        Ok((holds, self.ruling))
    }

    /// Returns the schedule of seeds for an attempt, which forces the fault to strike.
    fn schedule(&self, attack: Option<&Attack>) -> Schedule {
        let aims = attack.and_then(|attack| self.judge.profile.aims.get(&attack.fault.name));
        Schedule::forced(Trials::new(self.seed, 0), aims)
    }

    fn seeds(&self, attack: Option<&Attack>, numbers: std::ops::Range<u64>) -> Vec<u64> {
        self.schedule(attack).seeds(attack.map(|attack| attack.fault.name.as_str()), numbers)
    }

    fn run(&mut self, build: &Build, attack: Option<&Attack>, seeds: &[u64]) -> Result<Vec<Summary>> {
        self.ruling.trials += seeds.len() as u64;
        self.judge.arena.summaries(
            &format!("judge {}", self.motion.proposal.name),
            Bout { build, attack },
            self.judge.profile,
            seeds,
        )
    }

    /// Returns another stack's trials on the seeds of `ours`, and runs only those that are not cached.
    fn counterparts(
        &mut self,
        build: &Build,
        attack: Option<&Attack>,
        ours: &[&Summary],
    ) -> Result<Vec<Summary>> {
        let is_current = std::ptr::eq(build, self.motion.current);
        let unknown: Vec<u64> = ours
            .iter()
            .map(|trial| trial.seed)
            .filter(|seed| !self.others.contains_key(&(is_current, *seed)))
            .collect();
        for trial in self.run(build, attack, &unknown)? {
            self.others.insert((is_current, trial.seed), trial);
        }
        Ok(ours.iter().map(|trial| self.others[&(is_current, trial.seed)].clone()).collect())
    }

    /// Runs trials until `wanted` are struck or a limit is reached. Returns whether all served the user.
    fn run_until_struck(&mut self, own: &mut Group, wanted: u64) -> Result<bool> {
        let least = wanted.max(self.schedule(own.attack).opening());
        loop {
            let done = own.trials.len() as u64;
            let more = match done < least {
                true => (done * BATCH_GROWTH).max(FIRST_BATCH).min(least) - done,
                false => top_up(&self.judge.arena.target, wanted, own.struck(), done),
            };
            if more == 0 {
                return Ok(true);
            }
            own.trials.extend(self.run(
                self.proposed,
                own.attack,
                &self.seeds(own.attack, done..done + more),
            )?);
            if !own.trials.iter().all(Summary::served) {
                return Ok(false);
            }
        }
    }

    /// Checks that all trials under the fault serve the user, and significantly more than without the fix.
    fn mends_its_fault(&mut self) -> Result<Option<(Group<'a>, String)>> {
        let attack = Some(self.motion.attack);
        let (least, mut compared) =
            (self.judge.standard.attempt_trials(), self.judge.standard.compared_trials());
        let cap = least.max(
            self.judge.arena.target.by_trial_cost(MAX_SIGNIFICANCE_TRIALS, MAX_NATIVE_SIGNIFICANCE_TRIALS),
        );
        let mut own = Group { attack, trials: Vec::new() };
        loop {
            if !self.run_until_struck(&mut own, least.max(compared))? {
                self.still_fails(&own);
                return Ok(None);
            }
            let (wanted, struck) = (own.trials.len() as u64, own.struck());
            let first: Vec<_> = own.trials.iter().take(compared as usize).collect();
            let without = self.counterparts(self.motion.current, attack, &first)?;
            self.ruling.witnesses =
                without.iter().filter(|trial| trial.unserved()).map(|trial| trial.seed).collect();
            let failed = self.ruling.witnesses.len() as u64;
            // A gap counts as a pass here, which can only make the test harder.
            let p = fisher(0, failed, compared);
            let passed = without.iter().filter(|trial| trial.served()).count() as u64;
            let shown = format!(
                "All {wanted} {}{} serve the user, against {passed} of {} without it (Fisher, {})",
                own.name(),
                if struck == wanted { String::new() } else { format!(", which struck {struck},") },
                if compared == wanted { "them".into() } else { format!("the first {compared}") },
                p_value(p)
            );
            if p < ALPHA {
                own.trials.truncate(compared as usize);
                return Ok(Some((own, format!("{shown}."))));
            }
            if let Some(gap) = without.iter().find_map(|trial| trial.gap.as_ref()).filter(|_| failed == 0) {
                self.ruling.reasons.push(format!("{shown}: the others met a gap in the backend. {gap}."));
                return Ok(None);
            }
            if compared == cap {
                self.ruling
                    .reasons
                    .push(format!("{shown}: no significant improvement, at the cap on trials."));
                return Ok(None);
            }
            compared = cap.min(compared * 2);
        }
    }

    fn still_fails(&mut self, own: &Group) {
        let failures: Vec<_> = own.trials.iter().filter_map(|trial| trial.failure.as_deref()).collect();
        if failures.is_empty() {
            return self.no_gap_opens(own);
        }
        let (first, verb) = (failures[0], if failures.len() == 1 { "fails" } else { "fail" });
        let cause = first.cause.as_ref().map_or(String::new(), |cause| format!(" ({cause})"));
        let reason = format!(
            "{} of {} {} still {verb}: \"{}\"{cause}",
            failures.len(),
            own.trials.len(),
            own.name(),
            first.rules[0]
        );
        self.ruling.reasons.push(reason);
        let proposed = |name: &String| self.motion.proposal.fixes.iter().any(|fix| fix.label() == name);
        self.ruling.fell_short = failures.iter().all(|failure| !failure.fix_failed)
            && failures.iter().any(|failure| failure.fixes_that_acted.iter().any(proposed));
        self.ruling.weak_links = failures.iter().flat_map(|failure| failure.weak_links.clone()).collect();
    }

    fn no_gap_opens(&mut self, group: &Group) {
        let gap = group.trials.iter().find_map(|trial| trial.gap.as_ref());
        self.ruling.reasons.extend(gap.map(|gap| {
            format!("It cannot be judged, since {} meet a gap in the backend: {gap}.", group.name())
        }));
    }

    /// Rejects the proposal if a fix itself failed in any trial, however rarely.
    fn no_fix_failed(&mut self, groups: &[Group]) {
        let failures = groups.iter().flat_map(|group| {
            group.trials.iter().filter_map(move |trial| Some((group, trial.failure.as_deref()?)))
        });
        if let Some((group, failure)) = failures.into_iter().find(|(_, failure)| failure.fix_failed) {
            self.ruling.reasons.push(format!(
                "On {}, {}.",
                group.name(),
                failure.cause.as_deref().unwrap_or("a fix failed")
            ));
        }
    }

    fn nothing_gets_worse(&mut self, groups: &[Group]) -> Result<()> {
        for (group, worse, better, p) in self.significant_losses(groups, self.motion.current, &PASSES)? {
            let (name, p) = (group.name(), p_value(p));
            self.ruling.reasons.push(format!("It makes {name} worse: {worse} now fail that passed, and {better} the reverse (McNemar, {p})."));
        }
        for (group, worse, better, p) in self.significant_losses(groups, self.motion.current, &SERVES)? {
            let (name, p) = (group.name(), p_value(p));
            self.ruling.reasons.push(format!("It makes {name} worse: {worse} now give up that did not, and {better} the reverse (McNemar, {p})."));
        }
        for group in groups {
            let failed: Vec<_> = group.trials.iter().filter(|trial| trial.unserved()).collect();
            let without = self.counterparts(self.motion.current, group.attack, &failed)?;
            let both: Vec<_> = failed
                .into_iter()
                .zip(without)
                .filter(|(_, without)| without.unserved())
                .map(|(ours, _)| ours.clone())
                .collect();
            self.ruling.still_failing.extend(
                group.attack.filter(|_| !both.is_empty()).map(|attack| (attack.fault.name.clone(), both)),
            );
        }
        Ok(())
    }

    fn goal_is_still_met(&mut self, groups: &[Group]) -> Result<()> {
        for (group, worse, _, p) in
            self.significant_losses(groups, &self.judge.arena.original, &MEETS_GOAL)?
        {
            let (name, lost, p) = (group.name(), count(worse, "trial"), p_value(p));
            self.ruling.reasons.push(format!("It misses the goal on {name}: {lost} met it on the original target and now do not (McNemar, {p})."));
        }
        Ok(())
    }

    fn healthy_traffic_is_unharmed(&mut self) -> Result<()> {
        let arena = self.judge.arena;
        let (harm, trials) = HealthCheck::run(arena, self.proposed, &arena.original, self.seed)?;
        self.ruling.trials += trials;
        self.ruling.reasons.extend(harm);
        Ok(())
    }

    fn overhead_is_within_limits(&mut self, clean: &Group) -> Result<()> {
        let original =
            self.counterparts(&self.judge.arena.original, None, &clean.trials.iter().collect::<Vec<_>>())?;
        let limits = self.judge.standard.overhead;
        let (overhead, excesses) = limits.apply(
            &original.iter().zip(&clean.trials).collect::<Vec<_>>(),
            self.judge.arena.target.has_virtual_time(),
        );
        self.ruling.overhead = Some(overhead);
        if limits.reject { &mut self.ruling.reasons } else { &mut self.ruling.flags }.extend(excesses);
        Ok(())
    }

    /// Finds the groups where the proposal is significantly worse than `other`, by McNemar's test with
    /// Holm's correction. Each row has the group, the counts of worse and better pairs, and the p-value.
    fn significant_losses<'g>(
        &mut self,
        groups: &'g [Group],
        other: &Build,
        test: &Comparison,
    ) -> Result<Vec<(&'g Group<'g>, u64, u64, f64)>> {
        let mut tallies = Vec::new();
        for group in groups {
            let (good, bad): (Vec<_>, Vec<_>) = group
                .trials
                .iter()
                .filter(|trial| (test.counts)(trial))
                .partition(|trial| (test.good)(trial));
            let mut flipped = |ours: &[&Summary], were_good: bool| {
                let theirs = self.counterparts(other, group.attack, ours)?;
                anyhow::Ok(
                    theirs
                        .iter()
                        .filter(|trial| (test.counts)(trial) && (test.good)(trial) == were_good)
                        .count() as u64,
                )
            };
            let worse = flipped(&bad, true)?;
            // Pairs that got better can only raise the p-value, so they are run only if that could matter.
            let better = if mcnemar(worse, 0) < ALPHA { flipped(&good, false)? } else { 0 };
            tallies.push((worse, better));
        }
        let adjusted =
            holm(&tallies.iter().map(|(worse, better)| mcnemar(*worse, *better)).collect::<Vec<_>>());
        let rows = groups
            .iter()
            .zip(tallies)
            .zip(adjusted)
            .map(|((group, (worse, better)), p)| (group, worse, better, p));
        Ok(rows.filter(|(.., p)| *p < ALPHA).collect())
    }
}

fn p_value(p: f64) -> String {
    if p < 0.001 { "p < 0.001".into() } else { format!("p = {p:.3}") }
}
