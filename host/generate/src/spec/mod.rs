//! Validates and confirms fault specs that a model wrote. Only Bulwark's own interpreter runs them.

mod confirm;
mod duplicates;

use bulwark_common::limits::MAX_SPEC_BYTES;
use bulwark_common::seed::Digest;
use bulwark_common::text::{clip, one_line, slug};
use bulwark_core::Target;
use bulwark_core::fault::{DefinedIn, Fault, FaultPart, INTERPRETER, PartAction, Selected};
use bulwark_core::target::Layer;
use bulwark_manifest::SPEC_KEYS;
use bulwark_prompts::{DocsSection, selectors};
use serde_json::Value;

pub use self::confirm::{ConfirmedFailure, NO_RULE_BROKE, confirm};
pub use self::duplicates::find_duplicate;

const ABOUT_CHARS: usize = 300;

/// Returns the part of a prompt that explains how to write a fault spec.
pub fn spec_instructions() -> String {
    format!(
        r#"A fault spec is JSON such as {{"name": "late-reply", "about": "One sentence.", "on": "ENDPOINT", "times": 1, "steps": [{{"do": "forward"}}, {{"do": "delay", "ms": 5000}}]}}. `on` is an endpoint, "read", "write", "model", "any" or "task". It may have these triggers and steps, and no other key:{}"#,
        DocsSection::Faults.text()
    )
}

/// Returns the spec's name as a slug, or "unnamed" if it has none.
pub fn name_of(spec: &Value) -> String {
    let name = slug(spec["name"].as_str().unwrap_or_default());
    Some(name.trim_matches('-')).filter(|name| !name.is_empty()).unwrap_or("unnamed").into()
}

/// Builds a fault whose only part is this layer.
pub fn single_part_fault(name: String, about: Option<String>, layer: Layer) -> Fault {
    let part = FaultPart {
        name: name.clone(),
        action: PartAction::Layer(Layer { name: Some(name.clone()), origin: None, ..layer }),
        at: None,
        permanent: false,
    };
    Fault {
        name,
        about,
        defined_in: DefinedIn::Manifest,
        selected: Selected::ByName,
        implicit: false,
        parts: vec![part],
        pick: None,
    }
}

/// Turns a spec into a fault, renamed if its name is in use. The interpreter checks trigger and steps later.
pub fn parse_fault(target: &Target, spec: &Value, taken: &[&str]) -> Result<Fault, String> {
    let (mut fields, text) = (spec.as_object().cloned().ok_or("it is no JSON object")?, spec.to_string());
    if text.len() > MAX_SPEC_BYTES {
        return Err(format!("it is over the limit of {MAX_SPEC_BYTES} bytes"));
    }
    let [_, about, on] = ["name", "about", "on"].map(|key| fields.remove(key).unwrap_or_default());
    if let Some(key) = fields.keys().find(|key| !SPEC_KEYS.contains(&key.as_str())) {
        return Err(format!("it has `{}`, and a model may write only a trigger and steps", clip(key, 60)));
    }
    toml::Table::try_from(&fields).map_err(|_| "it holds a null or too large a number, which no pack can")?;
    let mut name = name_of(spec);
    if taken.contains(&name.as_str()) || target.fault(&name).is_ok() {
        name = format!("{name}-{}", &Digest::of(text).to_string()[..6]);
    }
    let about = about.as_str().map(|about| clip(&one_line(about), ABOUT_CHARS));
    Ok(single_part_fault(name, about, Layer::new(INTERPRETER, selectors(target, &on)?, fields.into())))
}
