//! `headline.json`: what a list of runs shows of each, so that listing reads no result.

use bulwark_core::{SCHEMA, stats};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub const HEADLINE: &str = "headline.json";

#[derive(Debug, Serialize, Deserialize)]
pub struct Headline {
    pub schema: u32,
    pub verdict: String,
    /// The resilience of the target as it stood, and with a run's fixes.
    pub before: Option<Rate>,
    pub after: Option<Rate>,
    pub findings: Option<usize>,
    /// The version of a proof's claim. A proof without one has the first.
    #[serde(default)]
    pub claim: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Rate {
    pub rate: f64,
    pub ci95: [f64; 2],
    /// The shares of the same trials. A run of Bulwark 0.1 kept neither.
    #[serde(default)]
    pub rules_held: Option<f64>,
    #[serde(default)]
    pub goal_met: Option<f64>,
}

impl Rate {
    /// A check lists its counts beside its baseline's.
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
    /// Says so in the verdict if the run was proven under the claim of Bulwark 0.1, that no rule broke.
    pub fn with_its_claim(self) -> Self {
        let is_old = self.verdict == "proven" && self.claim.is_none();
        if is_old { Self { verdict: "proven under the old claim".into(), ..self } } else { self }
    }

    pub(super) fn of(verdict: &str, result: &Value) -> Self {
        Self {
            schema: SCHEMA,
            verdict: verdict.to_lowercase(),
            before: Rate::of(result.get("before").unwrap_or(result))
                .or_else(|| Rate::of_check(&result["baseline"])),
            after: Rate::of(&result["after"]),
            findings: result["findings"].as_array().map(Vec::len),
            claim: result["claim"]["version"].as_u64(),
        }
    }
}
