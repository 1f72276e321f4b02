//! Red: runs clean trials and then trials under every fault, and makes a scorecard of them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use anyhow::Result;
use bulwark_common::InputError;
use bulwark_common::seed::Digest;
use bulwark_core::Target;
use bulwark_core::aim::Draw;
use bulwark_core::choice::Choices;
use bulwark_core::trace::Trace;
use bulwark_manifest::criteria::Criteria;
use bulwark_rules::coverage::{Coverage, Evidence};
use bulwark_rules::verdict::Verdict;
use bulwark_runner::arena::{Bout, Build};
use bulwark_runner::attack::Attack;
use bulwark_runner::clean_trial::check_clean_trial;
use bulwark_runner::diagnosis::Profile;
use bulwark_runner::event::Event;
use bulwark_runner::locate::Locator;
use bulwark_runner::schedule::{Aims, Schedule, Stage, Trials};
use bulwark_runner::scorecard::Scorecard;
use bulwark_runner::summary::Summary;
use bulwark_runner::tally::{AttackTally, FaultTally, Tally};
use bulwark_runner::{Arena, aims};

/// Trials are tallied this many at a time, so that their summaries need not all be held.
const CHUNK_TRIALS: u64 = 4_096;

/// How many clean trials the profile is learnt from. Every shard runs them, so that all diagnose alike.
const STUDIED_TRIALS: u64 = 512;

/// The most trials to run for each struck trial that is wanted.
const MOST_TRIALS_PER_STRIKE: u64 = 100;
const MOST_NATIVE_TRIALS_PER_STRIKE: u64 = 10;

pub struct Red<'a> {
    pub arena: &'a Arena,
    /// What the target's clean trials look like.
    pub profile: Profile,
    pub(crate) locator: Locator<'a>,
    coverage: Coverage<'a>,
    /// The sum of the hashes of the trials that the profile was learnt from.
    pub(crate) studied: Digest,
}

fn chunks(Range { start, end }: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    (start..end).step_by(CHUNK_TRIALS as usize).map(move |start| start..end.min(start + CHUNK_TRIALS))
}

/// Makes the scorecard of a whole attack, adding the rule coverage, which no single shard can judge.
pub(crate) fn conclude(tally: &AttackTally, evidence: &Evidence) -> Result<Scorecard, InputError> {
    Ok(Scorecard { rules: evidence.conclude()?, ..tally.scorecard() })
}

/// Estimates the trials still needed for `wanted` strikes, after `struck` in `run`. 0 if done or hopeless.
pub fn top_up(target: &Target, wanted: u64, struck: u64, run: u64) -> u64 {
    let most = target.by_trial_cost(MOST_TRIALS_PER_STRIKE, MOST_NATIVE_TRIALS_PER_STRIKE);
    match struck {
        0 => 0,
        _ => (wanted.saturating_sub(struck) * run).div_ceil(struck).min((most * wanted).saturating_sub(run)),
    }
}

impl<'a> Red<'a> {
    /// Attacks the unchanged target, with `trials` clean trials and as many under each fault.
    pub fn attack(arena: &'a Arena, seed: u64, trials: u64) -> Result<(Self, Scorecard)> {
        let (red, tally) = Self::attack_slice(arena, Trials::new(seed, trials), None)?;
        let scorecard = conclude(&tally, &red.evidence())?;
        arena.emit(Event::Attacked(&scorecard));
        Ok((red, scorecard))
    }

    /// Runs the attack, or one shard of it. `shard` maps a row's size to the numbers of the trials to run.
    pub(crate) fn attack_slice(
        arena: &'a Arena,
        trials: Trials,
        shard: Option<&dyn Fn(u64) -> Range<u64>>,
    ) -> Result<(Self, AttackTally)> {
        let slice = shard.unwrap_or(&|count| 0..count);
        arena.require_attacks()?;
        let target = &*arena.target;
        let mut red = Self {
            arena,
            profile: Profile::default(),
            locator: Locator::new(target),
            coverage: Coverage::new(target),
            studied: Digest::default(),
        };
        let mut baseline = red.learn_baseline(trials, slice(trials.count))?;
        // A shard's tally must be of its own slice and no more.
        if shard.is_none() {
            red.try_missed_tasks(&mut baseline, &arena.original, trials)?;
        }
        let tally = AttackTally::new(target, trials.seed, baseline);
        arena.emit(Event::Baseline(&tally.baseline_score()));
        red.profile.aims = red.aims(&arena.original, trials)?;
        let tally = red.with_faults(tally, &arena.original, |bout, name| {
            let schedule = Schedule::natural(trials, red.profile.aims.get(name));
            Ok((red.tally(Stage::Before, bout, &schedule, slice(schedule.trials.count))?, schedule))
        })?;
        Ok((red, tally))
    }

