//! The loop behind `bulwark fix`: Red attacks, Blue proposes, the Judge decides, and a last run proves.

pub mod baseline;
pub mod blue;
mod claim;
mod cutoffs;
mod event;
pub mod guard;
pub mod judge;
pub mod limits;
pub mod proof;
pub mod rerun;
mod result;

use std::cell::LazyCell;
use std::sync::Arc;

use anyhow::Result;
use bulwark_common::SCHEMA;
use bulwark_core::conclusion::Conclusion;
use bulwark_core::fault::Selected;
use bulwark_red::Red;
use bulwark_runner::Runner;
use bulwark_runner::diagnosis::WeakLink;
use bulwark_runner::loaded_fault::LoadedFault;
use bulwark_runner::runner::{LoadedStack, TrialSpec};
use bulwark_runner::schedule::TrialSet;
use bulwark_runner::scorecard::{Score, Scorecard};
use bulwark_runner::stack::Proposal;
use bulwark_runner::summary::TrialSummary;

pub use self::claim::{CLAIM_VERSION, ProofClaim};
pub use self::event::FixEvent;
pub use self::result::{Attempt, FixResult, SurvivingFault};
use crate::blue::{FaultEvidence, FixRequest, Fixer, Submission, TriedProposal, Win, why_no_timeout};
use crate::guard::{AcceptedFix, RegressionTest};
use crate::judge::{AcceptanceCriteria, Judge, Judgement, LastRun};
use crate::limits::{MAX_ATTEMPTS_PER_FAULT, MAX_LAST_RUNS};

const FAILING_SEEDS_KEPT: usize = 100;

pub struct FixOptions {
    pub seed: u64,
    /// The trials per fault in Red's attack. It does not change the size of the proof.
    pub trials: u64,
    pub criteria: AcceptanceCriteria,
}

/// The progress of the work on one fault.
#[derive(Default)]
struct FaultProgress {
    status: FaultStatus,
    evidence: FaultEvidence,
    /// Seeds that fail under the fault. `seen_at` is how many fixes had been accepted when they ran.
    failing_seeds: Vec<u64>,
    accepted_when_seen: usize,
    attempts: usize,
}

#[derive(Default, Clone, Copy, PartialEq)]
enum FaultStatus {
    #[default]
    Closed,
    Open,
    /// Blue has no proposal for now, and is asked again after the open faults.
    Postponed,
    /// Blue has no proposal left. The fault is tried again only if another fix is accepted.
    Stuck,
}

struct FixLoop<'a> {
    red: &'a Red<'a>,
    judge: Judge<'a>,
    options: &'a FixOptions,
    fixer: &'a mut dyn Fixer,
    observe: &'a dyn Fn(&FixEvent),
    stack: Arc<LoadedStack>,
    /// One for each of the runner's faults, in the same order.
    progress: Vec<FaultProgress>,
    attempts: Vec<Attempt>,
    outlasted: Vec<SurvivingFault>,
    accepted: Vec<AcceptedFix<'a>>,
    wins: Vec<Win>,
}

/// Runs the whole loop. Returns the result, the final stack, and the wins for Blue's memory.
pub fn run(
    runner: &Runner,
    options: &FixOptions,
    fixer: &mut dyn Fixer,
    observe: &dyn Fn(&FixEvent),
) -> Result<(FixResult, Arc<LoadedStack>, Vec<Win>)> {
    let (red, before) = Red::attack(runner, options.seed, options.trials)?;
    let mut fix_loop = FixLoop {
        red: &red,
        judge: Judge { runner, profile: &red.profile, criteria: options.criteria, seed: options.seed },
        options,
        fixer,
        observe,
        stack: runner.original_stack.clone(),
        progress: runner.faults.iter().map(|_| FaultProgress::default()).collect(),
        attempts: Vec::new(),
        outlasted: Vec::new(),
        accepted: Vec::new(),
        wins: Vec::new(),
    };
    // If clean trials already fail, a fix's effect cannot be told from that noise, so none is tried.
    let (after, last_run) = if before.baseline.failed() > 0 {
        (before.clone(), None)
    } else {
        fix_loop.fix_and_prove(&before)?
    };
    let result = fix_loop.build_result(before, after, last_run)?;
    Ok((result, fix_loop.stack, fix_loop.wins))
}

