//! Detects fault specs that cause the same failure, whatever their names, rates and wording.

use bulwark_common::json::items;
use bulwark_core::Target;
use bulwark_core::fault::Fault;
use bulwark_core::target::Layer;
use itertools::Itertools;
use serde_json::{Value, json};

/// The keys that say when or for how long a fault strikes. Specs that differ in one are different faults.
const TRIGGERS: [&str; 4] = ["when", "nth", "sticky", "lasts_ms"];

fn alternatives(value: &Value) -> &[Value] {
    value["one_of"].as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// Lists the ways in which a step can act, without the details that do not change the kind of failure.
fn step_signatures(step: &Value, deadline_ms: u64) -> Vec<Value> {
    let signature = |step: &Value, number: &Value| {
        let kind = match (step["do"].as_str(), number.as_u64()) {
            (Some("delay" | "sse-stall"), Some(ms)) if ms >= deadline_ms => json!("for good"),
            (Some("delay" | "sse-stall"), Some(ms)) => json!(ms.max(1).ilog10()),
            (_, Some(500..)) => json!("5xx"),
            (Some("respond"), Some(..300)) => json!([step["json"], step["body"]]),
            _ => number.clone(),
        };
        let headers = step["headers"].as_object();
        let headers = headers.map(|headers| headers.keys().map(|name| name.to_lowercase()).collect_vec());
        let details = ["do", "path", "name", "value", "text", "frame"].map(|key| &step[key]);
        json!([kind, headers, details])
    };
    let of_option = |step| {
        let numbers = alternatives(Value::get(step, "status").unwrap_or(&step["ms"]));
        numbers.iter().map(move |number| signature(step, number))
    };
    alternatives(step).iter().flat_map(of_option).collect()
}

fn steps(layer: &Layer, deadline_ms: u64) -> Vec<Vec<Value>> {
    let steps = items(&layer.with["steps"]).as_slice();
    let answers =
        |step: &Value| matches!(step["do"].as_str(), Some("respond" | "repeat-response" | "disconnect"));
    let is_implied =
        steps.first().is_some_and(|first| first["do"] == "forward") && !steps.iter().any(answers);
    steps[usize::from(is_implied)..].iter().map(|step| step_signatures(step, deadline_ms)).collect()
}

/// Whether `known` can do everything that `new` can.
fn covers(target: &Target, known: &Layer, new: &Layer) -> bool {
    let [theirs, ours] = [known, new].map(|layer| steps(layer, target.limits.deadline_ms));
    let times = |layer: &Layer| layer.with["times"].as_u64().unwrap_or(u64::MAX);
    known.component.is_none()
        && new.component.is_none()
        && times(new) <= times(known)
        && TRIGGERS.iter().all(|key| known.with.get(key) == new.with.get(key))
        && (known.on_task() || !new.on_task())
        && target.endpoints.iter().all(|endpoint| known.is_bound_to(endpoint) || !new.is_bound_to(endpoint))
        && theirs.len() == ours.len()
        && theirs.iter().zip(&ours).all(|(theirs, ours)| ours.iter().all(|way| theirs.contains(way)))
}

/// Finds a known fault that already does all that `new` does. `new` must have a single part.
pub fn find_duplicate<'a>(
    target: &Target,
    new: &Fault,
    known: impl IntoIterator<Item = &'a Fault>,
) -> Option<&'a Fault> {
    let new = new.parts.first()?.layer()?;
    let is_duplicate = |fault: &&Fault| matches!(&fault.parts[..], [only] if only.layer().is_some_and(|known| covers(target, known, new)));
    known.into_iter().find(is_duplicate)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_differ_only_if_their_failures_do() {
        let of = |step: Value| step_signatures(&step, 60_000);
        let respond = |status: u16| of(json!({"do": "respond", "status": status}));
        let delay = |ms: u64| of(json!({"do": "delay", "ms": ms}));
        assert_eq!(respond(500), respond(503));
        assert_ne!(respond(429), respond(503));
        assert_eq!(delay(1_000), delay(9_000));
        assert_ne!(delay(59_000), delay(60_000));
        assert_ne!(delay(1_000), of(json!({"do": "sse-stall", "ms": 1_000})));
    }
}
