//! A value that fits an OpenAPI schema: the document's own example where it has one.

use serde_json::{Map, Value, json};

const MAX_DEPTH: usize = 5;
const MAX_REFERENCES: usize = 32;
/// Of one reply. Past it, and past the depth, objects are left empty.
const MAX_VALUES: usize = 300;

/// Follows `$ref`s within the document. Null for one that leads elsewhere, or in a circle.
pub fn resolve<'a>(document: &'a Value, mut value: &'a Value) -> &'a Value {
    for _ in 0..MAX_REFERENCES {
        let Some(reference) = value["$ref"].as_str() else { return value };
        let pointer = reference
            .strip_prefix('#')
            .map(|pointer| percent_encoding::percent_decode_str(pointer).decode_utf8_lossy());
        value = pointer.and_then(|pointer| document.pointer(&pointer)).unwrap_or(&Value::Null);
    }
    &Value::Null
}

pub struct Maker<'a> {
    document: &'a Value,
    values: usize,
    /// A `$ref` that it could not follow.
    pub lost: Option<String>,
}

impl<'a> Maker<'a> {
    pub fn new(document: &'a Value) -> Self {
        Self { document, values: 0, lost: None }
    }

    pub fn follow<'b>(&mut self, value: &'b Value) -> &'b Value
    where
        'a: 'b,
    {
        let found = resolve(self.document, value);
        if let Some(reference) = value["$ref"].as_str().filter(|_| found.is_null()) {
            self.lost = Some(reference.into());
        }
        found
    }

    /// For a media type's entry, or a response of OpenAPI 2.
    pub fn body(&mut self, media: &Value) -> Value {
        let listed = media["examples"].as_object().and_then(|examples| examples.iter().next());
        let listed = listed.and_then(|(name, example)| {
            if name.contains('/') { Some(example) } else { resolve(self.document, example).get("value") }
        });
        media.get("example").or(listed).cloned().unwrap_or_else(|| self.value(&media["schema"], 0))
    }

    fn value(&mut self, schema: &Value, depth: usize) -> Value {
        let schema = self.follow(schema);
        self.values += 1;
        let given = ["/example", "/examples/0", "/const", "/default", "/enum/0"]
            .iter()
            .find_map(|at| schema.pointer(at));
        if let Some(given) = given.filter(|given| !given.is_null()) {
            return given.clone();
        }
        let has_room = depth < MAX_DEPTH && self.values < MAX_VALUES;
        if let Some(choice) = schema["oneOf"].get(0).or(schema["anyOf"].get(0)).filter(|_| has_room) {
            return self.value(choice, depth + 1);
        }
        let kinds = schema["type"].as_array().map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice);
        match kinds.iter().filter_map(Value::as_str).find(|kind| *kind != "null") {
            _ if schema.is_null() => Value::Null,
            Some("array") => has_room.then(|| self.value(&schema["items"], depth + 1)).into_iter().collect(),
            Some("integer" | "number") => {
                schema.get("minimum").filter(|least| least.as_f64() > Some(1.0)).cloned().unwrap_or(json!(1))
            }
            Some("boolean") => json!(true),
            Some("string") => json!(match schema["format"].as_str().unwrap_or_default() {
                "date" => "2030-01-01",
                "date-time" => "2030-01-01T00:00:00Z",
                "email" => "someone@example.com",
                "uri" | "url" => "https://example.com",
                "uuid" => "00000000-0000-4000-8000-000000000000",
                _ => "text",
            }),
            _ if has_room => self.object(schema, depth),
            _ => json!({}),
        }
    }

    fn object(&mut self, schema: &Value, depth: usize) -> Value {
        let mut fields = Map::new();
        for part in schema["allOf"].as_array().into_iter().flatten() {
            match self.value(part, depth + 1) {
                Value::Object(more) => fields.extend(more),
                Value::Null => {}
                other => return other,
            }
        }
        for (name, field) in schema["properties"].as_object().into_iter().flatten() {
            fields.insert(name.clone(), self.value(field, depth + 1));
        }
        fields.into()
    }
}
