//! Decodes OTLP trace exports, in JSON or protobuf. Tempo's variant of the JSON is read too.

use std::rc::Rc;

use opentelemetry_proto::tonic::trace::v1::TracesData;
use prost::Message;
use serde_json::{Value, json};

/// The keys under which a resource lists its spans. OTLP used the second before version 0.15.
const SCOPE_KEYS: [&str; 2] = ["scopeSpans", "instrumentationLibrarySpans"];
/// The first byte of a protobuf export, which is the tag of `resource_spans`.
const PROTOBUF_START: u8 = 0x0a;

/// A span as its export spells it. Text that is missing is empty.
#[derive(Debug, PartialEq)]
pub struct Span {
    pub trace_id: String,
    pub span_id: String,
    pub parent_span_id: String,
    pub name: String,
    pub start_ns: u64,
    pub has_failed: bool,
    /// The span's attributes, as a plain JSON object.
    pub attributes: Value,
    /// The attributes of its resource, which many spans share.
    pub resource: Rc<Value>,
}

/// Why something is not an export. The text completes "the export …".
#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("is not OTLP: {0}")]
    Protobuf(prost::DecodeError),
    #[error("has no list of `resourceSpans`")]
    NoResources,
    #[error("has a list beside a resource that is not its `scopeSpans`")]
    UnknownList,
}

/// Iterates over the list in a field. Any other value has no items.
fn list<'a>(value: &'a Value, name: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
    value[name].as_array().into_iter().flatten()
}

/// Returns a string as it is, null as nothing, and any other value as JSON.
fn as_text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

/// Converts a list of keys and values, such as `attributes`, to an object.
fn key_values(value: &Value, name: &str) -> Value {
    list(value, name)
        .filter_map(|field| Some((field["key"].as_str()?, plain_value(&field["value"]))))
        .collect()
}

/// Converts an attribute's value to plain JSON.
fn plain_value(value: &Value) -> Value {
    let Some((kind, inner)) = value.as_object().and_then(|kinds| kinds.iter().next()) else {
        return Value::Null;
    };
    match (kind.as_str(), inner) {
        ("arrayValue", array) => list(array, "values").map(plain_value).collect(),
        ("kvlistValue", fields) => key_values(fields, "values"),
        ("intValue", Value::String(digits)) => digits.parse::<i64>().ok().into(),
        (_, scalar) => scalar.clone(),
    }
}

fn read_span(span: &Value, resource: &Rc<Value>) -> Span {
    Span {
        trace_id: span["traceId"].as_str().unwrap_or_default().into(),
        span_id: span["spanId"].as_str().unwrap_or_default().into(),
        parent_span_id: as_text(&span["parentSpanId"]),
        name: as_text(&span["name"]),
        start_ns: as_text(&span["startTimeUnixNano"]).parse().unwrap_or(0),
        has_failed: span["status"]["code"] == 2 || span["status"]["code"] == "STATUS_CODE_ERROR",
        attributes: key_values(span, "attributes"),
        resource: resource.clone(),
    }
}

/// Returns the export's spans, grouped by resource. Tempo's and Jaeger's APIs wrap the export in a field.
pub fn resource_spans(export: &Value) -> Option<&Vec<Value>> {
    let wrapped =
        export.get("trace").or(export.get("result")).filter(|_| !export["resourceSpans"].is_array());
    let export = wrapped.unwrap_or(export);
    export.get("resourceSpans").or(export.get("batches"))?.as_array()
}

/// Refuses a JSON export whose spans [`from_json`] would miss. An empty object is a valid export.
pub fn check_json(export: &Value) -> Result<(), DecodeError> {
    if *export == json!({}) {
        return Ok(());
    }
    let groups = resource_spans(export).ok_or(DecodeError::NoResources)?;
    let mut fields = groups.iter().filter_map(Value::as_object).flatten();
    if fields.any(|(key, field)| field.get(0).is_some() && !SCOPE_KEYS.contains(&key.as_str())) {
        return Err(DecodeError::UnknownList);
    }
    Ok(())
}

/// Reads the spans of a JSON export, and passes over all that it does not know.
pub fn from_json(export: &Value) -> impl Iterator<Item = Span> {
    resource_spans(export).into_iter().flatten().flat_map(|group| {
        let resource = Rc::new(key_values(&group["resource"], "attributes"));
        let scopes = SCOPE_KEYS.into_iter().flat_map(move |key| list(group, key));
        scopes.flat_map(|scope| list(scope, "spans")).map(move |span| read_span(span, &resource))
    })
}

