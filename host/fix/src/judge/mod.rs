//! The Judge: accepts or rejects proposals, using trials on seeds that Blue cannot tune to.

mod compare_proposals;
mod evaluation;
mod healthy;
mod overhead;
mod traffic;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use bulwark_common::seed::Digest;
use bulwark_common::{InputError, seed};
use bulwark_core::stats;
use bulwark_red::Red;
use bulwark_runner::Runner;
use bulwark_runner::diagnosis::{Profile, WeakLink};
use bulwark_runner::loaded_fault::LoadedFault;
use bulwark_runner::runner::LoadedStack;
use bulwark_runner::schedule::TrialSet;
use bulwark_runner::scorecard::Scorecard;
use bulwark_runner::stack::{Proposal, Stack};
use bulwark_runner::summary::TrialSummary;

use self::evaluation::ProposalEvaluation;
use self::healthy::HealthCheck;
pub use self::overhead::{Overhead, OverheadLimits};

/// The fewest trials in an attempt. With fewer, even losing every pair might not be significant.
const MIN_TRIALS: u64 = 20;
/// The most seeds in one comparison. Rarer harm still fails the last run, on which the claim rests.
const MAX_COMPARED_TRIALS: u64 = 3_000;

#[derive(Debug, Clone, Copy)]
pub struct AcceptanceCriteria {
    /// The pass rate to prove, for each fault.
    pub slo: f64,
    pub overhead: OverheadLimits,
}

impl AcceptanceCriteria {
    /// Returns how many trials the fault must strike in an attempt to fix it.
    pub fn attempt_trials(&self) -> u64 {
        stats::trials_needed(self.slo, stats::ALPHA).max(MIN_TRIALS)
    }

    /// Returns how many seeds per fault are used to compare a proposal with another stack.
    pub fn compared_trials(&self) -> u64 {
        self.attempt_trials().min(MAX_COMPARED_TRIALS)
    }

    /// Returns the significance level of last run `number`. It halves each time, so the sum stays below α.
    pub fn last_run_alpha(number: u32) -> f64 {
        stats::ALPHA / 2f64.powi(number as i32)
    }

    /// Returns how many trials each fault must strike in last run `number`.
    pub fn last_run_trials(&self, number: u32) -> u64 {
        stats::trials_needed(self.slo, Self::last_run_alpha(number))
    }
}

pub struct Judge<'a> {
    pub runner: &'a Runner,
    pub profile: &'a Profile,
    pub criteria: AcceptanceCriteria,
    pub seed: u64,
}

/// A run of the final stack on unused seeds. The claim rests on its trials.
pub struct LastRun {
    /// Which last run this is, counted from 1.
    pub number: u32,
    pub scorecard: Scorecard,
    /// The faults that struck too few trials for the bound, each with how many it struck.
    pub struck_too_few: BTreeMap<String, u64>,
    /// How the stack harms healthy traffic, if it does.
    pub harm: Option<String>,
    /// How many samples of a live model this run and the earlier last runs have reserved.
    samples_used: u64,
}

/// One proposal for the Judge, with the fault that it should fix.
#[derive(Clone, Copy)]
pub struct JudgeRequest<'a> {
    /// The attempt's number, counted from 1 over the attempts that ran trials.
    pub number: u64,
    pub fault: &'a LoadedFault,
    /// The stack that the proposal would be added to.
    pub current: &'a LoadedStack,
    pub proposal: &'a Proposal,
}

/// The Judge's decision on one proposal, with the evidence for it.
#[derive(Default)]
pub struct Judgement {
    /// The stack with the proposal, if it is accepted.
    pub accepted: Option<Arc<LoadedStack>>,
    /// Why the proposal was rejected or, if it was accepted, what the trials showed.
    pub reasons: Vec<String>,
    /// Warnings about overhead that is over a limit, when the policy does not reject for that.
    pub flags: Vec<String>,
    pub overhead: Option<Overhead>,
    pub trials: u64,
    /// The proposal's fixes acted, but trials under the fault still failed.
    pub fell_short: bool,
    /// The proposal passed, but another fixer's cost less.
    pub lost_on_cost: bool,
    /// The weak links in the trials that still failed under the fault.
    pub weak_links: BTreeSet<WeakLink>,
    /// If the proposal was accepted, the seeds that fail without it and pass with it.
    pub fixed_seeds: Vec<u64>,
    /// Trials that fail both with and without the proposal, by the name of their fault.
    pub still_failing: Vec<(String, Vec<TrialSummary>)>,
}

impl Judgement {
    fn refused(why: impl std::fmt::Display) -> Self {
        Self { reasons: vec![format!("It was not admitted: {why}.")], ..Self::default() }
    }
}

impl Judge<'_> {
    pub fn judge(&self, request: JudgeRequest) -> Result<Judgement> {
        self.judge_among(request.current.config.with(request.proposal).digest(), request)
    }

    /// Judges one proposal. Its seeds derive from the summed digests of all the stacks that compete.
    fn judge_among(&self, combined_digest: Digest, request: JudgeRequest) -> Result<Judgement> {
        let seed = seed::derive(self.seed, &format!("attempt {combined_digest}"), request.number);
        let built =
            self.runner.load_stack_reusing(request.current, request.current.config.with(request.proposal));
        let stack = match built.map_err(anyhow::Error::downcast::<InputError>) {
            Ok(stack) => stack,
            Err(refusal) => return Ok(Judgement::refused(refusal?)),
        };
        let (holds, judgement) = match ProposalEvaluation::new(self, request, &stack, seed).evaluate() {
            // The target ran before the patch, so blame the patch for an error such as a failed start.
            Err(error) if request.proposal.has_model_code && !self.runner.has_hit_model_cap() => {
                return Ok(Judgement::refused(format_args!("it does not run: {error:#}")));
            }
            result => result?,
        };
        Ok(Judgement { accepted: holds.then_some(stack), ..judgement })
    }

    /// Runs the final stack on seeds that no attempt used, to give the trials that the claim rests on.
    /// If `can_prove` is false, it takes no new samples of a live model, since they cost money.
    pub fn last_run(
        &self,
        red: &Red,
        stack: &LoadedStack,
        earlier: Option<&LastRun>,
        can_prove: bool,
    ) -> Result<LastRun> {
        let (number, samples_used) =
            earlier.map_or((1, 0), |earlier| (earlier.number + 1, earlier.samples_used));
        let seed = seed::derive(self.seed, &format!("last run {}", stack.config.digest()), number.into());
        // Use new samples: trials that share one are not independent, and Blue has seen the earlier ones.
        let first_sample = (can_prove && self.runner.target.has_live_model()).then_some(samples_used);
        let trials = TrialSet { seed, count: self.criteria.last_run_trials(number), first_sample };
        let (scorecard, short) = red.attack_until_struck(stack, trials)?;
        let longest = scorecard.scores().map(|score| score.trials).max().unwrap_or_default();
        // The attempts checked Blue's fixes for harm, but nothing has checked the target's own fixes yet.
        let harm = match self.runner.original_stack.fixes.is_empty() {
            true => None,
            false => {
                HealthCheck::run(self.runner, stack, &*self.runner.load_stack(Stack::default())?, seed)?.0
            }
        };
        Ok(LastRun { number, scorecard, struck_too_few: short, harm, samples_used: samples_used + longest })
    }
}
