//! The tallies of a whole attack, and the scorecard that is made from them.

use std::collections::{BTreeMap, BTreeSet};

use bulwark_common::SCHEMA;
use bulwark_common::seed::Digest;
use bulwark_core::Target;
use bulwark_core::conclusion::Conclusion;
use bulwark_core::native_mode::NativeMode;
use bulwark_manifest::criteria::Criteria;
use serde::{Deserialize, Serialize};

use super::trials::{Tally, round_to_cents};
use crate::scorecard::{FaultScore, ModelKind, MoneyAtRisk, Score, Scorecard};

/// All that a scorecard is made from, so that making one needs no target.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AttackTally {
    pub target: String,
    pub seed: u64,
    /// Whether every trial so far would repeat.
    pub hermetic: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    native: Option<NativeMode>,
    has_live_model: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    has_simulated_model: bool,
    #[serde(default)]
    has_goal: bool,
    pricing: Option<Pricing>,
    pub judged_by: Criteria,
    /// The call in the agent's source, for each endpoint that has a weak link.
    pub locations: BTreeMap<String, String>,
    pub baseline: Tally,
    pub faults: Vec<FaultTally>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FaultTally {
    pub name: String,
    pub about: Option<String>,
    pub implied: bool,
    pub permanent: bool,
    /// How many trials the whole row has, of which a shard runs a slice.
    pub row_trials: u64,
    /// The endpoints that the row's trials were aimed at.
    pub planned: BTreeSet<String>,
    pub tally: Tally,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Pricing {
    currency: String,
    per: u64,
    unit: String,
}

impl AttackTally {
    pub fn new(target: &Target, seed: u64, baseline: Tally) -> Self {
        Self {
            target: target.name.clone(),
            seed,
            hermetic: target.is_repeatable(),
            native: target.native.clone(),
            has_live_model: target.has_live_model(),
            has_simulated_model: target.has_simulated_model(),
            has_goal: target.has_goal(),
            pricing: target.money.as_ref().map(|money| Pricing {
                currency: money.currency.clone(),
                per: money.per,
                unit: money.unit.clone(),
            }),
            judged_by: Criteria::default(),
            locations: BTreeMap::new(),
            baseline,
            faults: Vec::new(),
        }
    }

    pub fn tallies(&self) -> impl Iterator<Item = &Tally> {
        self.faults.iter().map(|fault| &fault.tally).chain([&self.baseline])
    }

    /// Adds the next slice of the same attack.
    pub fn merge(&mut self, later: Self) {
        self.hermetic &= later.hermetic;
        self.locations.extend(later.locations);
        self.baseline.merge(later.baseline);
        self.faults.iter_mut().zip(later.faults).for_each(|(fault, later)| fault.tally.merge(later.tally));
    }

    pub fn baseline_score(&self) -> Score {
        self.score(&self.baseline)
    }

    fn score(&self, tally: &Tally) -> Score {
        tally.score(&self.locations, self.hermetic, self.pricing.as_ref().map(|pricing| pricing.per))
    }

    pub fn scorecard(&self) -> Scorecard {
        let score = |fault: &FaultTally| {
            let is_whole = fault.tally.trials == fault.row_trials;
            let unreached = fault.planned.difference(&fault.tally.tried).filter(|_| is_whole);
            FaultScore {
                name: fault.name.clone(),
                about: fault.about.clone(),
                implied: fault.implied,
                permanent: fault.permanent,
                unreached: unreached.cloned().collect(),
                score: self.score(&fault.tally),
            }
        };
        let faults: Vec<_> = self.faults.iter().map(score).collect();
        let mut digest = Digest::default();
        self.tallies().for_each(|tally| digest += tally.digest);

        let fired = || faults.iter().map(|fault| &fault.score).filter(|score| score.fired > 0);
        let baseline = self.baseline_score();
        let could_not_start = baseline.start_error().cloned();
        let trials: u64 = fired().map(Score::decided).sum();
        let share = |part: fn(&Score) -> u64| {
            (trials > 0).then(|| fired().map(part).sum::<u64>() as f64 / trials as f64)
        };
        let amounts: Vec<f64> = fired().filter_map(|score| score.money_at_risk).collect();
        let at_risk = |Pricing { currency, per, unit }| MoneyAtRisk {
            amount: round_to_cents(amounts.iter().sum::<f64>() / amounts.len() as f64),
            currency,
            per,
            unit,
        };
        let mut scorecard = Scorecard {
            schema: SCHEMA,
            target: self.target.clone(),
            seed: self.seed,
            hermetic: self.hermetic,
            native: self.native.clone(),
            model: match (self.has_live_model, self.tallies().any(|tally| !tally.samples.is_empty())) {
                _ if self.has_simulated_model => ModelKind::Simulated,
                (true, _) => ModelKind::Live,
                (_, true) => ModelKind::Replayed,
                _ => ModelKind::Scripted,
            },
            digest: self.hermetic.then_some(digest),
            conclusion: Conclusion::of(Vec::new(), Vec::new()),
            could_not_start,
            resilience: share(|score| score.passed),
            rules_held: share(|score| score.rules_held),
            goal_met: share(|score| score.goal_met),
            has_goal: self.has_goal,
            money_at_risk: self.pricing.clone().filter(|_| !amounts.is_empty()).map(at_risk),
            baseline,
            faults,
            rules: Vec::new(),
            judged_by: self.judged_by.clone(),
        };
        scorecard.conclusion = Conclusion::of(scorecard.failure_messages(), scorecard.doubts());
        scorecard
    }
}
