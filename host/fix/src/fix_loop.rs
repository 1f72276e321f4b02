//! The loop behind `bulwark fix`: Red attacks, Blue proposes, the Judge decides, and a last run proves.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use bulwark_common::SCHEMA;
use bulwark_core::conclusion::Conclusion;
use bulwark_prompts::describe_shrunk_failure;
use bulwark_red::Red;
use bulwark_runner::{
    LoadedFault, LoadedStack, Proposal, Runner, Scorecard, TrialSet, TrialSpec, TrialSummary, WeakLink,
};
use itertools::Itertools;

use crate::advice::advise;
use crate::blue::{
    FaultEvidence, FixRequest, Fixer, Submission, TriedProposal, Win, why_no_resend, why_no_timeout,
};
use crate::claim::ProofClaim;
use crate::event::FixEvent;
use crate::guard::{AcceptedFix, RegressionTest};
use crate::judge::{AcceptanceCriteria, Judge, Judgement, KnownHarm, LastRun, LateHarm, StackChange};
use crate::limits::{MAX_ATTEMPTS_PER_FAULT, MAX_LAST_RUNS};
use crate::rerun::{self, RecordedFailure};
use crate::result::{Attempt, FixResult, SurvivingFault, left_out_faults, no_fix_against};

const FAILING_SEEDS_KEPT: usize = 100;

pub struct FixOptions {
    pub seed: u64,
    /// The trials per fault in Red's attack. It does not change the size of the proof.
    pub trials: u64,
    pub criteria: AcceptanceCriteria,
}

/// The progress of the work on one fault.
#[derive(Default, Clone)]
struct FaultProgress {
    status: FaultStatus,
    evidence: FaultEvidence,
    /// Seeds that fail under the fault.
    failing_seeds: Vec<u64>,
    /// How many fixes had been accepted when those seeds ran.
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

/// The state of the loop just before a fix was accepted, to which it returns if that fix is withdrawn.
struct Checkpoint {
    /// The index of the fix's fault, and below of its attempt.
    fault: usize,
    attempt: usize,
    progress: Vec<FaultProgress>,
    outlasted_count: usize,
}

struct FixLoop<'a> {
    runner: &'a Runner,
    red: &'a Red<'a>,
    judge: Judge<'a>,
    options: &'a FixOptions,
    /// Without one, the agent is judged as it stands.
    fixer: Option<&'a mut dyn Fixer>,
    observe: &'a dyn Fn(&FixEvent),
    stack: Arc<LoadedStack>,
    /// One for each of the runner's faults, in the same order.
    progress: Vec<FaultProgress>,
    attempts: Vec<Attempt>,
    outlasted: Vec<SurvivingFault>,
    accepted: Vec<AcceptedFix<'a>>,
    /// One for each accepted fix, as are the wins.
    checkpoints: Vec<Checkpoint>,
    wins: Vec<Win>,
    known_harms: Vec<KnownHarm<'a>>,
}

/// Runs the whole loop. Returns the result, the final stack, and the wins for Blue's memory.
pub fn run(
    runner: &Runner,
    options: &FixOptions,
    fixer: &mut dyn Fixer,
    observe: &dyn Fn(&FixEvent),
) -> Result<(FixResult, Arc<LoadedStack>, Vec<Win>)> {
    run_loop(runner, options, Some(fixer), Vec::new(), observe)
}

/// Proves the target as it stands, with no new fix. None of its `earlier` failures may still fail, and those that
/// pass become regression tests.
pub fn prove(
    runner: &Runner,
    options: &FixOptions,
    earlier: Vec<RecordedFailure>,
    observe: &dyn Fn(&FixEvent),
) -> Result<(FixResult, Arc<LoadedStack>, Vec<Win>)> {
    run_loop(runner, options, None, earlier, observe)
}

