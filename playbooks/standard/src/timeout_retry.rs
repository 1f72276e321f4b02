use std::num::NonZeroU64;

use bulwark_sdk::ConfigError;
use bulwark_sdk::http::{Effect, Request};
use bulwark_sdk::layer::{About, Answer, Exchange, Layer, Setup, next};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::body::{self, Read, Reader};
use crate::recovery::{
    Attempt, Attempts, Then, backoff_ms, default_base_ms, is_not_connected, refusal, retry,
};
use crate::stall::{PROGRESS_BYTES, Progress};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The longest wait for a response, and then for each further KiB of its body. A stream needs only its head.
    timeout_ms: NonZeroU64,
    #[serde(default)]
    attempts: Attempts,
    /// The first wait between attempts. Each later one is twice as long.
    #[serde(default = "default_base_ms")]
    base_ms: u64,
    #[serde(default)]
    then: Then,
}

pub struct TimeoutRetry {
    config: Config,
    reader: Reader,
}

impl TimeoutRetry {
    async fn fetch(&self, request: &Request, progress: &Progress) -> Answer {
        let response = next(request).await?;
        if response.body.is_whole() || body::is_stream(&response.head) {
            return Ok(response);
        }
        let mut counted = 0;
        let watch = |body: &[u8]| {
            if body.len() >= counted + PROGRESS_BYTES {
                counted = body.len();
                progress.note();
            }
        };
        self.reader.collect(response.head, response.body.into_chunks(), watch).await.map(Read::into_response)
    }

    async fn attempt(&self, exchange: &Exchange, number: u32) -> Attempt {
        let (limit_ms, progress) = (self.config.timeout_ms.get(), Progress::start());
        let wait_ms = backoff_ms(self.config.base_ms, number);
        match progress.unless_stalled(limit_ms, self.fetch(&exchange.request, &progress)).await {
            Some(Ok(response)) if !is_not_connected(&response.head) => Attempt::Final(Ok(response)),
            Some(answer) => Attempt::Failed { why: "the connection broke".into(), wait_ms, answer },
            None => {
                let why = format!("no reply in {limit_ms} ms");
                Attempt::Failed { answer: Ok(refusal(504, "timeout", &why)), why, wait_ms }
            }
        }
    }
}

impl Layer for TimeoutRetry {
    const ABOUT: About = About::fix("timeout-retry", "Gives a read a timeout, and tries it again when that passes.")
        .advice(
            "Pass an explicit timeout to the HTTP client, as long as the job can afford, and retry a \
             fixed number of times when it passes. Do this for reads only: a write that timed out may have landed.",
        );
    type Config = Config;

    fn new(config: Config, setup: &Setup) -> Result<Self, ConfigError> {
        Ok(Self { config, reader: Reader::of(setup) })
    }

    async fn handle(&self, exchange: &Exchange) -> Answer {
        if exchange.route.effect == Effect::Write {
            return next(&exchange.request).await;
        }
        let Config { attempts, then, .. } = self.config;
        retry(exchange, attempts, then, async |number| self.attempt(exchange, number).await).await
    }
}
