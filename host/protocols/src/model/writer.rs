//! Writes a model's reply as each API sends it, whole or streamed.

use serde_json::{Value, json};

use super::apis::Api;
use super::completion::{Completion, ReplyFormat, ToolCall};
use super::usage::Tokens;
use crate::framing::Framing;
use crate::{aws_events, sse};

/// A stream sends a text in at most this many pieces.
const MAX_PIECES: usize = 8;

/// What a reply says of itself, beside its content.
pub struct ReplyDetails<'a> {
    /// Letters and digits that make the reply's ids unique.
    pub id: &'a str,
    pub model: &'a str,
    pub unix_s: u64,
    pub tokens: Tokens,
}

/// A stream's events, each with its name. The name is empty in an API that has none.
type Events = Vec<(&'static str, Value)>;

impl ReplyFormat {
    /// Returns the form in which a request to this API wants its reply. `path` includes the query.
    pub fn asked_for(api: Api, path: &str, request: &Value) -> Self {
        let path = path.to_lowercase();
        let framing = match api {
            Api::Gemini if !path.contains("streamgeneratecontent") => None,
            Api::Gemini => Some(if path.contains("alt=sse") { Framing::Sse } else { Framing::List }),
            Api::Ollama => (request["stream"] != false).then_some(Framing::Lines),
            _ if path.contains("/model/") && path.ends_with("-stream") => Some(Framing::Aws),
            _ => (request["stream"] == true).then_some(Framing::Sse),
        };
        Self { api, framing }
    }

    pub fn content_type(self) -> &'static str {
        self.framing.map_or("application/json", Framing::content_type)
    }

    /// Writes a finished reply, with a chunk for each event.
    pub fn write(self, completion: &Completion, details: &ReplyDetails) -> Vec<Vec<u8>> {
        let writer = Writer { completion, details };
        let (whole, events) = match self.api {
            Api::ChatCompletions | Api::Mcp => writer.chat_completion(),
            Api::Responses => writer.response(),
            Api::Messages => writer.message(),
            Api::Gemini => writer.gemini(),
            Api::Converse => writer.converse(),
            Api::Ollama => writer.ollama(),
        };
        let Some(framing) = self.framing else { return vec![whole.to_string().into()] };
        let last = events.len() - 1;
        let encode = |(index, (name, event)): (usize, (&str, Value))| {
            let data = event.as_str().map_or_else(|| event.to_string(), String::from);
            match framing {
                Framing::Sse => sse::encode(Some(name).filter(|name| !name.is_empty()), &data).into(),
                Framing::Lines => format!("{data}\n").into(),
                Framing::List => format!(
                    "{}{data}{}",
                    if index == 0 { "[" } else { "," },
                    if index == last { "]" } else { "\n" }
                )
                .into(),
                Framing::Aws if self.api == Api::Converse => aws_events::encode(name, &data),
                Framing::Aws => aws_events::encode_wrapped(&data),
            }
        };
        events.into_iter().enumerate().map(encode).collect()
    }
}

/// Divides a text after some of its spaces.
fn pieces(text: &str) -> Vec<String> {
    let words: Vec<_> = text.split_inclusive(' ').collect();
    words.chunks(words.len().div_ceil(MAX_PIECES).max(1)).map(<[_]>::concat).collect()
}

/// Returns a copy of an object with more fields.
fn with(object: &Value, more: Value) -> Value {
    let mut fields = object.as_object().cloned().unwrap_or_default();
    fields.extend(more.as_object().cloned().unwrap_or_default());
    fields.into()
}

fn arguments(call: &ToolCall) -> Value {
    call.parsed_arguments().unwrap_or(json!({}))
}

/// Each method returns the whole reply, and the events of its stream.
struct Writer<'a> {
    completion: &'a Completion,
    details: &'a ReplyDetails<'a>,
}

