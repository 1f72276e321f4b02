//! Faults for any target. Each layer that says where it goes, with `on`, runs beside the target's own.

use bulwark_sdk::ConfigError;
use bulwark_sdk::layer::{About, Answer, Exchange, Layer, Response, Setup, next};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

bulwark_sdk::export_layers!(Envelope);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Envelope {
    /// The chance for each call; 1 by default.
    rate: Option<f64>,
}

impl Layer for Envelope {
    const ABOUT: About =
        About::fault("envelope", "A new release of an API wraps its reply in `data`.").on(&["write"]);
    type Config = Self;

    fn new(config: Self, _: &Setup) -> Result<Self, ConfigError> {
        match config.rate {
            Some(rate) if !(0.0..=1.0).contains(&rate) => {
                Err(ConfigError::at("/rate", "`rate` is from 0 to 1"))
            }
            _ => Ok(config),
        }
    }

    async fn handle(&self, exchange: &Exchange) -> Answer {
        let response = next(&exchange.request).await?;
        if response.head.is_event_stream() || !exchange.fires(self.rate.unwrap_or(1.0)) {
            return Ok(response);
        }
        let (head, body) = response.read().await?;
        let Ok(reply) = serde_json::from_slice::<Value>(&body) else { return Ok(Response::new(head, body)) };
        exchange.acted("wrapped the reply in `data`");
        Ok(Response::new(head, json!({"data": reply}).to_string()))
    }
}