fn run_loop(
    runner: &Runner,
    options: &FixOptions,
    fixer: Option<&mut dyn Fixer>,
    earlier: Vec<RecordedFailure>,
    observe: &dyn Fn(&FixEvent),
) -> Result<(FixResult, Arc<LoadedStack>, Vec<Win>)> {
    let (red, before) = Red::attack(runner, options.seed, options.trials)?;
    let mut fix_loop = FixLoop {
        runner,
        red: &red,
        judge: Judge { runner, profile: &red.profile, criteria: options.criteria, seed: options.seed },
        options,
        fixer: fixer.map(|fixer| fixer as &mut dyn Fixer),
        observe,
        stack: runner.original_stack.clone(),
        progress: runner.faults.iter().map(|_| FaultProgress::default()).collect(),
        attempts: Vec::new(),
        outlasted: Vec::new(),
        accepted: Vec::new(),
        checkpoints: Vec::new(),
        wins: Vec::new(),
        known_harms: Vec::new(),
    };
    // If clean trials already fail, a fix's effect cannot be told from that noise, so none is tried.
    let (after, last_run) = if before.baseline.failed() > 0 {
        (before.clone(), None)
    } else {
        fix_loop.fix_and_prove(&before)?
    };
    let result = fix_loop.finish(before, after, last_run, earlier)?;
    Ok((result, fix_loop.stack, fix_loop.wins))
}

impl<'a> FixLoop<'a> {
    /// Fixes the failing faults. Returns the final stack's scorecard on Red's seeds, and its last run.
    fn fix_and_prove(&mut self, before: &Scorecard) -> Result<(Scorecard, Option<LastRun>)> {
        let (mut after, mut last_run) = (before.clone(), None);
        let (mut measured, mut in_last_run) = (self.stack.clone(), None);
        self.open_failing(before, false);
        loop {
            self.work_through_faults()?;
            if !Arc::ptr_eq(&measured, &self.stack) {
                measured = self.stack.clone();
                let trials = TrialSet::new(self.options.seed, self.options.trials);
                after = self.red.attack_again(&self.stack, trials)?;
                if self.open_failing(&after, true) {
                    continue;
                }
            }
            // A stack gets one last run: repeating it until it passes would prove nothing.
            if in_last_run.as_ref().is_some_and(|stack| Arc::ptr_eq(stack, &self.stack)) {
                break;
            }
            in_last_run = Some(self.stack.clone());
            let (mut run, harm) = match self.last_run(before, last_run.as_ref()) {
                // A cap was reached. Return the fixes so far, unproven, so that their patch is still written.
                Err(_) if self.runner.has_hit_model_cap() => return Ok((after, None)),
                run => run?,
            };
            if let Some(LateHarm { index, reasons, .. }) = &harm {
                run.harms.push(format!("`{}` does harm. {}", self.accepted[*index].fix, reasons.join(" ")));
            }
            let (number, held) = (run.number, run.conclusion(before).held());
            (self.observe)(&FixEvent::LastRun { number, trials: run.scorecard.baseline.trials, held });
            let run = last_run.insert(run);
            match harm {
                _ if number >= MAX_LAST_RUNS => break,
                Some(harm) => self.withdraw(harm),
                None if self.open_failing(&run.scorecard, true) => {}
                None => break,
            }
        }
        Ok((after, last_run))
    }

    /// Makes a last run of the stack, and finds any accepted fix that it shows to do harm.
    fn last_run(
        &self,
        before: &Scorecard,
        earlier: Option<&LastRun>,
    ) -> Result<(LastRun, Option<LateHarm<'a>>)> {
        let can_prove = self.progress.iter().all(|progress| progress.status != FaultStatus::Stuck);
        let run = self.judge.last_run(self.red, &self.stack, earlier, can_prove)?;
        let later_stacks = self.accepted.iter().skip(1).map(|next| &next.stack_before).chain([&self.stack]);
        let changes = self.accepted.iter().zip(later_stacks);
        let changes =
            changes.map(|(one, after)| StackChange { fix: &one.fix, before: &one.stack_before, after });
        let harm = self.judge.find_late_harm(&run, before, &changes.collect_vec())?;
        Ok((run, harm))
    }

