//! The part of JSON Schema that describes a reply's shape. A full validator, with its regular
//! expressions and references, would be compiled anew in every trial. Other keywords are refused.

use std::collections::BTreeMap;

use bulwark_protocols::json::{Json, Kind};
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
    fn admit(&self, value: Json) -> bool {
        let fits = |kind: &Type| match kind {
            Type::Null => value.is_null(),
            Type::Boolean => value.kind() == Kind::Boolean,
            Type::Integer => {
                value.number().is_some_and(|number| number.is_infinite() || number.fract() == 0.0)
            }
            Type::Number => value.kind() == Kind::Number,
            Type::String => value.kind() == Kind::String,
            Type::Array => value.kind() == Kind::Array,
            Type::Object => value.kind() == Kind::Object,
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

/// A way in which a body does not fit.
pub struct Flaw {
    /// The JSON Pointer to the value. It is built on the way out, since most bodies have no flaw.
    at: String,
    /// `None` if the value is missing.
    what: Option<&'static str>,
}

impl Flaw {
    pub fn missing() -> Self {
        Self { at: String::new(), what: None }
    }

    /// The same flaw, seen from the list or object that holds the value under `key`.
    pub fn under(self, key: &str) -> Self {
        Self { at: pointer::child("", key) + &self.at, ..self }
    }
}

impl std::fmt::Display for Flaw {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (self.at.as_str(), self.what) {
            (at, None) => write!(f, "the body lacks {at}"),
            ("", Some(what)) => write!(f, "the body {what}"),
            (at, Some(what)) => write!(f, "{at} {what}"),
        }
    }
}

impl Schema {
    /// The first way in which `value` does not fit.
    pub fn flaw(&self, value: Json) -> Option<Flaw> {
        let same = |allowed: &Value| match allowed.as_f64() {
            Some(number) => Some(number) == value.number(),
            None => serde_json::from_str(value.text()).is_ok_and(|value: Value| value == *allowed),
        };
        let asks_of_items = self.items.is_some() || self.min_items.or(self.max_items).is_some();
        let items = (asks_of_items && value.kind() == Kind::Array).then(|| value.items());
        let length = self.max_length.and_then(|_| value.string()).map(|text| text.chars().count());
        let number = self.minimum.or(self.maximum).and_then(|_| value.number());
        let flaws = [
            (self.types.as_ref().is_some_and(|types| !types.admit(value)), "has the wrong type"),
            (self.values.as_ref().is_some_and(|values| !values.iter().any(same)), "has an unknown value"),
            (
                outside(items.as_ref().map(Vec::len), self.min_items, self.max_items),
                "has too few or too many items",
            ),
            (outside(length, None, self.max_length), "is too long"),
            (outside(number, self.minimum, self.maximum), "is out of range"),
        ];
        if let Some((_, what)) = flaws.iter().find(|(found, _)| *found) {
            return Some(Flaw { at: String::new(), what: Some(what) });
        }
        if let Some((schema, items)) = self.items.as_ref().zip(items) {
            return items
                .into_iter()
                .zip(0..)
                .find_map(|(item, at)| Some(schema.flaw(item)?.under(&format!("{at}"))));
        }
        let asks_of_fields = !self.required.is_empty() || !self.properties.is_empty();
        let fields = (asks_of_fields && value.kind() == Kind::Object).then(|| value.fields())?;
        let missing = self.required.iter().find(|name| !fields.contains_key(*name));
        missing.map(|name| Flaw::missing().under(name)).or_else(|| {
            self.properties
                .iter()
                .find_map(|(name, schema)| Some(schema.flaw(*fields.get(name)?)?.under(name)))
        })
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
            let found = schema.flaw(Json::parse(body.to_string().as_bytes()).unwrap());
            assert_eq!(found.map(|flaw| flaw.to_string()).as_deref(), flaw);
        }
    }
}