    fn aims(&self, build: &Build, trials: Trials) -> Result<BTreeMap<String, Aims>> {
        let attacks: Vec<&Attack> = self.arena.attacks.iter().collect();
        aims::find(self.arena, build, &attacks, &self.profile, (trials.seed, trials.count))
    }

    pub(crate) fn evidence(&self) -> Evidence {
        self.coverage.evidence(!self.arena.is_narrowed())
    }

    /// Repeats the attack on another stack.
    pub fn attack_again(&self, build: &Build, trials: Trials) -> Result<Scorecard> {
        let whole = self.clean_tally(Stage::After, build, trials)?;
        let whole = self.with_faults(whole, build, |bout, name| {
            let schedule = Schedule::natural(trials, self.profile.aims.get(name));
            Ok((self.tally(Stage::After, bout, &schedule, 0..schedule.trials.count)?, schedule))
        })?;
        Ok(whole.scorecard())
    }

    /// Attacks until each fault has struck `trials.count` trials, or as many as it can.
    /// Also returns the faults that fired but fell short, each with the count that it reached.
    pub fn attack_until_struck(
        &self,
        build: &Build,
        trials: Trials,
    ) -> Result<(Scorecard, BTreeMap<String, u64>)> {
        let whole = self.clean_tally(Stage::Proof, build, trials)?;
        let (aims, mut short) = (self.aims(build, trials)?, BTreeMap::new());
        let whole = self.with_faults(whole, build, |bout, name| {
            let schedule = Schedule::forced(trials, aims.get(name));
            self.begin_row(Stage::Proof, bout, &schedule, schedule.trials.count);
            // The first trials target chosen calls and are not random, so the bound leaves them out.
            let opening = schedule.opening();
            let mut tally = self.run(bout, &schedule, 0..opening)?;
            let (fired_in_opening, mut more) = (tally.fired, trials.count);
            while more > 0 {
                tally.absorb(self.run(bout, &schedule, tally.trials..tally.trials + more)?);
                let (struck, run) = (tally.fired - fired_in_opening, tally.trials - opening);
                more = if tally.all_served() {
                    top_up(&self.arena.target, trials.count, struck, run)
                } else {
                    0
                };
                if more > 0 {
                    self.arena.emit(Event::Batch {
                        purpose: Stage::Proof.purpose(),
                        fault: Some(name),
                        trials: more,
                    });
                }
            }
            if tally.fired > 0 && tally.fired - fired_in_opening < trials.count && tally.all_served() {
                short.insert(name.into(), tally.fired - fired_in_opening);
            }
            Ok((tally, schedule))
        })?;
        Ok((whole.scorecard(), short))
    }

    fn clean_tally(&self, stage: Stage, build: &Build, trials: Trials) -> Result<AttackTally> {
        let bout = Bout { build, attack: None };
        let mut baseline = self.tally(stage, bout, &Schedule::natural(trials, None), 0..trials.count)?;
        self.try_missed_tasks(&mut baseline, build, trials)?;
        Ok(AttackTally::new(&self.arena.target, trials.seed, baseline))
    }

    /// Runs each task that the clean trials happened not to draw, and adds the first that fails to their tally.
    fn try_missed_tasks(&self, clean: &mut Tally, build: &Build, trials: Trials) -> Result<()> {
        let (target, tasks) = (&self.arena.target, self.arena.target.tasks.len());
        if tasks < 2 || !clean.all_served() {
            return Ok(());
        }
        let mut missed = aims::task_draws(tasks, trials.seed, trials.count);
        let schedule = Schedule::natural(trials, None);
        for seed in chunks(0..trials.count).flat_map(|numbers| schedule.seeds(None, numbers)) {
            missed.remove(&Choices::new(seed).task(tasks));
            if missed.is_empty() {
                return Ok(());
            }
        }
        let seeds: Vec<_> = missed.into_values().map(Draw::plain_seed).collect();
        let ran = self.arena.in_parallel(&seeds, |&seed| {
            let (trace, verdict) = self.arena.trial(Bout { build, attack: None }, seed)?;
            Ok(Summary::of(target, &Profile::default(), seed, &trace, &verdict))
        })?;
        if let Some(trial) = ran.into_iter().find(|trial| !trial.passed()) {
            clean.absorb(trial.into());
        }
        Ok(())
    }

