//! What the headers of an HTTP message say of it.

use crate::{aws_events, sse};

/// Marks the response that the host gives a built-in fix when no connection could be made, so that nothing landed.
/// The plugin contract has only one kind of failure, so other fixes and the agent see a broken connection.
pub const NOT_CONNECTED: &str = "bulwark-not-connected";

/// The content types of bodies that are read piece by piece, and may go on for as long as they like.
const STREAMS: [&str; 12] = [
    sse::CONTENT_TYPE,
    "application/x-ndjson",
    "application/ndjson",
    "application/jsonl",
    "application/x-jsonl",
    "application/json-seq",
    "application/stream+json",
    aws_events::CONTENT_TYPE,
    "application/grpc",
    "application/connect+",
    "multipart/x-mixed-replace",
    "multipart/mixed",
];

/// Whether a body of this content type must not be held back until it has ended.
pub fn is_stream(content_type: &str) -> bool {
    let content_type = content_type.to_ascii_lowercase();
    STREAMS.iter().any(|stream| content_type.starts_with(stream))
}

/// Whether a header, named in lower case, carries an idempotency key.
pub fn is_idempotency_header(name: &str) -> bool {
    name.contains("idempoten") || ["paypal-request-id", "repeatability-request-id"].contains(&name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_is_known_in_any_case_and_with_parameters() {
        let types = ["Text/Event-Stream; charset=utf-8", "application/grpc+proto", "application/json"];
        assert_eq!(types.map(is_stream), [true, true, false]);
    }
}
