//! The loop behind `bulwark fix`: Red attacks, Blue proposes, the Judge decides, and a last run proves.

pub mod baseline;
pub mod blue;
mod claim;
mod cutoffs;
mod event;
pub mod guard;
pub mod judge;
pub mod proof;
pub mod rerun;
mod result;

use std::cell::LazyCell;
use std::sync::Arc;

use anyhow::Result;
use bulwark_common::SCHEMA;
use bulwark_common::limits::{MAX_ATTEMPTS_PER_FAULT, MAX_LAST_RUNS};
use bulwark_core::conclusion::Conclusion;
use bulwark_core::fault::Enlisted;
use bulwark_red::Red;
use bulwark_runner::Arena;
use bulwark_runner::arena::{Bout, Build};
use bulwark_runner::attack::Attack;
use bulwark_runner::diagnosis::WeakLink;
use bulwark_runner::schedule::Trials;
use bulwark_runner::scorecard::{Score, Scorecard};
use bulwark_runner::stack::Proposal;
use bulwark_runner::summary::Summary;

pub use self::claim::{CLAIM_VERSION, Claim};
pub use self::event::FixEvent;
pub use self::result::{Attempt, FixResult, Outlasted};
use crate::blue::{Brief, Entry, Evidence, Fixer, Rejected, Win, why_no_timeout};
use crate::guard::{Accepted, Regression};
use crate::judge::{Judge, LastRun, Ruling, Standard};

const WITNESSES_KEPT: usize = 100;

pub struct Plan {
    pub seed: u64,
    /// The trials per fault in Red's attack. It does not change the size of the proof.
    pub trials: u64,
    pub standard: Standard,
}

/// The progress of the work on one fault.
#[derive(Default)]
struct Case {
    status: Status,
    evidence: Evidence,
    /// Seeds that fail under the fault. `seen_at` is how many fixes had been accepted when they ran.
    witnesses: Vec<u64>,
    seen_at: usize,
    attempts: usize,
}

#[derive(Default, Clone, Copy, PartialEq)]
enum Status {
    #[default]
    Closed,
    Open,
    /// Blue has no proposal for now, and is asked again after the open faults.
    Postponed,
    /// Blue has no proposal left. The fault is tried again only if another fix is accepted.
    Stuck,
}

struct Campaign<'a> {
    red: &'a Red<'a>,
    judge: Judge<'a>,
    plan: &'a Plan,
    fixer: &'a mut dyn Fixer,
    observe: &'a dyn Fn(&FixEvent),
    build: Arc<Build>,
    /// One for each of the runner's faults, in the same order.
    cases: Vec<Case>,
    attempts: Vec<Attempt>,
    outlasted: Vec<Outlasted>,
    accepted: Vec<Accepted<'a>>,
    wins: Vec<Win>,
}

/// Runs the whole loop. Returns the result, the final stack, and the wins for Blue's memory.
pub fn run(
    arena: &Arena,
    plan: &Plan,
    fixer: &mut dyn Fixer,
    observe: &dyn Fn(&FixEvent),
) -> Result<(FixResult, Arc<Build>, Vec<Win>)> {
    let (red, before) = Red::attack(arena, plan.seed, plan.trials)?;
    let mut campaign = Campaign {
        red: &red,
        judge: Judge { arena, profile: &red.profile, standard: plan.standard, seed: plan.seed },
        plan,
        fixer,
        observe,
        build: arena.original.clone(),
        cases: arena.attacks.iter().map(|_| Case::default()).collect(),
        attempts: Vec::new(),
        outlasted: Vec::new(),
        accepted: Vec::new(),
        wins: Vec::new(),
    };
    // If clean trials already fail, a fix's effect cannot be told from that noise, so none is tried.
    let (after, last_run) = if before.baseline.failed() > 0 {
        (before.clone(), None)
    } else {
        campaign.fix_and_prove(&before)?
    };
    let result = campaign.conclude(before, after, last_run)?;
    Ok((result, campaign.build, campaign.wins))
}

