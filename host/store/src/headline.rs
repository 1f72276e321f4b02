//! `headline.json`: a run's summary, saved so that listing runs does not read their full results.

use bulwark_common::SCHEMA;
use bulwark_common::seed::Digest;
use bulwark_common::text::count;
use bulwark_core::stats;
use bulwark_fix::FixResult;
use bulwark_fix::baseline::{BaselineComparison, Counts};
use bulwark_fix::guard::CheckReport;
use bulwark_runner::{Score, Scorecard};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Headline {
    pub schema: u32,
    /// The run's outcome in a word or two.
    pub verdict: String,
    /// The target's resilience without the run's fixes. `after` is its resilience with them.
    pub before: Option<ResilienceRate>,
    pub after: Option<ResilienceRate>,
    pub findings: Option<usize>,
    /// The version of a proof's claim. A proof without one used the first version.
    pub claim: Option<u32>,
    /// What the rates were measured under. Bulwark 0.1 did not save it.
    #[serde(default)]
    pub series: Option<RunSeries>,
}

/// A kind of run whose rates can be compared: the same faults, judged in the same way, on the same kind of model.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RunSeries {
    pub key: String,
    /// The faults in a few words, such as "17 faults".
    pub says: String,
}

impl RunSeries {
    /// `conditions` is all else that the rates depend on, apart from the agent and its fixes.
    fn new(mut faults: Vec<&str>, conditions: Value) -> Self {
        faults.sort_unstable();
        let says = match faults[..] {
            [only] => format!("only {only}"),
            _ => count(faults.len() as u64, "fault"),
        };
        Self { key: Digest::of(json!([faults, conditions]).to_string()).prefix(12), says }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ResilienceRate {
    pub rate: f64,
    pub ci95: [f64; 2],
    /// The share of the same trials in which the rules held. Bulwark 0.1 saved neither this nor `goal_met`.
    pub rules_held: Option<f64>,
    pub goal_met: Option<f64>,
}

impl ResilienceRate {
    fn of_scorecard(card: &Scorecard) -> Option<Self> {
        let fired = card.faults.iter().map(|fault| &fault.score).filter(|score| score.fired > 0);
        let sum = |count: fn(&Score) -> u64| fired.clone().map(count).sum();
        Some(Self {
            rate: card.resilience?,
            ci95: stats::wilson(sum(|score| score.passed), sum(Score::decided)),
            rules_held: card.rules_held,
            goal_met: card.goal_met,
        })
    }

    /// Computes the rate of a `check` run, from the current counts in its comparison with the baseline.
    fn of_check(compared: &BaselineComparison) -> Option<Self> {
        let fired = compared.scores.iter().filter(|score| score.fault.is_some() && score.now.fired > 0);
        let sum = |count: fn(Counts) -> u64| fired.clone().map(|score| count(score.now)).sum::<u64>();
        let trials = sum(|now| now.trials);
        Some(Self {
            rate: compared.resilience?,
            ci95: stats::wilson(sum(|now| now.passed), trials),
            rules_held: None,
            goal_met: Some(sum(|now| now.goal_met) as f64 / trials as f64),
        })
    }
}

impl Headline {
    pub fn new(verdict: &str) -> Self {
        Self { schema: SCHEMA, verdict: verdict.into(), ..Self::default() }
    }

    pub fn with_scorecard(self, card: &Scorecard) -> Self {
        if card.could_not_start.is_some() {
            return self;
        }
        let faults = card.faults.iter().map(|fault| fault.name.as_str()).collect();
        let clock = card.native.as_ref().map(|native| native.clock);
        let series = RunSeries::new(faults, json!([card.judged_by, card.model, clock]));
        Self { before: ResilienceRate::of_scorecard(card), series: Some(series), ..self }
    }

    /// Marks the rates as those of one slice of the trials, such as `1/4`.
    pub fn of_shard(self, slice: &str) -> Self {
        let of_slice = |RunSeries { key, says }| RunSeries {
            key: format!("{key} {slice}"),
            says: format!("{says}, shard {slice}"),
        };
        Self { series: self.series.map(of_slice), ..self }
    }

    pub fn with_fix(self, result: &FixResult) -> Self {
        Self {
            after: ResilienceRate::of_scorecard(&result.after)
                .filter(|_| result.before.could_not_start.is_none()),
            claim: result.claim.as_ref().map(|claim| claim.version),
            ..self.with_scorecard(&result.before)
        }
    }

    /// `criteria` is what judged the trials.
    pub fn with_check(self, report: &CheckReport, criteria: &impl Serialize) -> Self {
        let Some(compared) = &report.baseline else { return self };
        let faults = compared.scores.iter().filter_map(|score| score.fault.as_deref()).collect();
        let series = RunSeries::new(faults, json!(criteria));
        let series = RunSeries { says: format!("{} of the baseline", series.says), ..series };
        Self { before: ResilienceRate::of_check(compared), series: Some(series), ..self }
    }

    pub fn with_findings(self, findings: usize) -> Self {
        Self { findings: Some(findings), ..self }
    }

    /// Rewords the verdict of a run proven by Bulwark 0.1, which claimed only that no rule broke.
    pub fn mark_old_claim(self) -> Self {
        let is_old = self.verdict == "proven" && self.claim.is_none();
        if is_old { Self { verdict: "proven under the old claim".into(), ..self } } else { self }
    }
}
