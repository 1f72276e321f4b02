use std::num::NonZeroU64;

use bulwark_sdk::ConfigError;
use bulwark_sdk::http::{Effect, Request};
use bulwark_sdk::layer::{About, Answer, Exchange, Layer, Response, Setup, next, timeout_ms};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::recovery::{Attempt, Attempts, Then, backoff_ms, default_base_ms, refusal, retry};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TimeoutRetry {
    /// The limit on one attempt: to the end of the body, or to the head of an event stream.
    timeout_ms: NonZeroU64,
    #[serde(default)]
    attempts: Attempts,
    /// The first wait between attempts. Each later one is twice as long.
    #[serde(default = "default_base_ms")]
    base_ms: u64,
    #[serde(default)]
    then: Then,
}

async fn fetch(request: &Request) -> Answer {
    let response = next(request).await?;
    if response.head.is_event_stream() {
        return Ok(response);
    }
    let (head, body) = response.read().await?;
    Ok(Response::new(head, body))
}

impl Layer for TimeoutRetry {
    const ABOUT: About = About::fix("timeout-retry", "Gives a read a timeout, and tries it again when that passes.")
        .advice(
            "Pass an explicit timeout to the HTTP client, at least three times the slowest normal call, and retry a \
             fixed number of times when it passes. Do this for reads only: a write that timed out may have landed.",
        );
    type Config = Self;

    fn new(config: Self, _: &Setup) -> Result<Self, ConfigError> {
        Ok(config)
    }

    async fn handle(&self, exchange: &Exchange) -> Answer {
        if exchange.route.effect == Effect::Write {
            return next(&exchange.request).await;
        }
        retry(exchange, self.attempts, self.then, async |attempt| {
            let wait_ms = backoff_ms(self.base_ms, attempt);
            match timeout_ms(self.timeout_ms.get(), fetch(&exchange.request)).await {
                Some(Ok(response)) => Attempt::Final(Ok(response)),
                Some(answer) => Attempt::Failed { why: "the connection broke".into(), wait_ms, answer },
                None => {
                    let why = format!("no reply in {} ms", self.timeout_ms);
                    Attempt::Failed { answer: Ok(refusal(504, "timeout", &why)), why, wait_ms }
                }
            }
        })
        .await
    }
}
