//! The trials in a trace that has been read back: what `readback --json` prints.

use bulwark_campaign::rerun::Recorded;
use bulwark_core::SCHEMA;
use bulwark_core::seed::MAX_SEED;
use serde::Serialize;
use serde_json::Value;

#[derive(Serialize)]
pub struct Readback {
    pub schema: u32,
    pub trace_id: String,
    /// `None` if Bulwark did not make the trace.
    pub target: Option<String>,
    pub spans: u64,
    pub trials: u64,
    pub failures: Vec<Failure>,
}

#[derive(Serialize)]
pub struct Failure {
    pub fault: Option<String>,
    pub seed: u64,
    pub rules: Vec<String>,
    /// It is of the target as it stood, and not of a proposal, a search or a gate.
    pub replayable: bool,
}

/// A store may keep numbers, flags and lists as their JSON text.
fn attribute(span: &Value, name: &str) -> Value {
    span[name].as_str().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_else(|| span[name].clone())
}

fn failure(span: &Value) -> Option<Failure> {
    Some(Failure {
        fault: span["bulwark.fault"].as_str().map(Into::into),
        seed: attribute(span, "bulwark.trial.seed").as_u64().filter(|seed| *seed <= MAX_SEED)?,
        rules: serde_json::from_value(attribute(span, "bulwark.rules_broken")).ok()?,
        replayable: attribute(span, "bulwark.replayable") == true,
    })
}

impl Readback {
    /// `spans` holds the attributes of each.
    pub fn of(trace_id: String, spans: &[Value]) -> Self {
        Self {
            schema: SCHEMA,
            trace_id,
            target: spans.iter().find_map(|span| span["bulwark.target"].as_str()).map(Into::into),
            spans: spans.len() as u64,
            trials: spans.iter().filter(|span| !span["bulwark.trial.seed"].is_null()).count() as u64,
            failures: spans.iter().filter_map(failure).collect(),
        }
    }

    /// The failures that can be run again.
    pub fn recorded(self) -> impl Iterator<Item = Recorded> {
        let recorded = move |Failure { fault, seed, rules, .. }| Recorded {
            run: self.trace_id.clone(),
            fault,
            seed,
            parts: Vec::new(),
            broke: rules,
            packs: Vec::new(),
        };
        self.failures.into_iter().filter(|failure| failure.replayable).map(recorded)
    }
}
