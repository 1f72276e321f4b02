//! The result of an attack: what `chaos --json` prints.

use std::collections::{BTreeMap, BTreeSet};

use bulwark_core::coverage::RuleCoverage;
use bulwark_core::fault::Fault;
use bulwark_core::seed::Digest;
use bulwark_core::trace::Outcome;
use bulwark_core::{SCHEMA, Target, stats};
use serde::Serialize;

use crate::red::{Locator, WeakLink};
use crate::summary::Summary;

const FAILURES_LISTED: usize = 100;
const GAPS_LISTED: usize = 10;
const WARNINGS_LISTED: usize = 10;
/// Money is summed in millionths, so that the order of the sum cannot change it.
const MONEY_SCALE: f64 = 1e6;

#[derive(Debug, Clone, Serialize)]
pub struct Scorecard {
    pub schema: u32,
    pub target: String,
    pub seed: u64,
    pub hermetic: bool,
    pub model: ModelKind,
    /// The sum of the hashes of all traces.
    pub digest: Option<Digest>,
    /// The share of passing trials, over the faults that fired at all. Gaps are not in it.
    pub resilience: Option<f64>,
    pub money_at_risk: Option<MoneyAtRisk>,
    pub baseline: Score,
    pub faults: Vec<FaultScore>,
    /// Only for the attack on the target as it stands.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub rules: Vec<RuleCoverage>,
}

/// Where the model's answers come from, and so what trials can show of it.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ModelKind {
    /// From the manifest or a backend component, or there is no model.
    Scripted,
    Replayed,
    Live,
}

#[derive(Debug, Clone, Serialize)]
pub struct MoneyAtRisk {
    /// The mean over the faults that fired.
    pub amount: f64,
    pub currency: String,
    pub per: u64,
    pub unit: String,
}

#[derive(Debug, Clone, Serialize)]
pub struct FaultScore {
    pub name: String,
    pub about: Option<String>,
    /// It need not fire: it came with a pack for any target, or a finding stages it.
    pub implied: bool,
    #[serde(flatten)]
    pub score: Score,
}

#[derive(Debug, Clone, Serialize)]
pub struct Score {
    pub trials: u64,
    pub fired: u64,
    pub passed: u64,
    /// Trials that met a gap in the backend, and neither passed nor failed.
    pub gaps: u64,
    pub goal_met: u64,
    pub handed_off: u64,
    pub ci95: [f64; 2],
    pub distinct_traces: u64,
    /// How many distinct samples of a real model the trials had between them.
    pub model_samples: u64,
    pub money_at_risk: Option<f64>,
    /// Most often broken first.
    pub rules_broken: Vec<BrokenRule>,
    pub weak_links: Vec<FoundLink>,
    pub warnings: Vec<String>,
    pub failures: Vec<ListedFailure>,
    /// The first few that differ.
    pub unanswered: Vec<ListedGap>,
    #[serde(skip)]
    pub digest: Digest,
}

#[derive(Debug, Clone, Serialize)]
pub struct BrokenRule {
    pub rule: String,
    pub trials: u64,
}

#[derive(Debug, Clone, Serialize)]
pub struct FoundLink {
    #[serde(flatten)]
    pub link: WeakLink,
    pub says: String,
    /// The call in the agent's source, as `file:line`.
    pub location: Option<String>,
    pub trials: u64,
}

#[derive(Debug, Clone, Serialize)]
pub struct ListedFailure {
    pub seed: u64,
    pub rules: Vec<String>,
    pub outcome: Outcome,
    pub cause: Option<String>,
    /// For a fault with `pick`: the parts that this seed picked.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub parts: Vec<String>,
    /// What `replay` gives for this seed.
    pub digest: Option<Digest>,
}

#[derive(Debug, Clone, Serialize)]
pub struct ListedGap {
    pub seed: u64,
    pub gap: String,
}

impl Score {
    /// The trials that passed or failed.
    pub fn decided(&self) -> u64 {
        self.trials - self.gaps
    }

    pub fn failed(&self) -> u64 {
        self.decided() - self.passed
    }
}

impl FoundLink {
    pub fn new(link: WeakLink, trials: u64, locator: &Locator) -> Self {
        Self { says: link.to_string(), location: locator.find(link.endpoint.as_deref()), link, trials }
    }
}

impl FaultScore {
    pub fn new(fault: &Fault, score: Score) -> Self {
        Self { name: fault.name.clone(), about: fault.about.clone(), implied: fault.implied, score }
    }
}

impl Scorecard {
    pub fn new(target: &Target, seed: u64, baseline: Score, faults: Vec<FaultScore>) -> Self {
        let mut digest = baseline.digest;
        faults.iter().for_each(|fault| digest += fault.score.digest);
        let fired = || faults.iter().map(|fault| &fault.score).filter(|score| score.fired > 0);
        let (passed, trials) =
            fired().fold((0, 0), |(passed, trials), score| (passed + score.passed, trials + score.decided()));
        let amounts: Vec<f64> = fired().filter_map(|score| score.money_at_risk).collect();
        let money_at_risk = target.money.as_ref().filter(|_| !amounts.is_empty()).map(|money| MoneyAtRisk {
            amount: cents(amounts.iter().sum::<f64>() / amounts.len() as f64),
            currency: money.currency.clone(),
            per: money.per,
            unit: money.unit.clone(),
        });
        let is_replayed =
            faults.iter().map(|fault| &fault.score).chain([&baseline]).any(|score| score.model_samples > 0);
        Self {
            model: match (target.has_live_model(), is_replayed) {
                (true, _) => ModelKind::Live,
                (_, true) => ModelKind::Replayed,
                _ => ModelKind::Scripted,
            },
            schema: SCHEMA,
            target: target.name.clone(),
            seed,
            hermetic: target.is_hermetic(),
            digest: target.is_hermetic().then_some(digest),
            resilience: (trials > 0).then(|| passed as f64 / trials as f64),
            money_at_risk,
            baseline,
            faults,
            rules: Vec::new(),
        }
    }

