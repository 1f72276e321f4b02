//! Reads the call from a tool's or a retriever's span, in the attributes of each framework.

use bulwark_common::http::Effect;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::messages::{self, REDACTED, first_field};
use super::unflatten::unflatten;
use crate::episode::{ObservedSpan, ToolStep, as_arguments, as_text, parse_embedded};
use crate::python_repr;

const NAME_KEYS: [&str; 5] =
    ["gen_ai.tool.name", "tool.name", "neatlogs.tool.name", "ai.toolCall.name", "traceloop.entity.name"];
const ADK_ARGUMENTS: &str = "gcp.vertex.agent.tool_call_args";
const ADK_RESULT: &str = "gcp.vertex.agent.tool_response";
const ARGUMENT_KEYS: [&str; 10] = [
    "gen_ai.tool.call.arguments",
    "gen_ai.retrieval.query.text",
    "neatlogs.tool.input",
    "neatlogs.retriever.query",
    "ai.toolCall.args",
    "ai.toolCall.input",
    "tool_arguments",
    ADK_ARGUMENTS,
    "traceloop.entity.input",
    "input.value",
];
const RESULT_KEYS: [&str; 9] = [
    "gen_ai.tool.call.result",
    "gen_ai.retrieval.documents",
    "neatlogs.tool.output",
    "ai.toolCall.result",
    "ai.toolCall.output",
    "tool_response",
    ADK_RESULT,
    "traceloop.entity.output",
    "output.value",
];
const FLAT_DOCUMENTS: [&str; 2] = ["retrieval.documents.", "neatlogs.retriever.documents."];
const TOOL_KINDS: [&str; 4] = ["execute_tool", "tool", "mcp_tool", "ai.toolcall"];

/// Whether a span is a tool's or a retriever's. One with no kind is if it names a tool, as MCP's spans do.
pub fn is_call(kind: &str, name: &str, attributes: &Value) -> bool {
    let names_a_tool =
        || name.starts_with("execute_tool") || NAME_KEYS[..4].iter().any(|key| attributes.get(key).is_some());
    TOOL_KINDS.contains(&kind) || kind.starts_with("retriev") || (kind.is_empty() && names_a_tool())
}

/// Parses the arguments. OpenLLMetry wraps them in LangChain's callback input, or in `args` and `kwargs`.
fn parse_arguments(attribute: &Value, is_openllmetry: bool) -> Value {
    let mut whole = parse_embedded(attribute);
    match whole.get("input_str") {
        _ if !is_openllmetry || !whole.is_object() => whole,
        Some(_) => parse_embedded(first_field(&whole, &["inputs", "input_str"])),
        None if whole["args"] == Value::Array(Vec::new()) => whole["kwargs"].take(),
        None => whole,
    }
}

/// Returns the tool's result, and whether the LangChain message around it says that the call failed.
fn parse_result(attribute: &Value, is_openllmetry: bool) -> (String, bool) {
    let text = attribute.as_str().unwrap_or_default();
    let whole = match text {
        _ if text.starts_with("content=") => python_repr::parse_fields(text),
        // Vercel's SDK writes even a string as JSON.
        _ if text.starts_with('"') => serde_json::from_str(text).ok(),
        _ => None,
    };
    let whole = whole.unwrap_or_else(|| parse_embedded(attribute));
    let whole = whole.get("output").filter(|_| is_openllmetry).unwrap_or(&whole);
    let message = messages::without_langchain_wrapper(whole);
    match message.get("content").filter(|_| message.get("tool_call_id").is_some()) {
        Some(content) => (messages::result_text(content), message["status"] == "error"),
        None if text.starts_with("content=") => (text.into(), false),
        None => (as_text(whole), false),
    }
}

/// Whether an exporter's limit on the length of an attribute has cut a document short.
fn is_truncated(attribute: &Value) -> bool {
    match attribute.as_str().unwrap_or_default() {
        json if json.starts_with("{\"") || json.starts_with("[{\"") => {
            serde_json::from_str::<IgnoredAny>(json).is_err_and(|error| error.is_eof())
        }
        dict if dict.starts_with("{'") => !dict.trim_end().ends_with('}'),
        message => message.starts_with("content='") && python_repr::parse_fields(message).is_none(),
    }
}

/// Fills in the span's call, and marks the span if the call could not be read in full.
pub fn read_call(
    mut span: ObservedSpan,
    kind: &str,
    name: &str,
    attributes: &Value,
    has_failed: bool,
) -> ObservedSpan {
    let named = first_field(attributes, &NAME_KEYS);
    let tool = named.as_str().unwrap_or(name.trim_start_matches("execute_tool "));
    // ADK adds a span that repeats the calls which ran together, and the Agents SDK has one for each handoff.
    if tool == "(merged tools)" || (name.starts_with("handoff") && named.is_null()) {
        return span;
    }
    let is_openllmetry = attributes.get("traceloop.span.kind").is_some();
    let documents = FLAT_DOCUMENTS.iter().find_map(|prefix| unflatten(attributes, prefix));
    let given = first_field(attributes, &ARGUMENT_KEYS);
    let returned = documents.as_ref().unwrap_or(first_field(attributes, &RESULT_KEYS));
    let arguments = parse_arguments(given, is_openllmetry);
    let (result, is_error) = parse_result(returned, is_openllmetry);
    let failed = has_failed || is_error || attributes.get("error.type").is_some();
    // With content capture off, ADK still writes both attributes, as `{}`.
    let is_blank = (given.is_null() && returned.is_null())
        || [ADK_ARGUMENTS, ADK_RESULT].iter().all(|key| attributes[key] == "{}");
    let is_hidden = given == REDACTED;
    let is_partial = is_truncated(&arguments) || is_truncated(returned) || returned == REDACTED;
    span.unread = ((is_blank || is_hidden || is_partial) && !failed).then(|| tool.into());
    span.call = (!is_blank).then(|| ToolStep {
        span: span.id.clone(),
        tool: tool.into(),
        arguments: as_arguments(if is_hidden { &Value::Null } else { &arguments }),
        result,
        failed,
        earlier: false,
        effect: kind.starts_with("retriev").then_some(Effect::Read),
    });
    span
}
