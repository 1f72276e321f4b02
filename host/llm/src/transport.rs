//! The trait through which a client sends requests, so that self-chaos can replace the network.

use std::time::Duration;

use bulwark_common::http::{Head, Headers, Heard, Request};
use bulwark_common::limits::MAX_MODEL_REPLY_BYTES;
use bulwark_http::upstream::{Silence, Upstream};

pub trait Transport: Send + Sync {
    /// Sends the request to `origin` (scheme, host and port), and waits at most `limit` for the response.
    fn send(&self, origin: &str, request: &Request, limit: Duration) -> Result<Heard, Silence>;

    fn wait(&self, time: Duration);
}

impl Transport for Upstream {
    fn send(&self, origin: &str, request: &Request, limit: Duration) -> Result<Heard, Silence> {
        self.call_within(limit, origin, request, MAX_MODEL_REPLY_BYTES)
    }

    fn wait(&self, time: Duration) {
        std::thread::sleep(time);
    }
}

pub(crate) fn json_reply(body: &serde_json::Value) -> Heard {
    let head = Head { status: 200, headers: Headers::content_type("application/json") };
    Heard { head, body: body.to_string().into(), latency_ms: 0, body_ms: 0 }
}
