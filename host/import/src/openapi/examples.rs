//! Makes an example value for an OpenAPI schema, using the document's own example where it has one.

use bulwark_common::InputError;
use bulwark_common::json::{entries, items};
use serde_json::{Map, Value, json};

use super::document::OpenApiDocument;
use crate::names::snake_case;

const MAX_DEPTH: usize = 5;
/// The most values in one reply. Past this limit or the depth limit, objects are left empty.
const MAX_VALUES: usize = 300;
const EXAMPLE_POINTERS: [&str; 5] = ["/example", "/examples/0", "/const", "/default", "/enum/0"];
const NEXT_PAGE_PREFIXES: [&str; 4] = ["next_page", "next_cursor", "next_token", "next_link"];
/// Pagination flags, which are set to false so that an agent does not ask for the next page for ever.
const HAS_MORE_FIELDS: [&str; 6] =
    ["has_more", "has_next", "has_next_page", "more", "is_truncated", "truncated"];

fn schema_types(schema: &Value) -> impl Iterator<Item = &str> {
    items(&schema["type"]).chain([&schema["type"]]).filter_map(Value::as_str)
}

fn is_null(schema: &Value) -> bool {
    schema_types(schema).eq(["null"])
}

/// Returns 1, or the nearest number to it that the schema allows.
fn number(schema: &Value) -> Value {
    // Before OpenAPI 3.1, `exclusiveMinimum` is a flag on `minimum`.
    let bound = |name: &str, exclusive: &str, step: f64| match (&schema[exclusive], schema[name].as_f64()) {
        (Value::Bool(true), bound) => bound.map(|bound| bound + step),
        (exclusive, bound) => bound.or(exclusive.as_f64().map(|bound| bound + step)),
    };
    let least = bound("minimum", "exclusiveMinimum", 1.0).map_or(1.0, |least| least.max(1.0));
    let number = bound("maximum", "exclusiveMaximum", -1.0).map_or(least, |most| most.min(least));
    if number.fract() == 0.0 { json!(number as i64) } else { json!(number) }
}

pub struct ExampleBuilder<'a> {
    document: &'a OpenApiDocument,
    values: usize,
    /// Why a `$ref` could not be followed, if that happened.
    pub broken_ref: Option<InputError>,
}

impl<'a> ExampleBuilder<'a> {
    pub fn new(document: &'a OpenApiDocument) -> Self {
        Self { document, values: 0, broken_ref: None }
    }

    pub fn follow<'b>(&mut self, value: &'b Value) -> &'b Value
    where
        'a: 'b,
    {
        self.document.follow(value).map_err(|error| self.broken_ref = Some(error)).unwrap_or(&Value::Null)
    }

    /// Makes an example body for a media type object, or for an OpenAPI 2 response.
    pub fn body(&mut self, media: &Value) -> Value {
        // OpenAPI 2 lists examples by content type, and OpenAPI 3 by name.
        let listed = entries(&media["examples"]).next().and_then(|(name, example)| {
            if name.contains('/') {
                Some(example)
            } else {
                self.document.follow_or_null(example).get("value")
            }
        });
        let given = media.get("example").or(listed).map(|example| self.document.follow_or_null(example));
        given.filter(|given| !given.is_null()).cloned().unwrap_or_else(|| self.value(&media["schema"], 0))
    }

    fn value(&mut self, schema: &Value, depth: usize) -> Value {
        let schema = self.follow(schema);
        self.values += 1;
        let given = EXAMPLE_POINTERS.iter().find_map(|at| schema.pointer(at));
        let given = self.document.follow_or_null(given.unwrap_or(&Value::Null));
        if !given.is_null() {
            return given.clone();
        }
        let has_room = depth < MAX_DEPTH && self.values < MAX_VALUES;
        match schema_types(schema).find(|kind| *kind != "null") {
            _ if schema.is_null() || is_null(schema) => Value::Null,
            Some("array") if schema["items"].is_null() && has_room => {
                self.object(schema, depth).as_array().cloned().unwrap_or_default().into()
            }
            // An item with its fields left out would mislead the agent more than an empty list.
            Some("array") => {
                let item = has_room.then(|| self.value(&schema["items"], depth + 1));
                item.into_iter().filter(|item| *item != json!({})).collect()
            }
            Some("integer" | "number") => number(schema),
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

    /// Makes an object from the schema's properties, all of `allOf`, and one choice of `oneOf` or `anyOf`.
    fn object(&mut self, schema: &Value, depth: usize) -> Value {
        let (mut fields, document) = (Map::new(), self.document);
        let mut choices = items(&schema["oneOf"]).chain(items(&schema["anyOf"]));
        let choice = choices.find(|choice| !is_null(document.follow_or_null(choice)));
        for part in items(&schema["allOf"]).chain(choice) {
            match self.value(part, depth + 1) {
                Value::Object(more) => fields.extend(more),
                Value::Null => {}
                other => return other,
            }
        }
        for (name, field) in entries(self.follow(&schema["properties"])) {
            if document.follow_or_null(field)["writeOnly"] == true {
                continue;
            }
            let (value, words) = (self.value(field, depth + 1), snake_case(name));
            let is_link = words == "next" || NEXT_PAGE_PREFIXES.iter().any(|start| words.starts_with(start));
            let value = match value {
                Value::Bool(_) if HAS_MORE_FIELDS.contains(&&*words) => false.into(),
                _ if is_link => Value::Null,
                value => value,
            };
            fields.insert(name.clone(), value);
        }
        fields.into()
    }
}
