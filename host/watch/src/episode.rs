//! What one run of an agent was asked and what it did, put together from spans that came in any order.

use bulwark_core::http::Effect;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// One call of a tool.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub span: String,
    pub tool: String,
    /// Always an object.
    pub arguments: Value,
    pub result: String,
    pub failed: bool,
    /// Only shield knows it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub effect: Option<Effect>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Episode {
    /// All that the user said, once a span has shown it.
    pub request: Option<String>,
    pub system: String,
    pub steps: Vec<Step>,
}

/// What the watchdog keeps of a span.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Span {
    #[serde(skip)]
    pub of: Whose,
    pub id: String,
    pub start: u64,
    pub is_root: bool,
    /// The call that it is.
    pub call: Option<Step>,
    /// It is a tool's, and its content was not captured.
    #[serde(skip)]
    pub is_blank_call: bool,
    /// What its input says has happened so far.
    pub told: Episode,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Whose {
    pub agent: String,
    pub trace: String,
    /// Its id at shield.
    pub run: Option<String>,
}

pub fn as_text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

/// Conventions hold JSON both as it is and as a string.
pub fn parsed(value: &Value) -> Value {
    let inner = value.as_str().and_then(|text| serde_json::from_str::<Value>(text).ok());
    inner.filter(|inner| inner.is_object() || inner.is_array()).unwrap_or_else(|| value.clone())
}

pub fn as_arguments(value: &Value) -> Value {
    match parsed(value) {
        Value::Null => serde_json::json!({}),
        object @ Value::Object(_) => object,
        other => serde_json::json!({"input": other}),
    }
}

impl Episode {
    pub fn of(mut spans: Vec<Span>) -> Self {
        spans.sort_by(|a, b| (a.start, &a.id).cmp(&(b.start, &b.id)));
        // A later "user" message may be a tool's output that the agent passed to a model, so only the first counts.
        let asked = |span: &Span| span.told.request.clone();
        let roots: Vec<_> = spans.iter().filter(|span| span.is_root).filter_map(asked).collect();
        let request = if roots.is_empty() { spans.iter().find_map(asked) } else { Some(roots.join("\n")) };
        let system = spans.iter().map(|span| &span.told.system).find(|system| !system.is_empty()).cloned();
        let mut steps: Vec<_> = spans.iter_mut().filter_map(|span| span.call.take()).collect();
        if steps.is_empty() {
            steps = spans.into_iter().map(|span| span.told.steps).max_by_key(Vec::len).unwrap_or_default();
        }
        Self { request, system: system.unwrap_or_default(), steps }
    }
}
