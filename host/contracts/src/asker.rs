//! Asks a pass's model within its budget.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use bulwark_common::InputError;
use bulwark_llm::{AskError, ModelClient, ModelPrompt};
use serde::de::DeserializeOwned;

pub struct Asker<'a> {
    client: &'a ModelClient,
    max_calls: u32,
    calls: AtomicU32,
    warn: &'a (dyn Fn(&str) + Sync),
}

impl<'a> Asker<'a> {
    pub fn new(client: &'a ModelClient, max_calls: u32, warn: &'a (dyn Fn(&str) + Sync)) -> Self {
        Self { client, max_calls, calls: AtomicU32::new(0), warn }
    }

    pub fn label(&self) -> &str {
        self.client.label()
    }

    pub fn ask<T: DeserializeOwned>(&self, prompt: &ModelPrompt) -> Result<T, AskError> {
        if self.calls.fetch_add(1, Relaxed) >= self.max_calls {
            let error = InputError::new(format!("the pass has used its `max_calls` of {}", self.max_calls));
            return Err(AskError::Unavailable(error.hint("run the audit again to go on")));
        }
        self.client.ask(prompt, self.warn)
    }
}