    /// Takes a harmful fix out of the stack, and with it the later ones, which were judged on top of it.
    fn withdraw(&mut self, LateHarm { index, mut reasons, trials, known }: LateHarm<'a>) {
        self.known_harms.push(known);
        let (harmful, checkpoints) =
            (self.accepted.split_off(index).remove(0), self.checkpoints.split_off(index));
        let Checkpoint { fault, attempt, progress, outlasted_count } = &checkpoints[0];
        self.stack = harmful.stack_before;
        self.progress.clone_from(progress);
        self.outlasted.truncate(*outlasted_count);
        self.wins.truncate(index);
        self.attempts[*attempt].trials += trials;
        let tried = &mut self.progress[*fault].evidence.tried;
        if let Some(tried) = tried.iter_mut().rfind(|tried| tried.proposal.name == harmful.fix) {
            (tried.fell_short, tried.reasons) = (false, reasons.clone());
        }
        reasons.insert(0, "It passed its attempt, and the last run showed that it does harm.".into());
        let for_later = vec![format!("It was judged on top of `{}`, which is withdrawn.", harmful.fix)];
        for checkpoint in &checkpoints {
            let attempt = &mut self.attempts[checkpoint.attempt];
            (attempt.accepted, attempt.reasons) = (false, std::mem::replace(&mut reasons, for_later.clone()));
            (self.observe)(&FixEvent::Judged(attempt));
        }
    }

    /// Opens each closed fault under which a user was not served. Returns whether there was one.
    fn open_failing(&mut self, scorecard: &Scorecard, again: bool) -> bool {
        let mut opened = false;
        for (index, fault) in scorecard.faults.iter().enumerate() {
            if fault.score.unserved() > 0 && self.progress[index].status == FaultStatus::Closed {
                let links = fault.score.weak_links.iter().map(|found| found.link.clone());
                self.open(index, fault.score.unserved_trials().map(|trial| trial.seed), links);
                opened = true;
                if again {
                    (self.observe)(&FixEvent::Reopened { fault: &fault.name });
                }
            }
        }
        opened
    }

    fn open_from_summaries(&mut self, index: usize, trials: &[TrialSummary]) {
        let seeds = trials.iter().filter(|trial| trial.unserved()).map(|trial| trial.seed);
        let failures = trials.iter().filter_map(|trial| trial.failure.as_deref());
        self.open(index, seeds, failures.flat_map(|failure| failure.weak_links.clone()));
    }

    fn open(
        &mut self,
        index: usize,
        seeds: impl Iterator<Item = u64>,
        links: impl Iterator<Item = WeakLink>,
    ) {
        let progress = &mut self.progress[index];
        progress.status = FaultStatus::Open;
        progress.failing_seeds = seeds.take(FAILING_SEEDS_KEPT).collect();
        progress.accepted_when_seen = self.accepted.len();
        progress.evidence.links.extend(links);
    }

    /// Works on open faults, then postponed ones, then stuck ones if a fix has been accepted since.
    fn work_through_faults(&mut self) -> Result<()> {
        loop {
            let first = |status| self.progress.iter().position(|progress| progress.status == status);
            let is_stale = |progress: &FaultProgress| {
                progress.status == FaultStatus::Stuck && progress.accepted_when_seen < self.accepted.len()
            };
            let next = first(FaultStatus::Open).or(first(FaultStatus::Postponed));
            let Some(index) = next.or(self.progress.iter().position(is_stale)) else { return Ok(()) };
            let fault = &self.runner.faults[index];
            if self.still_fails(index, fault)? {
                self.work_on(index, fault)?;
            } else {
                self.progress[index].status = FaultStatus::Closed;
                (self.observe)(&FixEvent::Covered { fault: fault.name() });
            }
        }
    }

    fn still_fails(&mut self, index: usize, fault: &LoadedFault) -> Result<bool> {
        if self.progress[index].accepted_when_seen == self.accepted.len() {
            return Ok(true);
        }
        let spec = TrialSpec { stack: &self.stack, fault: Some(fault) };
        let seeds = &self.progress[index].failing_seeds;
        let trials = self.runner.run_batch("look again", spec, &self.red.profile, seeds)?;
        self.open_from_summaries(index, &trials);
        let failed = trials.iter().filter(|trial| trial.unserved()).count() as u64;
        if failed > 0 && fault.definition.is_combined() {
            let fixes = self.accepted.iter().map(|accepted| accepted.fix.clone()).collect();
            let (fault, trials) = (fault.name().into(), trials.len() as u64);
            let outlasted = SurvivingFault { fault, fixes, trials, failed };
            (self.observe)(&FixEvent::Outlasted(&outlasted));
            self.outlasted.push(outlasted);
        }
        Ok(failed > 0)
    }

