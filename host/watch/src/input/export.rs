//! Turns the spans of an OTLP export into what the watchdog keeps of them.

use bulwark_protocols::otlp;
use serde_json::Value;

use super::conventions;
use crate::episode::{ObservedSpan, TraceIdentity};
use crate::limits::MAX_EXPORT_BYTES;

/// Why spans cannot be read. The text completes "the export …" or "FILE …".
#[derive(Debug, thiserror::Error)]
pub enum FormatError {
    #[error(transparent)]
    Otlp(#[from] otlp::DecodeError),
    #[error("is not JSON: {0}")]
    Json(#[from] serde_json::Error),
    #[error("has a span with no valid `{0}`")]
    InvalidId(&'static str),
    #[error("has neither `resourceSpans` nor a list of `messages`, and is not Tempo's or Jaeger's")]
    UnknownFormat,
    #[error("is over the limit of {} MiB", MAX_EXPORT_BYTES >> 20)]
    TooLarge,
}

/// Reads a trace or span id. OTLP asks for hex, but protobuf's JSON writers use Base64, so both are accepted.
fn read_id(id: String, field: &'static str) -> Result<String, FormatError> {
    if !(1..=64).contains(&id.len()) || !id.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(FormatError::InvalidId(field));
    }
    Ok(if id.bytes().all(|byte| byte.is_ascii_hexdigit()) { id.to_lowercase() } else { id })
}

pub fn read_span(span: otlp::Span) -> Result<ObservedSpan, FormatError> {
    let agent = span.resource["service.name"].as_str().unwrap_or("unknown_service").into();
    let run = span.resource["bulwark.run"].as_str().map(String::from);
    let of = TraceIdentity { agent, trace: read_id(span.trace_id, "traceId")?, run };
    let id = read_id(span.span_id, "spanId")?;
    let is_root = span.parent_span_id.bytes().all(|digit| digit == b'0');
    let blank = ObservedSpan { of, id, start: span.start_ns, is_root, ..ObservedSpan::default() };
    Ok(conventions::read_attributes(blank, &span.name, &span.attributes, span.has_failed))
}

pub fn from_json(export: &Value) -> Result<Vec<ObservedSpan>, FormatError> {
    otlp::check_json(export)?;
    otlp::from_json(export).map(read_span).collect()
}

/// Reads the body of a request to the receiver.
pub fn from_body(body: &[u8], is_json: bool) -> Result<Vec<ObservedSpan>, FormatError> {
    if is_json {
        return from_json(&serde_json::from_slice(body)?);
    }
    otlp::from_protobuf(body)?.map(read_span).collect()
}
