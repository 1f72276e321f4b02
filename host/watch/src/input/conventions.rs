//! Reads span attributes by the conventions of OpenTelemetry GenAI, OpenInference, neatlogs and frameworks.

use bulwark_common::fields::{Leaf, leaves};
use bulwark_common::json::items;
use itertools::Itertools;
use serde_json::{Value, json};

use super::messages::{REDACTED, content_text, first_field, read_episode};
use super::tools;
use super::unflatten::unflatten;
use crate::episode::{Episode, ObservedSpan, TraceIdentity, as_text, parse_embedded};

const KIND_KEYS: [&str; 8] = [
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
const INPUT_KEYS: [&str; 6] = [
    "ai.prompt.messages",
    "ai.prompt",
    "gcp.vertex.agent.llm_request",
    "input.value",
    "gen_ai.prompt",
    "traceloop.entity.input",
];
const SYSTEM_POINTERS: [&str; 3] = ["/system", "/instructions", "/config/system_instruction"];
const FLAT_MESSAGES: [&str; 3] = ["llm.input_messages.", "neatlogs.llm.input_messages.", "gen_ai.prompt."];

/// Reads an episode from a list of messages, or from a model request that has such a list.
fn episode_from_input(input: &Value, id: &str) -> Episode {
    // OpenLLMetry wraps a chain's input.
    let input = input.get("inputs").filter(|_| input.get("kwargs").is_some()).unwrap_or(input);
    let listed = first_field(input, &["messages", "contents", "prompt"]);
    let conversation = if listed.is_null() { input } else { listed };
    let mut episode = read_episode(items(conversation).as_slice(), Some(id));
    if !listed.is_null() {
        episode.system.extend(SYSTEM_POINTERS.iter().filter_map(|at| input.pointer(at)).map(content_text));
    }
    episode
}

fn read_conversation(attributes: &Value, id: &str, may_be_plain: bool) -> Episode {
    let given = |name: &&str| Some(parse_embedded(attributes.get(name).filter(|input| *input != REDACTED)?));
    let flat = FLAT_MESSAGES.iter().filter_map(|prefix| unflatten(attributes, prefix));
    let others = || INPUT_KEYS.iter().filter_map(given);
    let inputs = given(&"gen_ai.input.messages").into_iter().chain(flat).chain(others());
    // One span may give its input in several ways, and leave one of them half empty.
    let mut found =
        inputs.map(|input| episode_from_input(&input, id)).filter(|episode| *episode != Episode::default());
    let mut episode = found.next().unwrap_or_default();
    if episode.request.is_none() {
        episode = found.find(|other| other.request.is_some()).unwrap_or(episode);
    }
    if may_be_plain && episode.request.is_none() && episode.steps.is_empty() {
        let plain = |input: Value| leaves(&input).iter().map(Leaf::raw_text).join("\n");
        let inputs = others().map(|input| input.get("prompt").cloned().unwrap_or(input));
        episode.request = inputs.map(plain).find(|request| !request.is_empty());
    }
    episode.system += &content_text(&parse_embedded(&attributes["gen_ai.system_instructions"]));
    episode
}

/// Fills in the span's call or conversation from its attributes.
pub fn read_attributes(
    mut span: ObservedSpan,
    name: &str,
    attributes: &Value,
    has_failed: bool,
) -> ObservedSpan {
    let kind = as_text(first_field(attributes, &KIND_KEYS)).trim_matches('"').to_lowercase();
    span.of.run = attributes["bulwark.run"].as_str().map(String::from).or(span.of.run);
    if tools::is_call(&kind, name, attributes) {
        return tools::read_call(span, &kind, name, attributes, has_failed);
    }
    let may_be_plain =
        span.is_root || matches!(&*kind, "agent" | "invoke_agent" | "ai.generatetext" | "ai.streamtext");
    span.told = read_conversation(attributes, &span.id, may_be_plain);
    span
}

/// Reads a node of a trace that neatlogs' API returned.
pub fn from_neatlogs(of: TraceIdentity, start: u64, node: &Value) -> ObservedSpan {
    let metadata = parse_embedded(&node["span_metadata"]);
    let mut attributes = if metadata.is_object() { metadata } else { json!({}) };
    if node["node_type"] == "tool_call" {
        attributes[KIND_KEYS[0]] = "tool".into();
    }
    for (name, field) in [("input.value", "input_value"), ("output.value", "output_value")] {
        if !node["data"][field].is_null() {
            attributes[name] = node["data"][field].clone();
        }
    }
    let (id, is_root) = (as_text(&node["span_id"]), as_text(&node["parent_span_id"]).is_empty());
    let span = ObservedSpan { of, id, start, is_root, ..ObservedSpan::default() };
    let has_failed = as_text(&node["status"]).eq_ignore_ascii_case("error");
    read_attributes(span, &as_text(&node["node_name"]), &attributes, has_failed)
}
