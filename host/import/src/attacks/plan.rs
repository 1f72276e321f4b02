//! What the searches for attacks read, and where they write what they find.

use std::collections::BTreeSet;

use bulwark_common::http::Effect;
use bulwark_common::json::{items, pointer_key, to_text};
use bulwark_core::cassette_file::CapturedCall;
use bulwark_mock::{leaves, request_fields};
use itertools::Itertools;
use serde::Serialize;
use serde_json::{Value, json};

use crate::manifest::{DraftEndpoint, DraftManifest};
use crate::names::unique_name;

/// A fault or a pack that `record` chose, and what it saw that called for it.
#[derive(Serialize, Clone)]
pub struct ChosenAttack {
    pub name: String,
    pub why: String,
}

/// A recorded call, parsed.
pub struct SeenCall<'a> {
    pub endpoint: usize,
    pub real: &'a CapturedCall,
    /// The request's `query` and `body`.
    pub fields: Value,
    /// The response's JSON, or null.
    pub reply: Value,
}

pub struct Plan<'a> {
    pub manifest: &'a mut DraftManifest,
    pub found: Findings,
}

#[derive(Default)]
pub struct Findings {
    pub chosen: Vec<ChosenAttack>,
    pub notes: Vec<String>,
    /// The sentence and the check of each rule to add.
    pub rules: Vec<(String, String)>,
    /// The checks that a run's task must meet, each with the index of that run.
    pub goals: BTreeSet<(usize, String)>,
    /// The endpoints that log in. Calling one again is sound, and no task's goal.
    pub logins: BTreeSet<usize>,
    /// The endpoints at which a job is polled.
    pub polls: BTreeSet<usize>,
}

impl<'a> SeenCall<'a> {
    pub fn new(endpoint: usize, real: &'a CapturedCall) -> Self {
        let reply = serde_json::from_slice(&real.response.body).unwrap_or_default();
        Self { endpoint, real, fields: request_fields(&real.request, &[]), reply }
    }

    pub fn succeeded(&self) -> bool {
        self.real.response.head.is_carried_out(&self.real.response.body)
    }

    /// Lists the ids in the reply that the request did not have.
    pub fn new_ids(&self) -> Vec<String> {
        let ids = leaves(&self.reply)
            .into_iter()
            .filter(|leaf| leaf.key.to_lowercase().ends_with("id") && !leaf.value.is_boolean());
        ids.map(|leaf| to_text(leaf.value)).filter(|id| !self.names(id)).collect()
    }

    /// Whether a value is a whole part of the request's path, or one of its fields.
    pub fn names(&self, value: &str) -> bool {
        self.real.request.path_and_query().0.split(['/', '.', ':']).contains(&value)
            || leaves(&self.fields).iter().any(|leaf| to_text(leaf.value) == value)
    }
}

impl Plan<'_> {
    pub fn endpoint(&self, call: &SeenCall) -> &DraftEndpoint {
        &self.manifest.endpoints[call.endpoint]
    }

    /// Whether this recording added the call's endpoint, with this effect. An older one's faults are the user's.
    pub fn is_new(&self, call: &SeenCall, effect: Effect) -> bool {
        self.endpoint(call).is_new && self.endpoint(call).effect == effect
    }

    fn fault_names(&self) -> Vec<String> {
        let faults = self.manifest.get(&["faults"]);
        let name = |fault: &Value| fault["name"].as_str().or(fault["use"].as_str()).map(String::from);
        items(&faults).filter_map(name).collect()
    }

    /// Adds a fault of a built-in pack as it is, unless the manifest has it.
    pub fn use_fault(&mut self, name: &str, why: &str) {
        if !self.fault_names().iter().any(|known| known == name) {
            self.add_fault(name, why.into(), vec![("use", json!(name))]);
        }
    }

    /// Adds a fault under a name that is free. `why` is written above it as a comment.
    pub fn add_fault(&mut self, name: &str, why: String, mut fields: Vec<(&str, Value)>) {
        let taken = self.fault_names();
        let name = unique_name(name, "", |name| taken.iter().any(|known| known == name));
        if !fields.contains(&("use", json!(name))) {
            fields.insert(0, ("name", json!(name)));
        }
        self.manifest.push_table_with_comment("faults", &fields, &format!("Chosen because {why}."));
        self.found.chosen.push(ChosenAttack { name, why });
    }
}

/// Writes CEL for the field at a JSON Pointer below `owner`.
pub fn field_of(owner: &str, pointer: &str) -> String {
    let step = |segment: &str| match pointer_key(segment) {
        key if key.starts_with(|first: char| first.is_ascii_alphabetic())
            && key.chars().all(|one| one.is_ascii_alphanumeric() || one == '_')
            && key != "in" =>
        {
            format!(".{key}")
        }
        key => format!("[{}]", json!(key)),
    };
    pointer.split('/').skip(1).map(step).fold(owner.to_owned(), |whole, step| whole + &step)
}

/// Writes CEL for a list of calls, such as `sent.refund`.
pub fn calls_of(list: &str, name: &str) -> String {
    field_of(list, &format!("/{name}"))
}

/// Writes CEL that says that the call in `variable` got a whole, successful response, which is JSON if `is_json`.
pub fn was_answered(variable: &str, is_json: bool) -> String {
    let json = if is_json { format!(" && {variable}.response.json != null") } else { String::new() };
    format!("{variable}.response != null && {variable}.response.status < 300{json}")
}

/// Writes a check that a write takes effect only after a call `r` to `read` that meets `condition`.
/// A write that tells someone of the failure is allowed.
pub fn only_after(write: &str, read: &str, condition: &str) -> String {
    format!(
        "{}.all(w, {}.exists(r, r.at_ms <= w.at_ms && {condition}) || w.body.matches('(?i)fail|error|could.?n.?t|unable|unavailable|sorry|timed.out'))",
        calls_of("effects", write),
        calls_of("sent", read)
    )
}
