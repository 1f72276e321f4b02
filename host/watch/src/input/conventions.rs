//! Reads span attributes by the conventions of OpenTelemetry GenAI, OpenInference, neatlogs and frameworks.

use bulwark_common::fields::{Leaf, leaves};
use serde_json::{Value, json};

use super::flat::unflatten;
use super::messages::{self, REDACTED, first};
use super::tools;
use crate::episode::{Episode, Span, as_text, parsed};

const KIND: [&str; 8] = [
    "gen_ai.operation.name",
    "openinference.span.kind",
    "neatlogs.span.kind",
    "ai.operationId",
    "traceloop.span.kind",
    "langsmith.span.kind",
    "langfuse.observation.type",
    "mlflow.spanType",
];
/// Attributes that hold messages, or a model request that has messages.
const INPUTS: [&str; 6] = [
    "ai.prompt.messages",
    "ai.prompt",
    "gcp.vertex.agent.llm_request",
    "input.value",
    "gen_ai.prompt",
    "traceloop.entity.input",
];
const FLAT_MESSAGES: [&str; 3] = ["llm.input_messages.", "neatlogs.llm.input_messages.", "gen_ai.prompt."];

/// Reads an episode from a list of messages, or from a model request that has such a list.
fn told(input: &Value, id: &str) -> Episode {
    // OpenLLMetry wraps a chain's input.
    let input = input.get("inputs").filter(|_| input.get("kwargs").is_some()).unwrap_or(input);
    let listed = first(input, &["messages", "contents", "prompt"]);
    let mut told = match if listed.is_null() { input } else { listed } {
        Value::Array(listed) => messages::read(listed, Some(id)),
        _ => Episode::default(),
    };
    let system =
        ["/system", "/instructions", "/config/system_instruction"].iter().filter_map(|at| input.pointer(at));
    told.system.extend(system.filter(|_| !listed.is_null()).map(messages::words));
    told
}

fn conversation(attributes: &Value, id: &str, may_be_plain: bool) -> Episode {
    let given = |name: &&str| Some(parsed(attributes.get(name).filter(|input| *input != REDACTED)?));
    let flat = FLAT_MESSAGES.iter().filter_map(|prefix| unflatten(attributes, prefix));
    let inputs =
        ["gen_ai.input.messages"].iter().filter_map(given).chain(flat).chain(INPUTS.iter().filter_map(given));
    // One span may give its input in several ways, and leave one of them half empty.
    let mut found = inputs.map(|input| told(&input, id)).filter(|told| *told != Episode::default());
    let mut told = found.next().unwrap_or_default();
    if told.request.is_none() {
        told = found.find(|other| other.request.is_some()).unwrap_or(told);
    }
    if may_be_plain && told.request.is_none() && told.steps.is_empty() {
        let plain = |input: Value| Vec::from_iter(leaves(&input).iter().map(Leaf::raw)).join("\n");
        let inputs =
            INPUTS.iter().filter_map(given).map(|input| input.get("prompt").cloned().unwrap_or(input));
        told.request = inputs.map(plain).find(|request| !request.is_empty());
    }
    told.system += &messages::words(&parsed(&attributes["gen_ai.system_instructions"]));
    told
}

/// Fills in the span's call or conversation from its attributes.
pub fn read(mut span: Span, name: &str, attributes: &Value, has_failed: bool) -> Span {
    let kind = as_text(first(attributes, &KIND)).trim_matches('"').to_lowercase();
    span.of.run = attributes["bulwark.run"].as_str().map(String::from).or(span.of.run);
    if tools::is_call(&kind, name, attributes) {
        return tools::read(span, &kind, name, attributes, has_failed);
    }
    let may_be_plain =
        span.is_root || matches!(&*kind, "agent" | "invoke_agent" | "ai.generatetext" | "ai.streamtext");
    span.told = conversation(attributes, &span.id, may_be_plain);
    span
}

/// Fills in a span from a node of a trace that neatlogs' API returned.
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
