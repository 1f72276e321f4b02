//! Finds the trials in a trace fetched from a trace store. This is what `readback --json` prints.

use bulwark_common::SCHEMA;
use bulwark_common::seed::MAX_SEED;
use bulwark_fix::rerun::RecordedFailure;
use serde::Serialize;
use serde_json::Value;

#[derive(Serialize)]
pub struct Readback {
    pub schema: u32,
    pub trace_id: String,
    /// The target's name. `None` if Bulwark did not make the trace.
    pub target: Option<String>,
    pub spans: u64,
    pub trials: u64,
    pub failures: Vec<TracedFailure>,
}

#[derive(Serialize)]
pub struct TracedFailure {
    pub fault: Option<String>,
    pub seed: u64,
    pub rules: Vec<String>,
    /// Whether the trial ran the unchanged target, and was not part of a proposal, a search or a gate.
    pub replayable: bool,
}

/// Reads a span's attribute, parsing it if the trace store kept a number, flag or list as JSON text.
fn attribute(span: &Value, name: &str) -> Value {
    span[name].as_str().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_else(|| span[name].clone())
}

fn failure(span: &Value) -> Option<TracedFailure> {
    Some(TracedFailure {
        fault: span["bulwark.fault"].as_str().map(Into::into),
        seed: attribute(span, "bulwark.trial.seed").as_u64().filter(|seed| *seed <= MAX_SEED)?,
        rules: serde_json::from_value(attribute(span, "bulwark.rules_broken")).ok()?,
        replayable: attribute(span, "bulwark.replayable") == true,
    })
}

impl Readback {
    /// Summarises a trace. Each item of `spans` holds the attributes of one span.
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

    /// Returns the failures that can be replayed.
    pub fn replayable_failures(self) -> impl Iterator<Item = RecordedFailure> {
        let recorded = move |TracedFailure { fault, seed, rules, .. }| RecordedFailure {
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
