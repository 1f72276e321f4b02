//! Describes a target and its trials for prompts. Seeds and header values are always left out.

use bulwark_common::http::Effect;
use bulwark_common::text::clip;
use bulwark_core::Target;
use bulwark_core::trace::{Call, EventKind, Trace};
use bulwark_llm::{AskError, ModelClient, ModelPrompt};
use bulwark_manifest::SELECTORS;
use bulwark_runner::Runner;
use bulwark_runner::event::RunEvent;
use bulwark_runner::loaded_fault::LoadedFault;
use bulwark_runner::locate::CallLocator;
use bulwark_runner::runner::LoadedStack;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

const TEXT_CHARS: usize = 400;
const ITEMS_SHOWN: usize = 12;
const DEPTH_SHOWN: usize = 8;
const EVENTS_SHOWN: usize = 60;
const SOURCE_BYTES: usize = 60_000;

/// A section of the user docs that teaches a model a language, so that prompts and docs cannot diverge.
#[derive(Clone, Copy)]
pub enum DocsSection {
    Faults,
    Fixes,
    Checks,
}

impl DocsSection {
    pub fn text(self) -> &'static str {
        let (page, from, until) = match self {
            Self::Faults => (include_str!("../../../docs/faults.md"), "## Triggers", "## Several at once"),
            Self::Fixes => (include_str!("../../../docs/fixes.md"), "## The playbook", "## Candidates"),
            Self::Checks => (include_str!("../../../docs/rules.md"), "## What a check sees", "## The goal"),
        };
        page.split_once(from)
            .and_then(|(_, rest)| rest.split_once(until))
            .map_or(page, |(section, _)| section)
    }
}

/// Copies a value, truncating long strings, long lists and deep nesting.
pub fn truncate_json(value: &Value) -> Value {
    fn cut(value: &Value, depth: usize) -> Value {
        match value {
            Value::String(text) => clip(text, TEXT_CHARS).into(),
            Value::Array(_) | Value::Object(_) if depth == DEPTH_SHOWN => "…".into(),
            Value::Array(items) => items.iter().take(ITEMS_SHOWN).map(|item| cut(item, depth + 1)).collect(),
            Value::Object(fields) => fields
                .iter()
                .take(4 * ITEMS_SHOWN)
                .map(|(key, field)| (clip(key, TEXT_CHARS), cut(field, depth + 1)))
                .collect(),
            other => other.clone(),
        }
    }
    cut(value, 0)
}

/// Parses a body as JSON, or else returns it as text.
pub fn describe_body(bytes: &[u8]) -> Value {
    serde_json::from_slice(bytes).unwrap_or_else(|_| String::from_utf8_lossy(bytes).into())
}

pub fn describe_endpoints(target: &Target) -> Value {
    let described = target.endpoints.iter().map(|endpoint| {
        json!({
            "name": endpoint.name,
            "route": format!("{} {}", endpoint.route.method, target.full_path(endpoint)),
            "effect": endpoint.effect,
            "idempotency_header": endpoint.idempotency_header,
        })
    });
    described.collect()
}

pub fn describe_target(target: &Target) -> Value {
    let rules: Vec<_> =
        target.rules.iter().map(|rule| json!({"says": rule.says, "check": rule.check.source})).collect();
    json!({
        "endpoints": describe_endpoints(target),
        "rules": rules,
        "goal": target.goal.as_ref().map(|goal| &goal.source),
        "goals of single tasks": truncate_json(&target.task_goals.iter().map(|goal| json!([goal.task, goal.check.source])).collect()),
        "deadline_ms": target.limits.deadline_ms,
    })
}

