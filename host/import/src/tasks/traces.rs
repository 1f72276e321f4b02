//! Extracts the input of each trace in an OTLP export, as a task.

use std::collections::{BTreeMap, BTreeSet};

use bulwark_protocols::otlp::Span;
use serde_json::Value;

use super::formats::{Task, task_from_json};

const INPUTS: [&str; 3] = ["gen_ai.input.messages", "gen_ai.prompt", "input.value"];

fn input(span: &Span) -> Option<Task> {
    INPUTS.iter().find_map(|name| {
        let value = span.attributes.get(name)?;
        match value.as_str().and_then(|text| serde_json::from_str(text).ok()) {
            Some(messages @ Value::Array(_)) => task_from_json(&messages),
            parsed => parsed.as_ref().and_then(task_from_json).or_else(|| task_from_json(value)),
        }
    })
}

/// Returns, for each trace, the input of its outermost span that has one.
pub fn tasks(spans: impl Iterator<Item = Span>) -> Vec<Task> {
    let (mut parents, mut inputs) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
    for (order, span) in spans.enumerate() {
        if let Some(task) = input(&span) {
            inputs.entry(span.trace_id.clone()).or_default().push((order, span.span_id.clone(), task));
        }
        parents.insert((span.trace_id, span.span_id), span.parent_span_id);
    }
    let mut outermost = BTreeMap::new();
    for (trace, mut inputs) in inputs {
        let (first, parent) = (inputs[0].0, |id: &String| parents.get(&(trace.clone(), id.clone())).cloned());
        inputs.sort_by_cached_key(|(_, id, _)| {
            let mut seen = BTreeSet::new();
            std::iter::successors(Some(id.clone()), parent).take_while(|id| seen.insert(id.clone())).count()
        });
        outermost.insert(first, inputs.swap_remove(0).2);
    }
    outermost.into_values().collect()
}
