//! The Judge: accepts a proposal only on the evidence of trials that Blue could not have tuned to.

mod contest;
mod healthy;
mod hearing;
mod overhead;
mod traffic;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use bulwark_core::seed::Digest;
use bulwark_core::{InputError, seed, stats};

use self::healthy::HealthCheck;
use self::hearing::Hearing;
pub use self::overhead::{Overhead, OverheadLimits};
use crate::Arena;
use crate::arena::{Attack, Build};
use crate::red::{Profile, Red, Trials, WeakLink};
use crate::scorecard::Scorecard;
use crate::stack::{Proposal, Stack};
use crate::summary::Summary;

/// With fewer, even a fix that does nothing at all would not be a significant loss.
const MIN_TRIALS: u64 = 20;
/// A comparison only steers Blue. Harm too rare for this many trials still fails the last run, on which the claim rests.
const MAX_COMPARED_TRIALS: u64 = 3_000;

#[derive(Debug, Clone, Copy)]
pub struct Standard {
    /// The pass rate to prove, for each fault.
    pub slo: f64,
    pub overhead: OverheadLimits,
}

impl Standard {
    /// The trials that an attempt's own fault must strike.
    pub fn attempt_trials(&self) -> u64 {
        stats::trials_needed(self.slo, stats::ALPHA).max(MIN_TRIALS)
    }

    /// The seeds on which an attempt is compared with another build, for each fault.
    pub fn compared_trials(&self) -> u64 {
        self.attempt_trials().min(MAX_COMPARED_TRIALS)
    }

    /// The error that the numbered last run may spend. Over all of them it sums to less than α.
    pub fn last_run_alpha(number: u32) -> f64 {
        stats::ALPHA / 2f64.powi(number as i32)
    }

    /// The trials that each fault must strike in the numbered last run.
    pub fn last_run_trials(&self, number: u32) -> u64 {
        stats::trials_needed(self.slo, Self::last_run_alpha(number))
    }
}

pub struct Judge<'a> {
    pub arena: &'a Arena,
    pub profile: &'a Profile,
    pub standard: Standard,
    /// The run's seed.
    pub seed: u64,
}

/// The trials that a claim rests on.
pub struct LastRun {
    /// From 1.
    pub number: u32,
    pub scorecard: Scorecard,
    /// The faults that struck too few trials for the bound, each with how many it struck.
    pub short: BTreeMap<String, u64>,
    /// How the stack harms healthy traffic, if it does.
    pub harm: Option<String>,
    /// How many samples of a live model this run and those before it have set aside.
    samples_used: u64,
}

/// One proposal, put to the Judge.
#[derive(Clone, Copy)]
pub struct Motion<'a> {
    /// One more than the attempts of the run that were put to trial.
    pub number: u64,
    pub attack: &'a Attack,
    /// The build that the proposal would replace.
    pub current: &'a Build,
    pub proposal: &'a Proposal,
}

#[derive(Default)]
pub struct Ruling {
    /// The stack with the proposal, if it is accepted.
    pub accepted: Option<Arc<Build>>,
    /// Why it is rejected or, if accepted, what was shown.
    pub reasons: Vec<String>,
    /// Overhead past a limit, where the policy lets it through.
    pub flags: Vec<String>,
    pub overhead: Option<Overhead>,
    pub trials: u64,
    /// Its fixes stepped in, and trials under the fault still failed.
    pub fell_short: bool,
    /// It passed, and another entrant cost less.
    pub is_outdone: bool,
    /// What went wrong in those trials.
    pub weak_links: BTreeSet<WeakLink>,
    /// If accepted: seeds that fail without it and pass with it.
    pub witnesses: Vec<u64>,
    /// Trials of other faults, by name, that fail with and without it.
    pub still_failing: Vec<(String, Vec<Summary>)>,
}

impl Ruling {
    fn refusal(why: impl std::fmt::Display) -> Self {
        Self { reasons: vec![format!("It was not admitted: {why}.")], ..Self::default() }
    }
}

impl Judge<'_> {
    pub fn rule(&self, motion: Motion) -> Result<Ruling> {
        self.rule_in(motion.current.stack.with(motion.proposal).digest(), motion)
    }

    /// `field` is the sum of the hashes of all the stacks that are judged side by side.
    fn rule_in(&self, field: Digest, motion: Motion) -> Result<Ruling> {
        let seed = seed::derive(self.seed, &format!("attempt {field}"), motion.number);
        let built = self.arena.build_beside(motion.current, motion.current.stack.with(motion.proposal));
        let build = match built.map_err(anyhow::Error::downcast::<InputError>) {
            Ok(build) => build,
            Err(refusal) => return Ok(Ruling::refusal(refusal?)),
        };
        let (holds, ruling) = match Hearing::new(self, motion, &build, seed).hold() {
            // The target ran before the patch, so a server that no longer starts, say, is the patch's doing.
            Err(error) if motion.proposal.has_model_code && !self.arena.is_capped() => {
                return Ok(Ruling::refusal(format_args!("it does not run: {error:#}")));
            }
            heard => heard?,
        };
        Ok(Ruling { accepted: holds.then_some(build), ..ruling })
    }

    /// The run that the claim rests on: the final stack, on seeds that no attempt used.
    /// Unless it `can_prove` anything, it spends nothing on new samples of a live model.
    pub fn last_run(
        &self,
        red: &Red,
        build: &Build,
        earlier: Option<&LastRun>,
        can_prove: bool,
    ) -> Result<LastRun> {
        let (number, samples_used) =
            earlier.map_or((1, 0), |earlier| (earlier.number + 1, earlier.samples_used));
        let seed = seed::derive(self.seed, &format!("last run {}", build.stack.digest()), number.into());
        // Trials that share a sample of the model would count as one, and Blue has seen those of earlier runs.
        let first_sample = (can_prove && self.arena.target.has_live_model()).then_some(samples_used);
        let trials = Trials { seed, count: self.standard.last_run_trials(number), first_sample };
        let (scorecard, short) = red.attack_until_struck(build, trials)?;
        let longest = scorecard.scores().map(|score| score.trials).max().unwrap_or_default();
        // Blue's fixes were tried against the target as it came, but no attempt has tried the target's own.
        let harm = match self.arena.original.fixes.is_empty() {
            true => None,
            false => HealthCheck::run(self.arena, build, &*self.arena.build(Stack::default())?, seed)?.0,
        };
        Ok(LastRun { number, scorecard, short, harm, samples_used: samples_used + longest })
    }
}
