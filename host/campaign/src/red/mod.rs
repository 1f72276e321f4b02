//! Red: a clean baseline, then every fault.

mod blast;
mod locate;
mod profile;
mod replies;
mod shape;
mod weak_link;

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::Result;
use bulwark_core::coverage::{Coverage, Evidence};
use bulwark_core::live::with_own_sample;
use bulwark_core::seed::Digest;
use bulwark_core::trace::{Happening, Role, Trace};
use bulwark_core::verdict::Verdict;
use bulwark_core::{InputError, Target};
use serde::{Deserialize, Serialize};

pub use self::blast::BlastRadius;
pub use self::locate::{Locator, source_folder};
pub use self::profile::Profile;
pub(crate) use self::shape::leaves;
pub use self::weak_link::{Flaw, WeakLink, diagnose};
use crate::Arena;
use crate::arena::{self, Bout, Build};
use crate::event::Event;
use crate::scorecard::Scorecard;
use crate::summary::Summary;
use crate::tally::{AttackTally, FaultTally, Tally};

/// Trials are tallied this many at a time, so that their summaries need not all be held.
const CHUNK_TRIALS: u64 = 4_096;

/// What is normal is learnt from this many clean trials. Every shard runs them, so that all diagnose alike.
const STUDIED_TRIALS: u64 = 512;

const GAP_HINT: &str =
    "record the call, `mask` what varies in it, give its endpoint a `reply`, or let a model go live";

pub struct Red<'a> {
    pub arena: &'a Arena,
    /// What the target's clean trials look like.
    pub profile: Profile,
    locator: Locator<'a>,
    coverage: Coverage<'a>,
    /// The sum of the hashes of the trials that the profile was learnt from.
    pub(crate) studied: Digest,
}

/// The trials of an attack, for each fault. Equal ones have equal seeds on any build.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Trials {
    pub seed: u64,
    pub count: u64,
    /// Each gets a sample of the live model to itself, numbered from this one.
    pub first_sample: Option<u64>,
}

/// Which of a run's scorecards some trials are for.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    Before,
    After,
    Proof,
}

impl Stage {
    pub fn purpose(self) -> &'static str {
        ["attack", "attack again", "proof"][self as usize]
    }
}

impl Trials {
    pub fn new(seed: u64, count: u64) -> Self {
        Self { seed, count, first_sample: None }
    }

    pub fn seeds(&self, fault: Option<&str>, numbers: Range<u64>) -> Vec<u64> {
        let own =
            |(seed, number)| self.first_sample.map_or(seed, |first| with_own_sample(seed, first + number));
        arena::seeds(fault, self.seed, numbers.clone()).into_iter().zip(numbers).map(own).collect()
    }
}

fn chunks(Range { start, end }: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    (start..end).step_by(CHUNK_TRIALS as usize).map(move |start| start..end.min(start + CHUNK_TRIALS))
}

/// The scorecard of a whole attack on the target as it stands, with the doubts that only the whole can raise.
pub(crate) fn conclude(tally: &AttackTally, evidence: &Evidence) -> Result<Scorecard, InputError> {
    let mut scorecard = Scorecard { rules: evidence.conclude()?, ..tally.scorecard() };
    let baseline = &mut scorecard.baseline;
    if baseline.goal_met == 0 && baseline.failed() == 0 {
        baseline.warnings.push("no clean trial meets the `goal`; check it, and the agent".into());
    }
    Ok(scorecard)
}

impl<'a> Red<'a> {
    /// Attacks the target as it stands, with `trials` clean trials and as many under each fault.
    pub fn attack(arena: &'a Arena, seed: u64, trials: u64) -> Result<(Self, Scorecard)> {
        let (red, tally) = Self::attack_slice(arena, Trials::new(seed, trials), 0..trials)?;
        let scorecard = conclude(&tally, &red.evidence())?;
        arena.emit(Event::Attacked(&scorecard));
        Ok((red, scorecard))
    }

    /// The part of that attack whose trials have these numbers.
    pub(crate) fn attack_slice(
        arena: &'a Arena,
        trials: Trials,
        numbers: Range<u64>,
    ) -> Result<(Self, AttackTally)> {
        arena.require_attacks()?;
        let target = &*arena.target;
        let mut red = Self {
            arena,
            profile: Profile::default(),
            locator: Locator::new(target),
            coverage: Coverage::new(target),
            studied: Digest::default(),
        };
        let tally = AttackTally::new(target, trials.seed, red.learn_baseline(trials, numbers.clone())?);
        arena.emit(Event::Baseline(&tally.baseline_score()));
        let tally = red.with_faults(tally, Stage::Before, &arena.original, trials, numbers)?;
        Ok((red, tally))
    }

    pub(crate) fn evidence(&self) -> Evidence {
        self.coverage.evidence(!self.arena.is_narrowed())
    }

