//! Reads the call from a tool's or a retriever's span, in the attributes of each framework.

use bulwark_common::http::Effect;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::flat::unflatten;
use super::messages::{self, REDACTED, first};
use crate::episode::{Span, Step, as_arguments, as_text, parsed};
use crate::python;

const NAME: [&str; 5] =
    ["gen_ai.tool.name", "tool.name", "neatlogs.tool.name", "ai.toolCall.name", "traceloop.entity.name"];
const ADK_ARGUMENTS: &str = "gcp.vertex.agent.tool_call_args";
const ADK_RESULT: &str = "gcp.vertex.agent.tool_response";
const ARGUMENTS: [&str; 10] = [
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
const RESULT: [&str; 9] = [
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
        || name.starts_with("execute_tool") || NAME[..4].iter().any(|key| attributes.get(key).is_some());
    TOOL_KINDS.contains(&kind) || kind.starts_with("retriev") || (kind.is_empty() && names_a_tool())
}

/// Parses the arguments. OpenLLMetry wraps them in LangChain's callback input, or in `args` and `kwargs`.
fn arguments(attribute: &Value, is_traceloops: bool) -> Value {
    let mut whole = parsed(attribute);
    match whole.get("input_str") {
        _ if !is_traceloops || !whole.is_object() => whole,
        Some(_) => parsed(first(&whole, &["inputs", "input_str"])),
        None if whole["args"] == Value::Array(Vec::new()) => whole["kwargs"].take(),
        None => whole,
    }
}

/// Returns the tool's result, and whether the LangChain message around it says that the call failed.
fn result(attribute: &Value, is_traceloops: bool) -> (String, bool) {
    let text = attribute.as_str().unwrap_or_default();
    let whole = match text {
        _ if text.starts_with("content=") => python::fields(text),
        // Vercel's SDK writes even a string as JSON.
        _ if text.starts_with('"') => serde_json::from_str(text).ok(),
        _ => None,
    };
    let whole = whole.unwrap_or_else(|| parsed(attribute));
    let whole = whole.get("output").filter(|_| is_traceloops).unwrap_or(&whole);
    let message = messages::unwrapped(whole);
    match message.get("content").filter(|_| message.get("tool_call_id").is_some()) {
        Some(content) => (messages::result_text(content), message["status"] == "error"),
        None if text.starts_with("content=") => (text.into(), false),
        None => (as_text(whole), false),
    }
}

/// Whether an exporter's limit on the length of an attribute has cut a document short.
fn is_cut(attribute: &Value) -> bool {
    match attribute.as_str().unwrap_or_default() {
        json if json.starts_with("{\"") || json.starts_with("[{\"") => {
            serde_json::from_str::<IgnoredAny>(json).is_err_and(|error| error.is_eof())
        }
        dict if dict.starts_with("{'") => !dict.trim_end().ends_with('}'),
        message => message.starts_with("content='") && python::fields(message).is_none(),
    }
}

/// Fills in the span's call, and marks the span if the call could not be read in full.
pub fn read(mut span: Span, kind: &str, name: &str, attributes: &Value, has_failed: bool) -> Span {
    let tool = first(attributes, &NAME).as_str().unwrap_or(name.trim_start_matches("execute_tool "));
    // ADK adds a span that repeats the calls which ran together, and the Agents SDK has one for each handoff.
    if tool == "(merged tools)" || (name.starts_with("handoff") && first(attributes, &NAME).is_null()) {
        return span;
    }
    let is_traceloops = attributes.get("traceloop.span.kind").is_some();
    let documents = FLAT_DOCUMENTS.iter().find_map(|prefix| unflatten(attributes, prefix));
    let (given, returned) =
        (first(attributes, &ARGUMENTS), documents.as_ref().unwrap_or(first(attributes, &RESULT)));
    let (arguments, (result, is_error)) = (arguments(given, is_traceloops), result(returned, is_traceloops));
    let failed = has_failed || is_error || attributes.get("error.type").is_some();
    // With content capture off, ADK still writes both attributes, as `{}`.
    let is_blank = (given.is_null() && returned.is_null())
        || [ADK_ARGUMENTS, ADK_RESULT].iter().all(|key| attributes[key] == "{}");
    let is_hidden = given == REDACTED;
    let is_part = is_cut(&arguments) || is_cut(returned) || returned == REDACTED;
    span.unread = ((is_blank || is_hidden || is_part) && !failed).then(|| tool.into());
    span.call = (!is_blank).then(|| Step {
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
