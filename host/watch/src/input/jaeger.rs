//! Reads traces in the format of Jaeger's query API and of downloads from its UI.

use bulwark_common::json::items;
use bulwark_protocols::otlp::Span;
use serde_json::Value;

use crate::episode::as_text;

const NANOS_PER_MICRO: u64 = 1_000;

/// Returns the document's spans, or `None` if it is not in Jaeger's format.
pub fn spans(document: &Value) -> Option<impl Iterator<Item = Span>> {
    let traces = document["data"].as_array().map_or(std::slice::from_ref(document), Vec::as_slice);
    let spans =
        traces.iter().flat_map(|trace| items(&trace["spans"]).map(move |span| read_span(trace, span)));
    traces.iter().all(|trace| trace["spans"].is_array() && trace.get("traceID").is_some()).then_some(spans)
}

fn tags(owner: &Value) -> impl Iterator<Item = (&str, Value)> {
    items(&owner["tags"]).filter_map(|tag| Some((tag["key"].as_str()?, tag["value"].clone())))
}

fn read_span(trace: &Value, span: &Value) -> Span {
    let text = |field: &str| span[field].as_str().unwrap_or_default();
    let process = span.get("process").unwrap_or(&trace["processes"][text("processID")]);
    let resource: Value = tags(process).chain([("service.name", process["serviceName"].clone())]).collect();
    let parent = items(&span["references"]).find(|reference| reference["refType"] == "CHILD_OF");
    Span {
        trace_id: text("traceID").into(),
        span_id: text("spanID").into(),
        parent_span_id: parent.map(|parent| as_text(&parent["spanID"])).unwrap_or_default(),
        name: as_text(&span["operationName"]),
        start_ns: span["startTime"].as_u64().unwrap_or(0).saturating_mul(NANOS_PER_MICRO),
        has_failed: tags(span).any(|(key, value)| key == "error" && as_text(&value) == "true"),
        attributes: tags(span).collect(),
        resource: resource.into(),
    }
}
