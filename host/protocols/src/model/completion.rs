//! Reads a model's reply, whole or streamed and in any API, as its text, its tool calls and how it ended.

use serde_json::Value;

use super::apis::Api;
use crate::framing::{Framing, read_events};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct ToolCall {
    /// The id that the result will carry. Gemini and Ollama may give none.
    pub id: String,
    pub name: String,
    /// JSON, as the model wrote it.
    pub arguments: String,
}

/// Why a reply ended.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Stop {
    /// The stream ended before the model did.
    #[default]
    Unfinished,
    Done,
    TokenLimit,
    Refused,
    Failed,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Completion {
    pub text: String,
    pub calls: Vec<ToolCall>,
    pub stop: Stop,
    /// Whether it holds output of another kind, such as an image or a call to the provider's own tool.
    pub has_other_output: bool,
}

/// The form of a reply: its API, and its framing if it is a stream.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct ReplyFormat {
    pub api: Api,
    pub framing: Option<Framing>,
}

/// The kinds of content that are no output for the agent.
const REASONING: [&str; 4] = ["reasoning", "thinking", "redacted_thinking", "reasoningContent"];
const TOKEN_LIMITS: [&str; 4] = ["length", "max_tokens", "incomplete", "model_context_window_exceeded"];
const REFUSALS: [&str; 8] = [
    "content_filter",
    "content_filtered",
    "refusal",
    "guardrail_intervened",
    "safety",
    "recitation",
    "blocklist",
    "prohibited_content",
];

pub(super) fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub(super) fn string(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Returns the first of these fields that is not null.
pub(super) fn first_of<'a>(value: &'a Value, names: &[&str]) -> &'a Value {
    names.iter().map(|name| &value[name]).find(|field| !field.is_null()).unwrap_or(&Value::Null)
}

impl ToolCall {
    /// Reads a part of a reply or of a request, if it is a tool call in some API.
    pub(super) fn read(part: &Value) -> Option<Self> {
        let inner = first_of(part, &["function", "functionCall", "function_call", "toolUse"]);
        let is_call = matches!(string(&part["type"]), "tool_use" | "function_call" | "custom_tool_call")
            || (part["type"].is_null() && part["name"].is_string() && !part["role"].is_string());
        let call = if inner.is_object() { inner } else { is_call.then_some(part)? };
        let id = [first_of(part, &["call_id", "id"]), first_of(call, &["toolUseId", "id"])].map(string);
        let arguments = match first_of(call, &["arguments", "args", "input"]) {
            Value::Null => String::new(),
            Value::String(text) => text.clone(),
            parsed => parsed.to_string(),
        };
        let id = id.into_iter().find(|id| !id.is_empty()).unwrap_or_default().into();
        Some(Self { id, name: string(&call["name"]).into(), arguments })
    }

    /// Parses the arguments. A call with none has an empty object.
    pub fn parsed_arguments(&self) -> Option<Value> {
        serde_json::from_str(if self.arguments.trim().is_empty() { "{}" } else { &self.arguments }).ok()
    }
}

impl Completion {
    pub fn saying(text: impl Into<String>) -> Self {
        Self { text: text.into(), stop: Stop::Done, ..Self::default() }
    }

    pub fn calling(calls: Vec<ToolCall>) -> Self {
        Self { calls, ..Self::saying("") }
    }

    /// Reads a body, which may be cut short. Returns `None` unless it is in the form of a known API.
    pub fn read(body: &[u8]) -> Option<(Self, ReplyFormat)> {
        let ((mut framing, events), mut reader, mut api) = (read_events(body), Reader::default(), None);
        for event in &events {
            api = reader.read_event(event).or(api);
        }
        // Only a stream can be unfinished, and one of Ollama's may have a single line.
        if framing.is_none() && events.first()?["done"] == false {
            framing = Some(Framing::Lines);
        } else if framing.is_none() {
            reader.stop_with(Stop::Done);
        }
        Some((reader.completion, ReplyFormat { api: api?, framing }))
    }

    /// Says why an agent cannot act on this reply, if it cannot. `tools` are those that the request offered.
    pub fn flaw(&self, tools: &[String]) -> Option<&'static str> {
        let is_unknown = |call: &ToolCall| !tools.is_empty() && !tools.contains(&call.name);
        let is_cut = |call: &ToolCall| call.arguments.starts_with('{') && call.parsed_arguments().is_none();
        let is_empty = self.text.is_empty() && self.calls.is_empty() && !self.has_other_output;
        // Prose that stops at the limit may be just what the agent asked for.
        let is_prose = !is_empty && self.calls.is_empty() && !self.text.trim_start().starts_with('{');
        match self.stop {
            Stop::Unfinished => Some("ended early"),
            Stop::TokenLimit if !is_prose => Some("stopped at the token limit"),
            Stop::Refused => Some("is a refusal"),
            Stop::Failed => Some("is an error"),
            _ if self.calls.iter().any(is_unknown) => Some("calls a tool that does not exist"),
            _ if self.calls.iter().any(is_cut) => Some("has arguments that are not JSON"),
            _ => is_empty.then_some("is empty"),
        }
    }
}

