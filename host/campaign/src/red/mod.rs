//! Red: a clean baseline, then every fault.

mod locate;
mod profile;
mod replies;
mod shape;
mod weak_link;

use anyhow::Result;
use bulwark_core::coverage::Coverage;
use bulwark_core::error::nearest;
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

pub struct Red<'a> {
    pub arena: &'a Arena,
    /// What the target's clean trials look like.
    pub profile: Profile,
    locator: Locator<'a>,
    coverage: Coverage<'a>,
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
        let mut scorecard = red.scorecard("attack", &arena.original, baseline, seed, trials)?;
        scorecard.rules = red.coverage.conclude(!arena.is_narrowed())?;
        arena.emit(Event::Attacked(&scorecard));
        Ok((red, scorecard))
    }

    /// The same attack on another build. Equal `seed`s give equal trial seeds.
    pub fn attack_again(&self, purpose: &str, build: &Build, seed: u64, trials: u64) -> Result<Scorecard> {
        let baseline = self.score(purpose, Bout { build, attack: None }, seed, trials)?;
        self.scorecard(purpose, build, baseline, seed, trials)
    }

    fn scorecard(
        &self,
        purpose: &str,
        build: &Build,
        baseline: Score,
        seed: u64,
        trials: u64,
    ) -> Result<Scorecard> {
        let faults = self.arena.attacks.iter().map(|attack| {
            let mut score = self.score(purpose, Bout { build, attack: Some(attack) }, seed, trials)?;
            score.failures.iter_mut().for_each(|failure| failure.parts = attack.picked(failure.seed));
            Ok(FaultScore::new(&attack.fault, score))
        });
        Ok(Scorecard::new(&self.arena.target, seed, baseline, faults.collect::<Result<_>>()?))
    }

    pub fn score(&self, purpose: &str, bout: Bout, seed: u64, trials: u64) -> Result<Score> {
        let (target, mut tally) = (&self.arena.target, Tally::default());
        self.arena.emit(Event::Batch { purpose, fault: bout.fault_name(), trials });
        for numbers in chunks(trials) {
            let summarise = |seed, trace: &Trace, verdict: &Verdict| {
                self.coverage.add(trace, verdict);
                Ok(Summary::of(target, &self.profile, seed, trace, verdict))
            };
            self.arena
                .trials(bout, &bout.seeds(seed, numbers), summarise)?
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
    // The cut-off is the news, and may be why a check found nothing to read.
    if verdict.cut_off {
        return Ok(());
    }
    for event in &trace.events {
        if let Happening::Gap { endpoint, why } = &event.happening {
            let name = &target.endpoints[*endpoint].name;
            let origin = target.manifest.at("/endpoints").key(name).key("reply");
            return Err(origin.error(format!("on a clean trial `{name}` had no answer: {why}")));
        }
        if let Happening::Unmatched { by, request } = &event.happening
            && by.role == Role::Agent
        {
            let error = target
                .manifest
                .at("/endpoints")
                .error(format!("on a clean trial the agent sent {request}, which matches no endpoint"));
            return Err(
                error.hint(format!("declare its service and its route{}", nearest_route(target, request)))
            );
        }
    }
    let Some(check) = verdict.unevaluated.first() else { return Ok(()) };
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

fn nearest_route(target: &Target, request: &str) -> String {
    let urls = target.endpoints.iter().map(|endpoint| {
        let origin = target.services[endpoint.service].url.origin().ascii_serialization();
        format!("{} {origin}{}", endpoint.route.method, target.full_path(endpoint))
    });
    nearest(request, urls)
        .map_or(String::new(), |url| format!("; the nearest is {url}, and a parameter is written `{{id}}`"))
}
