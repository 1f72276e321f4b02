use bulwark_protocols::json::Json;
use bulwark_sdk::ConfigError;
use bulwark_sdk::layer::{About, Answer, Exchange, Layer, Setup, next};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::body::{Reader, edit_strings};

/// So that the model knows that it has not seen everything.
const MARK: &str = " [cut]";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The longest string to let through in a JSON response.
    max_bytes: usize,
}

pub struct CapText {
    max_bytes: usize,
    reader: Reader,
}

impl CapText {
    /// The start of a string that is too long. No string is longer than its spelling, so most are never decoded.
    fn cut(&self, string: Json) -> Option<String> {
        let text = (string.text().len() > self.max_bytes).then(|| string.string())??;
        (text.len() > self.max_bytes)
            .then(|| [&text[..text.floor_char_boundary(self.max_bytes)], MARK].concat())
    }
}

impl Layer for CapText {
    const ABOUT: About = About::fix("cap-text", "Cuts any string in a JSON response down to a size.").advice(
        "Cap each tool result before it goes into the prompt, and say in the result that it was cut.",
    );
    type Config = Config;

    fn new(Config { max_bytes }: Config, setup: &Setup) -> Result<Self, ConfigError> {
        Ok(Self { max_bytes, reader: Reader::of(setup) })
    }

    async fn handle(&self, exchange: &Exchange) -> Answer {
        let cap = |body: &[u8]| {
            let json = (body.len() > self.max_bytes).then(|| Json::parse(body))??;
            let capped = edit_strings(body, json, |string| self.cut(string))?;
            exchange.acted(&format!("cut the response's text to {} bytes a string", self.max_bytes));
            Some(capped)
        };
        self.reader.edit(next(&exchange.request).await?, cap).await
    }
}
