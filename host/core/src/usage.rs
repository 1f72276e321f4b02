//! The tokens that a call to a model used.

use std::sync::LazyLock;

use regex::bytes::Regex;

pub const BYTES_PER_TOKEN: u64 = 4;

/// As the three APIs report them, in a body or in a stream.
static TOKENS: LazyLock<[Regex; 4]> = LazyLock::new(|| {
    ["input|prompt", "output|completion", "cache_read_input", "cache_creation_input"].map(|names| {
        Regex::new(&format!(r#""(?:{names})_tokens"\s*:\s*([0-9]{{1,9}})"#)).expect("a valid pattern")
    })
});

/// In and out. A stream reports its running total.
pub fn reported(response: &[u8]) -> [Option<u64>; 2] {
    let most = |pattern: &Regex| {
        pattern.captures_iter(response).filter_map(|found| str::from_utf8(&found[1]).ok()?.parse().ok()).max()
    };
    // Messages leaves what is cached out of its input, and the other two count it in.
    let [input, output, cache_read, cache_written] = TOKENS.each_ref().map(most);
    [input.map(|input: u64| input + cache_read.unwrap_or(0) + cache_written.unwrap_or(0)), output]
}

/// In and out: as the response reports them, or else a guess from the sizes.
pub fn tokens(request: &[u8], response: &[u8]) -> [u64; 2] {
    let [input, output] = reported(response);
    let events = response.windows(6).filter(|bytes| bytes == b"\ndata:").count() as u64;
    let guessed_output = if events > 0 { events } else { response.len() as u64 / BYTES_PER_TOKEN };
    [input.unwrap_or(request.len() as u64 / BYTES_PER_TOKEN), output.unwrap_or(guessed_output)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cached_tokens_count_once() {
        let messages = br#"{"input_tokens": 5, "cache_read_input_tokens": 90, "cache_creation_input_tokens": 5, "output_tokens": 7}"#;
        let completions = br#"{"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": 90}, "completion_tokens": 7}"#;
        assert_eq!([reported(messages), reported(completions)], [[Some(100), Some(7)]; 2]);
    }
}
