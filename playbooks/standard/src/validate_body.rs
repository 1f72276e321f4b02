use bulwark_sdk::layer::{About, Answer, Exchange, Layer, Response, Setup, next};
use bulwark_sdk::{ConfigError, pointer};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::check_pointers;
use crate::recovery::{Attempt, Attempts, Then, backoff_ms, default_base_ms, refusal, retry};
use crate::schema::Schema;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ValidateBody {
    /// JSON Pointers to fields that must be present and not null.
    #[serde(default)]
    require: Vec<String>,
    /// A JSON Schema that the body must fit.
    schema: Option<Schema>,
    /// A write is never tried again, whatever this says.
    #[serde(default)]
    attempts: Attempts,
    #[serde(default)]
    then: Then,
}

impl ValidateBody {
    fn flaw(&self, body: &[u8]) -> Option<String> {
        let Ok(json) = serde_json::from_slice::<Value>(body) else {
            return Some("the body is not valid JSON".into());
        };
        let mut required = self.require.iter().flat_map(|path| pointer::expand(&json, path));
        match required.find(|field| json.pointer(field).is_none_or(Value::is_null)) {
            Some(missing) => Some(format!("the body lacks {missing}")),
            None => self.schema.as_ref()?.flaw(&json, ""),
        }
    }

    async fn attempt(&self, exchange: &Exchange, number: u32) -> Attempt {
        let response = match next(&exchange.request).await {
            Ok(response) if matches!(response.head.status, 200..=203) && !response.head.is_event_stream() => {
                response
            }
            other => return Attempt::Final(other),
        };
        let why = match response.read().await {
            Err(_) => "the body was cut".into(),
            Ok((head, body)) => match self.flaw(&body) {
                None => return Attempt::Final(Ok(Response::new(head, body))),
                Some(why) => why,
            },
        };
        let answer = Ok(refusal(502, "invalid_response", &why));
        Attempt::Failed { why, wait_ms: backoff_ms(default_base_ms(), number), answer }
    }
}

impl Layer for ValidateBody {
    const ABOUT: About = About::fix(
        "validate-body",
        "Treats a 2xx whose JSON is broken or incomplete as a failed call.",
    )
    .advice(
        "Parse and validate every response before using it, whatever its status. Treat a body that does not \
             parse, or lacks a field that you need, as a failed call: retry a read, and report a write.",
    );
    type Config = Self;

    fn new(config: Self, _: &Setup) -> Result<Self, ConfigError> {
        check_pointers(&config.require, "/require").map(|()| config)
    }

    async fn handle(&self, exchange: &Exchange) -> Answer {
        let attempts = self.attempts.unless_write(exchange);
        retry(exchange, attempts, self.then, async |number| self.attempt(exchange, number).await).await
    }
}
