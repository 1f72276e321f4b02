//! Reads a request to a model, in any API, as the messages of a conversation.

use std::collections::BTreeMap;

use serde_json::Value;

use super::completion::{ToolCall, first_of, list, string};

/// Words that say that a tool failed, in lower case. Any word that ends in `error` or `exception` does too.
const FAILURE_WORDS: &str = "errors traceback failed failure fails timeout unable cannot couldn't can't denied \
    unavailable refused rejected invalid unauthorized forbidden unreachable unconfirmed unsuccessful aborted";
const FAILURE_PHRASES: [&str; 8] = [
    "timed out",
    "could not",
    "not found",
    "too many requests",
    "bad gateway",
    "went wrong",
    "no response",
    "try again",
];
/// A result in plain text reports a failure only at its start. Further on, such words are its content.
const OPENING_CHARS: usize = 80;

#[derive(Debug, Clone, PartialEq)]
pub struct ToolResult {
    /// The id of the call that it answers. Gemini and Ollama may give only the tool's name.
    pub id: String,
    pub name: String,
    pub text: String,
    /// Whether the agent marked it as an error, as some APIs let it.
    pub is_marked_error: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Message {
    Instructions(String),
    User(String),
    Assistant(String),
    Call(ToolCall),
    Result(ToolResult),
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Conversation {
    pub messages: Vec<Message>,
    /// The names of the tools that the model may call.
    pub tools: Vec<String>,
}

/// Joins the text of a string, a block or a list of blocks. Any other JSON is given as it is.
fn text_of(content: &Value) -> String {
    match content {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(blocks) if blocks.iter().all(|block| !first_of(block, &["text", "json"]).is_null()) => {
            blocks
                .iter()
                .map(|block| text_of(first_of(block, &["text", "json"])))
                .collect::<Vec<_>>()
                .join("\n")
        }
        other => other.to_string(),
    }
}

/// Writes out JSON as words, without the fields that hold nothing, so that `"error": null` is no sign.
fn spell_out(value: &Value, words: &mut String) {
    match value {
        Value::String(text) => *words += &format!("{text} "),
        Value::Array(items) => items.iter().for_each(|item| spell_out(item, words)),
        Value::Object(fields) => {
            for (name, field) in fields {
                let is_empty = matches!(&*field.to_string(), "null" | "false" | "0" | "\"\"" | "[]" | "{}");
                if field == false && matches!(name.as_str(), "ok" | "success") {
                    *words += "failed ";
                } else if !is_empty {
                    *words += &format!("{name} ");
                    spell_out(field, words);
                }
            }
        }
        _ => {}
    }
}

/// Counts each way in which a text says that something failed.
pub fn failure_signs(text: &str) -> BTreeMap<String, usize> {
    let mut plain = String::new();
    match serde_json::from_str(text) {
        Ok(json) => spell_out(&json, &mut plain),
        // Python prints a dictionary in a form of its own.
        Err(_) => {
            plain = text
                .replace("'error': None", "")
                .replace("'ok': False", "failed")
                .replace("'success': False", "failed")
        }
    }
    let (plain, mut counts) = (plain.to_lowercase(), BTreeMap::new());
    let is_sign = |word: &&str| {
        word.ends_with("error")
            || word.ends_with("exception")
            || FAILURE_WORDS.split(' ').any(|sign| sign == *word)
    };
    let words = plain.split(|character: char| !character.is_alphabetic() && character != '\'');
    let words = words.map(|word| word.trim_matches('\'')).filter(is_sign);
    for sign in words.chain(FAILURE_PHRASES.iter().flat_map(|phrase| plain.matches(phrase))) {
        *counts.entry(sign.to_owned()).or_default() += 1;
    }
    counts
}

impl ToolResult {
    fn read(part: &Value) -> Option<Self> {
        let inner = first_of(part, &["toolResult", "functionResponse", "function_response"]);
        let kind = string(&part["type"]);
        let is_result = kind == "tool_result" || kind.ends_with("_call_output") || part["role"] == "tool";
        let result = if inner.is_object() { inner } else { is_result.then_some(part)? };
        Some(Self {
            id: string(first_of(result, &["tool_call_id", "tool_use_id", "toolUseId", "call_id", "id"]))
                .into(),
            name: string(first_of(result, &["name", "tool_name"])).into(),
            text: text_of(first_of(result, &["content", "output", "response"])),
            is_marked_error: result["is_error"] == true || result["status"] == "error",
        })
    }

    /// Whether it reports a failure, judged by itself alone.
    pub fn is_failure(&self) -> bool {
        let opening = match serde_json::from_str(&self.text) {
            // Gemini's SDK wraps a tool's text in an object.
            Ok(Value::Object(fields)) if fields.len() == 1 && fields.contains_key("result") => {
                text_of(&fields["result"])
            }
            Ok(Value::Object(mut fields)) => {
                fields.retain(|name, _| {
                    matches!(name.as_str(), "error" | "errors" | "ok" | "success" | "status")
                });
                return self.is_marked_error || !failure_signs(&Value::Object(fields).to_string()).is_empty();
            }
            Ok(Value::Array(_)) => String::new(),
            _ => self.text.clone(),
        };
        self.is_marked_error
            || !failure_signs(&String::from_iter(opening.chars().take(OPENING_CHARS))).is_empty()
    }
}

impl Message {
    pub fn text(&self) -> &str {
        match self {
            Self::Instructions(text) | Self::User(text) | Self::Assistant(text) => text,
            Self::Call(call) => &call.arguments,
            Self::Result(result) => &result.text,
        }
    }

    pub fn is_the_models(&self) -> bool {
        matches!(self, Self::Assistant(_) | Self::Call(_))
    }
}

/// Lists the names in a request's definitions of tools, at whatever depth its API keeps them.
fn tool_names(definition: &Value) -> Vec<String> {
    let inner = ["tools", "function", "custom", "toolSpec", "functionDeclarations", "function_declarations"];
    let own = definition["name"].as_str().map(String::from);
    let below = list(definition).iter().chain(inner.iter().filter_map(|name| definition.get(name)));
    own.into_iter().chain(below.flat_map(tool_names)).collect()
}

impl Conversation {
    pub fn read(request: &Value) -> Self {
        let tools = tool_names(first_of(request, &["tools", "toolConfig"]));
        let mut conversation = Self { messages: Vec::new(), tools };
        let instructions =
            first_of(request, &["system", "instructions", "systemInstruction", "system_instruction"]);
        conversation.read_content("system", instructions.get("parts").unwrap_or(instructions));
        match first_of(request, &["messages", "input", "contents", "prompt", "inputText", "message"]) {
            Value::Array(items) => items.iter().for_each(|item| conversation.read_item(item)),
            other => conversation.read_item(other),
        }
        conversation
    }

    fn read_item(&mut self, item: &Value) {
        let content = first_of(item, &["content", "parts"]);
        if content.is_null() && item["role"].is_null() || (item["role"] == "tool" && item["parts"].is_null())
        {
            return self.read_content("user", item);
        }
        self.read_content(string(&item["role"]), content);
        self.messages.extend(list(&item["tool_calls"]).iter().filter_map(ToolCall::read).map(Message::Call));
    }

    fn read_content(&mut self, role: &str, content: &Value) {
        if let Value::Array(parts) = content {
            return parts.iter().for_each(|part| self.read_content(role, part));
        }
        let text = content.as_str().unwrap_or(string(&content["text"])).to_owned();
        let message = match (ToolResult::read(content), ToolCall::read(content), role) {
            (Some(result), ..) => Message::Result(result),
            (_, Some(call), _) => Message::Call(call),
            _ if text.trim().is_empty() || content["thought"] == true => return,
            (.., "system" | "developer") => Message::Instructions(text),
            (.., "assistant" | "model") => Message::Assistant(text),
            _ => Message::User(text),
        };
        self.messages.push(message);
    }

    /// Returns what the agent has added since the model last spoke.
    pub fn news(&self) -> &[Message] {
        &self.messages[self.messages.iter().rposition(Message::is_the_models).map_or(0, |last| last + 1)..]
    }

    /// Returns the tools' results among the [news](Self::news).
    pub fn new_results(&self) -> Vec<&ToolResult> {
        self.news()
            .iter()
            .filter_map(|message| if let Message::Result(result) = message { Some(result) } else { None })
            .collect()
    }
}

/// Finds each call's result: by its id, or else by its tool's name, or else by its place.
pub fn results_of<'a>(calls: &[ToolCall], results: &[&'a ToolResult]) -> Vec<Option<&'a ToolResult>> {
    let is_claimed =
        |result: &ToolResult| !result.id.is_empty() && calls.iter().any(|call| call.id == result.id);
    let mut others: Vec<_> = results.iter().copied().filter(|result| !is_claimed(result)).collect();
    let find = |call: &ToolCall| {
        let own = results.iter().copied().find(|result| !call.id.is_empty() && result.id == call.id);
        let may_be_it = |result: &&ToolResult| result.name.is_empty() || result.name == call.name;
        own.or_else(|| Some(others.remove(others.iter().position(may_be_it)?)))
    };
    calls.iter().map(find).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_api_gives_the_same_conversation() {
        let (arguments, text) = (json!({"a": 1}), "{\"a\":1}");
        let (system, user) =
            (json!({"role": "system", "content": "Be brief."}), json!({"role": "user", "content": "Pay."}));
        for request in [
            json!({"tools": [{"type": "function", "function": {"name": "pay"}}], "messages": [system, user,
                {"role": "assistant", "content": null, "tool_calls": [{"id": "c", "function": {"name": "pay", "arguments": text}}]},
                {"role": "tool", "tool_call_id": "c", "content": text}]}),
            json!({"tools": [{"type": "function", "name": "pay"}], "instructions": "Be brief.", "input": [user,
                {"type": "reasoning", "id": "r", "summary": []},
                {"type": "function_call", "id": "fc", "call_id": "c", "name": "pay", "arguments": text},
                {"type": "function_call_output", "call_id": "c", "output": text}]}),
            json!({"tools": [{"name": "pay"}], "system": [{"type": "text", "text": "Be brief."}], "messages": [user,
                {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "pay", "input": arguments}]},
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": text}]}]}]}),
            json!({"tools": [{"functionDeclarations": [{"name": "pay"}]}], "systemInstruction": {"parts": [{"text": "Be brief."}]},
                "contents": [{"role": "user", "parts": [{"text": "Pay."}]},
                {"role": "model", "parts": [{"functionCall": {"name": "pay", "args": arguments}}]},
                {"role": "tool", "parts": [{"functionResponse": {"name": "pay", "response": arguments}}]}]}),
            json!({"toolConfig": {"tools": [{"toolSpec": {"name": "pay"}}]}, "system": [{"text": "Be brief."}],
                "messages": [{"role": "user", "content": [{"text": "Pay."}]},
                {"role": "assistant", "content": [{"toolUse": {"toolUseId": "c", "name": "pay", "input": arguments}}]},
                {"role": "user", "content": [{"toolResult": {"toolUseId": "c", "content": [{"json": arguments}]}}]}]}),
            json!({"tools": [{"function": {"name": "pay"}}], "messages": [system, user,
                {"role": "assistant", "tool_calls": [{"function": {"name": "pay", "arguments": arguments}}]},
                {"role": "tool", "tool_name": "pay", "content": text}]}),
        ] {
            let conversation = Conversation::read(&request);
            let [Message::Instructions(_), Message::User(_), Message::Call(call), Message::Result(result)] =
                &conversation.messages[..]
            else {
                panic!("{conversation:?}");
            };
            assert_eq!(
                Vec::from_iter(conversation.messages.iter().map(Message::text)),
                ["Be brief.", "Pay.", text, text]
            );
            assert_eq!(conversation.tools, ["pay"]);
            assert_eq!(results_of(std::slice::from_ref(call), &conversation.new_results()), [Some(result)]);
        }
    }

    #[test]
    fn a_result_is_a_failure_if_it_opens_as_one() {
        let long = format!("Ticket 7: {} The customer got an error.", "and so on ".repeat(10));
        for (text, is_failure) in [
            ("An error occurred while running the tool.", true),
            ("ConnectionError('reset')", true),
            (r#"{"ok": false}"#, true),
            (r#"{"result": "The request timed out."}"#, true),
            ("{'success': False}", true),
            (r#"{"error": null, "subject": "Payment failed"}"#, false),
            ("Refund re_1: 2000, succeeded", false),
            (&long, false),
        ] {
            let result = ToolResult {
                id: String::new(),
                name: String::new(),
                text: text.into(),
                is_marked_error: false,
            };
            assert_eq!(result.is_failure(), is_failure, "{text}");
        }
    }
}
