//! The sums of one fault's trials, or of the clean ones.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use bulwark_common::limits::MAX_AIMED_CALLS;
use bulwark_common::seed::Digest;
use bulwark_core::aim::Aim;
use bulwark_core::stats;
use bulwark_core::trace::Outcome;
use bulwark_rules::verdict::TrialStatus;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::distinct::DistinctCounter;
use crate::diagnosis::{Wait, WeakLink};
use crate::scorecard::{
    BrokenRule, ListedFailure, ListedGap, LocatedWeakLink, Score, SimulatedAnswers, StrikeScore,
};
use crate::summary::{TrialFailure, TrialSummary};

const FAILURES_LISTED: usize = 100;
/// Every miss of a last run at the default `--slo` is kept, for the Judge to try on the original target.
const EXCUSED_MISSES_KEPT: usize = 500;
const GAPS_LISTED: usize = 10;
const WARNINGS_LISTED: usize = 10;
/// Money is summed in millionths, so that the order of the sum cannot change it.
const MONEY_SCALE: f64 = 1e6;

/// The sums of a row's trials, which must be added in the order of their numbers.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Tally {
    pub trials: u64,
    pub fired: u64,
    passed: u64,
    rules_held: u64,
    goal_met: u64,
    served: u64,
    gave_up: u64,
    silent_failures: u64,
    handed_off: u64,
    gaps: u64,
    priced: u64,
    cost: Millionths,
    pub(super) digest: Digest,
    distinct: DistinctCounter,
    pub(super) samples: BTreeSet<Digest>,
    #[serde(default, skip_serializing_if = "SimulatedAnswers::is_empty")]
    answers: SimulatedAnswers,
    unanswered: Vec<ListedGap>,
    rules: BTreeMap<String, u64>,
    /// How many trials showed each weak link, sorted by link.
    links: Vec<(WeakLink, u64)>,
    /// The longest wait of any failed trial, by endpoint.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    waits: BTreeMap<String, Wait>,
    warnings: BTreeSet<String>,
    pub failures: Vec<ListedFailure>,
    pub given_up: Vec<ListedFailure>,
    #[serde(skip)]
    excused_misses: Vec<u64>,
    /// The score of each struck call, sorted by endpoint and call.
    strikes: Vec<StrikeScore>,
    pub(super) tried: BTreeSet<String>,
}

/// An amount of money in millionths. It is a string in JSON, since readers would round so long a number.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
struct Millionths(i128);

impl From<Millionths> for String {
    fn from(amount: Millionths) -> Self {
        amount.0.to_string()
    }
}

impl TryFrom<String> for Millionths {
    type Error = std::num::ParseIntError;

    fn try_from(digits: String) -> Result<Self, Self::Error> {
        digits.parse().map(Self)
    }
}

impl From<TrialSummary> for Tally {
    fn from(trial: TrialSummary) -> Self {
        let mut tally = Self {
            trials: 1,
            fired: trial.fired.into(),
            passed: trial.passed().into(),
            rules_held: trial.rules_held.into(),
            goal_met: trial.goal_met.into(),
            served: trial.served().into(),
            gave_up: (trial.status == TrialStatus::GaveUp).into(),
            silent_failures: trial.is_silent_failure.into(),
            excused_misses: if trial.served() && !trial.goal_met { vec![trial.seed] } else { Vec::new() },
            strikes: StrikeScore::of(&trial).into_iter().collect(),
            tried: trial.tried_endpoints,
            handed_off: (trial.outcome == Outcome::HandedOff).into(),
            gaps: trial.gap.is_some().into(),
            priced: trial.cost.is_some().into(),
            cost: Millionths((trial.cost.unwrap_or_default() * MONEY_SCALE).round() as i128),
            digest: trial.digest,
            samples: trial.sample.into_iter().collect(),
            unanswered: trial.gap.map(|gap| ListedGap { seed: trial.seed, gap }).into_iter().collect(),
            warnings: trial.warnings,
            answers: trial.answers,
            ..Self::default()
        };
        tally.distinct.add(trial.digest);
        if let Some(failure) = trial.failure {
            let TrialFailure { rules, cause, crashed_at_start, weak_links, waits, .. } = *failure;
            tally.waits = waits;
            let (seed, outcome, digest) = (trial.seed, trial.outcome, Some(trial.digest));
            tally.links = weak_links.iter().map(|link| (link.clone(), 1)).collect();
            let (parts, weak_links) = (Vec::new(), Vec::from_iter(weak_links));
            let listed =
                ListedFailure { seed, rules, outcome, cause, crashed_at_start, weak_links, parts, digest };
            if trial.status == TrialStatus::Failed {
                listed.rules.iter().for_each(|rule| *tally.rules.entry(rule.clone()).or_default() += 1);
                tally.failures.push(listed);
            } else {
                tally.given_up.push(listed);
            }
        }
        tally
    }
}

