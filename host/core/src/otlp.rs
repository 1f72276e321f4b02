//! Helpers that read OTLP's JSON encoding.

use serde_json::Value;

pub fn list<'a>(value: &'a Value, name: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
    value[name].as_array().into_iter().flatten()
}

/// Converts a list of keys and values, such as `attributes`, to an object.
pub fn key_values(value: &Value, name: &str) -> Value {
    list(value, name)
        .filter_map(|field| Some((field["key"].as_str()?, attribute_value(&field["value"]))))
        .collect()
}

/// Converts an attribute's value to plain JSON.
pub fn attribute_value(value: &Value) -> Value {
    match value.as_object().and_then(|kinds| kinds.iter().next()).map(|(kind, inner)| (kind.as_str(), inner))
    {
        Some(("arrayValue", array)) => list(array, "values").map(attribute_value).collect(),
        Some(("kvlistValue", fields)) => key_values(fields, "values"),
        Some(("intValue", Value::String(digits))) => digits.parse::<i64>().ok().into(),
        Some((_, scalar)) => scalar.clone(),
        None => Value::Null,
    }
}
