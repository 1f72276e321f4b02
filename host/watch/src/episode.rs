//! What one run of an agent was asked and what it did.

use bulwark_core::http::Effect;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::python;

/// What a call's only argument is called, where its span does not name it.
pub(crate) const UNNAMED: &str = "input";

/// One call of a tool.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub span: String,
    pub tool: String,
    /// Always an object.
    pub arguments: Value,
    pub result: String,
    pub failed: bool,
    /// It was made in an earlier turn, which has a trace of its own. Its result counts, and it is not judged again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub earlier: bool,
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
    /// The tool that it is of, if its arguments or its result were not captured whole.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unread: Option<String>,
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

/// Conventions hold JSON as it is, as a string, or as Python prints it.
pub fn parsed(value: &Value) -> Value {
    let inner =
        value.as_str().and_then(|text| serde_json::from_str(text).ok().or_else(|| python::literal(text)));
    inner.filter(|inner: &Value| inner.is_object() || inner.is_array()).unwrap_or_else(|| value.clone())
}

pub fn as_arguments(value: &Value) -> Value {
    match parsed(value) {
        Value::Null => serde_json::json!({}),
        object @ Value::Object(_) => object,
        other => serde_json::json!({UNNAMED: other}),
    }
}

impl Span {
    /// Whether it says nothing of the request or of any call.
    pub fn is_empty(&self) -> bool {
        self.call.is_none() && self.unread.is_none() && self.told == Episode::default()
    }
}
