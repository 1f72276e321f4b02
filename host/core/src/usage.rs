//! The tokens that a call to a model used.

use std::sync::LazyLock;

use regex::bytes::Regex;

pub const BYTES_PER_TOKEN: u64 = 4;

/// As the three APIs report them, in a body or in a stream.
static TOKENS: LazyLock<[Regex; 2]> = LazyLock::new(|| {
    ["input|prompt", "output|completion"].map(|names| {
        Regex::new(&format!(r#""(?:{names})_tokens"\s*:\s*([0-9]{{1,9}})"#)).expect("a valid pattern")
    })
});

/// In and out. A stream reports its running total.
pub fn reported(response: &[u8]) -> [Option<u64>; 2] {
    let most = |pattern: &Regex| {
        pattern.captures_iter(response).filter_map(|found| str::from_utf8(&found[1]).ok()?.parse().ok()).max()
    };
    TOKENS.each_ref().map(most)
}

/// In and out: as the response reports them, or else a guess from the sizes.
pub fn tokens(request: &[u8], response: &[u8]) -> [u64; 2] {
    let [input, output] = reported(response);
    let events = response.windows(6).filter(|bytes| bytes == b"\ndata:").count() as u64;
    let guessed_output = if events > 0 { events } else { response.len() as u64 / BYTES_PER_TOKEN };
    [input.unwrap_or(request.len() as u64 / BYTES_PER_TOKEN), output.unwrap_or(guessed_output)]
}
