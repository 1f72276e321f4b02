//! Reads the spans of an OTLP export or of Tempo's variant. An error's text completes "the export …".

use bulwark_core::otlp::{key_values, list};
use opentelemetry_proto::tonic::trace::v1::TracesData;
use prost::Message;
use serde_json::{Value, json};

use super::conventions;
use crate::episode::{ObservedSpan, TraceIdentity, as_text};

/// The keys under which a resource lists its spans. OTLP used the second before version 0.15.
const SCOPE_KEYS: [&str; 2] = ["scopeSpans", "instrumentationLibrarySpans"];

/// Reads a trace or span id. OTLP asks for hex, but protobuf's JSON writers use Base64, so both are accepted.
fn read_id(span: &Value, name: &str) -> Result<String, String> {
    let id = span[name]
        .as_str()
        .filter(|id| (1..=64).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_graphic()));
    let spelled = |id: &str| {
        if id.bytes().all(|byte| byte.is_ascii_hexdigit()) { id.to_lowercase() } else { id.into() }
    };
    id.map(spelled).ok_or_else(|| format!("has a span with no valid `{name}`"))
}

pub(super) fn read_span(span: &Value, resource: &Value) -> Result<ObservedSpan, String> {
    let agent = resource["service.name"].as_str().unwrap_or("unknown_service").into();
    let blank = ObservedSpan {
        of: TraceIdentity {
            agent,
            trace: read_id(span, "traceId")?,
            run: resource["bulwark.run"].as_str().map(String::from),
        },
        id: read_id(span, "spanId")?,
        start: as_text(&span["startTimeUnixNano"]).parse().unwrap_or(0),
        is_root: as_text(&span["parentSpanId"]).bytes().all(|digit| digit == b'0'),
        ..ObservedSpan::default()
    };
    let has_failed = span["status"]["code"] == 2 || span["status"]["code"] == "STATUS_CODE_ERROR";
    Ok(conventions::read_attributes(
        blank,
        &as_text(&span["name"]),
        &key_values(span, "attributes"),
        has_failed,
    ))
}

/// Returns the export's spans, grouped by resource. Tempo's and Jaeger's APIs wrap the export in a field.
pub fn resource_spans(export: &Value) -> Option<&Vec<Value>> {
    let export = ["trace", "result"].iter().find_map(|key| export.get(key)).unwrap_or(export);
    export.get("resourceSpans").or(export.get("batches"))?.as_array()
}

pub fn from_json(export: &Value) -> Result<Vec<ObservedSpan>, String> {
    if resource_spans(export).is_none() && *export != json!({}) {
        return Err("has no list of `resourceSpans`".into());
    }
    let mut spans = Vec::new();
    for group in resource_spans(export).into_iter().flatten() {
        let is_unknown =
            |(key, field): &(&String, &Value)| field.get(0).is_some() && !SCOPE_KEYS.contains(&key.as_str());
        if group.as_object().into_iter().flatten().any(|field| is_unknown(&field)) {
            return Err("has a list beside a resource that is not its `scopeSpans`".into());
        }
        let resource = key_values(&group["resource"], "attributes");
        for listed in
            SCOPE_KEYS.iter().flat_map(|key| list(group, key)).flat_map(|scope| list(scope, "spans"))
        {
            spans.push(read_span(listed, &resource)?);
        }
    }
    Ok(spans)
}

pub fn from_protobuf(bytes: &[u8]) -> Result<Vec<ObservedSpan>, String> {
    let mut spans = Vec::new();
    for group in TracesData::decode(bytes).map_err(|error| format!("is not OTLP: {error}"))?.resource_spans {
        let resource = key_values(&json!(group.resource), "attributes");
        for listed in group.scope_spans.into_iter().flat_map(|scope| scope.spans) {
            spans.push(read_span(&json!(listed), &resource)?);
        }
    }
    Ok(spans)
}
