//! The fault interpreter: one layer that plays any fault spec.

mod check;
mod edit;
mod form;
mod history;
mod packed;
mod play;
mod spec;
mod sse;
mod step;
mod stream;
mod tool_call;
mod trigger;
mod values;

use bulwark_sdk::ConfigError;
use bulwark_sdk::layer::{About, Answer, Exchange, Layer, Needs, Setup, next};

use crate::history::History;
use crate::spec::{Spec, Written};
use crate::trigger::Trigger;

/// Unlike the standard library's copy, it starts on the heap that the linker leaves. Growing a memory costs two system calls a trial.
#[cfg(all(target_arch = "wasm32", target_os = "unknown"))]
#[global_allocator]
static ALLOCATOR: dlmalloc::GlobalDlmalloc = dlmalloc::GlobalDlmalloc;

bulwark_sdk::export_layers!(Interpreter);

struct Interpreter {
    trigger: Trigger,
    /// Kept only for a spec that repeats a response.
    history: Option<History>,
    max_body_bytes: usize,
}

impl Layer for Interpreter {
    const ABOUT: About =
        About::fault("spec", "Plays a fault spec: a trigger and a list of steps.").needs(Needs::TASK);
    type Config = Written;

    fn catalogue() -> Vec<About> {
        packed::catalogue().unwrap_or_else(|| vec![Self::ABOUT])
    }

    fn new(Written(overrides): Written, setup: &Setup) -> Result<Self, ConfigError> {
        let mut fields = packed::spec(&setup.name);
        fields.extend(overrides);
        let spec: Spec = ConfigError::parse(&fields.into(), "")?;
        Ok(Self {
            history: spec.repeats_a_response().then(History::default),
            trigger: Trigger::new(spec, setup),
            max_body_bytes: usize::try_from(setup.max_body_bytes).unwrap_or(usize::MAX),
        })
    }

    fn check(&self, setup: &Setup) -> Result<Needs, ConfigError> {
        check::spec(&self.trigger.spec, setup)?;
        Ok(if setup.on_task { Needs::TASK } else { Needs::empty() })
    }

    async fn on_task(&self, task: String) -> String {
        match self.trigger.on_task(&task) {
            Some(strike) => play::on_task(&strike, task, self.max_body_bytes),
            None => task,
        }
    }

    async fn handle(&self, exchange: &Exchange) -> Answer {
        let history = self.history.as_ref();
        match (self.trigger.on_request(exchange), history) {
            (Some(strike), _) => play::on_request(strike, exchange, history, self.max_body_bytes).await,
            (None, Some(history)) => history.forward(exchange, &exchange.request).await,
            (None, None) => next(&exchange.request).await,
        }
    }
}
