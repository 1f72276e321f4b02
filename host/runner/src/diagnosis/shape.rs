//! The shape that a set of JSON documents have in common.

use std::collections::{BTreeMap, BTreeSet};

use bulwark_common::json::child_pointer;
use serde_json::{Value, json};

const MAX_DEPTH: usize = 12;
/// An object with more fields than this is treated as a map keyed by data, not as a record.
const MAX_FIELDS: usize = 200;

#[derive(Debug, Clone, Default)]
pub struct JsonShape {
    /// The types that the value had, by their names in JSON Schema.
    types: BTreeSet<&'static str>,
    /// The fields that every object had, and that were never null.
    required: BTreeMap<String, JsonShape>,
    items: Option<Box<JsonShape>>,
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// Lists every string and number in a document with its pointer, in which `*` stands for an index.
pub fn leaves(document: &Value) -> Vec<(String, &Value)> {
    leaves_at(document, String::new())
}

fn leaves_at(value: &Value, at: String) -> Vec<(String, &Value)> {
    match value {
        Value::Array(items) => items.iter().flat_map(|item| leaves_at(item, format!("{at}/*"))).collect(),
        Value::Object(fields) => {
            fields.iter().flat_map(|(name, field)| leaves_at(field, child_pointer(&at, name))).collect()
        }
        Value::String(_) | Value::Number(_) => vec![(at, value)],
        _ => Vec::new(),
    }
}

impl JsonShape {
    pub fn of(value: &Value) -> Self {
        Self::at_depth(value, 0)
    }

    fn at_depth(value: &Value, depth: usize) -> Self {
        let mut shape = Self { types: [type_of(value)].into(), ..Self::default() };
        let inner = |value| Self::at_depth(value, depth + 1);
        match value {
            _ if depth == MAX_DEPTH => {}
            Value::Array(items) => shape.items = items.iter().map(inner).reduce(Self::merge).map(Box::new),
            Value::Object(fields) if fields.len() <= MAX_FIELDS => {
                let present = fields.iter().filter(|(_, field)| !field.is_null());
                shape.required = present.map(|(name, field)| (name.clone(), inner(field))).collect();
            }
            _ => {}
        }
        shape
    }

    pub fn merge(self, mut other: Self) -> Self {
        let required = match (self.types.contains("object"), other.types.contains("object")) {
            (true, true) => {
                let shared = |(name, ours): (String, Self)| {
                    other.required.remove(&name).map(|theirs| (name, ours.merge(theirs)))
                };
                self.required.into_iter().filter_map(shared).collect()
            }
            (true, false) => self.required,
            (false, _) => other.required,
        };
        let items =
            self.items.into_iter().chain(other.items).reduce(|ours, theirs| Box::new(ours.merge(*theirs)));
        Self { types: &self.types | &other.types, required, items }
    }

    /// Adds the pointer of each field that `value`, at `at`, lacks or has with another type.
    pub fn find_mismatches(&self, value: &Value, at: &str, found: &mut BTreeSet<String>) {
        if !self.types.contains(type_of(value)) {
            found.insert(at.into());
        } else if let (Value::Array(items), Some(shape)) = (value, &self.items) {
            items.iter().for_each(|item| shape.find_mismatches(item, &format!("{at}/*"), found));
        } else if value.is_object() {
            for (name, shape) in &self.required {
                shape.find_mismatches(&value[name], &child_pointer(at, name), found);
            }
        }
    }

    /// Makes a JSON Schema for just these pointers, so that fields the agent never reads cannot fail it.
    pub fn schema(&self, at: &str, pointers: &BTreeSet<String>) -> Value {
        let is_wanted = |at: &str| {
            let mut rests = pointers.iter().filter_map(|pointer| pointer.strip_prefix(at));
            rests.any(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        let types = if self.types.len() == 1 { json!(self.types.first()) } else { json!(self.types) };
        let mut schema = json!({"type": types});
        let wanted = self.required.iter().filter(|(name, _)| is_wanted(&child_pointer(at, name)));
        let fields: BTreeMap<_, _> =
            wanted.map(|(name, shape)| (name, shape.schema(&child_pointer(at, name), pointers))).collect();
        if !fields.is_empty() {
            schema["required"] = json!(Vec::from_iter(fields.keys()));
            schema["properties"] = json!(fields);
        }
        let at = format!("{at}/*");
        if let Some(items) = self.items.as_ref().filter(|_| is_wanted(&at)) {
            schema["items"] = items.schema(&at, pointers);
        }
        schema
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_every_document_had_is_asked_for_and_only_where_it_broke() {
        let documents = [
            json!({"rows": [{"id": 1, "tag": "a"}, {"id": 2}], "next": "c", "n": 2}),
            json!({"rows": [], "next": null, "n": 0}),
        ];
        let shape = documents.iter().map(JsonShape::of).reduce(JsonShape::merge).unwrap();
        let mut found = BTreeSet::new();
        documents.iter().for_each(|document| shape.find_mismatches(document, "", &mut found));
        assert!(found.is_empty());
        shape.find_mismatches(&json!({"rows": [{"id": 1}, {"id": "2"}], "n": 2}), "", &mut found);
        assert_eq!(Vec::from_iter(&found), ["/rows/*/id"]);
        let row = json!({"type": "object", "required": ["id"], "properties": {"id": {"type": "number"}}});
        assert_eq!(
            shape.schema("", &found),
            json!({"type": "object", "required": ["rows"], "properties": {"rows": {"type": "array", "items": row}}})
        );
    }
}
