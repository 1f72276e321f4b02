//! The part of JSON Schema that describes a reply's shape. A full validator, with its regular
//! expressions and references, would be compiled anew in every trial. Other keywords are refused.

use std::collections::BTreeMap;

use bulwark_sdk::pointer;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Schema {
    #[serde(rename = "type")]
    types: Option<Types>,
    #[serde(rename = "enum")]
    values: Option<Vec<Value>>,
    #[serde(default)]
    required: Vec<String>,
    #[serde(default)]
    properties: BTreeMap<String, Schema>,
    items: Option<Box<Schema>>,
    min_items: Option<usize>,
    max_items: Option<usize>,
    max_length: Option<usize>,
    minimum: Option<f64>,
    maximum: Option<f64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "expected null, boolean, integer, number, string, array or object, or a list of those"
)]
enum Types {
    One(Type),
    Many(Vec<Type>),
}

#[derive(Deserialize, JsonSchema, Clone, Copy)]
#[serde(rename_all = "lowercase")]
enum Type {
    Null,
    Boolean,
    Integer,
    Number,
    String,
    Array,
    Object,
}

impl Types {
    fn admit(&self, value: &Value) -> bool {
        let fits = |kind: &Type| match kind {
            Type::Null => value.is_null(),
            Type::Boolean => value.is_boolean(),
            Type::Integer => value.as_f64().is_some_and(|number| number.fract() == 0.0),
            Type::Number => value.is_number(),
            Type::String => value.is_string(),
            Type::Array => value.is_array(),
            Type::Object => value.is_object(),
        };
        match self {
            Self::One(kind) => fits(kind),
            Self::Many(kinds) => kinds.iter().any(fits),
        }
    }
}

fn outside<T: PartialOrd + Copy>(value: Option<T>, least: Option<T>, most: Option<T>) -> bool {
    value.is_some_and(|value| {
        least.is_some_and(|least| value < least) || most.is_some_and(|most| value > most)
    })
}

impl Schema {
    /// The first way in which `value`, which lies at `at` in its body, does not fit.
    pub fn flaw(&self, value: &Value, at: &str) -> Option<String> {
        let same = |allowed: &Value| {
            allowed == value || allowed.as_f64().is_some_and(|number| Some(number) == value.as_f64())
        };
        let flaws = [
            (self.types.as_ref().is_some_and(|types| !types.admit(value)), "has the wrong type"),
            (self.values.as_ref().is_some_and(|values| !values.iter().any(same)), "has an unknown value"),
            (
                outside(value.as_array().map(Vec::len), self.min_items, self.max_items),
                "has too few or too many items",
            ),
            (outside(value.as_str().map(|text| text.chars().count()), None, self.max_length), "is too long"),
            (outside(value.as_f64(), self.minimum, self.maximum), "is out of range"),
        ];
        if let Some((_, flaw)) = flaws.iter().find(|(found, _)| *found) {
            return Some(format!("{} {flaw}", if at.is_empty() { "the body" } else { at }));
        }
        match value {
            Value::Array(_) => {
                pointer::children(value, at).iter().find_map(|(at, item)| self.items.as_ref()?.flaw(item, at))
            }
            Value::Object(fields) => {
                let missing = self.required.iter().find(|name| !fields.contains_key(*name));
                missing.map(|name| format!("the body lacks {}", pointer::child(at, name))).or_else(|| {
                    self.properties
                        .iter()
                        .find_map(|(name, schema)| schema.flaw(fields.get(name)?, &pointer::child(at, name)))
                })
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn names_the_first_field_that_does_not_fit() {
        let row = json!({"required": ["id"], "properties": {
            "id": {"type": ["integer", "null"], "minimum": 1}, "state": {"enum": ["paid", 2]}, "note": {"maxLength": 2},
        }});
        let schema: Schema =
            serde_json::from_value(json!({"type": "array", "minItems": 1, "items": row})).unwrap();
        for (body, flaw) in [
            (json!([{"id": 1.0, "state": 2.0, "note": "éé"}, {"id": null}]), None),
            (json!({}), Some("the body has the wrong type")),
            (json!([]), Some("the body has too few or too many items")),
            (json!([{"id": 1}, {}]), Some("the body lacks /1/id")),
            (json!([{"id": "1"}]), Some("/0/id has the wrong type")),
            (json!([{"id": 0}]), Some("/0/id is out of range")),
            (json!([{"id": 1, "state": "lost"}]), Some("/0/state has an unknown value")),
            (json!([{"id": 1, "note": "abc"}]), Some("/0/note is too long")),
        ] {
            assert_eq!(schema.flaw(&body, "").as_deref(), flaw);
        }
    }
}
