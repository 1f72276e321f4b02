//! How the watchdog acts on an agent: through shield's control API, or a webhook.
//!
//! Each order has a stable name, so one that is sent again after a crash takes effect only once.

use std::fmt;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use bulwark_common::{InputError, SCHEMA};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::case::{CaseSummary, GuardConfig, WatchCase};

/// A service that takes and returns JSON. An error's text completes the sentence "shield …".
pub trait JsonService: Send + Sync {
    /// Sends one request. `key`, if given, is sent as the `Idempotency-Key` header.
    fn call(
        &self,
        method: &str,
        path: &str,
        key: Option<&str>,
        body: Option<&Value>,
    ) -> Result<Value, String>;
}

#[derive(Clone, Copy)]
pub(crate) enum ControlOrder<'a> {
    Pause,
    Resume,
    Quarantine,
    Unquarantine,
    Guard(&'a GuardConfig),
    Unguard(&'a GuardConfig),
}

#[derive(Clone)]
pub struct ShieldClient {
    pub agent: String,
    pub service: Arc<dyn JsonService>,
}

#[derive(Deserialize)]
pub(crate) struct ShieldState {
    pub boot: String,
    pub endpoints: Vec<String>,
    pub has_tasks: bool,
    pub tap: bool,
}

impl ControlOrder<'_> {
    fn action(self) -> &'static str {
        match self {
            Self::Pause => "pause",
            Self::Resume => "resume",
            Self::Quarantine => "quarantine",
            Self::Unquarantine => "unquarantine",
            Self::Guard(_) => "guard",
            Self::Unguard(_) => "unguard",
        }
    }

    fn guard(&self) -> Option<&GuardConfig> {
        if let Self::Guard(guard) | Self::Unguard(guard) = self { Some(guard) } else { None }
    }

    /// Returns a name for the order that is unique within its case.
    pub fn name(self) -> String {
        self.guard().map_or(self.action().into(), |guard| guard.name().replacen("guard", self.action(), 1))
    }

    pub fn post_to_webhook(self, webhook: &dyn JsonService, case: &WatchCase) -> Result<()> {
        let CaseSummary { id, agent, trace, run, summary, .. } = &case.heading;
        let key = format!("{}-{}", case.heading.key, self.name());
        let body = json!({
            "schema": SCHEMA, "id": key, "action": self.action(), "case": id, "agent": agent, "trace": trace, "run": run,
            "summary": bulwark_redact::without_secrets(summary), "guard": self.guard(),
        });
        webhook
            .call("POST", "", Some(&key), Some(&body))
            .map(drop)
            .map_err(|says| anyhow!("the webhook {says}"))
    }
}

impl fmt::Display for ShieldClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the shield of `{}`", self.agent)
    }
}

/// Returns the case's run id if it is a plain id. It is checked because it goes from a span into a URL.
pub(crate) fn shield_run_id(heading: &CaseSummary) -> Option<&str> {
    heading.run.as_deref().filter(|run| bulwark_common::text::is_valid_run_id(run))
}

impl ShieldClient {
    fn call(&self, method: &str, path: &str, body: Option<&Value>) -> Result<Value> {
        self.service
            .call(method, &format!("/control{path}"), None, body)
            .map_err(|says| InputError::new(format!("{self} {says}")).into())
    }

    pub(crate) fn state(&self) -> Result<ShieldState> {
        serde_json::from_value(self.call("GET", "", None)?)
            .map_err(|_| InputError::new(format!("{self} does not answer as shield does")).into())
    }

    pub(crate) fn traffic(&self, from: u64) -> Result<Value> {
        self.call("GET", &format!("/traffic?from={from}"), None)
    }

    pub(crate) fn send_order(&self, order: ControlOrder, case: &CaseSummary) -> Result<()> {
        let path = match (order, shield_run_id(case)) {
            (ControlOrder::Pause | ControlOrder::Resume, _) => format!("/pauses/{}", case.key),
            (ControlOrder::Guard(guard) | ControlOrder::Unguard(guard), _) => {
                format!("/guards/{}", guard.name())
            }
            (_, Some(run)) => format!("/quarantine/{run}"),
            (_, None) => return Ok(()),
        };
        let method =
            if matches!(order, ControlOrder::Pause | ControlOrder::Quarantine | ControlOrder::Guard(_)) {
                "PUT"
            } else {
                "DELETE"
            };
        self.call(method, &path, order.guard().filter(|_| method == "PUT").map(|guard| json!(guard)).as_ref())
            .map(drop)
    }
}
