//! Validates fault specs that a model wrote. Only Bulwark's own interpreter runs them.

use anyhow::{Context, Result, bail, ensure};
use bulwark_common::limits::MAX_SPEC_BYTES;
use bulwark_common::seed::Digest;
use bulwark_common::text::{clip, excerpt, slug};
use bulwark_core::Target;
use bulwark_core::fault::{Fault, FaultPart, INTERPRETER, PartAction};
use bulwark_core::target::Layer;
use bulwark_manifest::SPEC_KEYS;
use bulwark_prompts::{FAULTS_MANUAL, selectors};
use bulwark_runner::found_fault;
use serde_json::Value;

const ABOUT_CHARS: usize = 300;

/// Returns the part of a prompt that explains how to write a fault spec.
pub fn spec_instructions() -> String {
    format!(
        r#"A fault spec is JSON such as {{"name": "late-reply", "about": "One sentence.", "on": "ENDPOINT", "times": 1, "steps": [{{"do": "forward"}}, {{"do": "delay", "ms": 5000}}]}}. `on` is an endpoint, "read", "write", "model", "any" or "task". It may have these triggers and steps, and no other key:{FAULTS_MANUAL}"#
    )
}

/// Returns the spec's name as a slug, or "unnamed" if it has none.
pub fn name_of(spec: &Value) -> String {
    let name = slug(spec["name"].as_str().unwrap_or_default());
    Some(name.trim_matches('-')).filter(|name| !name.is_empty()).unwrap_or("unnamed").into()
}

/// Builds a fault whose only part is this layer.
pub fn single_part_fault(name: String, about: Option<String>, layer: Layer) -> Fault {
    let action = PartAction::Layer(Layer { name: Some(name.clone()), origin: None, ..layer });
    let part = FaultPart { name: name.clone(), action, at: None, permanent: false, ignored_by_model: false };
    found_fault(name, about, vec![part])
}

/// Turns a spec into a fault, renamed if its name is in use. The interpreter checks trigger and steps later.
pub fn parse_fault(target: &Target, spec: &Value, taken: &[&str]) -> Result<Fault> {
    let (mut fields, text) = (spec.as_object().cloned().context("it is no JSON object")?, spec.to_string());
    ensure!(text.len() <= MAX_SPEC_BYTES, "it is over the limit of {MAX_SPEC_BYTES} bytes");
    let [_, about, on] = ["name", "about", "on"].map(|key| fields.remove(key).unwrap_or_default());
    if let Some(key) = fields.keys().find(|key| !SPEC_KEYS.contains(&key.as_str())) {
        bail!("it has `{}`, and a model may write only a trigger and steps", clip(key, 60));
    }
    toml::Table::try_from(&fields).context("it holds a null or too large a number, which no pack can")?;
    let mut name = name_of(spec);
    if taken.contains(&name.as_str()) || target.fault(&name).is_ok() {
        name = format!("{name}-{}", Digest::of(text).prefix(6));
    }
    let about = about.as_str().map(|about| excerpt(about, ABOUT_CHARS));
    Ok(single_part_fault(name, about, Layer::new(INTERPRETER, selectors(target, &on)?, fields.into())))
}
