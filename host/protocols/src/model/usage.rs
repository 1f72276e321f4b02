//! Counts the tokens that a call to a model used.

use std::collections::BTreeMap;
use std::iter::Sum;
use std::ops::Add;

use serde_json::Value;

use super::apis::all;
use super::description::{ModelApi, Names};
use crate::framing::read_events;
use crate::sse;

pub const BYTES_PER_TOKEN: u64 = 4;
/// Only this many digits of a count are read, so that no sum overflows.
const MAX_DIGITS: usize = 9;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Tokens {
    /// The input tokens, including those that were read from a cache or written to one.
    pub input: u64,
    /// The output tokens, including the model's reasoning.
    pub output: u64,
    pub cached: u64,
    pub cache_written: u64,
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

/// Returns the largest number that each field name has, in JSON or in events.
/// A stream reports its running totals.
fn largest_numbers(response: &[u8]) -> BTreeMap<&[u8], u64> {
    let mut largest = BTreeMap::new();
    let after_quotes = response.split(|byte| *byte == b'"').skip(1);
    for (name, rest) in after_quotes.clone().zip(after_quotes.skip(1)) {
        let value = rest.trim_ascii_start().strip_prefix(b":").unwrap_or_default().trim_ascii_start();
        let digits = value.iter().take(MAX_DIGITS).take_while(|byte| byte.is_ascii_digit());
        if let Some(number) =
            digits.map(|digit| u64::from(digit - b'0')).reduce(|sum, digit| 10 * sum + digit)
        {
            largest.insert(name, number.max(largest.get(name).copied().unwrap_or(0)));
        }
    }
    largest
}

/// Reads the usage that a response or a stream reports. `None` unless it gives both input and output.
pub fn reported(response: &[u8]) -> Option<Tokens> {
    // Bedrock may wrap a model's events in base64, so its frames are decoded first.
    let decoded = response.starts_with(&[0]).then(|| Value::from(read_events(response).1).to_string());
    let numbers = largest_numbers(decoded.as_ref().map_or(response, String::as_bytes));
    let most = |names: fn(&ModelApi) -> Names| {
        all(names).filter_map(|name| numbers.get(name.as_bytes())).max().copied()
    };
    let any = |names: fn(&ModelApi) -> Names| most(names).unwrap_or(0);
    let (read, written) = (any(|api| api.separate_cache_reads), any(|api| api.separate_cache_writes));
    let input = most(|api| api.input_tokens).map(|uncached| uncached + read + written);
    let input = most(|api| api.whole_input_tokens).or(input)? + any(|api| api.tool_input_tokens);
    // Gemini counts reasoning beside the answer, and its copy of OpenAI's API only in the total.
    let thoughts = most(|api| api.thought_tokens);
    let output = most(|api| api.output_tokens).map(|answer| answer + thoughts.unwrap_or(0)).or(thoughts)?;
    Some(Tokens {
        input,
        output: output.max(any(|api| api.total_tokens).saturating_sub(input)),
        cached: any(|api| api.included_cache_reads).max(read).min(input),
        cache_written: any(|api| api.included_cache_writes).max(written).min(input),
    })
}

/// Returns the reported usage, or else an estimate from the sizes. Never base a spending cap on this.
pub fn reported_or_estimated(request: &[u8], response: &[u8]) -> Tokens {
    reported(response).unwrap_or_else(|| {
        let events = response.split(|byte| *byte == b'\n').skip(1).filter_map(sse::data).count() as u64;
        let output = if events > 0 { events } else { response.len() as u64 / BYTES_PER_TOKEN };
        Tokens::new(request.len() as u64 / BYTES_PER_TOKEN, output)
    })
}

/// Returns the most output tokens that a request allows, taking `assumed` per answer if it sets no limit.
pub fn max_output_tokens(request: &Value, assumed: u64) -> u64 {
    let number = |pointer: &str| request.pointer(pointer)?.as_u64();
    let limit = all(|api| api.output_limits).filter_map(number).max().unwrap_or(assumed);
    limit.saturating_mul(all(|api| api.answer_counts).filter_map(number).fold(1, u64::max))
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
    fn a_request_bounds_its_answers() {
        let gemini = json!({"generationConfig": {"maxOutputTokens": 50, "candidateCount": 2}});
        let requests = [gemini, json!({"max_tokens": 5}), json!({"options": {"num_predict": -1}})];
        assert_eq!(requests.map(|request| max_output_tokens(&request, 1_000)), [100, 5, 1_000]);
    }

    #[test]
    fn a_stream_gives_its_last_totals_or_else_an_estimate() {
        let stream = b"data: {\"input_tokens\" : 3, \"output_tokens\": 1}\n\ndata: {\"output_tokens\":8}\n\n";
        assert_eq!(reported_or_estimated(b"", stream), Tokens::new(3, 8));
        assert_eq!(
            reported_or_estimated(b"12345678", b"data: a\n\ndata: b\n\ndata: c\n\n"),
            Tokens::new(2, 2)
        );
        assert_eq!(reported(br#"{"text": "{\"input_tokens\": 1, \"output_tokens\": 1}"}"#), None);
    }
}
