//! The tokens that a call to a model used, and what they cost.

use std::iter::Sum;
use std::ops::Add;
use std::sync::LazyLock;

use regex::bytes::Regex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub const BYTES_PER_TOKEN: u64 = 4;

// The names are those of OpenAI, Anthropic, Gemini, Bedrock, Ollama, Cohere and Mistral.
const INPUT: [&str; 4] = ["input_tokens", "inputTokens", "inputTokenCount", "prompt_eval_count"];
/// Input counts that include cached tokens. The others do only beside a count from the next list.
const INPUT_WITH_CACHED: [&str; 2] = ["prompt_tokens", "promptTokenCount"];
const CACHE_READ_INCLUDED: [&str; 2] = ["cached_tokens", "cachedContentTokenCount"];
const CACHE_READ_SEPARATE: [&str; 3] =
    ["cache_read_input_tokens", "cacheReadInputTokens", "cacheReadInputTokenCount"];
const CACHE_WRITE_INCLUDED: [&str; 1] = ["cache_write_tokens"];
const CACHE_WRITE_SEPARATE: [&str; 3] =
    ["cache_creation_input_tokens", "cacheWriteInputTokens", "cacheWriteInputTokenCount"];
const OUTPUT: [&str; 6] = [
    "output_tokens",
    "completion_tokens",
    "outputTokens",
    "outputTokenCount",
    "candidatesTokenCount",
    "eval_count",
];
const TOTAL: [&str; 3] = ["total_tokens", "totalTokens", "totalTokenCount"];
/// The request fields that limit each answer's length, and then those that ask for several answers.
const OUTPUT_LIMITS: [&str; 7] = [
    "/max_tokens",
    "/max_completion_tokens",
    "/max_output_tokens",
    "/generationConfig/maxOutputTokens",
    "/generation_config/max_output_tokens",
    "/inferenceConfig/maxTokens",
    "/options/num_predict",
];
const ANSWER_COUNTS: [&str; 3] =
    ["/n", "/generationConfig/candidateCount", "/generation_config/candidate_count"];

static COUNT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?-u)"(\w*(?:[Tt]okens|TokenCount|eval_count))"\s*:\s*([0-9]{1,9})"#)
        .expect("a valid pattern")
});

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Tokens {
    /// The input tokens, including those that were read from a cache or written to one.
    pub input: u64,
    /// The output tokens, including the model's reasoning.
    pub output: u64,
    pub cached: u64,
    pub cache_written: u64,
}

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

impl Tokens {
    pub const fn new(input: u64, output: u64) -> Self {
        Self { input, output, cached: 0, cache_written: 0 }
    }
}

impl Add for Tokens {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            input: self.input + other.input,
            output: self.output + other.output,
            cached: self.cached + other.cached,
            cache_written: self.cache_written + other.cache_written,
        }
    }
}

impl Sum for Tokens {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), Self::add)
    }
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

/// Reads the usage that a response or a stream reports. `None` unless it gives both input and output.
pub fn reported(response: &[u8]) -> Option<Tokens> {
    let count = |found: regex::bytes::Captures| {
        Some((found[1].to_vec(), str::from_utf8(&found[2]).ok()?.parse().ok()?))
    };
    let counts: Vec<(Vec<u8>, u64)> = COUNT.captures_iter(response).filter_map(count).collect();
    // A stream reports its running totals.
    let most = |names: &[&str]| {
        counts
            .iter()
            .filter(|(name, _)| names.iter().any(|wanted| wanted.as_bytes() == name))
            .map(|(_, count)| *count)
            .max()
    };
    let any = |names: &[&str]| most(names).unwrap_or(0);
    let input = most(&INPUT_WITH_CACHED)
        .or_else(|| Some(most(&INPUT)? + any(&CACHE_READ_SEPARATE) + any(&CACHE_WRITE_SEPARATE)))?;
    let input = input + any(&["toolUsePromptTokenCount"]);
    // Gemini counts reasoning beside the answer, and its copy of OpenAI's API only in the total.
    let thoughts = most(&["thoughtsTokenCount"]);
    let output = most(&OUTPUT).map(|answer| answer + thoughts.unwrap_or(0)).or(thoughts)?;
    Some(Tokens {
        input,
        output: output.max(any(&TOTAL).saturating_sub(input)),
        cached: any(&CACHE_READ_INCLUDED).max(any(&CACHE_READ_SEPARATE)).min(input),
        cache_written: any(&CACHE_WRITE_INCLUDED).max(any(&CACHE_WRITE_SEPARATE)).min(input),
    })
}

