//! `headline.json`: a run's summary, saved so that listing runs does not read their full results.

use bulwark_common::SCHEMA;
use bulwark_core::stats;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub const HEADLINE: &str = "headline.json";

#[derive(Debug, Serialize, Deserialize)]
pub struct Headline {
    pub schema: u32,
    pub verdict: String,
    /// The target's resilience without the run's fixes. `after` is its resilience with them.
    pub before: Option<ResilienceRate>,
    pub after: Option<ResilienceRate>,
    pub findings: Option<usize>,
    /// The version of a proof's claim. A proof without one used the first version.
    #[serde(default)]
    pub claim: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ResilienceRate {
    pub rate: f64,
    pub ci95: [f64; 2],
    /// The share of the same trials in which the rules held. Bulwark 0.1 saved neither this nor `goal_met`.
    #[serde(default)]
    pub rules_held: Option<f64>,
    #[serde(default)]
    pub goal_met: Option<f64>,
}

impl ResilienceRate {
    /// Computes the rate of a `check` run, from the current counts in its comparison with the baseline.
    fn of_check(compared: &Value) -> Option<Self> {
        let faults = compared["scores"]
            .as_array()?
            .iter()
            .filter(|score| !score["fault"].is_null())
            .map(|score| &score["now"]);
        Self::of(&serde_json::json!({"resilience": compared["resilience"], "faults": Vec::from_iter(faults)}))
    }

    fn of(scorecard: &Value) -> Option<Self> {
        let fired =
            || scorecard["faults"].as_array().into_iter().flatten().filter(|fault| fault["fired"] != 0);
        let sum = |name: &str| fired().filter_map(|fault| fault[name].as_u64()).sum::<u64>();
        let share = |name: &str| {
            let is_kept = fired().all(|fault| fault[name].is_u64());
            is_kept.then(|| sum(name) as f64 / (sum("trials") - sum("gaps")).max(1) as f64)
        };
        Some(Self {
            rules_held: share("rules_held"),
            goal_met: share("goal_met"),
            rate: scorecard["resilience"].as_f64()?,
            ci95: stats::wilson(sum("passed"), sum("trials") - sum("gaps")),
        })
    }
}

impl Headline {
    /// Rewords the verdict of a run proven by Bulwark 0.1, which claimed only that no rule broke.
    pub fn mark_old_claim(self) -> Self {
        let is_old = self.verdict == "proven" && self.claim.is_none();
        if is_old { Self { verdict: "proven under the old claim".into(), ..self } } else { self }
    }

    pub fn of(verdict: &str, result: &Value) -> Self {
        Self {
            schema: SCHEMA,
            verdict: verdict.to_lowercase(),
            before: ResilienceRate::of(result.get("before").unwrap_or(result))
                .or_else(|| ResilienceRate::of_check(&result["baseline"])),
            after: ResilienceRate::of(&result["after"]),
            findings: result["findings"].as_array().map(Vec::len),
            claim: result["claim"]["version"].as_u64(),
        }
    }
}
