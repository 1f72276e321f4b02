//! Reads traces in the format of Jaeger's query API and of downloads from its UI.

use bulwark_core::otlp::list;
use serde_json::{Value, json};

use super::otlp;
use crate::episode::ObservedSpan;

const NANOS_PER_MICRO: u64 = 1_000;

/// Returns the document's traces, or `None` if it is not in Jaeger's format.
pub fn traces(document: &Value) -> Option<&[Value]> {
    let traces = document["data"].as_array().map_or(std::slice::from_ref(document), Vec::as_slice);
    traces.iter().all(|trace| trace["spans"].is_array() && trace.get("traceID").is_some()).then_some(traces)
}

fn read_span(trace: &Value, span: &Value) -> Result<ObservedSpan, String> {
    let process =
        span.get("process").unwrap_or(&trace["processes"][span["processID"].as_str().unwrap_or_default()]);
    let tags = list(process, "tags").filter_map(|tag| Some((tag["key"].as_str()?, tag["value"].clone())));
    let resource: Value = tags.chain([("service.name", process["serviceName"].clone())]).collect();
    let has_failed = list(span, "tags")
        .any(|tag| tag["key"] == "error" && (tag["value"] == true || tag["value"] == "true"));
    let attribute = |tag: &Value| json!({"key": tag["key"], "value": {"stringValue": tag["value"]}});
    let parent = list(span, "references").find(|reference| reference["refType"] == "CHILD_OF");
    let converted = json!({
        "traceId": span["traceID"],
        "spanId": span["spanID"],
        "parentSpanId": parent.map(|parent| &parent["spanID"]),
        "name": span["operationName"],
        "startTimeUnixNano": span["startTime"].as_u64().unwrap_or(0).saturating_mul(NANOS_PER_MICRO),
        "status": {"code": has_failed.then_some("STATUS_CODE_ERROR")},
        "attributes": Vec::from_iter(list(span, "tags").map(attribute)),
    });
    otlp::read_span(&converted, &resource)
}

pub fn spans(traces: &[Value]) -> Result<Vec<ObservedSpan>, String> {
    traces.iter().flat_map(|trace| list(trace, "spans").map(move |listed| read_span(trace, listed))).collect()
}
