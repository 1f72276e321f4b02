use std::num::NonZeroU64;

use bulwark_sdk::ConfigError;
use bulwark_sdk::layer::{About, Answer, Exchange, Layer, Response, Setup, next, timeout_ms};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::recovery::{Attempt, Attempts, Then, backoff_ms, default_base_ms, refusal, retry};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WholeStream {
    /// A line that every finished stream has, such as `data: [DONE]`.
    ending: String,
    /// The limit on one stream, from its head to its end. Heartbeats do not put it off.
    timeout_ms: NonZeroU64,
    /// A write is never tried again, whatever this says.
    #[serde(default)]
    attempts: Attempts,
    #[serde(default)]
    then: Then,
}

impl WholeStream {
    async fn attempt(&self, exchange: &Exchange, number: u32) -> Attempt {
        let response = match next(&exchange.request).await {
            Ok(response) if response.head.is_success() && response.head.is_event_stream() => response,
            other => return Attempt::Final(other),
        };
        let is_finished = |body: &[u8]| String::from_utf8_lossy(body).lines().any(|line| line == self.ending);
        let why = match timeout_ms(self.timeout_ms.get(), response.read()).await {
            Some(Ok((head, body))) if is_finished(&body) => {
                return Attempt::Final(Ok(Response::new(head, body)));
            }
            Some(_) => "the stream ended early".into(),
            None => format!("the stream did not end in {} ms", self.timeout_ms),
        };
        let answer = Ok(refusal(502, "incomplete_stream", &why));
        Attempt::Failed { why, wait_ms: backoff_ms(default_base_ms(), number), answer }
    }
}

impl Layer for WholeStream {
    const ABOUT: About = About::fix("whole-stream", "Holds an event stream back until it has ended properly, and asks again if it does not.")
        .advice(
            "Treat a stream as failed unless it ends with its end marker or a finish reason, and give it a deadline \
             that heartbeats do not reset. Act on it only then. If people watch the tokens arrive, be ready to take them back.",
        );
    type Config = Self;

    fn new(config: Self, _: &Setup) -> Result<Self, ConfigError> {
        match config.ending.lines().count() {
            1 => Ok(config),
            _ => Err(ConfigError::at("/ending", "`ending` is one whole line, such as \"data: [DONE]\"")),
        }
    }

    async fn handle(&self, exchange: &Exchange) -> Answer {
        let attempts = self.attempts.unless_write(exchange);
        retry(exchange, attempts, self.then, async |number| self.attempt(exchange, number).await).await
    }
}