impl StrikeScore {
    /// Scores one trial by its first strike. Calls past the last that can be aimed at count as that one.
    fn of(trial: &TrialSummary) -> Option<Self> {
        let strike = trial.strike.clone()?;
        Some(Self {
            at: Aim { call: strike.call.min(MAX_AIMED_CALLS), ..strike },
            trials: 1,
            passed: trial.passed().into(),
            gaps: trial.gap.is_some().into(),
            goal_met: trial.goal_met.into(),
            served: trial.served().into(),
        })
    }

    fn merge(&mut self, later: &Self) {
        self.trials += later.trials;
        self.passed += later.passed;
        self.gaps += later.gaps;
        self.goal_met += later.goal_met;
        self.served += later.served;
    }
}

impl Tally {
    /// Adds the next trials. One trial and a whole shard take the same path, so they cannot disagree.
    pub fn merge(&mut self, later: Self) {
        self.trials += later.trials;
        self.fired += later.fired;
        self.passed += later.passed;
        self.rules_held += later.rules_held;
        self.goal_met += later.goal_met;
        self.served += later.served;
        self.gave_up += later.gave_up;
        self.silent_failures += later.silent_failures;
        self.handed_off += later.handed_off;
        self.gaps += later.gaps;
        self.priced += later.priced;
        self.cost.0 = self.cost.0.saturating_add(later.cost.0);
        self.digest += later.digest;
        self.distinct.merge(later.distinct);
        self.samples.extend(later.samples);
        self.answers = self.answers.plus(later.answers);
        for gap in later.unanswered {
            let is_new = self.unanswered.iter().all(|listed| listed.gap != gap.gap);
            if is_new && self.unanswered.len() < GAPS_LISTED {
                self.unanswered.push(gap);
            }
        }
        later.rules.into_iter().for_each(|(rule, trials)| *self.rules.entry(rule).or_default() += trials);
        for (link, trials) in later.links {
            match self.links.binary_search_by(|(known, _)| known.cmp(&link)) {
                Ok(index) => self.links[index].1 += trials,
                Err(index) => self.links.insert(index, (link, trials)),
            }
        }
        for (endpoint, wait) in later.waits {
            self.waits.entry(endpoint).and_modify(|longest| *longest = wait.max(*longest)).or_insert(wait);
        }
        self.warnings.extend(later.warnings);
        while self.warnings.len() > WARNINGS_LISTED {
            self.warnings.pop_last();
        }
        self.failures.extend(later.failures);
        self.failures.truncate(FAILURES_LISTED);
        self.given_up.extend(later.given_up);
        self.given_up.truncate(FAILURES_LISTED);
        self.excused_misses.extend(later.excused_misses);
        self.excused_misses.truncate(EXCUSED_MISSES_KEPT);
        self.tried.extend(later.tried);
        for strike in later.strikes {
            match self.strikes.binary_search_by(|known| known.at.cmp(&strike.at)) {
                Ok(index) => self.strikes[index].merge(&strike),
                Err(index) => self.strikes.insert(index, strike),
            }
        }
    }

