//! Extracts the input of each trace in an OTLP export, as a task.

use std::collections::{BTreeMap, BTreeSet};

use bulwark_core::otlp::{attribute_value, list};
use opentelemetry_proto::tonic::trace::v1::TracesData;
use prost::Message;
use serde_json::Value;

use super::{Task, formats};

const INPUTS: [&str; 3] = ["gen_ai.input.messages", "gen_ai.prompt", "input.value"];
/// The first byte of a protobuf export, which is the tag of `resource_spans`.
const FIRST_BYTE: u8 = 0x0a;

/// Decodes a protobuf export into OTLP's JSON form.
pub fn from_protobuf(bytes: &[u8]) -> Option<Value> {
    let batch = TracesData::decode(Some(bytes).filter(|bytes| bytes.first() == Some(&FIRST_BYTE))?).ok()?;
    serde_json::to_value(batch).ok()
}

pub fn is_batch(value: &Value) -> bool {
    value["resourceSpans"].is_array()
}

fn input(span: &Value) -> Option<Task> {
    INPUTS.iter().find_map(|name| {
        let value =
            attribute_value(&list(span, "attributes").find(|attribute| attribute["key"] == *name)?["value"]);
        let parsed = value.as_str().and_then(|text| serde_json::from_str(text).ok());
        match parsed {
            Some(messages @ Value::Array(_)) => formats::task_from_json(&messages),
            parsed => {
                parsed.as_ref().and_then(formats::task_from_json).or_else(|| formats::task_from_json(&value))
            }
        }
    })
}

/// Returns, for each trace, the input of its outermost span that has one.
pub fn tasks(batches: &[Value]) -> Vec<Task> {
    let spans = || {
        let scopes = batches
            .iter()
            .flat_map(|batch| list(batch, "resourceSpans"))
            .flat_map(|resource| list(resource, "scopeSpans"));
        scopes.flat_map(|scope| list(scope, "spans"))
    };
    let parents: BTreeMap<_, _> = spans()
        .map(|span| ((span["traceId"].as_str(), span["spanId"].as_str()), span["parentSpanId"].as_str()))
        .collect();
    let mut outermost: BTreeMap<_, (usize, Task)> = BTreeMap::new();
    let mut order = Vec::new();
    for (span, task) in spans().filter_map(|span| Some((span, input(span)?))) {
        let (trace, mut seen) = (span["traceId"].as_str(), BTreeSet::new());
        let ancestors =
            std::iter::successors(Some(span["spanId"].as_str()), |id| parents.get(&(trace, *id)).copied());
        let depth = ancestors.take_while(|id| seen.insert(*id)).count();
        match outermost.get(&trace) {
            Some((known, _)) if *known <= depth => continue,
            Some(_) => {}
            None => order.push(trace),
        }
        outermost.insert(trace, (depth, task));
    }
    order.iter().filter_map(|trace| Some(outermost.remove(trace)?.1)).collect()
}
