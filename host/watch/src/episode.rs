//! Episodes and spans: what one run of an agent was asked, and which calls it made.

use bulwark_common::http::Effect;
use bulwark_common::json::to_text;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::python_repr;

/// The name given to a call's only argument when its span does not name it.
pub(crate) const UNNAMED_ARGUMENT: &str = "input";

/// One call of a tool.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ToolStep {
    pub span: String,
    pub tool: String,
    /// The arguments, which are always a JSON object.
    pub arguments: Value,
    pub result: String,
    pub failed: bool,
    /// Whether the call belongs to an earlier turn's trace. Its result counts, but it is not judged again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub earlier: bool,
    /// The call's effect, if its source states one. Shield does, and a retriever's span is always a read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub effect: Option<Effect>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Episode {
    /// All that the user said. It is `None` until a span shows it.
    pub request: Option<String>,
    pub system: String,
    pub steps: Vec<ToolStep>,
}

/// What the watchdog keeps of a span.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ObservedSpan {
    #[serde(skip)]
    pub of: TraceIdentity,
    pub id: String,
    pub start: u64,
    pub is_root: bool,
    /// The call that the span records, if it is a tool's span.
    pub call: Option<ToolStep>,
    /// The tool's name, if its arguments or its result were not captured in full.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unread: Option<String>,
    /// The conversation so far, as the span's input shows it.
    pub told: Episode,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct TraceIdentity {
    pub agent: String,
    pub trace: String,
    /// The run's id at shield, if it is known.
    pub run: Option<String>,
}

/// Returns a string as it is, null as nothing, and any other value as JSON.
pub fn as_text(value: &Value) -> String {
    if value.is_null() { String::new() } else { to_text(value) }
}

/// Parses a string that holds an object or a list, in JSON or Python syntax. Other values stay as they are.
pub fn parse_embedded(value: &Value) -> Value {
    let Some(text) = value.as_str() else { return value.clone() };
    let inner = serde_json::from_str(text).ok().or_else(|| python_repr::parse_literal(text));
    inner.filter(|inner: &Value| inner.is_object() || inner.is_array()).unwrap_or_else(|| value.clone())
}

pub fn as_arguments(value: &Value) -> Value {
    match parse_embedded(value) {
        Value::Null => json!({}),
        object @ Value::Object(_) => object,
        other => json!({UNNAMED_ARGUMENT: other}),
    }
}

impl ObservedSpan {
    /// Whether the span says nothing about the request or any call.
    pub fn is_empty(&self) -> bool {
        self.call.is_none() && self.unread.is_none() && self.told == Episode::default()
    }
}
