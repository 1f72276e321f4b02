use bulwark_sdk::ConfigError;
use bulwark_sdk::layer::{About, Answer, Exchange, Layer, Setup, next};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::recovery::{Attempt, Attempts, Then, backoff_ms, default_base_ms, retry, transient};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Backoff {
    #[serde(default)]
    attempts: Attempts,
    /// The first wait. Each later one is twice as long.
    #[serde(default = "default_base_ms")]
    base_ms: u64,
    #[serde(default)]
    then: Then,
}

impl Layer for Backoff {
    const ABOUT: About = About::fix(
        "backoff",
        "Retries a 408, 429, 5xx or broken connection, with growing waits.",
    )
    .advice(
        "Wrap the call in a loop with a fixed number of attempts. Retry only on 408, 429, 5xx and connection \
             errors, and double the wait each time. Retry a write only if it carries an idempotency key.",
    );
    type Config = Self;

    fn new(config: Self, _: &Setup) -> Result<Self, ConfigError> {
        Ok(config)
    }

    async fn handle(&self, exchange: &Exchange) -> Answer {
        retry(exchange, self.attempts, self.then, async |attempt| {
            let answer = next(&exchange.request).await;
            match transient(&answer) {
                Some(why) => Attempt::Failed { why, wait_ms: backoff_ms(self.base_ms, attempt), answer },
                None => Attempt::Final(answer),
            }
        })
        .await
    }
}
