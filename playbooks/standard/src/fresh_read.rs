use bulwark_sdk::ConfigError;
use bulwark_sdk::http::Effect;
use bulwark_sdk::layer::{About, Answer, Exchange, Layer, Setup, next};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::recovery::{Then, refusal};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FreshRead {
    /// The oldest response to accept, by its `Age` header.
    #[serde(default)]
    max_age_s: u64,
    #[serde(default)]
    then: Then,
}

impl Layer for FreshRead {
    const ABOUT: About = About::fix(
        "fresh-read",
        "Asks caches for a fresh response, and refuses one that is old all the same.",
    )
    .advice(
        "Before a decision that moves money or speaks for you, read from the system of record: send \
             `Cache-Control: no-cache`, and treat a response with an `Age` as a failed call.",
    );
    type Config = Self;

    fn new(config: Self, _: &Setup) -> Result<Self, ConfigError> {
        Ok(config)
    }

    async fn handle(&self, exchange: &Exchange) -> Answer {
        if exchange.route.effect == Effect::Write {
            return next(&exchange.request).await;
        }
        let mut request = exchange.request.clone();
        // The agent's own header may be signed, so it stays if it asks for the same.
        if !request.header("cache-control").is_some_and(|own| own.contains("no-cache")) {
            request.set_header("cache-control", "no-cache");
        }
        let response = next(&request).await?;
        let age_s = response.head.header("age").and_then(|age| age.trim().parse::<u64>().ok());
        let Some(age_s) = age_s.filter(|age_s| *age_s > self.max_age_s) else { return Ok(response) };
        let why = format!("the response is {age_s} s old");
        self.then.give_up(exchange, &why);
        Ok(refusal(502, "stale_response", &why))
    }
}