/// Returns the reported usage, or else an estimate from the sizes. Never base a spending cap on this.
pub fn reported_or_estimated(request: &[u8], response: &[u8]) -> Tokens {
    reported(response).unwrap_or_else(|| {
        let events = response.windows(6).filter(|bytes| bytes == b"\ndata:").count() as u64;
        let output = if events > 0 { events } else { response.len() as u64 / BYTES_PER_TOKEN };
        Tokens::new(request.len() as u64 / BYTES_PER_TOKEN, output)
    })
}

/// Returns the most output tokens that a request allows, taking `assumed` per answer if it sets no limit.
pub fn max_output_tokens(request: &Value, assumed: u64) -> u64 {
    let most =
        |pointers: &[&str]| pointers.iter().filter_map(|pointer| request.pointer(pointer)?.as_u64()).max();
    most(&OUTPUT_LIMITS).unwrap_or(assumed).saturating_mul(most(&ANSWER_COUNTS).unwrap_or(1).max(1))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_api_gives_the_same_counts() {
        for usage in [
            json!({"input_tokens": 10, "cache_read_input_tokens": 90, "output_tokens": 7}),
            json!({"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": 90}, "completion_tokens": 7}),
            json!({"prompt_tokens": 100, "cache_read_input_tokens": 90, "completion_tokens": 2, "total_tokens": 107}),
            json!({"input_tokens": 100, "input_tokens_details": {"cached_tokens": 90}, "output_tokens": 7}),
            json!({"promptTokenCount": 100, "cachedContentTokenCount": 90, "candidatesTokenCount": 2, "thoughtsTokenCount": 5}),
            json!({"inputTokens": 10, "cacheReadInputTokens": 90, "outputTokens": 7, "totalTokens": 107}),
        ] {
            let expected = Tokens { cached: 90, ..Tokens::new(100, 7) };
            assert_eq!(reported(usage.to_string().as_bytes()), Some(expected), "{usage}");
        }
        assert_eq!(reported(br#"{"prompt_eval_count": 3, "eval_count": 4}"#), Some(Tokens::new(3, 4)));
        assert_eq!(reported(br#"{"promptTokenCount": 9, "totalTokenCount": 9}"#), None);
    }

    #[test]
    fn cached_tokens_have_their_own_price() {
        let used = reported(br#"{"input_tokens": 5, "cache_read_input_tokens": 90, "cache_creation_input_tokens": 5, "output_tokens": 7}"#);
        let rates = [
            Rates::new(2.0, 10.0),
            Rates { cached: Some(0.1), cache_write: Some(4.0), ..Rates::new(2.0, 10.0) },
        ];
        assert_eq!(rates.map(|rates| rates.microdollars(used.unwrap())), [200 + 70, 10 + 9 + 20 + 70]);
    }

    #[test]
    fn a_request_bounds_its_answers() {
        let gemini = json!({"generationConfig": {"maxOutputTokens": 50, "candidateCount": 2}});
        let requests = [gemini, json!({"max_tokens": 5}), json!({"options": {"num_predict": -1}})];
        assert_eq!(requests.map(|request| max_output_tokens(&request, 1_000)), [100, 5, 1_000]);
    }
}