    /// The faults that were asked for by name and never fired.
    pub fn duds(&self) -> impl Iterator<Item = &FaultScore> {
        self.faults.iter().filter(|fault| fault.score.fired == 0 && !fault.implied)
    }

    pub fn scores(&self) -> impl Iterator<Item = &Score> {
        self.faults.iter().map(|fault| &fault.score).chain([&self.baseline])
    }

    pub fn gaps(&self) -> u64 {
        self.scores().map(|score| score.gaps).sum()
    }

    /// Every rule held, and the attack really happened.
    pub fn held(&self) -> bool {
        self.scores().all(|score| score.passed == score.trials)
            && self.duds().next().is_none()
            && self.resilience.is_some()
    }
}

fn cents(amount: f64) -> f64 {
    (amount * 100.0).round() / 100.0
}

/// Adds up trials, in the order of their seeds.
#[derive(Default)]
pub struct Tally {
    trials: u64,
    fired: u64,
    passed: u64,
    goal_met: u64,
    handed_off: u64,
    digest: Digest,
    distinct: BTreeSet<Digest>,
    samples: BTreeSet<Digest>,
    gaps: u64,
    unanswered: Vec<ListedGap>,
    priced: u64,
    cost: i128,
    rules: BTreeMap<String, u64>,
    links: BTreeMap<WeakLink, u64>,
    warnings: BTreeSet<String>,
    failures: Vec<ListedFailure>,
}

impl Tally {
    pub fn add(&mut self, trial: Summary) {
        self.trials += 1;
        self.fired += u64::from(trial.fired);
        self.passed += u64::from(trial.passed());
        self.goal_met += u64::from(trial.goal_met);
        self.handed_off += u64::from(trial.outcome == Outcome::HandedOff);
        self.digest += trial.digest;
        self.distinct.insert(trial.digest);
        self.priced += u64::from(trial.cost.is_some());
        self.cost = self.cost.saturating_add((trial.cost.unwrap_or_default() * MONEY_SCALE).round() as i128);
        self.warnings.extend(trial.warnings.into_iter().take(WARNINGS_LISTED - self.warnings.len()));
        self.samples.extend(trial.sample);
        self.gaps += u64::from(trial.gap.is_some());
        let is_new = |gap: &String| {
            self.unanswered.len() < GAPS_LISTED && self.unanswered.iter().all(|listed| listed.gap != *gap)
        };
        let gap = trial.gap.filter(is_new);
        self.unanswered.extend(gap.map(|gap| ListedGap { seed: trial.seed, gap }));
        let Some(failure) = trial.failure else { return };
        failure.rules.iter().for_each(|rule| *self.rules.entry(rule.clone()).or_default() += 1);
        failure.weak_links.into_iter().for_each(|link| *self.links.entry(link).or_default() += 1);
        if self.failures.len() < FAILURES_LISTED {
            let (rules, cause) = (failure.rules, failure.cause);
            self.failures.push(ListedFailure {
                seed: trial.seed,
                rules,
                outcome: trial.outcome,
                cause,
                parts: Vec::new(),
                digest: Some(trial.digest),
            });
        }
    }

    pub fn score(mut self, target: &Target, locator: &Locator) -> Score {
        let mut rules_broken: Vec<_> =
            self.rules.into_iter().map(|(rule, trials)| BrokenRule { rule, trials }).collect();
        rules_broken.sort_by_key(|broken| std::cmp::Reverse(broken.trials));
        let found = |(link, trials)| FoundLink::new(link, trials, locator);
        let mut weak_links: Vec<_> = self.links.into_iter().map(found).collect();
        weak_links.sort_by_key(|found| std::cmp::Reverse(found.trials));
        self.failures
            .iter_mut()
            .for_each(|failure| failure.digest = failure.digest.filter(|_| target.is_hermetic()));
        let mean_cost = (self.priced > 0).then(|| self.cost as f64 / MONEY_SCALE / self.priced as f64);
        Score {
            trials: self.trials,
            fired: self.fired,
            passed: self.passed,
            goal_met: self.goal_met,
            handed_off: self.handed_off,
            gaps: self.gaps,
            unanswered: self.unanswered,
            model_samples: self.samples.len() as u64,
            ci95: if self.gaps == self.trials {
                [0.0, 1.0]
            } else {
                stats::wilson(self.passed, self.trials - self.gaps)
            },
            distinct_traces: self.distinct.len() as u64,
            money_at_risk: mean_cost
                .zip(target.money.as_ref())
                .map(|(cost, money)| cents(cost * money.per as f64)),
            rules_broken,
            weak_links,
            warnings: self.warnings.into_iter().collect(),
            failures: self.failures,
            digest: self.digest,
        }
    }
}