    fn work_on(&mut self, index: usize, loaded: &'a LoadedFault) -> Result<()> {
        let (runner, fault) = (self.runner, &loaded.definition);
        let flaws = self.progress[index].evidence.flaws();
        let is_open = |progress: &FaultProgress| progress.status == FaultStatus::Open;
        let other_faults_open = self.progress.iter().positions(is_open).any(|other| other != index);
        while let Some(fixer) = &mut self.fixer
            && self.progress[index].attempts < MAX_ATTEMPTS_PER_FAULT
        {
            let (progress, stack) = (&self.progress[index], self.stack.clone());
            // The shrunk trial only helps the fixer, so a failure to make it is ignored.
            let shrunk = LazyCell::new(|| {
                describe_shrunk_failure(runner, &stack, loaded, &progress.failing_seeds).unwrap_or_default()
            });
            let entries = fixer.propose(FixRequest {
                target: &runner.target,
                profile: &self.red.profile,
                fault,
                stack: &stack.config,
                evidence: &progress.evidence,
                advice: &advise(self.red, fault, &progress.evidence.links),
                other_faults_open,
                describe_failure: &|| (*shrunk).clone(),
            });
            if entries.is_empty() {
                break;
            }
            // Count only attempts that ran trials, so that a refused proposal does not change later seeds.
            let number = self.attempts.iter().filter(|attempt| attempt.trials > 0).count() as u64 + 1;
            let judgements = self.judge.judge_all(number, loaded, &stack, &entries, &self.known_harms)?;
            self.progress[index].attempts += 1;
            let mut winner = None;
            for (entry, mut judgement) in entries.into_iter().zip(judgements) {
                let fix = self.record_attempt(index, entry, &judgement);
                if let Some(stack) = judgement.accepted.take() {
                    winner = Some((fix, self.attempts.len() - 1, stack, judgement));
                }
            }
            // If no proposal was accepted, the current stack stays as it is.
            let Some((fix, attempt, stack, judgement)) = winner else { continue };
            let (progress, outlasted_count) = (self.progress.clone(), self.outlasted.len());
            self.checkpoints.push(Checkpoint { fault: index, attempt, progress, outlasted_count });
            self.progress[index].status = FaultStatus::Closed;
            let target = runner.target.name.clone();
            self.wins.push(Win { target, fault: fault.name.clone(), flaws, fix: fix.clone() });
            let stack_before = std::mem::replace(&mut self.stack, stack);
            let failing_seeds = judgement.fixed_seeds;
            self.accepted.push(AcceptedFix { fault: loaded, fix, stack_before, failing_seeds });
            self.reopen(&judgement.still_failing);
            return Ok(());
        }
        self.progress[index].status =
            if other_faults_open { FaultStatus::Postponed } else { FaultStatus::Stuck };
        if !other_faults_open && self.fixer.is_some() {
            (self.observe)(&FixEvent::GaveUp { fault: &fault.name });
        }
        Ok(())
    }