impl<'a> Campaign<'a> {
    fn arena(&self) -> &'a Arena {
        self.red.arena
    }

    /// Fixes the failing faults. Returns the final stack's scorecard on Red's seeds, and its last run.
    fn fix_and_prove(&mut self, before: &Scorecard) -> Result<(Scorecard, Option<LastRun>)> {
        let (mut after, mut last_run) = (before.clone(), None);
        let (mut fixes_measured, mut fixes_in_last_run) = (0, None);
        self.open_failing(before, false);
        loop {
            self.work_through_cases()?;
            if self.accepted.len() > fixes_measured {
                fixes_measured = self.accepted.len();
                after = self.red.attack_again(&self.build, Trials::new(self.plan.seed, self.plan.trials))?;
                if self.open_failing(&after, true) {
                    continue;
                }
            }
            // A stack gets one last run: repeating it until it passes would prove nothing.
            if fixes_in_last_run == Some(fixes_measured) {
                break;
            }
            let can_prove = self.cases.iter().all(|case| case.status != Status::Stuck);
            let run = match self.judge.last_run(self.red, &self.build, last_run.as_ref(), can_prove) {
                // A cap was reached. Return the fixes so far, unproven, so that their patch is still written.
                Err(_) if self.arena().is_capped() => return Ok((after, None)),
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
            if fault.score.unserved() > 0 && self.cases[index].status == Status::Closed {
                self.note_score(index, &fault.score);
                opened = true;
                if again {
                    (self.observe)(&FixEvent::Reopened { fault: &fault.name });
                }
            }
        }
        opened
    }

    fn note_score(&mut self, index: usize, score: &Score) {
        let links = score.weak_links.iter().map(|found| found.link.clone());
        let seeds = score.unserved_trials().map(|trial| trial.seed).take(WITNESSES_KEPT);
        self.note_failures(index, seeds.collect(), links);
    }

    fn note_summaries(&mut self, index: usize, trials: &[Summary]) {
        let failed = || trials.iter().filter_map(|trial| Some((trial.seed, trial.failure.as_deref()?)));
        let seeds = failed().map(|(seed, _)| seed).take(WITNESSES_KEPT).collect();
        self.note_failures(index, seeds, failed().flat_map(|(_, failure)| failure.weak_links.clone()));
    }

    fn note_failures(&mut self, index: usize, seeds: Vec<u64>, links: impl Iterator<Item = WeakLink>) {
        let case = &mut self.cases[index];
        (case.status, case.witnesses, case.seen_at) = (Status::Open, seeds, self.accepted.len());
        case.evidence.links.extend(links);
    }

    /// Works on open faults, then postponed ones, then stuck ones if a fix has been accepted since.
    fn work_through_cases(&mut self) -> Result<()> {
        loop {
            let first = |status| self.cases.iter().position(|case| case.status == status);
            let stale = || {
                self.cases
                    .iter()
                    .position(|case| case.status == Status::Stuck && case.seen_at < self.accepted.len())
            };
            let Some(index) = first(Status::Open).or(first(Status::Postponed)).or_else(stale) else {
                return Ok(());
            };
            let attack = &self.arena().attacks[index];
            if self.still_fails(index, attack)? {
                self.work_on(index, attack)?;
            } else {
                self.cases[index].status = Status::Closed;
                (self.observe)(&FixEvent::Covered { fault: &attack.fault.name });
            }
        }
    }

    fn still_fails(&mut self, index: usize, attack: &Attack) -> Result<bool> {
        if self.cases[index].seen_at == self.accepted.len() {
            return Ok(true);
        }
        let bout = Bout { build: &self.build, attack: Some(attack) };
        let trials =
            self.arena().summaries("look again", bout, &self.red.profile, &self.cases[index].witnesses)?;
        self.note_summaries(index, &trials);
        let failed = trials.iter().filter(|trial| trial.unserved()).count() as u64;
        if failed > 0 && attack.fault.is_combined() {
            let fixes = self.accepted.iter().map(|accepted| accepted.fix.clone()).collect();
            let outlasted =
                Outlasted { fault: attack.fault.name.clone(), fixes, trials: trials.len() as u64, failed };
            (self.observe)(&FixEvent::Outlasted(&outlasted));
            self.outlasted.push(outlasted);
        }
        Ok(failed > 0)
    }

    fn work_on(&mut self, index: usize, attack: &'a Attack) -> Result<()> {
        let (arena, fault) = (self.arena(), &attack.fault);
        let flaws = self.cases[index].evidence.flaws();
        let others_wait =
            self.cases.iter().enumerate().any(|(other, case)| other != index && case.status == Status::Open);
        while self.cases[index].attempts < MAX_ATTEMPTS_PER_FAULT {
            let (case, build) = (&self.cases[index], self.build.clone());
            // The shrunk trial only helps the fixer, so a failure to make it is ignored.
            let shrunk = LazyCell::new(|| {
                bulwark_prompts::specimen(arena, &build, attack, &case.witnesses).unwrap_or_default()
            });
            let entries = self.fixer.propose(Brief {
                target: &arena.target,
                profile: &self.red.profile,
                fault,
                stack: &build.stack,
                evidence: &case.evidence,
                others_wait,
                specimen: &|| (*shrunk).clone(),
            });
            if entries.is_empty() {
                break;
            }
            // Count only attempts that ran trials, so that a refused proposal does not change later seeds.
            let number = self.attempts.iter().filter(|attempt| attempt.trials > 0).count() as u64 + 1;
            let rulings = self.judge.contest(number, attack, &build, &entries)?;
            self.cases[index].attempts += 1;
            let winners: Vec<_> = entries
                .into_iter()
                .zip(rulings)
                .filter_map(|(entry, ruling)| self.minute(index, entry, ruling))
                .collect();
            // If no proposal was accepted, the current stack stays as it is.
            let Some((fix, build, ruling)) = winners.into_iter().next() else { continue };
            self.cases[index].status = Status::Closed;
            self.wins.push(Win {
                target: arena.target.name.clone(),
                fault: fault.name.clone(),
                flaws,
                fix: fix.clone(),
            });
            let without = std::mem::replace(&mut self.build, build);
            self.accepted.push(Accepted { attack, fix, without, witnesses: ruling.witnesses });
            self.reopen(&ruling.still_failing);
            return Ok(());
        }
        self.cases[index].status = if others_wait { Status::Postponed } else { Status::Stuck };
        if !others_wait {
            (self.observe)(&FixEvent::GaveUp { fault: &fault.name });
        }
        Ok(())
    }

    /// Records an attempt. If it was accepted, returns its name, its loaded stack and the Judge's decision.
    fn minute(
        &mut self,
        index: usize,
        Entry { fixer, proposal }: Entry,
        mut ruling: Ruling,
    ) -> Option<(String, Arc<Build>, Ruling)> {
        let proposal =
            proposal.unwrap_or_else(|_| Proposal::of(&format!("{fixer}: no proposal"), Vec::new()));
        let attempt = Attempt {
            fault: self.arena().attacks[index].fault.name.clone(),
            fix: proposal.name.clone(),
            fixer,
            accepted: ruling.accepted.is_some(),
            reasons: ruling.reasons.clone(),
            flags: ruling.flags.clone(),
            trials: ruling.trials,
            overhead: ruling.overhead,
            proposal: proposal.clone(),
        };
        (self.observe)(&FixEvent::Judged(&attempt));
        let (evidence, fix) = (&mut self.cases[index].evidence, attempt.fix.clone());
        evidence.links.append(&mut ruling.weak_links);
        // An accepted fix fell short if its fault reopens. A fix that only lost on cost may be tried again.
        let (fell_short, reasons) = (ruling.fell_short || attempt.accepted, attempt.reasons.clone());
        evidence.rejected.extend((!ruling.is_outdone).then_some(Rejected { proposal, fell_short, reasons }));
        self.attempts.push(attempt);
        Some((fix, ruling.accepted.take()?, ruling))
    }

    fn reopen(&mut self, still_failing: &[(String, Vec<Summary>)]) {
        for (index, attack) in self.arena().attacks.iter().enumerate() {
            let found = still_failing.iter().find(|(name, _)| *name == attack.fault.name);
            if let Some((name, trials)) = found.filter(|_| self.cases[index].status == Status::Closed) {
                self.note_summaries(index, trials);
                (self.observe)(&FixEvent::Reopened { fault: name });
            }
        }
    }

    /// Decides whether the run is proven, and gives the reasons if it is not.
    fn conclusion(&self, before: &Scorecard, after: &Scorecard, last_run: Option<&LastRun>) -> Conclusion {
        if last_run.is_none() && self.arena().is_capped() {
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
        let stuck = self.cases.iter().zip(&before.faults).filter(|(case, _)| case.status == Status::Stuck);
        failures.extend(stuck.map(|(case, fault)| {
            let why = why_no_timeout(&self.arena().target, &self.red.profile, &case.evidence);
            format!(
                "Blue has no fix that holds against `{}`.{}",
                fault.name,
                why.map_or(String::new(), |why| format!(" {why}"))
            )
        }));
        Conclusion::all([Conclusion::of(failures, Vec::new()), last_run.conclusion(before)])
    }

    fn conclude(&self, before: Scorecard, after: Scorecard, last_run: Option<LastRun>) -> Result<FixResult> {
        let (arena, target) = (self.arena(), &self.arena().target);
        let conclusion = self.conclusion(&before, &after, last_run.as_ref());
        let claim = last_run.as_ref().filter(|_| conclusion.held()).map(|run| Claim::of(target, run));
        let regressions = self
            .accepted
            .iter()
            .filter_map(|accepted| Regression::prove(arena, accepted, &self.build).transpose())
            .filter(|test| test.is_ok() || !self.arena().is_capped());
        let mut result = FixResult {
            schema: SCHEMA,
            proven: claim.is_some(),
            slo: self.plan.standard.slo,
            claim,
            obstacles: conclusion.reasons.clone(),
            conclusion,
            blast_radius: self.red.blast_radius(&before),
            before,
            after,
            proof: last_run.map(|run| run.scorecard),
            attempts: self.attempts.clone(),
            outlasted: self.outlasted.clone(),
            stack: self.build.stack.clone(),
            regressions: regressions.collect::<Result<_>>()?,
            remaining_risk: Vec::new(),
        };
        let untested = target
            .faults
            .iter()
            .filter(|fault| fault.enlisted == Enlisted::Always && arena.attack(&fault.name).is_err())
            .map(|fault| fault.name.clone());
        result.remaining_risk = result.assess_risk(target, untested);
        Ok(result)
    }
}
