//! Red: a clean baseline, then every fault.

mod locate;
mod profile;
mod replies;
mod shape;
mod weak_link;

use anyhow::Result;
use bulwark_core::coverage::Coverage;
use bulwark_core::live::with_own_sample;
use bulwark_core::trace::{Happening, Role, Trace};
use bulwark_core::verdict::Verdict;
use bulwark_core::{InputError, Target};

pub use self::locate::Locator;
pub use self::profile::Profile;
pub use self::weak_link::{Flaw, WeakLink, diagnose};
use crate::Arena;
use crate::arena::{Bout, Build};
use crate::event::Event;
use crate::scorecard::{FaultScore, Score, Scorecard, Tally};
use crate::summary::Summary;

/// Trials are tallied this many at a time, so that their summaries need not all be held.
const CHUNK_TRIALS: u64 = 4_096;

/// The clean trials whose replies are studied for their shape, which costs as much as the trial.
const STUDIED_TRIALS: u64 = 512;

const GAP_HINT: &str =
    "record the call, `mask` what varies in it, give its endpoint a `reply`, or let a model go live";

pub struct Red<'a> {
    pub arena: &'a Arena,
    /// What the target's clean trials look like.
    pub profile: Profile,
    locator: Locator<'a>,
    coverage: Coverage<'a>,
}

/// The trials of an attack, for each fault. Equal ones have equal seeds on any build.
#[derive(Clone, Copy)]
pub struct Trials {
    pub seed: u64,
    pub count: u64,
    /// Each gets a sample of the live model to itself, numbered from this one.
    pub first_sample: Option<u64>,
}

impl Trials {
    pub fn new(seed: u64, count: u64) -> Self {
        Self { seed, count, first_sample: None }
    }

    fn seeds(&self, bout: Bout, numbers: std::ops::Range<u64>) -> Vec<u64> {
        let own =
            |(seed, number)| self.first_sample.map_or(seed, |first| with_own_sample(seed, first + number));
        bout.seeds(self.seed, numbers.clone()).into_iter().zip(numbers).map(own).collect()
    }
}

fn chunks(trials: u64) -> impl Iterator<Item = std::ops::Range<u64>> {
    (0..trials).step_by(CHUNK_TRIALS as usize).map(move |start| start..trials.min(start + CHUNK_TRIALS))
}

impl<'a> Red<'a> {
    /// Attacks the target as it stands, with `trials` clean trials and as many under each fault.
    pub fn attack(arena: &'a Arena, seed: u64, trials: u64) -> Result<(Self, Scorecard)> {
        arena.require_attacks()?;
        let target = &*arena.target;
        let mut red = Self {
            arena,
            profile: Profile::default(),
            locator: Locator::new(target),
            coverage: Coverage::new(target),
        };
        let baseline = red.learn_baseline(seed, trials)?;
        arena.emit(Event::Baseline(&baseline));
        let mut scorecard = red.scorecard("attack", &arena.original, baseline, Trials::new(seed, trials))?;
        scorecard.rules = red.coverage.conclude(!arena.is_narrowed())?;
        arena.emit(Event::Attacked(&scorecard));
        Ok((red, scorecard))
    }

    /// The same attack on another build.
    pub fn attack_again(&self, purpose: &str, build: &Build, trials: Trials) -> Result<Scorecard> {
        let baseline = self.score(purpose, Bout { build, attack: None }, trials)?;
        self.scorecard(purpose, build, baseline, trials)
    }

    fn scorecard(&self, purpose: &str, build: &Build, baseline: Score, trials: Trials) -> Result<Scorecard> {
        let faults = self.arena.attacks.iter().map(|attack| {
            let mut score = self.score(purpose, Bout { build, attack: Some(attack) }, trials)?;
            score.failures.iter_mut().for_each(|failure| failure.parts = attack.picked(failure.seed));
            Ok(FaultScore::new(&attack.fault, score))
        });
        Ok(Scorecard::new(&self.arena.target, trials.seed, baseline, faults.collect::<Result<_>>()?))
    }

    fn score(&self, purpose: &str, bout: Bout, trials: Trials) -> Result<Score> {
        let (target, mut tally) = (&self.arena.target, Tally::default());
        self.arena.emit(Event::Batch { purpose, fault: bout.fault_name(), trials: trials.count });
        for numbers in chunks(trials.count) {
            let summarise = |seed, trace: &Trace, verdict: &Verdict| {
                self.coverage.add(trace, verdict);
                Ok(Summary::of(target, &self.profile, seed, trace, verdict))
            };
            self.arena
                .trials(bout, &trials.seeds(bout, numbers), summarise)?
                .into_iter()
                .for_each(|trial| tally.add(trial));
        }
        Ok(tally.score(target, &self.locator))
    }

    fn learn_baseline(&mut self, seed: u64, trials: u64) -> Result<Score> {
        let (target, mut tally) = (&self.arena.target, Tally::default());
        let bout = Bout { build: &self.arena.original, attack: None };
        self.arena.emit(Event::Batch { purpose: "attack", fault: None, trials });
        let to_study = std::collections::BTreeSet::from_iter(bout.seeds(seed, 0..STUDIED_TRIALS.min(trials)));
        for numbers in chunks(trials) {
            let studied = self.arena.trials(bout, &bout.seeds(seed, numbers), |seed, trace, verdict| {
                check_clean_trial(target, trace, verdict)?;
                self.coverage.add(trace, verdict);
                let profile = if to_study.contains(&seed) {
                    Profile::studied(target, trace)
                } else {
                    Profile::of(trace)
                };
                Ok((Summary::of(target, &Profile::default(), seed, trace, verdict), profile))
            })?;
            for (trial, profile) in studied {
                self.profile.merge(profile);
                tally.add(trial);
            }
        }
        let mut baseline = tally.score(target, &self.locator);
        if baseline.goal_met == 0 && baseline.failed() == 0 {
            baseline.warnings.push("no clean trial meets the `goal`; check it, and the agent".into());
        }
        Ok(baseline)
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
