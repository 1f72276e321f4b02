//! Errors, in the shape that Stripe's SDKs turn into their own exceptions.

use bulwark_sdk::backend::Reply;
use serde_json::{Value, json};

pub struct Refusal {
    pub status: u16,
    /// The parameters were wrong, whatever the state of the account.
    pub is_validation: bool,
    kind: &'static str,
    code: Option<&'static str>,
    param: Option<&'static str>,
    message: String,
}

impl Refusal {
    pub fn invalid(param: Option<&'static str>, message: String) -> Self {
        Self { status: 400, is_validation: true, kind: "invalid_request_error", code: None, param, message }
    }

    pub fn coded(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn by_state(param: Option<&'static str>, message: String) -> Self {
        Self { is_validation: false, ..Self::invalid(param, message) }
    }

    pub fn missing_param(param: &'static str) -> Self {
        Self::invalid(Some(param), format!("Missing required param: {param}.")).coded("parameter_missing")
    }

    pub fn no_such(what: &str, id: &str, param: &'static str) -> Self {
        Self {
            status: 404,
            ..Self::by_state(Some(param), format!("No such {what}: '{id}'")).coded("resource_missing")
        }
    }

    pub fn unknown_url(method: &str, path: &str) -> Self {
        Self { status: 404, ..Self::invalid(None, format!("Unrecognized request URL ({method}: {path}).")) }
    }

    pub fn reused_key(key: &str) -> Self {
        let message = format!("The idempotency key '{key}' was first used with other parameters.");
        Self { kind: "idempotency_error", ..Self::invalid(None, message) }
    }

    pub fn body(&self) -> Value {
        let fields = [
            ("type", Some(self.kind)),
            ("code", self.code),
            ("param", self.param),
            ("message", Some(&self.message)),
        ];
        json!({"error": fields.into_iter().filter_map(|(name, value)| Some((name, value?))).collect::<Value>()})
    }

    pub fn reply(&self) -> Reply {
        Reply::json(self.status, &self.body())
    }
}