/// Reads the spans of a protobuf export. They are converted one at a time, which keeps memory low.
pub fn from_protobuf(bytes: &[u8]) -> Result<impl Iterator<Item = Span> + use<>, DecodeError> {
    let export = TracesData::decode(bytes).map_err(DecodeError::Protobuf)?;
    Ok(export.resource_spans.into_iter().flat_map(|group| {
        let resource = Rc::new(key_values(&json!(group.resource), "attributes"));
        let spans = group.scope_spans.into_iter().flat_map(|scope| scope.spans);
        spans.map(move |span| read_span(&json!(span), &resource))
    }))
}

/// Reads a file of unknown format as a protobuf export. Returns `None` if it is not one.
pub fn sniff_protobuf(bytes: &[u8]) -> Option<impl Iterator<Item = Span> + use<>> {
    if bytes.first() == Some(&PROTOBUF_START) { from_protobuf(bytes).ok() } else { None }
}

#[cfg(test)]
mod tests {
    use opentelemetry_proto::tonic::common::v1::{AnyValue, KeyValue, any_value};
    use opentelemetry_proto::tonic::resource::v1::Resource;
    use opentelemetry_proto::tonic::trace::v1::{self as proto, ResourceSpans, ScopeSpans, Status};

    use super::*;

    fn export() -> TracesData {
        let attribute = |key: &str, value| KeyValue {
            key: key.into(),
            value: Some(AnyValue { value: Some(value) }),
            ..Default::default()
        };
        let span = proto::Span {
            trace_id: vec![0xab; 16],
            span_id: vec![1; 8],
            name: "pay".into(),
            start_time_unix_nano: 7,
            status: Some(Status { code: 2, ..Default::default() }),
            attributes: vec![attribute("count", any_value::Value::IntValue(3))],
            ..Default::default()
        };
        let service = attribute("service.name", any_value::Value::StringValue("shop".into()));
        let group = ResourceSpans {
            resource: Some(Resource { attributes: vec![service], ..Default::default() }),
            scope_spans: vec![ScopeSpans { spans: vec![span], ..Default::default() }],
            ..Default::default()
        };
        TracesData { resource_spans: vec![group] }
    }

    #[test]
    fn both_encodings_give_the_same_span() {
        let expected = [Span {
            trace_id: "ab".repeat(16),
            span_id: "01".repeat(8),
            parent_span_id: String::new(),
            name: "pay".into(),
            start_ns: 7,
            has_failed: true,
            attributes: json!({"count": 3}),
            resource: Rc::new(json!({"service.name": "shop"})),
        }];
        assert_eq!(Vec::from_iter(sniff_protobuf(&export().encode_to_vec()).unwrap()), expected);
        assert_eq!(Vec::from_iter(from_json(&json!(export()))), expected);
    }

    #[test]
    fn wrapped_and_older_exports_are_read() {
        let scopes = json!([{"spans": [{"name": "pay"}]}]);
        for export in [
            json!({"batches": [{"instrumentationLibrarySpans": scopes}]}),
            json!({"trace": {"resourceSpans": [{"scopeSpans": scopes}]}}),
            json!({"result": {"resourceSpans": [{"scopeSpans": scopes}]}}),
            json!({"result": "ok", "resourceSpans": [{"scopeSpans": scopes}]}),
        ] {
            assert!(check_json(&export).is_ok(), "{export}");
            assert_eq!(Vec::from_iter(from_json(&export).map(|span| span.name)), ["pay"], "{export}");
        }
    }

    #[test]
    fn nested_attributes_become_plain_json() {
        let items = json!({"arrayValue": {"values": [{"intValue": "5"}, {"boolValue": true}, {}]}});
        let value = json!({"kvlistValue": {"values": [{"key": "items", "value": items}]}});
        assert_eq!(plain_value(&value), json!({"items": [5, true, null]}));
    }

    #[test]
    fn what_is_no_export_is_refused() {
        assert!(check_json(&json!({})).is_ok());
        assert!(matches!(check_json(&json!({"spans": []})), Err(DecodeError::NoResources)));
        let misspelled = json!({"resourceSpans": [{"scope_spans": [{}]}]});
        assert!(matches!(check_json(&misspelled), Err(DecodeError::UnknownList)));
        assert!(matches!(from_protobuf(b"\x0a\x7f"), Err(DecodeError::Protobuf(_))));
        assert!(sniff_protobuf(b"").is_none());
    }
}
