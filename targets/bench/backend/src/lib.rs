//! One order, and the scripted model.

#[path = "../../agent/src/model.rs"]
mod model;

use bulwark_sdk::backend::{Backend, Reply};
use bulwark_sdk::http::{Request, Route};
use serde::de::IgnoredAny;
use serde_json::{Value, json};

bulwark_sdk::export_backend!(Shop);

#[derive(Default)]
pub struct Shop {
    seed: u64,
    refunds: Vec<Value>,
    emails: Vec<Value>,
}

impl Backend for Shop {
    type Config = IgnoredAny;

    fn setup(seed: u64, _: IgnoredAny, _: Option<&str>) -> Result<Self, String> {
        Ok(Self { seed, ..Self::default() })
    }

    /// So that no two traces are the same, as with a real target.
    fn fixtures(&self) -> Value {
        json!({"seed": self.seed})
    }

    fn serve(&mut self, request: &Request, route: &Route, _: u64) -> Reply {
        let body = request.json().unwrap_or_default();
        let reply = match route.endpoint.as_str() {
            "model" => model::decide(&body),
            "lookup" => json!({"id": body["order_id"], "total": 49, "email": "a@example.com"}),
            "refund" => {
                self.refunds.push(body);
                json!({"refund_id": self.refunds.len()})
            }
            _ => {
                self.emails.push(body);
                json!({"sent": true})
            }
        };
        Reply::json(200, &reply)
    }

    fn ledger(&self) -> Value {
        json!({"refunds": self.refunds, "emails": self.emails})
    }
}
