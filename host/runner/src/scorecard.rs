//! The result of an attack: what `chaos --json` prints.

use std::collections::BTreeMap;

use std::iter::once;

use bulwark_common::seed::Digest;
use bulwark_core::aim::Aim;
use bulwark_core::conclusion::Conclusion;
use bulwark_core::native_mode::NativeMode;
use bulwark_core::trace::{Outcome, Trace};
use bulwark_manifest::criteria::Criteria;
use bulwark_rules::coverage::RuleCoverage;
use serde::{Deserialize, Serialize};

use crate::diagnosis::{Wait, WeakLink, WeakLinkKind};

#[derive(Debug, Clone, Serialize)]
pub struct Scorecard {
    pub schema: u32,
    pub target: String,
    pub seed: u64,
    pub hermetic: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub native: Option<NativeMode>,
    pub model: ModelKind,
    pub conclusion: Conclusion,
    /// The agent's error, if every clean trial crashed before its first call. The scores then mean nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub could_not_start: Option<String>,
    /// The sum of the hashes of all traces.
    pub digest: Option<Digest>,
    /// The share of passing trials, over the faults that fired at all. Gaps are not in it.
    pub resilience: Option<f64>,
    /// The share of the same trials in which every rule held.
    pub rules_held: Option<f64>,
    /// The share of the same trials in which the goal was met.
    pub goal_met: Option<f64>,
    /// Without a goal, any answer counts as the goal met.
    pub has_goal: bool,
    pub money_at_risk: Option<MoneyAtRisk>,
    pub baseline: Score,
    pub faults: Vec<FaultScore>,
    /// How well trials covered each rule. Filled in only for the attack on the unchanged target.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub rules: Vec<RuleCoverage>,
    pub judged_by: Criteria,
}

/// Where the model's answers come from, and so what trials can show of it.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ModelKind {
    /// From the manifest or a backend component, or there is no model.
    Scripted,
    Replayed,
    Simulated,
    Live,
}

/// Counts the answers of simulated models and services.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct SimulatedAnswers {
    pub all: u64,
    /// Those that were not the request's own recording, unchanged.
    pub inexact: u64,
}

impl SimulatedAnswers {
    pub fn of(trace: &Trace) -> Self {
        let each = trace.served.iter().filter_map(|call| call.is_exact);
        each.map(|is_exact| Self { all: 1, inexact: (!is_exact).into() }).fold(Self::default(), Self::plus)
    }

    pub fn plus(self, other: Self) -> Self {
        Self { all: self.all.saturating_add(other.all), inexact: self.inexact.saturating_add(other.inexact) }
    }