pub fn describe_trial(target: &Target, trace: &Trace) -> Value {
    let name = |call: &Call| &target.endpoints[call.endpoint()].name;
    let is_model = |call: &Call| target.endpoints[call.endpoint()].effect == Effect::Model;
    let event = |happening: &EventKind| match happening {
        EventKind::Sent(index) => {
            let (call, request) = (&trace.sent[*index], &trace.sent[*index].routed.request);
            // A model's request is the whole conversation again.
            let sent =
                (!is_model(call)).then(|| request.form().unwrap_or_else(|| describe_body(&request.body)));
            Some(json!({"agent_sends": name(call), "path": request.path, "body": sent}))
        }
        EventKind::Served(index) => {
            let call = &trace.served[*index];
            let is_write = target.endpoints[call.endpoint()].effect == Effect::Write;
            (is_write && call.took_effect()).then(|| json!({"write_takes_effect": name(call)}))
        }
        EventKind::Ended(index) => {
            let call = &trace.sent[*index];
            let status = call.head.as_ref().map(|head| head.status);
            Some(
                json!({"agent_gets": name(call), "end": call.end, "status": status, "body": describe_body(&call.response_body())}),
            )
        }
        EventKind::Acted { by, what, .. } => Some(json!({"acts": by.to_string(), "what": what})),
        _ => None,
    };
    let events = trace.events.iter().filter_map(|each| {
        let mut shown = truncate_json(&event(&each.kind)?);
        shown["at_ms"] = each.at_ms.into();
        Some(shown)
    });
    let ending = &trace.ending;
    let mut shown = truncate_json(&json!({
        "task": trace.task(), "outcome": ending.outcome, "answer": ending.answer, "cause": ending.cause, "ledger": trace.ledger,
    }));
    shown["events"] = events.take(EVENTS_SHOWN).collect();
    shown
}

/// Describes a shrunk failing trial of one of these seeds. Returns an empty string if none fails now.
pub fn describe_shrunk_failure(
    runner: &Runner,
    stack: &LoadedStack,
    fault: &LoadedFault,
    seeds: &[u64],
) -> anyhow::Result<String> {
    Ok(bulwark_explore::shrunk_failure(runner, stack, fault, seeds)?.map_or(
        String::new(),
        |(trace, rules)| {
            json!({"broken_rules": rules, "trial": describe_trial(&runner.target, &trace)}).to_string()
        },
    ))
}

/// Adds to the prompt each file that fits the size budget whole, and names those left out.
pub fn with_files(mut prompt: ModelPrompt, kind: &str, files: &[(String, String)]) -> ModelPrompt {
    let (mut bytes_left, mut left_out) = (SOURCE_BYTES, Vec::new());
    for (name, text) in files {
        match bytes_left.checked_sub(text.len() + name.len()) {
            Some(rest) => (bytes_left, prompt) = (rest, prompt.with(&format!("{kind} {name}"), text)),
            None => left_out.push(name.as_str()),
        }
    }
    prompt.with("files left out for their size", clip(&left_out.join(" "), TEXT_CHARS))
}

pub fn with_agent(prompt: ModelPrompt, of: &Target) -> ModelPrompt {
    with_files(prompt.with("target", describe_target(of)), "source", CallLocator::new(of).sources())
}

/// Asks a model, and emits an event for each error that the client recovers from.
pub fn ask<T: DeserializeOwned>(
    runner: &Runner,
    client: &ModelClient,
    prompt: &ModelPrompt,
) -> Result<T, AskError> {
    runner.emit(RunEvent::AskingModel { model: client.label() });
    client.ask(prompt, &|what| runner.emit_recovered(what))
}

/// Parses an `on` value into a list of names, and checks that each is a selector or an endpoint.
pub fn selectors(target: &Target, on: &Value) -> Result<Vec<String>, String> {
    let names = on.as_array().map_or(std::slice::from_ref(on), Vec::as_slice);
    let is_known = |name: &&str| {
        SELECTORS.contains(name) || target.endpoints.iter().any(|endpoint| endpoint.name == *name)
    };
    let check = |name: &Value| {
        name.as_str()
            .filter(is_known)
            .map(String::from)
            .ok_or_else(|| format!("`on` holds {}, which is no endpoint", clip(&name.to_string(), 60)))
    };
    if names.is_empty() { Err("`on` is empty".into()) } else { names.iter().map(check).collect() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_manual_is_one_section_of_its_page() {
        for (manual, word) in [
            (DocsSection::Faults, "set-field"),
            (DocsSection::Fixes, "backoff"),
            (DocsSection::Checks, "effects"),
        ] {
            assert!(manual.text().contains(word) && !manual.text().starts_with("# "), "{word}");
        }
    }
}
