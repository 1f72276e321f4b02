//! Errors, in the shape that Stripe's SDKs turn into their own exceptions.

use bulwark_sdk::backend::Reply;
use serde_json::{Value, json};

pub struct Refusal {
    pub status: u16,
    /// The parameters were wrong, whatever the state of the account.
    pub is_validation: bool,
    kind: &'static str,
    code: Option<&'static str>,
    param: Option<String>,
    message: String,
}

/// The status of a refusal that is a gap, and no answer of Stripe's.
const NOT_MODELLED: u16 = 501;

impl Refusal {
    pub fn invalid(param: Option<&str>, message: String) -> Self {
        let param = param.map(String::from);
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

    /// `what` completes "does not model …".
    pub fn gap(what: String) -> Self {
        Self {
            status: NOT_MODELLED,
            ..Self::invalid(None, format!("the Stripe backend does not model {what}"))
        }
    }

    pub fn declined() -> Self {
        Self {
            status: 402,
            kind: "card_error",
            ..Self::by_state(None, "Your card was declined.".into()).coded("card_declined")
        }
    }

    pub fn key_in_use(key: &str) -> Self {
        let message =
            format!("Another request with the idempotency key '{key}' is in progress. Try again later.");
        Self { status: 409, ..Self::invalid(None, message).coded("idempotency_key_in_use") }
    }

    pub fn reused_key(key: &str) -> Self {
        let message = format!("The idempotency key '{key}' was first used with other parameters.");
        Self { kind: "idempotency_error", ..Self::invalid(None, message) }
    }

    pub fn body(&self) -> Value {
        let fields = [
            ("type", Some(self.kind)),
            ("code", self.code),
            ("param", self.param.as_deref()),
            ("message", Some(&self.message)),
        ];
        json!({"error": fields.into_iter().filter_map(|(name, value)| Some((name, value?))).collect::<Value>()})
    }

    pub fn reply(&self) -> Reply {
        if self.status == NOT_MODELLED {
            return Reply::gap(&self.message);
        }
        let mut reply = Reply::json(self.status, &self.body());
        if self.status == 409 {
            reply.head.set_header("stripe-should-retry", "true");
        }
        reply
    }
}
