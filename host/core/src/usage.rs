//! What a model's tokens cost.

pub use bulwark_protocols::model::{Tokens, reported};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Dollars for a million tokens.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Price")]
pub struct Rates {
    pub input: f64,
    pub output: f64,
    /// For tokens that are read from a cache. By default, `input`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cached: Option<f64>,
    /// For tokens that are written to a cache. By default, `input`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_write: Option<f64>,
}

impl Rates {
    pub const fn new(input: f64, output: f64) -> Self {
        Self { input, output, cached: None, cache_write: None }
    }

    pub fn are_valid(&self) -> bool {
        let all = [Some(self.input), Some(self.output), self.cached, self.cache_write];
        all.iter().flatten().all(|rate| rate.is_finite() && *rate >= 0.0)
    }

    /// Returns the cost of the tokens in millionths of a dollar, rounded up.
    pub fn microdollars(&self, Tokens { input, output, cached, cache_written }: Tokens) -> i64 {
        let parts = [
            (input.saturating_sub(cached + cache_written), self.input),
            (cached, self.cached.unwrap_or(self.input)),
            (cache_written, self.cache_write.unwrap_or(self.input)),
            (output, self.output),
        ];
        parts.iter().map(|(tokens, rate)| *tokens as f64 * rate).sum::<f64>().ceil() as i64
    }

    pub fn dollars(&self, tokens: Tokens) -> f64 {
        self.microdollars(tokens) as f64 / 1e6
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cached_tokens_have_their_own_price() {
        let used = reported(br#"{"input_tokens": 5, "cache_read_input_tokens": 90, "cache_creation_input_tokens": 5, "output_tokens": 7}"#);
        let rates = [
            Rates::new(2.0, 10.0),
            Rates { cached: Some(0.1), cache_write: Some(4.0), ..Rates::new(2.0, 10.0) },
        ];
        assert_eq!(rates.map(|rates| rates.microdollars(used.unwrap())), [200 + 70, 10 + 9 + 20 + 70]);
    }
}
