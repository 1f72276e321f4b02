//! A new release of an API starts to send its numbers as strings. One fault stages that, and one fix undoes it.

use bulwark_sdk::ConfigError;
use bulwark_sdk::layer::{About, Answer, Exchange, Layer, Response, Setup, next};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

bulwark_sdk::export_layers!(Quote, Unquote);

type Change = fn(&Value) -> Option<Value>;

/// Returns how many values changed.
fn change_leaves(value: &mut Value, change: Change) -> usize {
    match value {
        Value::Array(items) => items.iter_mut().map(|item| change_leaves(item, change)).sum(),
        Value::Object(fields) => fields.values_mut().map(|field| change_leaves(field, change)).sum(),
        leaf => change(leaf).map_or(0, |changed| {
            *leaf = changed;
            1
        }),
    }
}

async fn rewrite(exchange: &Exchange, verb: &str, change: Change) -> Answer {
    let response = next(&exchange.request).await?;
    if response.head.is_event_stream() {
        return Ok(response);
    }
    let (head, body) = response.read().await?;
    let mut json = serde_json::from_slice(&body).unwrap_or_default();
    match change_leaves(&mut json, change) {
        0 => Ok(Response::new(head, body)),
        changed => {
            exchange.acted(&format!("{verb} {changed} of the response's numbers"));
            Ok(Response::new(head, json.to_string()))
        }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Quote {
    /// The chance for each call; a half by default.
    rate: Option<f64>,
}

impl Layer for Quote {
    const ABOUT: About =
        About::fault("quoted-numbers", "A read's numbers come back as strings.").on(&["read"]);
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
        if !exchange.fires(self.rate.unwrap_or(0.5)) {
            return next(&exchange.request).await;
        }
        rewrite(exchange, "quoted", |leaf| Some(leaf.as_number()?.to_string().into())).await
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Unquote {}

impl Layer for Unquote {
    const ABOUT: About = About::fix("unquote-numbers", "Turns strings that are numbers back into numbers.")
        .advice("Parse a numeric field with a type that takes both 49 and \"49\".")
        .on(&["read"]);
    type Config = Self;

    fn new(config: Self, _: &Setup) -> Result<Self, ConfigError> {
        Ok(config)
    }

    async fn handle(&self, exchange: &Exchange) -> Answer {
        rewrite(exchange, "unquoted", |leaf| leaf.as_str()?.parse().ok().map(Value::Number)).await
    }
}