    /// Records an attempt, and returns the name of its fix.
    fn record_attempt(&mut self, index: usize, submission: Submission, judgement: &Judgement) -> String {
        let Submission { fixer, proposal } = submission;
        let proposal =
            proposal.unwrap_or_else(|_| Proposal::of(&format!("{fixer}: no proposal"), Vec::new()));
        let attempt = Attempt {
            fault: self.runner.faults[index].name().into(),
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
        evidence.links.extend(judgement.weak_links.iter().cloned());
        // An accepted fix fell short if its fault reopens. A fix that only lost on cost may be tried again.
        if !judgement.lost_on_cost {
            let fell_short = judgement.fell_short || attempt.accepted;
            evidence.tried.push(TriedProposal { proposal, fell_short, reasons: attempt.reasons.clone() });
        }
        self.attempts.push(attempt);
        fix
    }

    fn reopen(&mut self, still_failing: &BTreeMap<String, Vec<TrialSummary>>) {
        for (index, fault) in self.runner.faults.iter().enumerate() {
            let is_closed = self.progress[index].status == FaultStatus::Closed;
            if is_closed && let Some(trials) = still_failing.get(fault.name()) {
                self.open_from_summaries(index, trials);
                (self.observe)(&FixEvent::Reopened { fault: fault.name() });
            }
        }
    }

    /// Decides whether the run is proven, and gives the reasons if it is not.
    fn conclusion(&self, before: &Scorecard, after: &Scorecard, last_run: Option<&LastRun>) -> Conclusion {
        if last_run.is_none() && self.runner.has_hit_model_cap() {
            return Conclusion::of(Vec::new(), vec!["The last run reached the cap on live calls, or on spending. Its samples are kept; run again with a higher `--max-live-calls` or `--max-spend`.".into()]);
        }
        let Some(last_run) = last_run else {
            let clean = &before.baseline;
            let (failed, trials) = (clean.failed(), clean.trials);
            let all_broke_rules = failed == clean.decided() - clean.rules_held;
            let what = if all_broke_rules { "break a rule" } else { "break a rule or miss the goal" };
            let failure = format!("The baseline already fails: {failed} of {trials} clean trials {what}.");
            return Conclusion::of(vec![failure], Vec::new());
        };
        let (clean, mut failures) = (&after.baseline, Vec::new());
        if clean.failed() > 0 && last_run.scorecard.baseline.failed() == 0 {
            failures.push(format!("{} of {} clean trials fail.", clean.failed(), clean.trials));
        }
        for (progress, fault) in self.progress.iter().zip(&before.faults) {
            if progress.status == FaultStatus::Stuck && self.fixer.is_none() {
                failures.push(format!("As it stands, the agent does not hold against `{}`.", fault.name));
            } else if progress.status == FaultStatus::Stuck {
                let (target, evidence) = (&self.runner.target, &progress.evidence);
                let why = why_no_timeout(target, &self.red.profile, evidence)
                    .or_else(|| why_no_resend(target, target.fault(&fault.name).ok()?, evidence));
                let why = why.map_or(String::new(), |why| format!(" {why}"));
                failures.push(no_fix_against(&fault.name) + &why);
            }
        }
        Conclusion::combine([Conclusion::of(failures, Vec::new()), last_run.conclusion(before)])
    }

    fn finish(
        &self,
        before: Scorecard,
        after: Scorecard,
        last_run: Option<LastRun>,
        earlier: Vec<RecordedFailure>,
    ) -> Result<FixResult> {
        let (runner, target) = (self.runner, &self.runner.target);
        let (earlier_tests, still_failing) = rerun::keep_mended(runner, earlier)?;
        let conclusion =
            Conclusion::combine([self.conclusion(&before, &after, last_run.as_ref()), still_failing]);
        let advice = runner.faults.iter().zip(&before.faults).flat_map(|(fault, found)| {
            advise(self.red, &fault.definition, found.score.weak_links.iter().map(|found| &found.link))
        });
        let claim = last_run.as_ref().filter(|_| conclusion.held()).map(|run| ProofClaim::of(target, run));
        let test_of = |accepted| RegressionTest::from_fix(runner, accepted, &self.stack).transpose();
        let tests = self.accepted.iter().filter_map(test_of).chain(earlier_tests.into_iter().map(Ok));
        let mut result = FixResult {
            schema: SCHEMA,
            proven: claim.is_some(),
            slo: self.options.criteria.slo,
            claim,
            obstacles: conclusion.reasons.clone(),
            conclusion,
            blast_radius: self.red.blast_radius(&before),
            advice: advice.collect(),
            before,
            after,
            proof: last_run.map(|run| run.scorecard),
            attempts: self.attempts.clone(),
            outlasted: self.outlasted.clone(),
            stack: self.stack.config.clone(),
            regressions: tests.filter(|test| test.is_ok() || !runner.has_hit_model_cap()).try_collect()?,
            left_out: left_out_faults(runner),
            remaining_risk: Vec::new(),
        };
        result.remaining_risk = result.remaining_risks(runner);
        Ok(result)
    }
}
