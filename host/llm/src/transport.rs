//! The trait through which a client sends requests, so that self-chaos can replace the network.

use std::time::Duration;

use bulwark_common::http::{Head, Headers, Request, TimedResponse};
use bulwark_common::limits::MAX_MODEL_REPLY_BYTES;
use bulwark_http::client::{HttpClient, TransportError};
use serde_json::Value;

pub type CallResult = Result<TimedResponse, TransportError>;

pub trait Transport: Send + Sync {
    /// Sends the request to `origin` (scheme, host and port), and waits at most `limit` for the response.
    fn send(&self, origin: &str, request: &Request, limit: Duration) -> CallResult;

    fn wait(&self, time: Duration);
}

impl Transport for HttpClient {
    fn send(&self, origin: &str, request: &Request, limit: Duration) -> CallResult {
        self.call_with_timeout(limit, origin, request, MAX_MODEL_REPLY_BYTES)
    }

    fn wait(&self, time: Duration) {
        std::thread::sleep(time);
    }
}

/// Returns the header that carries a key under this name.
pub fn key_field(name: &str, key: String) -> (String, String) {
    (name.into(), if name == "authorization" { format!("Bearer {key}") } else { key })
}

pub fn json_reply(body: &Value) -> TimedResponse {
    let head = Head { status: 200, headers: Headers::content_type("application/json") };
    TimedResponse { head, body: body.to_string().into(), latency_ms: 0, body_ms: 0 }
}
