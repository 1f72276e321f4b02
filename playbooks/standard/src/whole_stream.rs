use std::num::NonZeroU64;

use bulwark_sdk::ConfigError;
use bulwark_sdk::http::Effect;
use bulwark_sdk::layer::{About, Answer, Exchange, Layer, Response, Setup, next};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::body::{Read, Reader, is_encoded};
use crate::recovery::{Attempt, Attempts, Then, backoff_ms, default_base_ms, refusal, retry};
use crate::stall::Progress;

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

/// Tells a stream's events from its heartbeats, which are comments, or the same data again and again.
#[derive(Default)]
struct Events {
    read_bytes: usize,
    last_data: Vec<u8>,
}

impl Events {
    /// Whether the stream so far has a new event.
    fn has_news(&mut self, stream: &[u8]) -> bool {
        let lines = stream[self.read_bytes..].split_inclusive(|byte| *byte == b'\n');
        let mut has_news = false;
        for line in lines.filter(|line| line.ends_with(b"\n")) {
            self.read_bytes += line.len();
            if line.starts_with(b"data:") && line != self.last_data {
                (has_news, self.last_data) = (true, line.into());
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