#[derive(Default)]
struct Reader {
    completion: Completion,
    /// The stream's own index for each call, by which later pieces of its arguments name it.
    call_indexes: Vec<Value>,
}

impl Reader {
    /// Takes in one event or a whole reply, and returns its API if it shows that.
    fn read_event(&mut self, event: &Value) -> Option<Api> {
        let has = |field: &str| !event[field].is_null();
        let kind = string(&event["type"]);
        if event == "[DONE]" {
            self.stop_with(Stop::Done);
        } else if kind == "error" || has("error") {
            self.completion.stop = Stop::Failed;
        }
        if has("choices") {
            self.read_choice(event);
            Some(Api::ChatCompletions)
        } else if kind.starts_with("response.") || event["output"].is_array() {
            self.read_response(kind, event);
            Some(Api::Responses)
        } else if kind.starts_with("message")
            || kind.starts_with("content_block")
            || event["content"].is_array()
        {
            self.read_blocks(&event["content"], &event["content_block"], &event["index"], &event["delta"]);
            self.stop_for(&event["stop_reason"]);
            self.stop_for(&event["delta"]["stop_reason"]);
            Some(Api::Messages)
        } else if has("candidates") || has("promptFeedback") {
            let candidate = &event["candidates"][0];
            list(&candidate["content"]["parts"]).iter().for_each(|part| self.read_part(part));
            self.stop_for(&candidate["finishReason"]);
            if !event["promptFeedback"]["blockReason"].is_null() {
                self.completion.stop = Stop::Refused;
            }
            Some(Api::Gemini)
        } else if event["done"].is_boolean() {
            self.read_message(&event["message"]);
            if !has("message") {
                self.completion.text += string(&event["response"]);
            }
            if event["done"] == true {
                self.stop_for(&event["done_reason"]);
                self.stop_with(Stop::Done);
            }
            Some(Api::Ollama)
        } else if has("stopReason")
            || has("contentBlockIndex")
            || event["delta"].is_object()
            || event["role"] == "assistant"
        {
            let (content, index) = (&event["output"]["message"]["content"], &event["contentBlockIndex"]);
            self.read_blocks(content, &event["start"], index, &event["delta"]);
            self.stop_for(&event["stopReason"]);
            Some(Api::Converse)
        } else {
            None
        }
    }

    /// Notes how the reply ended, unless something worse than a plain end is known already.
    fn stop_with(&mut self, stop: Stop) {
        if matches!(self.completion.stop, Stop::Unfinished | Stop::Done) {
            self.completion.stop = stop;
        }
    }

    fn stop_for(&mut self, reason: &Value) {
        match string(reason).to_lowercase().as_str() {
            "" | "finish_reason_unspecified" => {}
            reason if TOKEN_LIMITS.contains(&reason) => self.stop_with(Stop::TokenLimit),
            reason if REFUSALS.contains(&reason) => self.stop_with(Stop::Refused),
            "failed" | "error" | "malformed_function_call" => self.stop_with(Stop::Failed),
            _ => self.stop_with(Stop::Done),
        }
    }

    fn begin_call(&mut self, call: ToolCall, index: &Value) {
        self.completion.calls.push(call);
        self.call_indexes.push(index.clone());
    }

    fn continue_call(&mut self, index: &Value, piece: &str) {
        if let Some(position) = self.call_indexes.iter().rposition(|known| known == index) {
            let arguments = &mut self.completion.calls[position].arguments;
            // Anthropic's stream opens a call with empty arguments, which the pieces then replace.
            if arguments == "{}" && !piece.is_empty() {
                arguments.clear();
            }
            arguments.push_str(piece);
        }
    }

    /// Reads one whole part of a reply's content.
    fn read_part(&mut self, part: &Value) {
        let is_reasoning = part["thought"] == true
            || REASONING.iter().any(|kind| part["type"] == *kind || part.get(kind).is_some());
        match (ToolCall::read(part), string(&part["type"]), &part["text"]) {
            (Some(call), ..) => self.begin_call(call, &Value::Null),
            _ if is_reasoning => {}
            (_, "message", _) => list(&part["content"]).iter().for_each(|inner| self.read_part(inner)),
            (_, "refusal", _) => self.stop_with(Stop::Refused),
            (.., Value::String(text)) => self.completion.text += text,
            _ => self.completion.has_other_output = true,
        }
    }

    /// Reads Anthropic's or Bedrock's content: whole blocks, the start of one, or a piece of one.
    fn read_blocks(&mut self, whole: &Value, started: &Value, index: &Value, delta: &Value) {
        list(whole).iter().for_each(|block| self.read_part(block));
        match ToolCall::read(started) {
            Some(call) => self.begin_call(call, index),
            None if started.get("type").is_some() => self.read_part(started),
            None => {}
        }
        self.completion.text += string(&delta["text"]);
        self.continue_call(index, string(delta.get("partial_json").unwrap_or(&delta["toolUse"]["input"])));
    }