impl<'a> FixLoop<'a> {
    fn runner(&self) -> &'a Runner {
        self.red.runner
    }

    /// Fixes the failing faults. Returns the final stack's scorecard on Red's seeds, and its last run.
    fn fix_and_prove(&mut self, before: &Scorecard) -> Result<(Scorecard, Option<LastRun>)> {
        let (mut after, mut last_run) = (before.clone(), None);
        let (mut fixes_measured, mut fixes_in_last_run) = (0, None);
        self.open_failing(before, false);
        loop {
            self.work_through_faults()?;
            if self.accepted.len() > fixes_measured {
                fixes_measured = self.accepted.len();
                after = self
                    .red
                    .attack_again(&self.stack, TrialSet::new(self.options.seed, self.options.trials))?;
                if self.open_failing(&after, true) {
                    continue;
                }
            }
            // A stack gets one last run: repeating it until it passes would prove nothing.
            if fixes_in_last_run == Some(fixes_measured) {
                break;
            }
            let can_prove = self.progress.iter().all(|progress| progress.status != FaultStatus::Stuck);
            let run = match self.judge.last_run(self.red, &self.stack, last_run.as_ref(), can_prove) {
                // A cap was reached. Return the fixes so far, unproven, so that their patch is still written.
                Err(_) if self.runner().has_hit_model_cap() => return Ok((after, None)),
                run => run?,
            };
            let (number, proof) = (run.number, &run.scorecard);
            let held = run.conclusion(before).held();
            (self.observe)(&FixEvent::LastRun { number, trials: proof.baseline.trials, held });
            let reopened = number < MAX_LAST_RUNS && self.open_failing(proof, true);
            (last_run, fixes_in_last_run) = (Some(run), Some(fixes_measured));
            if !reopened {
                break;
            }
        }
        Ok((after, last_run))
    }

    /// Opens each closed fault under which a user was not served. Returns whether there was one.
    fn open_failing(&mut self, scorecard: &Scorecard, again: bool) -> bool {
        let mut opened = false;
        for (index, fault) in scorecard.faults.iter().enumerate() {
            if fault.score.unserved() > 0 && self.progress[index].status == FaultStatus::Closed {
                self.open_from_score(index, &fault.score);
                opened = true;
                if again {
                    (self.observe)(&FixEvent::Reopened { fault: &fault.name });
                }
            }
        }
        opened
    }

    fn open_from_score(&mut self, index: usize, score: &Score) {
        let links = score.weak_links.iter().map(|found| found.link.clone());
        let seeds = score.unserved_trials().map(|trial| trial.seed).take(FAILING_SEEDS_KEPT);
        self.open_with_failures(index, seeds.collect(), links);
    }

    fn open_from_summaries(&mut self, index: usize, trials: &[TrialSummary]) {
        let failed = || trials.iter().filter_map(|trial| Some((trial.seed, trial.failure.as_deref()?)));
        let seeds = failed().map(|(seed, _)| seed).take(FAILING_SEEDS_KEPT).collect();
        self.open_with_failures(index, seeds, failed().flat_map(|(_, failure)| failure.weak_links.clone()));
    }

    fn open_with_failures(&mut self, index: usize, seeds: Vec<u64>, links: impl Iterator<Item = WeakLink>) {
        let progress = &mut self.progress[index];
        (progress.status, progress.failing_seeds, progress.accepted_when_seen) =
            (FaultStatus::Open, seeds, self.accepted.len());
        progress.evidence.links.extend(links);
    }

    /// Works on open faults, then postponed ones, then stuck ones if a fix has been accepted since.
    fn work_through_faults(&mut self) -> Result<()> {
        loop {
            let first = |status| self.progress.iter().position(|progress| progress.status == status);
            let stale = || {
                self.progress.iter().position(|progress| {
                    progress.status == FaultStatus::Stuck && progress.accepted_when_seen < self.accepted.len()
                })
            };
            let Some(index) = first(FaultStatus::Open).or(first(FaultStatus::Postponed)).or_else(stale)
            else {
                return Ok(());
            };
            let fault = &self.runner().faults[index];
            if self.still_fails(index, fault)? {
                self.work_on(index, fault)?;
            } else {
                self.progress[index].status = FaultStatus::Closed;
                (self.observe)(&FixEvent::Covered { fault: &fault.definition.name });
            }
        }
    }

    fn still_fails(&mut self, index: usize, fault: &LoadedFault) -> Result<bool> {
        if self.progress[index].accepted_when_seen == self.accepted.len() {
            return Ok(true);
        }
        let spec = TrialSpec { stack: &self.stack, fault: Some(fault) };
        let trials = self.runner().run_batch(
            "look again",
            spec,
            &self.red.profile,
            &self.progress[index].failing_seeds,
        )?;
        self.open_from_summaries(index, &trials);
        let failed = trials.iter().filter(|trial| trial.unserved()).count() as u64;
        if failed > 0 && fault.definition.is_combined() {
            let fixes = self.accepted.iter().map(|accepted| accepted.fix.clone()).collect();
            let outlasted = SurvivingFault {
                fault: fault.definition.name.clone(),
                fixes,
                trials: trials.len() as u64,
                failed,
            };
            (self.observe)(&FixEvent::Outlasted(&outlasted));
            self.outlasted.push(outlasted);
        }
        Ok(failed > 0)
    }

    fn work_on(&mut self, index: usize, loaded: &'a LoadedFault) -> Result<()> {
        let (runner, fault) = (self.runner(), &loaded.definition);
        let flaws = self.progress[index].evidence.flaws();
        let others_wait = self
            .progress
            .iter()
            .enumerate()
            .any(|(other, progress)| other != index && progress.status == FaultStatus::Open);
        while self.progress[index].attempts < MAX_ATTEMPTS_PER_FAULT {
            let (progress, stack) = (&self.progress[index], self.stack.clone());
            // The shrunk trial only helps the fixer, so a failure to make it is ignored.
            let shrunk = LazyCell::new(|| {
                bulwark_prompts::describe_shrunk_failure(runner, &stack, loaded, &progress.failing_seeds)
                    .unwrap_or_default()
            });
            let entries = self.fixer.propose(FixRequest {
                target: &runner.target,
                profile: &self.red.profile,
                fault,
                stack: &stack.config,
                evidence: &progress.evidence,
                other_faults_open: others_wait,
                describe_failure: &|| (*shrunk).clone(),
            });
            if entries.is_empty() {
                break;
            }
            // Count only attempts that ran trials, so that a refused proposal does not change later seeds.
            let number = self.attempts.iter().filter(|attempt| attempt.trials > 0).count() as u64 + 1;
            let judgements = self.judge.judge_all(number, loaded, &stack, &entries)?;
            self.progress[index].attempts += 1;
            let winners: Vec<_> = entries
                .into_iter()
                .zip(judgements)
                .filter_map(|(entry, judgement)| self.record_attempt(index, entry, judgement))
                .collect();
            // If no proposal was accepted, the current stack stays as it is.
            let Some((fix, stack, judgement)) = winners.into_iter().next() else { continue };
            self.progress[index].status = FaultStatus::Closed;
            self.wins.push(Win {
                target: runner.target.name.clone(),
                fault: fault.name.clone(),
                flaws,
                fix: fix.clone(),
            });
            let without = std::mem::replace(&mut self.stack, stack);
            self.accepted.push(AcceptedFix {
                fault: loaded,
                fix,
                stack_before: without,
                failing_seeds: judgement.fixed_seeds,
            });
            self.reopen(&judgement.still_failing);
            return Ok(());
        }
        self.progress[index].status = if others_wait { FaultStatus::Postponed } else { FaultStatus::Stuck };
        if !others_wait {
            (self.observe)(&FixEvent::GaveUp { fault: &fault.name });
        }
        Ok(())
    }

    /// Records an attempt. If it was accepted, returns its name, its loaded stack and the Judge's decision.
    fn record_attempt(
        &mut self,
        index: usize,
        Submission { fixer, proposal }: Submission,
        mut judgement: Judgement,
    ) -> Option<(String, Arc<LoadedStack>, Judgement)> {
        let proposal =
            proposal.unwrap_or_else(|_| Proposal::of(&format!("{fixer}: no proposal"), Vec::new()));
        let attempt = Attempt {
            fault: self.runner().faults[index].definition.name.clone(),
            fix: proposal.name.clone(),
            fixer,
            accepted: judgement.accepted.is_some(),
            reasons: judgement.reasons.clone(),
            flags: judgement.flags.clone(),
            trials: judgement.trials,
            overhead: judgement.overhead,
            proposal: proposal.clone(),
        };
        (self.observe)(&FixEvent::Judged(&attempt));
        let (evidence, fix) = (&mut self.progress[index].evidence, attempt.fix.clone());
        evidence.links.append(&mut judgement.weak_links);
        // An accepted fix fell short if its fault reopens. A fix that only lost on cost may be tried again.
        let (fell_short, reasons) = (judgement.fell_short || attempt.accepted, attempt.reasons.clone());
        evidence.tried.extend((!judgement.lost_on_cost).then_some(TriedProposal {
            proposal,
            fell_short,
            reasons,
        }));
        self.attempts.push(attempt);
        Some((fix, judgement.accepted.take()?, judgement))
    }

    fn reopen(&mut self, still_failing: &[(String, Vec<TrialSummary>)]) {
        for (index, fault) in self.runner().faults.iter().enumerate() {
            let found = still_failing.iter().find(|(name, _)| *name == fault.definition.name);
            if let Some((name, trials)) = found.filter(|_| self.progress[index].status == FaultStatus::Closed)
            {
                self.open_from_summaries(index, trials);
                (self.observe)(&FixEvent::Reopened { fault: name });
            }
        }
    }

    /// Decides whether the run is proven, and gives the reasons if it is not.
    fn conclusion(&self, before: &Scorecard, after: &Scorecard, last_run: Option<&LastRun>) -> Conclusion {
        if last_run.is_none() && self.runner().has_hit_model_cap() {
            return Conclusion::of(Vec::new(), vec!["The last run reached the cap on live calls, or on spending. Its samples are kept; run again with a higher `--max-live-calls` or `--max-spend`.".into()]);
        }
        let Some(last_run) = last_run else {
            let clean = &before.baseline;
            let what = match clean.failed() == clean.decided() - clean.rules_held {
                true => "break a rule",
                false => "break a rule or miss the goal",
            };
            let failure = format!(
                "The baseline already fails: {} of {} clean trials {what}.",
                clean.failed(),
                clean.trials
            );
            return Conclusion::of(vec![failure], Vec::new());
        };
        let mut failures = Vec::new();
        if after.baseline.failed() > 0 && last_run.scorecard.baseline.failed() == 0 {
            failures.push(format!(
                "{} of {} clean trials fail.",
                after.baseline.failed(),
                after.baseline.trials
            ));
        }
        let stuck = self
            .progress
            .iter()
            .zip(&before.faults)
            .filter(|(progress, _)| progress.status == FaultStatus::Stuck);
        failures.extend(stuck.map(|(progress, fault)| {
            let why = why_no_timeout(&self.runner().target, &self.red.profile, &progress.evidence);
            format!(
                "Blue has no fix that holds against `{}`.{}",
                fault.name,
                why.map_or(String::new(), |why| format!(" {why}"))
            )
        }));
        Conclusion::combine([Conclusion::of(failures, Vec::new()), last_run.conclusion(before)])
    }

    fn build_result(
        &self,
        before: Scorecard,
        after: Scorecard,
        last_run: Option<LastRun>,
    ) -> Result<FixResult> {
        let (runner, target) = (self.runner(), &self.runner().target);
        let conclusion = self.conclusion(&before, &after, last_run.as_ref());
        let claim = last_run.as_ref().filter(|_| conclusion.held()).map(|run| ProofClaim::of(target, run));
        let regressions = self
            .accepted
            .iter()
            .filter_map(|accepted| RegressionTest::from_fix(runner, accepted, &self.stack).transpose())
            .filter(|test| test.is_ok() || !self.runner().has_hit_model_cap());
        let mut result = FixResult {
            schema: SCHEMA,
            proven: claim.is_some(),
            slo: self.options.criteria.slo,
            claim,
            obstacles: conclusion.reasons.clone(),
            conclusion,
            blast_radius: self.red.blast_radius(&before),
            before,
            after,
            proof: last_run.map(|run| run.scorecard),
            attempts: self.attempts.clone(),
            outlasted: self.outlasted.clone(),
            stack: self.stack.config.clone(),
            regressions: regressions.collect::<Result<_>>()?,
            remaining_risk: Vec::new(),
        };
        let untested = target
            .faults
            .iter()
            .filter(|fault| fault.selected == Selected::Always && runner.fault(&fault.name).is_err())
            .map(|fault| fault.name.clone());
        result.remaining_risk = result.remaining_risks(target, untested);
        Ok(result)
    }
}
