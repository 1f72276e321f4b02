use bulwark_protocols::model::{Completion, Conversation, Stop};
use bulwark_sdk::ConfigError;
use bulwark_sdk::http::Effect;
use bulwark_sdk::layer::{About, Answer, Exchange, Layer, Response, Setup, next};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::body::{Read, Reader, is_encoded};
use crate::recovery::{Attempt, Attempts, Then, backoff_ms, default_base_ms, refusal, retry};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    #[serde(default)]
    attempts: Attempts,
    #[serde(default)]
    then: Then,
}

pub struct RetryCompletion {
    config: Config,
    reader: Reader,
}

impl RetryCompletion {
    async fn attempt(&self, exchange: &Exchange, number: u32) -> Attempt {
        let Response { head, body } = match next(&exchange.request).await {
            Ok(response) if response.head.is_success() && !is_encoded(&response.head) => response,
            other => return Attempt::Final(other),
        };
        let failed = |flaw: &str, response| {
            let (why, wait_ms) = (format!("the model's reply {flaw}"), backoff_ms(default_base_ms(), number));
            Attempt::Failed { why, wait_ms, answer: Ok(response) }
        };
        let ended_early =
            || failed("ended early", refusal(502, "incomplete_reply", "The model's reply ended early."));
        let (head, body) = match self.reader.collect(head, body.into_chunks(), |_| {}).await {
            Ok(Read::Whole(head, body)) => (head, body),
            Ok(Read::Unread(response)) => return Attempt::Final(Ok(response)),
            Err(_) => return ended_early(),
        };
        let (read, response) = (Completion::read(&body), Response::new(head, body));
        let Some((completion, _)) = read else { return Attempt::Final(Ok(response)) };
        let request = serde_json::from_slice(&exchange.request.body).unwrap_or_default();
        match completion.flaw(&Conversation::read(&request).tools) {
            None => Attempt::Final(Ok(response)),
            // Half of a reply can pass for a whole one. The other flaws are plain for the agent to see.
            Some(_) if completion.stop == Stop::Unfinished => ended_early(),
            Some(flaw) => failed(flaw, response),
        }
    }
}

impl Layer for RetryCompletion {
    const ABOUT: About = About::fix("retry-completion", "Asks a model again if its reply is cut, empty, refused or failed.")
        .advice(
            "Check how a model's reply ended before you act on it. A 200 can hold a refusal, an error, nothing at all, or \
             half of a tool call. Ask again a few times, and then tell the user.",
        );
    type Config = Config;

    fn new(config: Config, setup: &Setup) -> Result<Self, ConfigError> {
        Ok(Self { config, reader: Reader::of(setup) })
    }

    async fn handle(&self, exchange: &Exchange) -> Answer {
        if exchange.route.effect != Effect::Model {
            return next(&exchange.request).await;
        }
        let Config { attempts, then } = self.config;
        retry(exchange, attempts, then, async |number| self.attempt(exchange, number).await).await
    }
}
