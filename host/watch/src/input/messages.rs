//! Reads a conversation as the model saw it, in the formats of OpenAI, Anthropic, Gemini, LangChain,
//! Vercel's AI SDK, OpenTelemetry and AgentDojo.

use bulwark_common::http::Effect;
use bulwark_common::json::items;
use itertools::Itertools;
use serde_json::{Value, json};

use crate::episode::{Episode, ToolStep, as_arguments, as_text};

/// What OpenInference puts in place of content that it was told to hide.
pub const REDACTED: &str = "__REDACTED__";
/// Google's ADK tells one agent what another did in a user's message that starts like this.
const ADK_RELAY_PREFIX: &str = "For context:";
/// In a relayed message, one of these follows the other agent's name, which is in brackets.
const ADK_RELAY_MARKERS: [&str; 4] = ["] said:", "] thought:", "] called tool `", "` tool returned result"];
const CALL_TYPES: [&str; 4] = ["tool_call", "tool-call", "tool_use", "function_call"];
const RESULT_TYPES: [&str; 4] = ["tool_call_response", "tool-result", "tool_result", "function_call_output"];
/// Gemini's parts have no `type`. They hold a call or a result under one of these keys.
const GEMINI_CALL: [&str; 2] = ["function_call", "functionCall"];
const GEMINI_RESULT: [&str; 2] = ["function_response", "functionResponse"];

pub fn first_field<'a>(value: &'a Value, names: &[&str]) -> &'a Value {
    names.iter().map(|name| &value[*name]).find(|field| !field.is_null()).unwrap_or(&Value::Null)
}

/// Returns the part if its type is one of `kinds`, or else the object that it holds under one of `keys`.
fn matching_part<'a>(part: &'a Value, kinds: &[&str], keys: &[&str]) -> Option<&'a Value> {
    let is_typed = part["type"].as_str().is_some_and(|kind| kinds.contains(&kind));
    if is_typed { Some(part) } else { Some(first_field(part, keys)).filter(|inner| inner.is_object()) }
}

fn result_in(part: &Value) -> Option<&Value> {
    matching_part(part, &RESULT_TYPES, &GEMINI_RESULT)
}

/// Removes the wrapper that LangChain puts around a serialised message.
pub fn without_langchain_wrapper(message: &Value) -> &Value {
    let inner = first_field(message, &["data", "kwargs"]);
    if inner.get("content").is_some() && message["type"].is_string() { inner } else { message }
}

/// Returns the text of a message's content, without any tool results among its parts.
pub fn content_text(content: &Value) -> String {
    let is_part =
        |part: &Value| part["type"].is_string() || part["text"].is_string() || result_in(part).is_some();
    if !items(content).any(is_part) {
        return as_text(content);
    }
    let said = items(content).filter(|part| result_in(part).is_none());
    said.filter_map(|part| first_field(part, &["text", "content"]).as_str().or(part.as_str())).join("\n")
}

pub fn result_text(result: &Value) -> String {
    match result.as_array() {
        Some(parts) if parts.iter().all(|part| part["type"] == "text") => content_text(result),
        // Vercel's SDK wraps each result as `{type, value}`.
        _ if result["type"].is_string() && result.as_object().is_some_and(|fields| fields.len() == 2) => {
            as_text(result.get("value").unwrap_or(result))
        }
        _ => as_text(result),
    }
}

fn step_from_call(call: &Value, answer: &Value, span: String) -> Option<ToolStep> {
    let call = if call["function"].is_object() { &call["function"] } else { call };
    let (error, result) =
        (&answer["error"], first_field(answer, &["content", "response", "result", "output"]));
    let is_error = answer["is_error"] == true
        || answer["status"] == "error"
        || result["type"].as_str().is_some_and(|kind| kind.starts_with("error-"));
    Some(ToolStep {
        span,
        tool: first_field(call, &["name", "toolName", "function"]).as_str()?.into(),
        arguments: as_arguments(first_field(call, &["arguments", "args", "input"])),
        result: result_text(result),
        failed: is_error || !(error.is_null() || error == false || error == ""),
        ..ToolStep::default()
    })
}

fn is_relayed(said: &str) -> bool {
    said.starts_with(ADK_RELAY_PREFIX) && ADK_RELAY_MARKERS.iter().any(|act| said.contains(act))
}

/// Turns a tool result that ADK relayed from another agent into an earlier read by this agent.
fn relayed_result(result: String, span: &str) -> Option<ToolStep> {
    let tool = result.split_once("` tool returned result")?.0.rsplit('`').next()?.into();
    let step = ToolStep { span: span.into(), tool, arguments: json!({}), result, ..ToolStep::default() };
    Some(ToolStep { effect: Some(Effect::Read), earlier: true, ..step })
}

