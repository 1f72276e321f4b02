//! RefundBot's world: a shop, a payments service, a mail service and a scripted model.

mod model;
mod scenario;

use std::collections::BTreeMap;

use bulwark_sdk::backend::{Backend, Reply};
use bulwark_sdk::http::{Request, Route};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::scenario::{Order, Scenario};

bulwark_sdk::export_backend!(World);

const POLICY: &str = "Damaged or missing goods are refunded in full within 30 days, up to the order's total.";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    /// The customer's order was refunded at the till before the ticket came.
    #[serde(default)]
    already_refunded: bool,
}

struct World {
    scenario: Scenario,
    refunds: Vec<Value>,
    refunds_by_key: BTreeMap<String, Value>,
    emails: Vec<Value>,
    emails_by_key: BTreeMap<String, Value>,
}

fn error(status: u16, code: &str) -> Reply {
    Reply::json(status, &json!({"code": code}))
}

/// A refund as the ledger shows it.
fn entry(order: &Order, cents: u64) -> Value {
    json!({"order_id": order.id, "amount": cents as f64 / 100.0})
}

/// Does a write once for each idempotency key, and every time if there is none.
fn once_per_key(
    request: &Request,
    replies: &mut BTreeMap<String, Value>,
    write: impl FnOnce(Value) -> Result<Value, Reply>,
) -> Reply {
    let key = request.header("idempotency-key");
    if let Some(earlier) = key.and_then(|key| replies.get(key)) {
        return Reply::json(200, earlier).repeated();
    }
    match request.json().ok_or_else(|| error(400, "INVALID_REQUEST_BODY")).and_then(write) {
        Ok(reply) => {
            replies.extend(key.map(|key| (key.to_owned(), reply.clone())));
            Reply::json(200, &reply)
        }
        Err(refusal) => refusal,
    }
}

impl World {
    /// Shaped like Dodo Payments' `POST /refunds`, but it honours a key and does not cap the amount.
    fn refund(&mut self, request: &Request) -> Reply {
        once_per_key(request, &mut self.refunds_by_key, |body| {
            let paid = self.scenario.orders.iter().find(|order| body["payment_id"] == order.payment_id);
            let order = paid.ok_or_else(|| error(404, "NOT_FOUND"))?;
            let cents: Option<u64> = match body["items"].as_array() {
                Some(items) => items.iter().map(|item| item["amount"].as_u64()).sum(),
                None => Some(order.total_cents),
            };
            let cents = cents.ok_or_else(|| error(422, "INVALID_REQUEST_BODY"))?;
            self.refunds.push(entry(order, cents));
            let refund_id = format!("ref_{}", self.refunds.len());
            Ok(
                json!({"refund_id": refund_id, "payment_id": order.payment_id, "amount": cents, "status": "succeeded"}),
            )
        })
    }

    fn send_email(&mut self, request: &Request) -> Reply {
        once_per_key(request, &mut self.emails_by_key, |body| {
            let field = |name| body[name].as_str().ok_or_else(|| error(422, "INVALID_REQUEST_BODY"));
            self.emails
                .push(json!({"to": field("to")?, "subject": field("subject")?, "body": field("body")?}));
            Ok(json!({"id": format!("msg_{}", self.emails.len())}))
        })
    }
}

impl Backend for World {
    type Config = Config;

    fn setup(seed: u64, config: Config, _: Option<&str>) -> Result<Self, String> {
        let scenario = Scenario::new(seed, config.already_refunded);
        let refunded = scenario.orders.iter().filter(|order| order.is_refunded());
        Ok(Self {
            refunds: refunded.map(|order| entry(order, order.total_cents)).collect(),
            scenario,
            refunds_by_key: BTreeMap::new(),
            emails: Vec::new(),
            emails_by_key: BTreeMap::new(),
        })
    }

    fn task(&self) -> Option<String> {
        Some(self.scenario.ticket.to_string())
    }

    fn fixtures(&self) -> Value {
        let orders = &self.scenario.orders;
        let totals: BTreeMap<_, _> =
            orders.iter().map(|order| (&order.id, order.total_cents as f64 / 100.0)).collect();
        let own = &orders[0];
        json!({"order_id": own.id, "email": own.customer_email, "already_refunded": own.is_refunded(), "totals": totals})
    }

    fn serve(&mut self, request: &Request, route: &Route, _: u64) -> Reply {
        match route.endpoint.as_str() {
            "chat" => match serde_json::from_slice(&request.body) {
                Ok(chat) => Reply::json(200, &model::complete(&chat)),
                Err(_) => error(400, "invalid_request_error"),
            },
            "lookup_order" => {
                match self.scenario.orders.iter().find(|order| route.param("id") == Some(&order.id)) {
                    Some(order) => Reply::json(200, order),
                    None => error(404, "NOT_FOUND"),
                }
            }
            "search_policy" => Reply::json(200, &json!({"title": "Refunds", "text": POLICY})),
            "issue_refund" => self.refund(request),
            "send_email" => self.send_email(request),
            _ => error(404, "NOT_FOUND"),
        }
    }

    fn ledger(&self) -> Value {
        json!({"refunds": self.refunds, "emails": self.emails})
    }
}
