//! Generates the JSON Schema of a manifest or a pack from the types that read them.

use std::borrow::Cow;

use bulwark_common::SCHEMA;
use bulwark_core::choice::Site;
use bulwark_core::fault::Group;
use bulwark_core::target::Api;
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Map, Value, json};

use crate::schema::{Manifest, Names, Pack};

pub type JsonObject = Map<String, Value>;

#[derive(Clone, Copy)]
pub enum SchemaKind {
    Manifest,
    Pack,
}

pub struct Version;

impl JsonSchema for Version {
    fn schema_name() -> Cow<'static, str> {
        "Version".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"description": "The version of this format.", "const": SCHEMA})
    }
}

/// The schema of the fault keys that the host reads. The interpreter describes the trigger and the steps.
pub struct FaultTable;

impl JsonSchema for FaultTable {
    fn schema_name() -> Cow<'static, str> {
        "Fault".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let text = |about: &str| json!({"type": "string", "description": about});
        let table = |about: &str| json!({"type": "object", "description": about});
        let api = generator.subschema_for::<Api>();
        json_schema!({
            "type": "object",
            "additionalProperties": false,
            "properties": {
                "name": text("What reports and `--fault` call it."),
                "about": text("One sentence on what it stages."),
                "use": text("A fault of a pack or of `component`. The other keys are laid over it."),
                "component": text("The file that holds the fault."),
                "with": table("The configuration of a component's fault."),
                "on": {"description": "Endpoints, effects, `any` or `task`.", "allOf": [generator.subschema_for::<Names>()]},
                "api": {"description": "Narrows `on` to the endpoints that speak these.", "anyOf": [api, {"type": "array", "items": api}]},
                "group": generator.subschema_for::<Group>(),
                "state": table("Changes to the backend's `with`."),
                "together": {
                    "description": "Faults that strike in the same trial.",
                    "type": "array",
                    "items": {"anyOf": [{"type": "string"}, generator.subschema_for::<Self>()]},
                },
                "pick": {"description": "Each trial picks this many of the parts.", "type": "integer", "minimum": 1},
                "permanent": {"description": "No agent can outlast it, so one that gives up and says so has done right.", "type": "boolean"},
                "at": {"description": "Strike only there.", "type": "array", "items": generator.subschema_for::<Site>()},
            },
        })
    }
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
    fields.get_mut("steps").into_iter().for_each(|steps| allow_computed(&mut steps["items"]));
    fields.into_iter().for_each(|(key, field)| schema["definitions"]["Fault"]["properties"][key] = field);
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
            field.get_mut("additionalProperties").map(or_computed);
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
    use crate::faults::HOST_KEYS;

    #[test]
    fn a_fault_has_the_keys_that_the_host_reads() {
        let schema = json_schema(SchemaKind::Pack, &json!({}));
        let keys = schema["definitions"]["Fault"]["properties"].as_object().unwrap().keys();
        assert_eq!(keys.map(String::as_str).collect::<BTreeSet<_>>(), HOST_KEYS.into());
    }
}
