//! Rebuilds lists that a span holds as one attribute per field, such as `llm.input_messages.0.message.role`.

use std::collections::BTreeMap;

use serde_json::Value;

/// OpenInference puts these between a list's index and its item's fields.
const WRAPPERS: [&str; 4] = ["message", "message_content", "tool_call", "document"];
const MAX_KEY_DEPTH: usize = 8;

/// Builds the nested value that keys such as `0.role` describe.
fn nested(fields: Vec<(&[&str], &Value)>) -> Value {
    let mut groups = BTreeMap::<(Option<u64>, &str), Vec<_>>::new();
    for (path, value) in fields {
        let Some((head, rest)) = path.split_first() else { return value.clone() };
        groups.entry((head.parse().ok(), head)).or_default().push((rest, value));
    }
    if groups.keys().all(|(index, _)| index.is_some()) {
        return groups.into_values().map(nested).collect();
    }
    groups.into_iter().map(|((_, name), fields)| (name, nested(fields))).collect()
}

pub fn unflatten(attributes: &Value, prefix: &str) -> Option<Value> {
    let below = attributes.as_object()?.iter().filter_map(|(key, value)| {
        let path = key.strip_prefix(prefix)?.split('.').filter(|part| !WRAPPERS.contains(part));
        Some((Vec::from_iter(path.take(MAX_KEY_DEPTH)), value))
    });
    let fields: Vec<_> = below.collect();
    (!fields.is_empty()).then(|| nested(fields.iter().map(|(path, value)| (&path[..], *value)).collect()))
}