    /// Adds a row for each fault to the tally. `row` runs its trials, given the fault's name.
    fn with_faults(
        &self,
        mut whole: AttackTally,
        build: &Build,
        mut row: impl FnMut(Bout, &str) -> Result<(Tally, Schedule)>,
    ) -> Result<AttackTally> {
        for attack in &self.arena.attacks {
            let fault = &attack.fault;
            let (mut tally, schedule) = row(Bout { build, attack: Some(attack) }, &fault.name)?;
            for listed in tally.failures.iter_mut().chain(&mut tally.given_up) {
                listed.parts = attack.picked(listed.seed);
            }
            whole.faults.push(FaultTally {
                name: fault.name.clone(),
                about: fault.about.clone(),
                implied: fault.implied,
                permanent: fault.parts.iter().any(|part| part.permanent),
                row_trials: schedule.trials.count.max(tally.trials),
                planned: schedule.endpoints(),
                tally,
            });
        }
        whole.judged_by =
            Criteria::of(&self.arena.target, self.arena.attacks.iter().map(|attack| &attack.fault));
        let weak: BTreeSet<_> = whole.tallies().flat_map(Tally::weak_endpoints).collect();
        let locate = |endpoint: &str| Some((endpoint.into(), self.locator.find(Some(endpoint))?));
        whole.locations = weak.into_iter().filter_map(locate).collect();
        Ok(whole)
    }

    /// Announces a batch of `count` trials, and a row too unless the batch is only a shard's slice.
    fn begin_row(&self, stage: Stage, bout: Bout, trials: &Schedule, count: u64) {
        let (fault, first) = (bout.fault_name(), self.arena.next_number());
        self.arena.emit(Event::Batch { purpose: stage.purpose(), fault, trials: count });
        if count == trials.trials.count {
            self.arena.emit(Event::Row { stage, fault, trials, first });
        }
    }

    fn tally(&self, stage: Stage, bout: Bout, schedule: &Schedule, numbers: Range<u64>) -> Result<Tally> {
        self.begin_row(stage, bout, schedule, numbers.end - numbers.start);
        self.run(bout, schedule, numbers)
    }

    fn run(&self, bout: Bout, trials: &Schedule, numbers: Range<u64>) -> Result<Tally> {
        let (target, mut tally) = (&self.arena.target, Tally::default());
        let summarise = |seed, trace: &Trace, verdict: &Verdict| {
            self.coverage.add(trace, verdict);
            Ok(Summary::of(target, &self.profile, seed, trace, verdict))
        };
        for numbers in chunks(numbers) {
            let summaries = self.arena.trials(bout, &trials.seeds(bout.fault_name(), numbers), summarise)?;
            summaries.into_iter().for_each(|trial| tally.absorb(trial.into()));
        }
        Ok(tally)
    }

    /// Learns the profile from the first clean trials, and tallies the clean trials with these numbers.
    fn learn_baseline(&mut self, trials: Trials, numbers: Range<u64>) -> Result<Tally> {
        let (arena, mut tally) = (self.arena, Tally::default());
        let (target, bout) = (&arena.target, Bout { build: &arena.original, attack: None });
        let studied = STUDIED_TRIALS.min(trials.count);
        let rest = numbers.start.max(studied)..numbers.end.max(studied);
        let trials = Schedule::natural(trials, None);
        self.begin_row(Stage::Before, bout, &trials, studied + rest.end - rest.start);
        let summarise = |seed, trace: &Trace, verdict: &Verdict| {
            check_clean_trial(target, trace, verdict)?;
            self.coverage.add(trace, verdict);
            Ok(Summary::of(target, &Profile::default(), seed, trace, verdict))
        };
        let first =
            arena.trials(bout, &trials.seeds(bout.fault_name(), 0..studied), |seed, trace, verdict| {
                Ok((summarise(seed, trace, verdict)?, Profile::studied(target, trace)))
            })?;
        for (number, (trial, profile)) in (0..).zip(first) {
            self.profile.merge(profile);
            self.studied += trial.digest;
            if numbers.contains(&number) {
                tally.absorb(trial.into());
            }
        }
        for numbers in chunks(rest) {
            let summaries = arena.trials(bout, &trials.seeds(bout.fault_name(), numbers), summarise)?;
            summaries.into_iter().for_each(|trial| tally.absorb(trial.into()));
        }
        Ok(tally)
    }
}
