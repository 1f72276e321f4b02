//! What one run of an agent was asked and what it did, put together from spans that came in any order.

use bulwark_core::http::Effect;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::input::python;

/// What a call's only argument is called, where its span does not name it.
const UNNAMED: &str = "input";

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
    /// The tool that it is of, if its arguments were not captured whole.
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

/// The calls of tools' spans, mended from those that a model was `told` of. Also returns how many stay unread.
fn calls(spans: Vec<Span>, mut told: Vec<Step>) -> (Vec<Step>, u64) {
    let (mut steps, mut unread) = (Vec::new(), 0);
    let whole_conversation = spans.iter().all(|span| span.call.is_none()).then(|| told.clone());
    let read: Vec<_> =
        spans.iter().filter(|span| span.unread.is_none()).filter_map(|span| span.call.as_ref()).collect();
    told.retain(|step| {
        !read.iter().any(|call| (&call.tool, &call.arguments) == (&step.tool, &step.arguments))
    });
    let only_value = |step: &Step| {
        Some(as_text(step.arguments.as_object().filter(|all| all.len() == 1)?.values().next()?))
    };
    for span in spans {
        let is_same = |step: &Step| match (&span.unread, &span.call) {
            (Some(tool), _) => step.tool == *tool,
            (_, Some(call)) => {
                step.tool == call.tool
                    && call.arguments.get(UNNAMED).is_some()
                    && only_value(step).is_some_and(|value| Some(value) == only_value(call))
            }
            _ => false,
        };
        let known = told.iter().position(is_same).map(|index| told.remove(index));
        unread += u64::from(span.unread.is_some() && known.is_none());
        steps.extend(match (known, span.call) {
            (Some(known), Some(call)) if span.unread.is_none() => {
                Some(Step { arguments: known.arguments, ..call })
            }
            (Some(known), _) => Some(Step { span: span.id, ..known }),
            (None, call) => call,
        });
    }
    (whole_conversation.unwrap_or(steps), unread)
}

impl Episode {
    pub fn of(spans: Vec<Span>) -> Self {
        Self::with_unread(spans).0
    }

    /// Also returns how many of its calls neither a span nor a model's messages show whole.
    pub fn with_unread(mut spans: Vec<Span>) -> (Self, u64) {
        spans.sort_by(|a, b| (a.start, &a.id).cmp(&(b.start, &b.id)));
        // A later "user" message may be a tool's output that the agent passed to a model, so only the first counts.
        let asked = |span: &Span| span.told.request.clone();
        let roots: Vec<_> = spans.iter().filter(|span| span.is_root).filter_map(asked).collect();
        let request = if roots.is_empty() { spans.iter().find_map(asked) } else { Some(roots.join("\n")) };
        let system = spans.iter().map(|span| &span.told.system).find(|system| !system.is_empty()).cloned();
        let told = spans.iter_mut().map(|span| std::mem::take(&mut span.told.steps)).max_by_key(Vec::len);
        let (steps, unread) = calls(spans, told.unwrap_or_default());
        (Self { request, system: system.unwrap_or_default(), steps }, unread)
    }
}