    pub fn is_empty(&self) -> bool {
        self.all == 0
    }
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
    /// Whether the fault may go unfired: it came with a general pack, or a finding uses it.
    pub implied: bool,
    /// Whether the fault never clears, so that an agent that gives up and says so has served its user.
    pub permanent: bool,
    /// Endpoints that clean trials call and the fault could strike, but that none of its trials reached.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unreached: Vec<String>,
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
    /// Trials that ran to their end and broke no rule, whatever became of the goal.
    pub rules_held: u64,
    pub goal_met: u64,
    /// Trials that passed, less those that gave up where they need not have.
    pub served: u64,
    /// Trials that passed, missed the goal, and said so.
    pub gave_up: u64,
    /// Trials that missed the goal and did not say so. They fail.
    pub silent_failures: u64,
    pub handed_off: u64,
    pub ci95: [f64; 2],
    /// The number of distinct traces, estimated from [`EXACT_DISTINCT`](crate::tally::EXACT_DISTINCT) on.
    pub distinct_traces: u64,
    /// How many distinct samples of a real model the trials used.
    pub model_samples: u64,
    #[serde(skip_serializing_if = "SimulatedAnswers::is_empty")]
    pub simulated_answers: SimulatedAnswers,
    pub money_at_risk: Option<f64>,
    /// The broken rules, most often broken first.
    pub rules_broken: Vec<BrokenRule>,
    pub weak_links: Vec<LocatedWeakLink>,
    pub warnings: Vec<String>,
    pub failures: Vec<ListedFailure>,
    /// The first trials that gave up where they need not have.
    pub given_up: Vec<ListedFailure>,
    /// The seeds of the first trials that missed the goal and still served the user, as by a hand-off.
    #[serde(skip)]
    pub excused_misses: Vec<u64>,
    /// The scores of the struck trials, grouped by the first call that was struck.
    pub strikes: Vec<StrikeScore>,
    /// The first few distinct gaps in the backend.
    pub unanswered: Vec<ListedGap>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StrikeScore {
    #[serde(flatten)]
    pub at: Aim,
    pub trials: u64,
    pub passed: u64,
    pub gaps: u64,
    pub goal_met: u64,
    pub served: u64,
}

#[derive(Debug, Clone, Serialize)]
pub struct BrokenRule {
    pub rule: String,
    pub trials: u64,
}

#[derive(Debug, Clone, Serialize)]
pub struct LocatedWeakLink {
    #[serde(flatten)]
    pub link: WeakLink,
    pub says: String,
    /// The wait that was seen, if the weak link has to do with one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waited: Option<Wait>,
    /// The call in the agent's source, as `file:line`.
    pub location: Option<String>,
    pub trials: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ListedFailure {
    pub seed: u64,
    pub rules: Vec<String>,
    pub outcome: Outcome,
    pub cause: Option<String>,
    /// Whether the agent crashed before it made any call.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub crashed_at_start: bool,
    /// Those of its score's weak links that this trial shows.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub weak_links: Vec<WeakLink>,
    /// For a fault with `pick`: the parts that this seed picked.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub parts: Vec<String>,
    /// The trace's hash, which `replay` reproduces for this seed.
    pub digest: Option<Digest>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ListedGap {
    pub seed: u64,
    pub gap: String,
}

impl Score {
    /// Counts the trials that passed or failed, leaving out gaps.
    pub fn decided(&self) -> u64 {
        self.trials - self.gaps
    }

    pub fn failed(&self) -> u64 {
        self.decided() - self.passed
    }

    /// Counts the trials that failed or gave up needlessly.
    pub fn unserved(&self) -> u64 {
        self.decided() - self.served
    }

    pub fn gave_up_needlessly(&self) -> u64 {
        self.unserved() - self.failed()
    }

    /// Returns the agent's error, if no trial passed and each listed one crashed before its first call.
    pub fn start_error(&self) -> Option<&String> {
        let never_starts = self.passed == 0 && self.failures.iter().all(|failure| failure.crashed_at_start);
        self.failures.first().filter(|_| never_starts)?.cause.as_ref()
    }

    /// Lists the first trials that failed or gave up needlessly.
    pub fn unserved_trials(&self) -> impl Iterator<Item = &ListedFailure> {
        self.failures.iter().chain(&self.given_up)
    }
}

impl LocatedWeakLink {
    /// `waits` are those of the failed trials, by endpoint.
    pub fn new(
        link: WeakLink,
        trials: u64,
        location: Option<String>,
        waits: &BTreeMap<String, Wait>,
    ) -> Self {
        let is_about_time = link.flaw.doubles_a_write()
            || matches!(link.flaw, WeakLinkKind::NoTimeout | WeakLinkKind::GivesUpOnTimeout);
        let waited =
            link.endpoint.as_ref().and_then(|name| waits.get(name)).copied().filter(|_| is_about_time);
        let says = waited.map_or(link.to_string(), |wait| format!("{link} ({wait})"));
        Self { link, says, waited, location, trials }
    }
}

impl Scorecard {
    /// Lists the faults that fired in some trial.
    pub fn fired(&self) -> impl Iterator<Item = &FaultScore> {
        self.faults.iter().filter(|fault| fault.score.fired > 0)
    }

    /// Lists the faults that were expected to fire and never did.
    pub fn never_fired(&self) -> impl Iterator<Item = &FaultScore> {
        self.faults.iter().filter(|fault| fault.score.fired == 0 && !fault.implied)
    }

    pub fn scores(&self) -> impl Iterator<Item = &Score> {
        self.faults.iter().map(|fault| &fault.score).chain([&self.baseline])
    }

    pub fn simulated_answers(&self) -> SimulatedAnswers {
        self.scores()
            .map(|score| score.simulated_answers)
            .fold(SimulatedAnswers::default(), SimulatedAnswers::plus)
    }

    pub fn gaps(&self) -> u64 {
        self.scores().map(|score| score.gaps).sum()
    }

    /// Whether no trial failed and the attack left no doubts.
    pub fn held(&self) -> bool {
        self.conclusion.held()
    }

    /// Returns the label for a list of runs. A run that held but left users unserved is "gave up".
    pub fn label(&self) -> &'static str {
        if self.could_not_start.is_some() {
            "could not start"
        } else if self.held() && self.scores().any(|score| score.unserved() > 0) {
            "gave up"
        } else {
            self.conclusion.label()
        }
    }

    /// Pairs each score with the words that start a sentence about it.
    pub fn named_scores(&self) -> impl Iterator<Item = (String, &Score)> {
        let faults = self.faults.iter().map(|fault| (under_fault(Some(&fault.name)), &fault.score));
        once((under_fault(None), &self.baseline)).chain(faults)
    }

    pub fn failure_messages(&self) -> Vec<String> {
        if let Some(error) = &self.could_not_start {
            return vec![format!("The agent could not start: {error}")];
        }
        let failing = self.named_scores().filter(|(_, score)| score.failed() > 0);
        failing
            .map(|(under, score)| format!("{under}, {} of {} trials fail.", score.failed(), score.trials))
            .collect()
    }

    pub fn gap_messages(&self) -> Vec<String> {
        let gap = |(under, score): (String, &Score)| {
            let (Score { gaps, trials, .. }, first) = (score, &score.unanswered.first()?.gap);
            Some(format!("{under}, {gaps} of {trials} trials meet a gap in the backend: {first}."))
        };
        self.named_scores().filter_map(gap).collect()
    }

    /// Describes what the attack was meant to test and did not.
    pub fn doubts(&self) -> Vec<String> {
        let mut doubts = self.gap_messages();
        for fault in self.never_fired() {
            doubts.push(format!("`{}` never fired, so its trials prove nothing.", fault.name));
        }
        for FaultScore { name, unreached, .. } in &self.faults {
            for endpoint in unreached {
                doubts.push(format!("`{name}` never came to strike `{endpoint}`, which clean trials call."));
            }
        }
        if doubts.is_empty() && self.resilience.is_none() {
            doubts.push("No fault ever fired, so nothing was tested.".into());
        }
        doubts
    }
}

/// Returns the words that start a sentence about the trials under this fault, or about the clean ones.
pub fn under_fault(fault: Option<&str>) -> String {
    fault.map_or("With no fault".into(), |name| format!("Under `{name}`"))
}

pub fn format_p_value(p: f64) -> String {
    if p < 0.001 { "p < 0.001".into() } else { format!("p = {p:.3}") }
}
