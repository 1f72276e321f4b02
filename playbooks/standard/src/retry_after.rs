use bulwark_sdk::ConfigError;
use bulwark_sdk::layer::{About, Answer, Exchange, Layer, Response, Setup, next, unix_ms};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::body::{Read, Reader};
use crate::recovery::{Attempt, Attempts, Then, backoff_ms, default_base_ms, retry, transient};
use crate::waits::{asked_wait_ms, default_max_wait_ms, is_rate_limit};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    #[serde(default)]
    attempts: Attempts,
    /// If the server asks for a longer wait than this, the fix gives up at once.
    #[serde(default = "default_max_wait_ms")]
    max_wait_ms: u64,
    /// The first wait when the server names none. Each later one is twice as long.
    #[serde(default = "default_base_ms")]
    base_ms: u64,
    #[serde(default)]
    then: Then,
}

pub struct RetryAfter {
    config: Config,
    reader: Reader,
}

impl RetryAfter {
    /// The answer, with a copy of its body if only that may tell of a rate limit.
    async fn send(&self, exchange: &Exchange) -> (Answer, Vec<u8>) {
        match next(&exchange.request).await {
            Ok(response) if matches!(response.head.status, 403 | 429) => {
                match self.reader.read(response).await {
                    Ok(Read::Whole(head, body)) => (Ok(Response::new(head, body.clone())), body),
                    other => (other.map(Read::into_response), Vec::new()),
                }
            }
            answer => (answer, Vec::new()),
        }
    }

    async fn attempt(&self, exchange: &Exchange, number: u32) -> Attempt {
        let (answer, body) = self.send(exchange).await;
        let head = answer.as_ref().ok().map(|response| &response.head);
        let limited =
            || head.filter(|head| is_rate_limit(head, &body)).map(|head| format!("status {}", head.status));
        let Some(why) = transient(&answer).or_else(limited) else { return Attempt::Final(answer) };
        match head.and_then(|head| asked_wait_ms(head, &body, unix_ms())) {
            Some(wait_ms) if wait_ms > self.config.max_wait_ms => {
                self.config.then.give_up(exchange, &format!("{why} asks for a wait of {wait_ms} ms"));
                Attempt::Final(answer)
            }
            asked => Attempt::Failed {
                why,
                wait_ms: asked.unwrap_or(backoff_ms(self.config.base_ms, number)),
                answer,
            },
        }
    }
}

impl Layer for RetryAfter {
    const ABOUT: About =
        About::fix("retry-after", "Retries a refused call after the wait that the server asked for.").advice(
            "On a 429 or 503, read `retry-after-ms`, then `Retry-After` (seconds or a date), then \
             `x-ratelimit-reset` if no quota is left, and wait that long before the next attempt. Cap the attempts and the wait.",
        );
    type Config = Config;

    fn new(config: Config, setup: &Setup) -> Result<Self, ConfigError> {
        Ok(Self { config, reader: Reader::of(setup) })
    }

    async fn handle(&self, exchange: &Exchange) -> Answer {
        let Config { attempts, then, .. } = self.config;
        retry(exchange, attempts, then, async |number| self.attempt(exchange, number).await).await
    }
}
