//! Generates the JSON Schema of a manifest or a pack from the types that read them.

use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use crate::schema::{Manifest, Pack};

#[derive(Clone, Copy)]
pub enum SchemaKind {
    Manifest,
    Pack,
}

/// Builds the schema of a manifest or a pack. `spec` is the fault interpreter's configuration schema.
pub fn json_schema(document: SchemaKind, spec: &Value) -> Value {
    // Draft 7 is the latest that TOML editors support.
    let generator = SchemaSettings::draft07().into_generator();
    let (schema, title) = match document {
        SchemaKind::Manifest => (generator.into_root_schema_for::<Manifest>(), "A Bulwark target"),
        SchemaKind::Pack => (generator.into_root_schema_for::<Pack>(), "A Bulwark pack or playbook"),
    };
    let mut schema = schema.to_value();
    schema["title"] = title.into();

    let spec = inline_refs(spec, spec);
    let mut fields = spec["properties"].as_object().cloned().unwrap_or_default();
    if let Some(steps) = fields.get_mut("steps") {
        allow_computed(&mut steps["items"]);
    }
    for (key, field) in fields {
        schema["definitions"]["Fault"]["properties"][key] = field;
    }
    schema["definitions"]["Computed"] = json!({
        "description": "A value that is picked by seed, or computed in CEL.",
        "type": "object",
        "properties": {"one_of": {"type": "array", "minItems": 1}, "expr": {"type": "string"}},
        "additionalProperties": false,
        "minProperties": 1,
        "maxProperties": 1,
    });
    schema
}

/// Returns `value` with each `$ref` into `root` inlined. This ends because the spec's types do not recurse.
fn inline_refs(value: &Value, root: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(|item| inline_refs(item, root)).collect(),
        Value::Object(fields) => {
            let named = fields.get("$ref").and_then(|path| root.pointer(path.as_str()?.strip_prefix('#')?));
            let mut whole =
                named.and_then(|named| inline_refs(named, root).as_object().cloned()).unwrap_or_default();
            let own = fields.iter().filter(|(key, _)| !key.starts_with('$'));
            whole.extend(own.map(|(key, field)| (key.clone(), inline_refs(field, root))));
            whole.into()
        }
        other => other.clone(),
    }
}

/// Changes a step's schema to allow `one_of` or `expr` in place of the step, or of any value in it.
fn allow_computed(step: &mut Value) {
    let or_computed = |value: &mut Value| {
        *value = json!({"anyOf": [value.take(), {"$ref": "#/definitions/Computed"}]});
    };
    let shared = step["properties"].as_object().cloned().unwrap_or_default();
    for variant in step["oneOf"].as_array_mut().into_iter().flatten() {
        variant["additionalProperties"] = false.into();
        let Some(fields) = variant["properties"].as_object_mut() else { continue };
        fields.extend(shared.clone());
        for (_, field) in fields.iter_mut().filter(|(key, _)| *key != "do") {
            if let Some(values) = field.get_mut("additionalProperties") {
                or_computed(values);
            }
            or_computed(field);
        }
    }
    *step = json!({"oneOf": step["oneOf"].take()});
    or_computed(step);
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::raw_fault::HOST_KEYS;

    #[test]
    fn a_fault_has_the_keys_that_the_host_reads() {
        let schema = json_schema(SchemaKind::Pack, &json!({}));
        let keys = schema["definitions"]["Fault"]["properties"].as_object().unwrap().keys();
        assert_eq!(
            keys.map(String::as_str).collect::<BTreeSet<_>>(),
            HOST_KEYS.split(' ').collect::<BTreeSet<_>>()
        );
    }
}
