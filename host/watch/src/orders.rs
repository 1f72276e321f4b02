//! How the watchdog acts on an agent: through shield's control API, or a webhook.
//!
//! Each order has a stable name, so one that is sent again after a crash takes effect only once.

use std::fmt;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use bulwark_common::text::is_valid_run_id;
use bulwark_common::{InputError, SCHEMA};
use bulwark_redact::without_secrets;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::case::{CaseSummary, ControlOrder};

/// A service that takes and returns JSON. An error's text completes the sentence "shield …".
pub trait JsonService: Send + Sync {
    /// Sends one request. `key`, if given, is sent as the `Idempotency-Key` header.
    fn call(&self, method: &str, path: &str, key: Option<&str>, body: Option<&Value>) -> Result<Value>;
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

/// What shield's tap has recorded from some position on.
#[derive(Deserialize)]
pub(crate) struct TapPage {
    pub boot: String,
    pub next: u64,
    pub lost: u64,
    pub events: Vec<Value>,
}

pub(crate) fn post_to_webhook(
    webhook: &dyn JsonService,
    order: ControlOrder,
    case: &CaseSummary,
) -> Result<()> {
    let key = format!("{}-{}", case.key, order.name());
    let body = json!({
        "schema": SCHEMA, "id": key, "action": order.to_string(), "case": case.id, "agent": case.agent,
        "trace": case.trace, "run": case.run, "summary": without_secrets(&case.summary), "guard": order.guard(),
    });
    webhook
        .call("POST", "", Some(&key), Some(&body))
        .map(drop)
        .map_err(|error| anyhow!("the webhook {error}"))
}

impl fmt::Display for ShieldClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the shield of `{}`", self.agent)
    }
}

/// Returns the case's run id if it is a plain id. It is checked because it goes from a span into a URL.
pub(crate) fn shield_run_id(heading: &CaseSummary) -> Option<&str> {
    heading.run.as_deref().filter(|run| is_valid_run_id(run))
}

impl ShieldClient {
    fn call(&self, method: &str, path: &str, body: Option<&Value>) -> Result<Value> {
        let answer = self.service.call(method, &format!("/control{path}"), None, body);
        Ok(answer.map_err(|error| InputError::new(format!("{self} {error}")))?)
    }

    pub(crate) fn state(&self) -> Result<ShieldState> {
        serde_json::from_value(self.call("GET", "", None)?).map_err(|_| {
            InputError::new(format!("{self} does not answer as shield does"))
                .hint("give `--shield` the address that shield has in `--listen`")
                .into()
        })
    }

    pub(crate) fn traffic(&self, from: u64) -> Result<TapPage> {
        let page = self.call("GET", &format!("/traffic?from={from}"), None)?;
        serde_json::from_value(page).map_err(|_| anyhow!("{self} gave no traffic"))
    }

    pub(crate) fn send_order(&self, order: ControlOrder, case: &CaseSummary) -> Result<()> {
        use ControlOrder::*;
        let path = match (order, shield_run_id(case)) {
            (Pause | Resume, _) => format!("/pauses/{}", case.key),
            (Guard(guard) | Unguard(guard), _) => format!("/guards/{}", guard.name()),
            (_, Some(run)) => format!("/quarantine/{run}"),
            (_, None) => return Ok(()),
        };
        let answer = match order {
            Pause | Quarantine => self.call("PUT", &path, None),
            Guard(guard) => self.call("PUT", &path, Some(&json!(guard))),
            Resume | Unquarantine | Unguard(_) => self.call("DELETE", &path, None),
        };
        answer.map(drop)
    }
}
