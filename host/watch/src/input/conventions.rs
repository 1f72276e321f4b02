//! What a span's attributes say, by the conventions of OpenTelemetry's GenAI, OpenInference and neatlogs.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::messages::{self, first};
use crate::episode::{Episode, Span, Step, as_arguments, as_text, parsed};

const KIND: [&str; 3] = ["gen_ai.operation.name", "openinference.span.kind", "neatlogs.span.kind"];
const TOOL: [&str; 3] = ["gen_ai.tool.name", "tool.name", "neatlogs.tool.name"];
const ARGUMENTS: [&str; 3] = ["gen_ai.tool.call.arguments", "neatlogs.tool.input", "input.value"];
const RESULT: [&str; 3] = ["gen_ai.tool.call.result", "neatlogs.tool.output", "output.value"];
const FLAT_MESSAGES: [&str; 3] = ["llm.input_messages.", "neatlogs.llm.input_messages.", "gen_ai.prompt."];
/// OpenInference puts these between a list's index and its item's fields.
const WRAPPERS: [&str; 4] = ["message", "message_content", "tool_call", "document"];
const MAX_KEY_DEPTH: usize = 8;

/// The value that keys such as `0.role` spell out.
fn nested(fields: Vec<(&[&str], &Value)>) -> Value {
    let mut groups = BTreeMap::<(Option<u64>, &str), Vec<_>>::new();
    for (path, value) in fields {
        let Some((head, rest)) = path.split_first() else { return value.clone() };
        groups.entry((head.parse().ok(), head)).or_default().push((rest, value));
    }
    match groups.keys().all(|(index, _)| index.is_some()) {
        true => groups.into_values().map(nested).collect(),
        false => groups.into_iter().map(|((_, name), fields)| (name, nested(fields))).collect(),
    }
}

fn unflatten(attributes: &Value, prefix: &str) -> Option<Value> {
    let below = attributes.as_object()?.iter().filter_map(|(key, value)| {
        let path = key.strip_prefix(prefix)?.split('.').filter(|part| !WRAPPERS.contains(part));
        Some((Vec::from_iter(path.take(MAX_KEY_DEPTH)), value))
    });
    let fields: Vec<_> = below.collect();
    (!fields.is_empty()).then(|| nested(fields.iter().map(|(path, value)| (&path[..], *value)).collect()))
}

fn conversation(attributes: &Value, id: &str, may_be_plain: bool) -> Episode {
    let flat = || FLAT_MESSAGES.iter().find_map(|prefix| unflatten(attributes, prefix));
    let input = attributes.get("gen_ai.input.messages").map(parsed).or_else(flat);
    let input = input.unwrap_or_else(|| parsed(first(attributes, &["input.value", "gen_ai.prompt"])));
    let listed = input.get("messages").unwrap_or(&input).as_array();
    let mut told = listed.map(|listed| messages::read(listed, Some(id))).unwrap_or_default();
    if told == Episode::default() && may_be_plain && !input.is_null() {
        told.request = Some(as_text(&input));
    }
    told.system += &messages::words(&parsed(&attributes["gen_ai.system_instructions"]));
    told
}

/// Fills in what the span says.
pub fn read(mut span: Span, name: &str, attributes: &Value, has_failed: bool) -> Span {
    let kind = as_text(first(attributes, &KIND)).to_lowercase();
    span.of.run = attributes["bulwark.run"].as_str().map(String::from).or(span.of.run);
    if !matches!(kind.as_str(), "execute_tool" | "tool" | "mcp_tool" | "retriever" | "retrieval") {
        span.told = conversation(
            attributes,
            &span.id,
            span.is_root || matches!(kind.as_str(), "agent" | "invoke_agent"),
        );
        return span;
    }
    let (arguments, documents) =
        (first(attributes, &ARGUMENTS), unflatten(attributes, "retrieval.documents."));
    let result = documents.as_ref().unwrap_or(first(attributes, &RESULT));
    // With neither, content is not captured, and only the model's messages can tell.
    span.is_blank_call = arguments.is_null() && result.is_null();
    span.call = (!span.is_blank_call).then(|| Step {
        span: span.id.clone(),
        tool: first(attributes, &TOOL).as_str().unwrap_or(name.trim_start_matches("execute_tool ")).into(),
        arguments: as_arguments(arguments),
        result: as_text(result),
        failed: has_failed || attributes.get("error.type").is_some(),
        effect: kind.starts_with("retriev").then_some(bulwark_core::http::Effect::Read),
    });
    span
}

/// A span as neatlogs gives it back.
pub fn from_neatlogs(mut span: Span, node: &Value) -> Span {
    let mut attributes = Some(parsed(&node["span_metadata"])).filter(Value::is_object).unwrap_or(json!({}));
    if node["node_type"] == "tool_call" {
        attributes[KIND[0]] = "tool".into();
    }
    for (name, field) in [("input.value", "input_value"), ("output.value", "output_value")] {
        if !node["data"][field].is_null() {
            attributes[name] = node["data"][field].clone();
        }
    }
    (span.id, span.is_root) = (as_text(&node["span_id"]), as_text(&node["parent_span_id"]).is_empty());
    read(
        span,
        &as_text(&node["node_name"]),
        &attributes,
        as_text(&node["status"]).eq_ignore_ascii_case("error"),
    )
}