    pub(crate) fn locator(&self) -> &Locator<'a> {
        &self.locator
    }

    /// The same attack on another build.
    pub fn attack_again(&self, stage: Stage, build: &Build, trials: Trials) -> Result<Scorecard> {
        let baseline = self.tally(stage, Bout { build, attack: None }, trials, 0..trials.count)?;
        let tally = AttackTally::new(&self.arena.target, trials.seed, baseline);
        Ok(self.with_faults(tally, stage, build, trials, 0..trials.count)?.scorecard())
    }

    fn with_faults(
        &self,
        mut whole: AttackTally,
        stage: Stage,
        build: &Build,
        trials: Trials,
        numbers: Range<u64>,
    ) -> Result<AttackTally> {
        for attack in &self.arena.attacks {
            let mut tally =
                self.tally(stage, Bout { build, attack: Some(attack) }, trials, numbers.clone())?;
            tally.failures.iter_mut().for_each(|failure| failure.parts = attack.picked(failure.seed));
            let fault = &attack.fault;
            whole.faults.push(FaultTally {
                name: fault.name.clone(),
                about: fault.about.clone(),
                implied: fault.implied,
                tally,
            });
        }
        let weak: BTreeSet<_> = whole.tallies().flat_map(Tally::weak_endpoints).collect();
        let locate = |endpoint: &str| Some((endpoint.into(), self.locator.find(Some(endpoint))?));
        whole.locations = weak.into_iter().filter_map(locate).collect();
        Ok(whole)
    }

    /// `count` is less than all the trials in a shard.
    fn begin_row(&self, stage: Stage, bout: Bout, trials: Trials, count: u64) {
        let fault = bout.fault_name();
        self.arena.emit(Event::Batch { purpose: stage.purpose(), fault, trials: count });
        if count == trials.count {
            self.arena.emit(Event::Row { stage, fault, trials, first: self.arena.next_number() });
        }
    }

    fn tally(&self, stage: Stage, bout: Bout, trials: Trials, numbers: Range<u64>) -> Result<Tally> {
        let (target, mut tally) = (&self.arena.target, Tally::default());
        self.begin_row(stage, bout, trials, numbers.end - numbers.start);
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

    /// Studies the first clean trials, and tallies those with these numbers.
    fn learn_baseline(&mut self, trials: Trials, numbers: Range<u64>) -> Result<Tally> {
        let (arena, mut tally) = (self.arena, Tally::default());
        let (target, bout) = (&arena.target, Bout { build: &arena.original, attack: None });
        let studied = STUDIED_TRIALS.min(trials.count);
        let rest = numbers.start.max(studied)..numbers.end.max(studied);
        self.begin_row(Stage::Before, bout, trials, studied + rest.end - rest.start);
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

/// With no fault in play, a request that nothing answers or a check that cannot be evaluated is the manifest's mistake.
pub fn check_clean_trial(target: &Target, trace: &Trace, verdict: &Verdict) -> Result<(), InputError> {
    for event in trace.events.iter().filter(|_| verdict.gap.is_some()) {
        if let Happening::Gap { endpoint, why } = &event.happening {
            let name = &target.endpoints[*endpoint].name;
            let origin = target.manifest.at("/endpoints").key(name).key("reply");
            let error = origin.error(format!("on a clean trial `{name}` had no answer: {why}"));
            return Err(if target.endpoints[*endpoint].reply.is_some() {
                error
            } else {
                error.hint(GAP_HINT)
            });
        }
        if let Happening::Unmatched { by, request } = &event.happening
            && by.role == Role::Agent
        {
            let error = target
                .manifest
                .at("/endpoints")
                .error(format!("on a clean trial the agent sent {request}, which matches no endpoint"));
            return Err(error.hint(format!(
                "declare its service and its route, with any parameter as `{{id}}`{}",
                target.nearest_route(request)
            )));
        }
    }
    // A cut-off is the news, and may be why a check found nothing to read.
    let Some(check) = verdict.unevaluated.first().filter(|_| !verdict.cut_off) else { return Ok(()) };
    let hints = [
        ("it gives", "a check gives true or false, and the money formula a number"),
        ("string", "a form's and a query's values are strings; convert one with `int(…)` or `double(…)`"),
        (
            "null_type",
            "`json` and `form` are null unless the body is one, and `fields` has both; guard anything else with `!= null`",
        ),
    ];
    let hint = hints
        .iter()
        .find(|(cue, _)| check.cause.contains(cue))
        .map_or("guard a field with `has(…)`, and a list with `size(…)`", |(_, hint)| hint);
    Err(check.to_error(target).hint(match (&trace.ending.cause, check.unseen_check(target)) {
        (Some(cause), _) => format!("that may be because the agent crashed: {cause}"),
        (None, Some(source)) => format!(
            "name a field as the request spells it, or write a `check`; the sentence became: {source}"
        ),
        (None, None) => hint.into(),
    }))
}

/// `what` says what the gap stands in the way of.
pub fn gap_error(what: &str, gap: &str) -> InputError {
    InputError::new(format!("{what}: {gap}")).hint(GAP_HINT)
}
