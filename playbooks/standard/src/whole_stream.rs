use std::num::NonZeroU64;

use bulwark_protocols::json::Json;
use bulwark_protocols::sse;
use bulwark_sdk::ConfigError;
use bulwark_sdk::http::Effect;
use bulwark_sdk::layer::{About, Answer, Exchange, Layer, Response, Setup, next};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::body::{Read, Reader, is_encoded};
use crate::recovery::{Attempt, Attempts, Then, backoff_ms, default_base_ms, refusal, retry};
use crate::stall::{PROGRESS_BYTES, Progress};

/// The fields in which model APIs stream their text, reasoning and tool calls.
const TOKEN_FIELDS: [&str; 8] =
    ["content", "text", "delta", "arguments", "partial_json", "thinking", "reasoning", "reasoning_content"];

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// A line that every finished stream has, such as `data: [DONE]`.
    ending: String,
    /// The longest wait for a stream's next event. Heartbeats do not put it off.
    timeout_ms: NonZeroU64,
    #[serde(default)]
    attempts: Attempts,
    #[serde(default)]
    then: Then,
}

pub struct WholeStream {
    config: Config,
    reader: Reader,
}

/// Tells a stream's events from its heartbeats, which are comments, or the same data again with no token in it.
#[derive(Default)]
struct Events {
    read_bytes: usize,
    /// Where the line that is still arriving starts.
    line_start: usize,
    last_data: Vec<u8>,
}

fn has_token(data: &[u8]) -> bool {
    let is_token = |(field, value): (&str, Json)| {
        TOKEN_FIELDS.contains(&field) && value.string().is_some_and(|token| !token.is_empty())
    };
    Json::parse(data).is_some_and(|event| event.scalars().any(is_token))
}

impl Events {
    /// Whether the stream so far has a new event, or a further KiB of a large one.
    fn has_news(&mut self, stream: &[u8]) -> bool {
        let mut has_news = false;
        for piece in stream[self.read_bytes..].split_inclusive(|byte| *byte == b'\n') {
            let known_bytes = self.read_bytes - self.line_start;
            self.read_bytes += piece.len();
            let (line, is_whole) = (&stream[self.line_start..self.read_bytes], piece.ends_with(b"\n"));
            match sse::data(line) {
                Some(data) if is_whole => {
                    has_news = has_news || data != self.last_data || has_token(data);
                    self.last_data = data.into();
                }
                Some(_) => has_news |= line.len() / PROGRESS_BYTES > known_bytes / PROGRESS_BYTES,
                None => {}
            }
            if is_whole {
                self.line_start = self.read_bytes;
            }
        }
        has_news
    }
}

impl WholeStream {
    async fn attempt(&self, exchange: &Exchange, number: u32) -> Attempt {
        let Response { head, body } = match next(&exchange.request).await {
            Ok(response)
                if response.head.is_success()
                    && response.head.is_event_stream()
                    && !is_encoded(&response.head)
                    && exchange.request.method != "HEAD" =>
            {
                response
            }
            other => return Attempt::Final(other),
        };
        let (limit_ms, progress, mut events) =
            (self.config.timeout_ms.get(), Progress::start(), Events::default());
        let watch = |stream: &[u8]| {
            if events.has_news(stream) {
                progress.note();
            }
        };
        let is_finished =
            |body: &[u8]| String::from_utf8_lossy(body).lines().any(|line| line == self.config.ending);
        let why = match progress
            .unless_stalled(limit_ms, self.reader.collect(head, body.into_chunks(), watch))
            .await
        {
            Some(Ok(Read::Whole(_, body))) if !is_finished(&body) => "the stream ended early".into(),
            Some(Ok(read)) => return Attempt::Final(Ok(read.into_response())),
            Some(Err(_)) => "the stream ended early".into(),
            None => format!("the stream had no event for {limit_ms} ms"),
        };
        let answer = Ok(refusal(502, "incomplete_stream", &why));
        Attempt::Failed { why, wait_ms: backoff_ms(default_base_ms(), number), answer }
    }
}

impl Layer for WholeStream {
    const ABOUT: About = About::fix("whole-stream", "Holds an event stream back until it has ended properly, and asks again if it does not.")
        .advice(
            "Treat a stream as failed unless it ends with its end marker or a finish reason, and give each event a timeout \
             that heartbeats do not reset. Act on it only then. If people watch the tokens arrive, be ready to take them back.",
        );
    type Config = Config;

    fn new(config: Config, setup: &Setup) -> Result<Self, ConfigError> {
        match config.ending.lines().count() {
            1 => Ok(Self { config, reader: Reader::of(setup) }),
            _ => Err(ConfigError::at("/ending", "`ending` is one whole line, such as \"data: [DONE]\"")),
        }
    }

    async fn handle(&self, exchange: &Exchange) -> Answer {
        // A write cannot be asked for again, and an error in place of its stream would make the agent send it twice.
        if exchange.route.effect == Effect::Write {
            return next(&exchange.request).await;
        }
        let Config { attempts, then, .. } = self.config;
        retry(exchange, attempts, then, async |number| self.attempt(exchange, number).await).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether each chunk brings news.
    fn news(chunks: &[&str]) -> Vec<bool> {
        let (mut events, mut stream) = (Events::default(), Vec::new());
        let mut push = |chunk: &str| {
            stream.extend(chunk.as_bytes());
            events.has_news(&stream)
        };
        chunks.iter().map(|chunk| push(chunk)).collect()
    }

    #[test]
    fn a_repeated_event_is_news_only_if_it_has_a_token() {
        for (data, is_news) in [
            (r#"{"type": "ping"}"#, false),
            (r#"{"choices": [{"delta": {"content": ""}}]}"#, false),
            (r#"{"choices": [{"delta": {"content": "="}}]}"#, true),
            (r#"{"delta": {"type": "text_delta", "text": " "}}"#, true),
        ] {
            let event = format!("data: {data}\n\n");
            assert_eq!(news(&[&event, ": ping\n\n", &event]), [true, false, is_news], "{data}");
        }
    }

    #[test]
    fn a_large_event_is_news_with_each_kib_and_a_large_comment_never() {
        let kib = "x".repeat(PROGRESS_BYTES);
        assert_eq!(news(&["data: ", &kib, "x", &kib, "\n"]), [false, true, false, true, true]);
        assert_eq!(news(&[": ", &kib, "\n"]), [false; 3]);
    }
}
