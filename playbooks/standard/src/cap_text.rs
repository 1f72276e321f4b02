use bulwark_sdk::ConfigError;
use bulwark_sdk::layer::{About, Answer, Exchange, Layer, Response, Setup, next};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

/// So that the model knows that it has not seen everything.
const MARK: &str = " [cut]";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CapText {
    /// The longest string to let through in a JSON response.
    max_bytes: usize,
}

impl CapText {
    /// Returns how many strings it cut.
    fn cap(&self, value: &mut Value) -> usize {
        match value {
            Value::String(text) if text.len() > self.max_bytes => {
                text.replace_range(text.floor_char_boundary(self.max_bytes).., MARK);
                1
            }
            Value::Array(items) => items.iter_mut().map(|item| self.cap(item)).sum(),
            Value::Object(fields) => fields.values_mut().map(|field| self.cap(field)).sum(),
            _ => 0,
        }
    }
}

impl Layer for CapText {
    const ABOUT: About = About::fix("cap-text", "Cuts any string in a JSON response down to a size.").advice(
        "Cap each tool result before it goes into the prompt, and say in the result that it was cut.",
    );
    type Config = Self;

    fn new(config: Self, _: &Setup) -> Result<Self, ConfigError> {
        Ok(config)
    }

    async fn handle(&self, exchange: &Exchange) -> Answer {
        let response = next(&exchange.request).await?;
        if response.head.is_event_stream() {
            return Ok(response);
        }
        let (head, mut body) = response.read().await?;
        let mut json = if body.len() > self.max_bytes {
            serde_json::from_slice(&body).unwrap_or_default()
        } else {
            Value::Null
        };
        if self.cap(&mut json) > 0 {
            exchange.acted(&format!("cut the response's text to {} bytes a string", self.max_bytes));
            body = json.to_string().into_bytes();
        }
        Ok(Response::new(head, body))
    }
}
