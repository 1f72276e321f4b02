//! Finds a task in the JSON formats that logs and requests use.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value;

use super::Task;

pub const FIELDS: [&str; 6] = ["task", "input", "prompt", "query", "question", "message"];

fn non_blank(text: &str) -> Option<String> {
    (!text.trim().is_empty()).then(|| text.into())
}

/// Returns a message's text, whether it is given as a string or in parts.
fn content(message: &Value) -> Option<String> {
    let content = message.get("content").or(message.get("parts"))?;
    let Some(parts) = content.as_array() else { return non_blank(content.as_str()?) };
    let texts = parts.iter().filter(|part| part["type"].as_str().is_none_or(|kind| kind.ends_with("text")));
    let texts = texts.filter_map(|part| part.as_str().or(part["text"].as_str()).or(part["content"].as_str()));
    non_blank(&texts.collect::<Vec<_>>().join("\n"))
}

fn has_role(message: &Value, roles: &[&str]) -> bool {
    message["role"].as_str().or(message["type"].as_str()).is_some_and(|role| roles.contains(&role))
}

pub fn task_from_json(value: &Value) -> Option<Task> {
    let turn = |item: &Value| {
        item.as_str().map_or_else(|| content(item).filter(|_| has_role(item, &["user", "human"])), non_blank)
    };
    let turns: Task = match value {
        Value::String(said) => vec![non_blank(said)?],
        Value::Array(items) => items.iter().filter_map(turn).collect(),
        Value::Object(_) if value["task"].is_object() => vec![value["task"].to_string()],
        Value::Object(fields) => {
            let named =
                FIELDS.iter().chain(&["messages"]).find_map(|name| task_from_json(fields.get(*name)?));
            return named.or_else(|| Some(vec![turn(value)?]));
        }
        _ => return None,
    };
    (!turns.is_empty()).then_some(turns)
}

/// Returns the task in a HAR entry's request. Later calls to a model only repeat it, so they are skipped.
pub fn task_from_har_entry(entry: &Value) -> Option<Task> {
    let posted = &entry["request"]["postData"];
    let body = posted["text"].as_str()?;
    let body: Value = match posted["encoding"] == "base64" {
        true => serde_json::from_slice(&BASE64_STANDARD.decode(body).ok()?),
        false => serde_json::from_str(body),
    }
    .ok()?;
    let mut said = ["messages", "input"].into_iter().filter_map(|name| body[name].as_array()).flatten();
    let is_later = said.any(|message| has_role(message, &["assistant", "tool", "function_call_output"]));
    task_from_json(&body).filter(|_| !is_later && body["previous_response_id"].is_null())
}
