//! Fixes for any target. Each layer that says where it goes, with `on`, is offered to Blue.

use std::hash::{DefaultHasher, Hash, Hasher};

use bulwark_sdk::ConfigError;
use bulwark_sdk::layer::{About, Answer, Exchange, Layer, Setup, next, run_id};
use schemars::JsonSchema;
use serde::Deserialize;

bulwark_sdk::export_layers!(KeyWrites);

const HEADER: &str = "idempotency-key";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct KeyWrites {}

impl Layer for KeyWrites {
    const ABOUT: About = About::fix("key-writes", "Gives equal writes of one run the same idempotency key.")
        .advice("Make one Idempotency-Key for each write, and send it with every retry.")
        .on(&["write"]);
    type Config = Self;

    fn new(config: Self, _: &Setup) -> Result<Self, ConfigError> {
        Ok(config)
    }

    async fn handle(&self, exchange: &Exchange) -> Answer {
        let mut request = exchange.request.clone();
        if request.header(HEADER).is_none() {
            let mut hasher = DefaultHasher::new();
            (&request.method, &request.path, &request.body).hash(&mut hasher);
            request.set_header(HEADER, format!("{}-{:x}", run_id(), hasher.finish()));
            exchange.acted("added an idempotency key");
        }
        next(&request).await
    }
}
