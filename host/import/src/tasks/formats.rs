//! Finds a task in the JSON formats that logs and requests use.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bulwark_common::json::items;
use itertools::Itertools;
use serde_json::Value;

/// A task as a list of turns. Most tasks have one.
pub type Task = Vec<String>;

pub const FIELDS: [&str; 6] = ["task", "input", "prompt", "query", "question", "message"];

fn non_blank(text: &str) -> Option<String> {
    (!text.trim().is_empty()).then(|| text.into())
}

/// Returns a message's text, whether it is given as a string or in parts.
fn content(message: &Value) -> Option<String> {
    let content = message.get("content").or(message.get("parts"))?;
    let Some(parts) = content.as_array() else { return non_blank(content.as_str()?) };
    let texts = parts.iter().filter(|part| part["type"].as_str().is_none_or(|kind| kind.ends_with("text")));
    let mut texts =
        texts.filter_map(|part| part.as_str().or(part["text"].as_str()).or(part["content"].as_str()));
    non_blank(&texts.join("\n"))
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
        Value::Array(turns) => turns.iter().filter_map(turn).collect(),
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
    let bytes = if posted["encoding"] == "base64" { BASE64_STANDARD.decode(body).ok()? } else { body.into() };
    let body: Value = serde_json::from_slice(&bytes).ok()?;
    let mut said = items(&body["messages"]).chain(items(&body["input"]));
    let is_later = said.any(|message| has_role(message, &["assistant", "tool", "function_call_output"]));
    task_from_json(&body).filter(|_| !is_later && body["previous_response_id"].is_null())
}
