//! Adds an agent to a prompt, asks a model, and checks the endpoints that its answer names.

use anyhow::{Context, Result, ensure};
use bulwark_common::json::one_or_many;
use bulwark_common::text::clip;
use bulwark_core::Target;
use bulwark_llm::{AskError, ModelClient, ModelPrompt};
use bulwark_manifest::SELECTORS;
use bulwark_runner::Runner;
use bulwark_runner::event::RunEvent;
use bulwark_runner::locate::CallLocator;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::describe::{TEXT_CHARS, describe_target};

const SOURCE_BYTES: usize = 60_000;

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

pub fn with_agent(prompt: ModelPrompt, target: &Target) -> ModelPrompt {
    with_files(prompt.with("target", describe_target(target)), "source", CallLocator::new(target).sources())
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
pub fn selectors(target: &Target, on: &Value) -> Result<Vec<String>> {
    let names = one_or_many(on);
    ensure!(!names.is_empty(), "`on` is empty");
    let is_known = |name: &&str| {
        SELECTORS.contains(name) || target.endpoints.iter().any(|endpoint| endpoint.name == *name)
    };
    let check = |name: &Value| {
        let known = name.as_str().filter(is_known).map(String::from);
        known.with_context(|| format!("`on` holds {}, which is no endpoint", clip(&name.to_string(), 60)))
    };
    names.iter().map(check).collect()
}