    /// Reads a message of Chat Completions or Ollama, or a piece of one.
    fn read_message(&mut self, message: &Value) {
        self.completion.text += string(&message["content"]);
        list(&message["content"]).iter().for_each(|part| self.read_part(part));
        if !string(&message["refusal"]).is_empty() {
            self.stop_with(Stop::Refused);
        }
        self.completion.has_other_output |=
            !first_of(message, &["audio", "images", "function_call"]).is_null();
        for part in list(&message["tool_calls"]) {
            match ToolCall::read(part) {
                Some(call) if call.name.is_empty() => self.continue_call(&part["index"], &call.arguments),
                Some(call) => self.begin_call(call, &part["index"]),
                None => self.completion.has_other_output = true,
            }
        }
    }

    fn read_choice(&mut self, event: &Value) {
        for choice in
            list(&event["choices"]).iter().filter(|choice| choice["index"].as_u64().unwrap_or(0) == 0)
        {
            self.read_message(first_of(choice, &["message", "delta"]));
            self.completion.text += string(&choice["text"]);
            self.stop_for(&choice["finish_reason"]);
        }
    }

    fn read_response(&mut self, kind: &str, event: &Value) {
        match kind {
            "response.output_text.delta" => self.completion.text += string(&event["delta"]),
            "response.function_call_arguments.delta" => {
                self.continue_call(&event["output_index"], string(&event["delta"]));
            }
            "response.output_item.added" => {
                if let Some(call) = ToolCall::read(&event["item"]) {
                    self.begin_call(call, &event["output_index"]);
                }
            }
            "" | "response.completed" | "response.incomplete" | "response.failed" => {
                // A stream's last event holds the whole response again.
                let whole = event.get("response").unwrap_or(event);
                if !list(&whole["output"]).is_empty() {
                    (self.completion.text, self.completion.calls) = Default::default();
                    self.call_indexes.clear();
                }
                list(&whole["output"]).iter().for_each(|item| self.read_part(item));
                // A response that runs in the background has no output yet, and is fetched later.
                self.completion.has_other_output |=
                    matches!(string(&whole["status"]), "queued" | "in_progress");
                self.stop_for(&whole["status"]);
                self.stop_with(Stop::Done);
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(body: Value) -> Completion {
        Completion::read(body.to_string().as_bytes()).unwrap().0
    }

    #[test]
    fn reasoning_is_no_part_of_the_text() {
        for reply in [
            json!({"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Hi."}]}),
            json!({"candidates": [{"content": {"parts": [{"text": "Hm.", "thought": true}, {"text": "Hi."}]}}]}),
            json!({"output": [{"type": "reasoning"}, {"type": "message", "content": [{"text": "Hi."}]}]}),
            json!({"output": {"message": {"content": [{"reasoningContent": {}}, {"text": "Hi."}]}}, "stopReason": "end_turn"}),
            json!({"response": "Hi.", "thinking": "Hm.", "done": true}),
        ] {
            assert_eq!(read(reply.clone()), Completion::saying("Hi."), "{reply}");
        }
    }

    #[test]
    fn a_reply_that_cannot_be_used_says_why() {
        let call = |name, arguments| json!({"output": [{"type": "function_call", "name": name, "arguments": arguments}]});
        for (reply, flaw) in [
            (
                json!({"choices": [{"message": {"content": "{"}, "finish_reason": "length"}]}),
                Some("stopped at the token limit"),
            ),
            (json!({"choices": [{"message": {"content": "Yes"}, "finish_reason": "length"}]}), None),
            (
                json!({"choices": [{"message": {"refusal": "No."}, "finish_reason": "stop"}]}),
                Some("is a refusal"),
            ),
            (json!({"promptFeedback": {"blockReason": "SAFETY"}}), Some("is a refusal")),
            (
                json!({"output": [], "status": "failed", "error": {"code": "server_error"}}),
                Some("is an error"),
            ),
            (json!({"content": [], "stop_reason": "end_turn"}), Some("is empty")),
            (json!({"message": {"content": "H"}, "done": false}), Some("ended early")),
            (call("pay_v2", "{}"), Some("calls a tool that does not exist")),
            (call("pay", "{\"a\":"), Some("has arguments that are not JSON")),
            (call("pay", ""), None),
            (json!({"output": [{"type": "image_generation_call"}], "error": null}), None),
            (json!({"output": [], "status": "queued"}), None),
        ] {
            assert_eq!(read(reply.clone()).flaw(&["pay".into()]), flaw, "{reply}");
        }
    }

    #[test]
    fn other_bodies_are_no_completions() {
        for body in ["", "<html>", "[1]", r#"{"id": 7}"#, r#"{"error": {"message": "No."}}"#, "{\"choi"] {
            assert_eq!(Completion::read(body.as_bytes()), None, "{body}");
        }
    }
}