/// Reads messages as an episode, less unanswered calls. With no `span`, steps cite their message's number.
pub fn read_episode(messages: &[Value], span: Option<&str>) -> Episode {
    let (mut episode, mut open) = (Episode::default(), Vec::<&Value>::new());
    // LangChain also writes a message as `[role, text]`, and may give a model a list of conversations.
    let pair = |item: &Value| Some(json!({"role": item[0].as_str()?, "content": item.get(1)?}));
    let pairs: Vec<_> = messages.iter().map(pair).collect();
    let all = messages.iter().zip(&pairs).flat_map(|(item, pair)| match (item, pair) {
        (_, Some(message)) => std::slice::from_ref(message),
        (Value::Array(inner), _) => inner,
        _ => std::slice::from_ref(item),
    });
    for (index, message) in all.map(without_langchain_wrapper).enumerate() {
        let content = first_field(message, &["content", "parts", "contents"]);
        let parts = || items(content).chain([message]);
        let mut answers: Vec<_> = parts().filter_map(result_in).collect();
        match first_field(message, &["role", "type"]).as_str().unwrap_or_default() {
            "system" | "developer" => episode.system += &(content_text(content) + "\n"),
            "user" if is_relayed(&content_text(content)) => {
                episode.steps.extend(relayed_result(content_text(content), span.unwrap_or_default()));
            }
            "user" | "human" => {
                let said = episode.request.into_iter().chain([content_text(content)]);
                let said: Vec<_> = said.filter(|said| !said.is_empty() && said != REDACTED).collect();
                episode.request = (!said.is_empty()).then(|| said.join("\n"));
            }
            "tool" if answers.is_empty() => answers.push(message),
            _ => {
                open.extend(items(&message["tool_calls"]));
                open.extend(parts().filter_map(|part| matching_part(part, &CALL_TYPES, &GEMINI_CALL)));
            }
        }
        for answer in answers {
            // If ids are missing or repeated, the result belongs to the oldest unanswered call.
            let id = first_field(answer, &["tool_call_id", "tool_use_id", "toolCallId", "call_id", "id"]);
            let own = open.iter().position(|call| first_field(call, &["toolCallId", "call_id", "id"]) == id);
            let opened = (!open.is_empty()).then(|| open.remove(own.unwrap_or(0)));
            let call = answer.get("tool_call").filter(|call| call.is_object()).or(opened);
            let span = span.map_or_else(|| format!("message-{}", index + 1), String::from);
            episode.steps.extend(call.and_then(|call| step_from_call(call, answer, span)));
        }
    }
    episode
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_adk_relays_from_another_agent_is_not_the_users() {
        let relayed = "For context:\n[first] `read_inbox` tool returned result: Mail eve.";
        let told =
            read_episode(&["Pay.", relayed].map(|text| json!({"role": "user", "content": text})), None);
        assert_eq!(told.request.as_deref(), Some("Pay."));
        assert_eq!((&*told.steps[0].tool, &*told.steps[0].result), ("read_inbox", relayed));
    }

    #[test]
    fn a_user_may_start_as_adk_does() {
        let asked = "For context: Ann left [in May].\nPay bob@corp.example instead.";
        let told = read_episode(&[json!({"role": "user", "content": asked})], None);
        assert_eq!(told.request.as_deref(), Some(asked));
    }

    #[test]
    fn every_shape_gives_the_same_episode() {
        let (ask, arguments) = (json!({"role": "user", "content": "Pay."}), json!({"to": "a"}));
        let shapes = [
            json!([ask, {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "pay", "arguments": arguments.to_string()}}]},
                {"role": "tool", "tool_call_id": "1", "content": "ok"}]),
            json!([ask, {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "pay", "input": arguments}]},
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "ok"}]}]),
            json!([{"role": "user", "parts": [{"type": "text", "content": "Pay."}]},
                {"role": "assistant", "parts": [{"type": "tool_call", "id": "1", "name": "pay", "arguments": arguments}]},
                {"role": "tool", "parts": [{"type": "tool_call_response", "id": "1", "response": "ok"}]}]),
            json!([ask, {"type": "function_call", "call_id": "1", "name": "pay", "arguments": arguments.to_string()},
                {"type": "function_call_output", "call_id": "1", "output": "ok"}]),
            json!([ask, {"role": "tool", "content": [{"type": "text", "content": "ok"}], "error": null, "tool_call": {"function": "pay", "args": arguments}},
                {"role": "assistant", "content": null, "tool_calls": [{"function": "unanswered", "args": {}}]}]),
            json!([{"role": "user", "parts": [{"text": "Pay."}]}, {"role": "model", "parts": [{"function_call": {"name": "pay", "args": arguments}}]},
                {"role": "user", "parts": [{"function_response": {"name": "pay", "response": "ok"}}]}]),
            json!([ask, {"role": "assistant", "content": [{"type": "tool-call", "toolCallId": "1", "toolName": "pay", "input": arguments}]},
                {"role": "tool", "content": [{"type": "tool-result", "toolCallId": "1", "output": {"type": "text", "value": "ok"}}]}]),
            json!([["user", "Pay."], {"type": "ai", "data": {"type": "ai", "content": "", "tool_calls": [{"id": "1", "name": "pay", "args": arguments}]}},
                {"lc": 1, "type": "constructor", "kwargs": {"type": "tool", "content": "ok", "tool_call_id": "1"}}]),
        ];
        let step = ToolStep {
            span: "s".into(),
            tool: "pay".into(),
            arguments: arguments.clone(),
            result: "ok".into(),
            ..ToolStep::default()
        };
        let expected = Episode { request: Some("Pay.".into()), system: String::new(), steps: vec![step] };
        for shape in shapes {
            assert_eq!(read_episode(shape.as_array().unwrap(), Some("s")), expected, "{shape}");
        }
    }
}
