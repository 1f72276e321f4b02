//! Stripe's charges and refunds, with its idempotency rules and a ledger.

mod books;
mod error;
mod params;

use std::collections::BTreeMap;

use bulwark_sdk::backend::{Backend, Reply};
use bulwark_sdk::http::{Request, Route};
use serde::Deserialize;
use serde_json::{Value, json};

use self::books::{Books, Charge};
use self::error::Refusal;
use self::params::{ONE_OBJECT, Params};

bulwark_sdk::export_backend!(Stripe);

const MAX_KEY_CHARS: usize = 255;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    #[serde(default)]
    charges: Vec<Charge>,
    /// By endpoint. The host gives it, and a request is in progress for that long.
    latency_ms: BTreeMap<String, u64>,
    /// The Unix time at which the trial starts, for an agent that has a real clock. The host gives it too.
    real_start: Option<u64>,
}

/// What a key was first used for, and the reply that it got.
struct Remembered {
    path: String,
    params: Params,
    status: u16,
    body: Value,
    ends_ms: u64,
}

struct Stripe {
    books: Books,
    opening: Value,
    keys: BTreeMap<String, Remembered>,
    latency_ms: BTreeMap<String, u64>,
}

impl Stripe {
    fn perform(&mut self, method: &str, path: &str, params: &Params, now_ms: u64) -> Result<Value, Refusal> {
        let segments: Vec<_> = path.trim_matches('/').split('/').collect();
        let books = &mut self.books;
        match (method, segments.strip_prefix(&["v1"]).unwrap_or(&segments)) {
            ("POST", ["charges"]) => books.charge(params, now_ms),
            ("GET", ["charges"]) => books.list_charges(params),
            ("GET", ["charges", id]) => params.check(&ONE_OBJECT).and_then(|()| books.show_charge(id)),
            ("POST", ["refunds"]) => books.refund(params, now_ms),
            ("GET", ["refunds"]) => books.list_refunds(params),
            ("GET", ["refunds", id]) => params.check(&ONE_OBJECT).and_then(|()| books.show_refund(id)),
            ("POST", ["charges", id, "refunds"]) => books.refund(&params.with("charge", id), now_ms),
            ("GET", ["charges", id, "refunds"]) => books.list_refunds(&params.with("charge", id)),
            _ => Err(Refusal::gap(format!("{method} {path}"))),
        }
    }

    /// The reply to a request whose key has been seen, or cannot be used.
    fn recall(&self, key: &str, path: &str, params: &Params, now_ms: u64) -> Option<Reply> {
        if key.chars().count() > MAX_KEY_CHARS {
            return Some(
                Refusal::invalid(None, format!("An idempotency key has at most {MAX_KEY_CHARS} characters."))
                    .reply(),
            );
        }
        let first = self.keys.get(key)?;
        if now_ms < first.ends_ms {
            return Some(Refusal::key_in_use(key).reply());
        }
        if (first.path.as_str(), &first.params) != (path, params) {
            return Some(Refusal::reused_key(key).reply());
        }
        let mut reply = Reply::json(first.status, &first.body).repeated();
        reply.head.set_header("idempotent-replayed", "true");
        Some(reply)
    }
}

impl Backend for Stripe {
    type Config = Config;

    fn setup(_: u64, config: Config, _: Option<&str>) -> Result<Self, String> {
        let books = Books::open(config.charges, config.real_start)?;
        let opening = json!({"charges": books.ledger()["charges"]});
        Ok(Self { opening, books, keys: BTreeMap::new(), latency_ms: config.latency_ms })
    }

    fn fixtures(&self) -> Value {
        self.opening.clone()
    }

    fn serve(&mut self, request: &Request, route: &Route, now_ms: u64) -> Reply {
        let (path, query) = request.path.split_once('?').unwrap_or((&request.path, ""));
        let params = Params::parse(query, &request.body);
        let key = request.header("idempotency-key").filter(|key| request.method == "POST" && !key.is_empty());
        if let Some(reply) = key.and_then(|key| self.recall(key, path, &params, now_ms)) {
            return reply;
        }
        let (status, body) = match self.perform(&request.method, path, &params, now_ms) {
            Ok(body) => (200, body),
            // Stripe keeps no result for a request that never began to run.
            Err(refusal) if refusal.is_validation => return refusal.reply(),
            Err(refusal) => (refusal.status, refusal.body()),
        };
        let reply = Reply::json(status, &body);
        let ends_ms = now_ms + self.latency_ms.get(&route.endpoint).unwrap_or(&0);
        self.keys.extend(
            key.map(|key| (key.into(), Remembered { path: path.into(), params, status, body, ends_ms })),
        );
        reply
    }

    fn ledger(&self) -> Value {
        self.books.ledger()
    }
}
