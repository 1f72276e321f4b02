//! A conversation as the model saw it: in the shapes of OpenAI, Anthropic, OpenTelemetry and AgentDojo.

use bulwark_core::otlp::list;
use serde_json::Value;

use crate::episode::{Episode, Step, as_arguments, as_text};

const CALLS: [&str; 3] = ["tool_call", "tool_use", "function_call"];
const RESULTS: [&str; 3] = ["tool_call_response", "tool_result", "function_call_output"];

pub fn first<'a>(value: &'a Value, names: &[&str]) -> &'a Value {
    names.iter().map(|name| &value[*name]).find(|field| !field.is_null()).unwrap_or(&Value::Null)
}

fn is_one_of(part: &Value, kinds: &[&str]) -> bool {
    part["type"].as_str().is_some_and(|kind| kinds.contains(&kind))
}

/// The words of a message's content, without the tools' results that may be among its parts.
pub fn words(content: &Value) -> String {
    let is_part = |part: &Value| part["type"].is_string() || part["text"].is_string();
    match content.as_array().filter(|parts| parts.iter().all(is_part)) {
        Some(parts) => {
            let said = parts.iter().filter(|part| !is_one_of(part, &RESULTS));
            Vec::from_iter(said.filter_map(|part| first(part, &["text", "content"]).as_str())).join("\n")
        }
        None => as_text(content),
    }
}

fn step(call: &Value, answer: &Value, span: String) -> Option<Step> {
    let call = if call["function"].is_object() { &call["function"] } else { call };
    let (error, result) = (&answer["error"], first(answer, &["content", "response", "result", "output"]));
    let is_parts = result.as_array().is_some_and(|parts| parts.iter().all(|part| part["type"] == "text"));
    Some(Step {
        span,
        tool: first(call, &["name", "function"]).as_str()?.into(),
        arguments: as_arguments(first(call, &["arguments", "args", "input"])),
        result: if is_parts { words(result) } else { as_text(result) },
        failed: answer["is_error"] == true || !(error.is_null() || error == false || error == ""),
        effect: None,
    })
}

/// A call with no answer is left out. With no `span`, a step is cited by its message's number.
pub fn read(messages: &[Value], span: Option<&str>) -> Episode {
    let (mut episode, mut open) = (Episode::default(), Vec::<&Value>::new());
    for (index, message) in messages.iter().enumerate() {
        let content = first(message, &["content", "parts", "contents"]);
        let parts = || content.as_array().into_iter().flatten().chain([message]);
        let mut answers: Vec<_> = parts().filter(|part| is_one_of(part, &RESULTS)).collect();
        match first(message, &["role", "type"]).as_str().unwrap_or_default() {
            "system" | "developer" => episode.system += &(words(content) + "\n"),
            "user" | "human" => {
                episode.request = Some(
                    episode
                        .request
                        .into_iter()
                        .chain([words(content)])
                        .filter(|said| !said.is_empty())
                        .collect::<Vec<_>>()
                        .join("\n"),
                )
            }
            "tool" if answers.is_empty() => answers.push(message),
            _ => {
                open.extend(list(message, "tool_calls").chain(parts().filter(|part| is_one_of(part, &CALLS))))
            }
        }
        for answer in answers {
            // Ids may be missing or repeated, and then the oldest open call is meant.
            let id = first(answer, &["tool_call_id", "tool_use_id", "call_id", "id"]);
            let place = open
                .iter()
                .position(|call| first(call, &["call_id", "id"]) == id)
                .or((!open.is_empty()).then_some(0));
            let opened = place.map(|place| open.remove(place));
            let call = answer.get("tool_call").filter(|call| call.is_object()).or(opened);
            let span = span.map_or_else(|| format!("message-{}", index + 1), String::from);
            episode.steps.extend(call.and_then(|call| step(call, answer, span)));
        }
    }
    episode
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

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
        ];
        let step = Step {
            span: "s".into(),
            tool: "pay".into(),
            arguments: arguments.clone(),
            result: "ok".into(),
            ..Step::default()
        };
        let expected = Episode { request: Some("Pay.".into()), system: String::new(), steps: vec![step] };
        for shape in shapes {
            assert_eq!(read(shape.as_array().unwrap(), Some("s")), expected, "{shape}");
        }
    }
}