impl Writer<'_> {
    fn text(&self) -> Option<&str> {
        Some(self.completion.text.as_str()).filter(|text| !text.is_empty())
    }

    fn stop_reason(&self, after_calls: &'static str, otherwise: &'static str) -> &'static str {
        if self.completion.calls.is_empty() { otherwise } else { after_calls }
    }

    fn chat_completion(&self) -> (Value, Events) {
        let ReplyDetails { id, model, unix_s, tokens: Tokens { input, output, .. } } = *self.details;
        let head = json!({"id": format!("chatcmpl-{id}"), "created": unix_s, "model": model});
        let usage =
            json!({"prompt_tokens": input, "completion_tokens": output, "total_tokens": input + output});
        let reason = self.stop_reason("tool_calls", "stop");
        let call = |call: &ToolCall, arguments: &str| json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}});
        let mut message = json!({"role": "assistant", "content": self.text()});
        let mut deltas = vec![json!({"role": "assistant", "content": self.text().map(|_| "")})];
        deltas.extend(pieces(&self.completion.text).into_iter().map(|piece| json!({"content": piece})));
        for (index, own) in self.completion.calls.iter().enumerate() {
            deltas.push(json!({"tool_calls": [with(&call(own, ""), json!({"index": index}))]}));
            deltas.push(json!({"tool_calls": [{"index": index, "function": {"arguments": own.arguments}}]}));
        }
        if !self.completion.calls.is_empty() {
            message["tool_calls"] =
                self.completion.calls.iter().map(|own| call(own, &own.arguments)).collect();
        }
        let chunk = |delta: Value, reason: Option<&str>| {
            let choices = json!([{"index": 0, "delta": delta, "finish_reason": reason}]);
            with(&head, json!({"object": "chat.completion.chunk", "choices": choices}))
        };
        let end = [with(&chunk(json!({}), Some(reason)), json!({"usage": usage})), "[DONE]".into()];
        let events = deltas.into_iter().map(|delta| chunk(delta, None)).chain(end).map(|event| ("", event));
        let choices = json!([{"index": 0, "message": message, "finish_reason": reason}]);
        (
            with(&head, json!({"object": "chat.completion", "choices": choices, "usage": usage})),
            events.collect(),
        )
    }

    fn response(&self) -> (Value, Events) {
        let ReplyDetails { id, model, unix_s, tokens: Tokens { input, output, .. } } = *self.details;
        let head = json!({
            "id": format!("resp_{id}"), "object": "response", "created_at": unix_s, "model": model, "output": [],
            "status": "in_progress", "parallel_tool_calls": true, "tool_choice": "auto", "tools": [],
        });
        let (mut items, mut events) = (Vec::new(), vec![("response.created", json!({"response": head}))]);
        if let Some(text) = self.text() {
            let item = json!({"id": format!("msg_{id}"), "type": "message", "role": "assistant"});
            let part = |text: &str| json!({"type": "output_text", "text": text, "annotations": []});
            let at = json!({"item_id": item["id"], "output_index": 0, "content_index": 0});
            let opened = with(&item, json!({"status": "in_progress", "content": []}));
            events.push(("response.output_item.added", json!({"output_index": 0, "item": opened})));
            events.push(("response.content_part.added", with(&at, json!({"part": part("")}))));
            let delta =
                |piece| ("response.output_text.delta", with(&at, json!({"delta": piece, "logprobs": []})));
            events.extend(pieces(text).into_iter().map(delta));
            events.push(("response.output_text.done", with(&at, json!({"text": text, "logprobs": []}))));
            events.push(("response.content_part.done", with(&at, json!({"part": part(text)}))));
            items.push(with(&item, json!({"status": "completed", "content": [part(text)]})));
            events.push(("response.output_item.done", json!({"output_index": 0, "item": items[0]})));
        }
        for ToolCall { id: call_id, name, arguments } in &self.completion.calls {
            let index = items.len();
            let item = json!({"id": format!("fc_{id}{index}"), "type": "function_call", "call_id": call_id, "name": name});
            let at = json!({"item_id": item["id"], "output_index": index});
            let opened = with(&item, json!({"status": "in_progress", "arguments": ""}));
            items.push(with(&item, json!({"status": "completed", "arguments": arguments})));
            events.extend([
                ("response.output_item.added", json!({"output_index": index, "item": opened})),
                ("response.function_call_arguments.delta", with(&at, json!({"delta": arguments}))),
                (
                    "response.function_call_arguments.done",
                    with(&at, json!({"name": name, "arguments": arguments})),
                ),
                ("response.output_item.done", json!({"output_index": index, "item": items[index]})),
            ]);
        }
        let usage = json!({
            "input_tokens": input, "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": output, "output_tokens_details": {"reasoning_tokens": 0}, "total_tokens": input + output,
        });
        let whole = with(&head, json!({"status": "completed", "output": items, "usage": usage}));
        events.push(("response.completed", json!({"response": whole})));
        let number =
            |(number, (name, event))| (name, with(&event, json!({"type": name, "sequence_number": number})));
        (whole, events.into_iter().enumerate().map(number).collect())
    }

    fn message(&self) -> (Value, Events) {
        let ReplyDetails { id, model, tokens: Tokens { input, output, .. }, .. } = *self.details;
        let head = json!({
            "id": format!("msg_{id}"), "type": "message", "role": "assistant", "model": model, "content": [],
            "stop_reason": null, "stop_sequence": null, "usage": {"input_tokens": input, "output_tokens": output},
        });
        // Each block is given whole, as it is opened, and as its pieces.
        let text = self.text().map(|text| {
            let deltas = pieces(text).into_iter().map(|piece| json!({"type": "text_delta", "text": piece}));
            (json!({"type": "text", "text": text}), json!({"text": ""}), deltas.collect())
        });
        let calls = self.completion.calls.iter().map(|call| {
            let block =
                json!({"type": "tool_use", "id": call.id, "name": call.name, "input": arguments(call)});
            (
                block,
                json!({"input": {}}),
                vec![json!({"type": "input_json_delta", "partial_json": call.arguments})],
            )
        });
        let (mut content, mut events) = (Vec::new(), vec![("message_start", json!({"message": head}))]);
        for (index, (block, emptied, deltas)) in text.into_iter().chain(calls).enumerate() {
            events.push((
                "content_block_start",
                json!({"index": index, "content_block": with(&block, emptied)}),
            ));
            events.extend(
                deltas
                    .into_iter()
                    .map(|delta| ("content_block_delta", json!({"index": index, "delta": delta}))),
            );
            events.push(("content_block_stop", json!({"index": index})));
            content.push(block);
        }
        let stop = json!({"stop_reason": self.stop_reason("tool_use", "end_turn"), "stop_sequence": null});
        events.push(("message_delta", json!({"delta": stop, "usage": {"output_tokens": output}})));
        events.push(("message_stop", json!({})));
        let events = events.into_iter().map(|(name, event)| (name, with(&event, json!({"type": name}))));
        (with(&with(&head, stop), json!({"content": content})), events.collect())
    }

    fn gemini(&self) -> (Value, Events) {
        let ReplyDetails { id, model, tokens: Tokens { input, output, .. }, .. } = *self.details;
        let reply = |parts: Vec<Value>| json!({"responseId": id, "modelVersion": model, "candidates": [{"index": 0, "content": {"role": "model", "parts": parts}}]});
        let finished = |parts: Vec<Value>| {
            let mut reply = reply(parts);
            reply["candidates"][0]["finishReason"] = "STOP".into();
            reply["usageMetadata"] = json!({"promptTokenCount": input, "candidatesTokenCount": output, "totalTokenCount": input + output});
            reply
        };
        let calls = self.completion.calls.iter().map(|call| {
            let named = json!({"name": call.name, "args": arguments(call)});
            json!({"functionCall": if call.id.is_empty() { named } else { with(&named, json!({"id": call.id})) }})
        });
        let mut texts: Vec<_> =
            pieces(&self.completion.text).into_iter().map(|piece| json!({"text": piece})).collect();
        let last = finished(texts.pop().into_iter().chain(calls.clone()).collect());
        let events = texts.into_iter().map(|part| reply(vec![part])).chain([last]).map(|event| ("", event));
        (
            finished(self.text().map(|text| json!({"text": text})).into_iter().chain(calls).collect()),
            events.collect(),
        )
    }

    fn converse(&self) -> (Value, Events) {
        let Tokens { input, output, .. } = self.details.tokens;
        let (mut content, mut events) = (Vec::new(), vec![("messageStart", json!({"role": "assistant"}))]);
        if let Some(text) = self.text() {
            let delta =
                |piece| ("contentBlockDelta", json!({"contentBlockIndex": 0, "delta": {"text": piece}}));
            events.extend(pieces(text).into_iter().map(delta));
            events.push(("contentBlockStop", json!({"contentBlockIndex": 0})));
            content.push(json!({"text": text}));
        }
        for call in &self.completion.calls {
            let (at, named) = (
                json!({"contentBlockIndex": content.len()}),
                json!({"toolUseId": call.id, "name": call.name}),
            );
            events.extend([
                ("contentBlockStart", with(&at, json!({"start": {"toolUse": named}}))),
                ("contentBlockDelta", with(&at, json!({"delta": {"toolUse": {"input": call.arguments}}}))),
                ("contentBlockStop", at),
            ]);
            content.push(json!({"toolUse": with(&named, json!({"input": arguments(call)}))}));
        }
        let reason = self.stop_reason("tool_use", "end_turn");
        let usage = json!({"inputTokens": input, "outputTokens": output, "totalTokens": input + output});
        let metadata = json!({"usage": usage, "metrics": {"latencyMs": 1}});
        let message = json!({"message": {"role": "assistant", "content": content}});
        let whole = with(&metadata, json!({"output": message, "stopReason": reason}));
        events.extend([("messageStop", json!({"stopReason": reason})), ("metadata", metadata)]);
        (whole, events)
    }

    fn ollama(&self) -> (Value, Events) {
        let ReplyDetails { model, tokens: Tokens { input, output, .. }, .. } = *self.details;
        // `/api/chat` is read from `message`, and `/api/generate` from `response`.
        let line = |text: &str, calls: &[ToolCall]| {
            let mut message = json!({"role": "assistant", "content": text});
            if !calls.is_empty() {
                let call =
                    |call: &ToolCall| json!({"function": {"name": call.name, "arguments": arguments(call)}});
                message["tool_calls"] = calls.iter().map(call).collect();
            }
            json!({"model": model, "created_at": "2026-01-01T00:00:00Z", "message": message, "response": text, "done": false})
        };
        let done =
            json!({"done": true, "done_reason": "stop", "prompt_eval_count": input, "eval_count": output});
        let Completion { text, calls, .. } = self.completion;
        let mut lines: Vec<_> = pieces(text).iter().map(|piece| line(piece, &[])).collect();
        if !calls.is_empty() {
            lines.push(line("", calls));
        }
        lines.push(with(&line("", &[]), done.clone()));
        (with(&line(text, calls), done), lines.into_iter().map(|event| ("", event)).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::super::{Stop, reported};
    use super::*;

    const FORMATS: [(Api, Framing); 8] = [
        (Api::ChatCompletions, Framing::Sse),
        (Api::Responses, Framing::Sse),
        (Api::Messages, Framing::Sse),
        (Api::Messages, Framing::Aws),
        (Api::Gemini, Framing::Sse),
        (Api::Gemini, Framing::List),
        (Api::Converse, Framing::Aws),
        (Api::Ollama, Framing::Lines),
    ];
    const DETAILS: ReplyDetails = ReplyDetails { id: "1", model: "m", unix_s: 0, tokens: Tokens::new(30, 7) };

    #[test]
    fn what_is_written_is_read_back_in_every_format() {
        for (api, framing) in
            FORMATS.into_iter().flat_map(|(api, framing)| [(api, None), (api, Some(framing))])
        {
            let call = |id: &str, name: &str| ToolCall {
                id: if api == Api::Ollama { String::new() } else { id.into() },
                name: name.into(),
                arguments: r#"{"to":"a b"}"#.into(),
            };
            let calling = Completion::calling(vec![call("c1", "pay"), call("c2", "mail")]);
            let both = Completion { text: "I will pay now.".into(), ..calling.clone() };
            for completion in [Completion::saying("It is paid, in €."), calling, both] {
                let format = ReplyFormat { api, framing };
                let body = format.write(&completion, &DETAILS).concat();
                assert_eq!(Completion::read(&body), Some((completion, format)));
                assert_eq!(reported(&body), Some(DETAILS.tokens), "{format:?}");
            }
        }
    }

    #[test]
    fn half_a_stream_is_unfinished() {
        let text = "One two three four five six seven eight.";
        for (api, framing) in FORMATS {
            let chunks =
                ReplyFormat { api, framing: Some(framing) }.write(&Completion::saying(text), &DETAILS);
            let (half, _) = Completion::read(&chunks[..chunks.len() / 2].concat()).unwrap();
            assert_eq!(half.stop, Stop::Unfinished, "{api:?}");
            assert!(text.starts_with(&half.text) && (1..text.len()).contains(&half.text.len()), "{api:?}");
        }
    }

    #[test]
    fn the_request_decides_whether_a_reply_is_streamed() {
        let framing = |api, path, request| ReplyFormat::asked_for(api, path, &request).framing;
        assert_eq!(framing(Api::Gemini, "/m:streamGenerateContent?alt=sse", json!({})), Some(Framing::Sse));
        assert_eq!(framing(Api::Gemini, "/m:generateContent", json!({})), None);
        assert_eq!(framing(Api::Ollama, "/api/chat", json!({})), Some(Framing::Lines));
        assert_eq!(
            framing(Api::Messages, "/model/c/invoke-with-response-stream", json!({})),
            Some(Framing::Aws)
        );
        assert_eq!(framing(Api::Responses, "/v1/responses", json!({"stream": true})), Some(Framing::Sse));
    }
}