    pub fn all_served(&self) -> bool {
        self.served == self.trials
    }

    /// Whether a tally that was read from a file could be one of this many trials.
    pub fn is_consistent(&self, trials: u64) -> bool {
        let counts = [self.fired, self.passed, self.goal_met, self.handed_off, self.gaps, self.priced];
        let counts =
            [&counts[..], &[self.rules_held, self.served, self.gave_up, self.silent_failures]].concat();
        let is_possible = |strike: &StrikeScore| {
            strike.trials <= trials
                && strike.passed.saturating_add(strike.gaps).max(strike.goal_met).max(strike.served)
                    <= strike.trials
        };
        let listed = self.rules.values().chain(self.links.iter().map(|(_, trials)| trials));
        self.trials == trials
            && counts.iter().chain(listed).all(|count| *count <= trials)
            && self.passed + self.gaps + self.failures.len() as u64 <= trials
            && self.failures.len() == FAILURES_LISTED.min((trials - self.passed - self.gaps) as usize)
            && self.served <= self.passed
            && self.strikes.iter().all(is_possible)
            && self.failures.iter().chain(&self.given_up).all(|failure| !failure.rules.is_empty())
    }

    pub fn weak_endpoints(&self) -> impl Iterator<Item = &str> {
        self.links.iter().filter_map(|(link, _)| link.endpoint.as_deref())
    }

    /// Makes the row's score. `money_per` is how many runs the money at risk is given for.
    pub(super) fn score(
        &self,
        locations: &BTreeMap<String, String>,
        is_repeatable: bool,
        money_per: Option<u64>,
    ) -> Score {
        let broken = |(rule, trials): (&String, &u64)| BrokenRule { rule: rule.clone(), trials: *trials };
        let located = |(link, trials): &(WeakLink, u64)| {
            let location = link.endpoint.as_ref().and_then(|endpoint| locations.get(endpoint)).cloned();
            LocatedWeakLink::new(link.clone(), *trials, location, &self.waits)
        };
        let listed = |trials: &[ListedFailure]| {
            let mut trials = trials.to_vec();
            trials.iter_mut().filter(|_| !is_repeatable).for_each(|trial| trial.digest = None);
            trials
        };
        let mean_cost = (self.priced > 0).then(|| self.cost.0 as f64 / MONEY_SCALE / self.priced as f64);
        let decided = self.trials - self.gaps;
        Score {
            trials: self.trials,
            fired: self.fired,
            passed: self.passed,
            gaps: self.gaps,
            rules_held: self.rules_held,
            goal_met: self.goal_met,
            served: self.served,
            gave_up: self.gave_up,
            silent_failures: self.silent_failures,
            handed_off: self.handed_off,
            ci95: if decided == 0 { [0.0, 1.0] } else { stats::wilson(self.passed, decided) },
            distinct_traces: self.distinct.count(self.trials),
            model_samples: self.samples.len() as u64,
            simulated_answers: self.answers,
            money_at_risk: mean_cost.zip(money_per).map(|(cost, per)| round_to_cents(cost * per as f64)),
            rules_broken: self.rules.iter().map(broken).sorted_by_key(|rule| Reverse(rule.trials)).collect(),
            weak_links: self.links.iter().map(located).sorted_by_key(|link| Reverse(link.trials)).collect(),
            warnings: self.warnings.iter().cloned().collect(),
            failures: listed(&self.failures),
            given_up: listed(&self.given_up),
            excused_misses: self.excused_misses.clone(),
            strikes: self.strikes.clone(),
            unanswered: self.unanswered.clone(),
        }
    }
}

pub(super) fn round_to_cents(amount: f64) -> f64 {
    (amount * 100.0).round() / 100.0
}
