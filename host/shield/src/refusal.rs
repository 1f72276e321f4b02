//! The error responses that shield itself sends, with their codes.

use bulwark_common::http::{Chunks, Disconnected};
use bulwark_common::limits::MAX_NOTE_CHARS;
use bulwark_common::text::clip;
use bulwark_http::handler::ResponseFuture;
use bulwark_redact::without_secrets;
use bulwark_sim::HaltReason;
use futures::FutureExt;
use http::{HeaderValue, Request, Response};
use serde_json::json;

use crate::Shield;

pub type ShieldReply = Result<Result<Response<Chunks>, Disconnected>, ShieldRefusal>;

#[derive(Clone, Copy)]
pub struct RefusalCode(u16, &'static str);

impl RefusalCode {
    pub const NO_RUN: Self = Self(400, "no_run");
    pub const BAD_REQUEST: Self = Self(400, "bad_request");
    pub const TASK_NEEDED: Self = Self(400, "task_needed");
    pub const OUTCOME_NEEDED: Self = Self(400, "outcome_needed");
    pub const UNAUTHORIZED: Self = Self(401, "unauthorized");
    pub const UNDECLARED: Self = Self(403, "undeclared");
    pub const UNMATCHED: Self = Self(403, "unmatched");
    pub const FOREIGN_ORIGIN: Self = Self(403, "foreign_origin");
    pub const QUARANTINED: Self = Self(403, "quarantined");
    pub const NOT_FOUND: Self = Self(404, "not_found");
    pub const RUN_EXISTS: Self = Self(409, "run_exists");
    pub const RUN_STOPPED: Self = Self(409, "run_stopped");
    pub const RUN_UNGUARDED: Self = Self(409, "run_unguarded");
    pub const TOO_MANY_HOLDS: Self = Self(409, "too_many_holds");
    pub const UNKNOWN_RUN: Self = Self(410, "unknown_run");
    pub const TOO_LARGE: Self = Self(413, "too_large");
    pub const PAUSED: Self = Self(423, "paused");
    pub const NOT_STORED: Self = Self(500, "not_stored");
    pub const FIX_FAILED: Self = Self(502, "fix_failed");
    pub const DRAINING: Self = Self(503, "draining");
    pub const TOO_MANY_RUNS: Self = Self(503, "too_many_runs");

    /// Makes a refusal. The message is logged, so it must hold nothing from a header, a query or a body.
    pub fn because(self, message: impl Into<String>) -> ShieldRefusal {
        ShieldRefusal { code: self, message: message.into() }
    }
}

pub struct ShieldRefusal {
    code: RefusalCode,
    message: String,
}

impl std::fmt::Display for ShieldRefusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

impl From<HaltReason> for ShieldRefusal {
    fn from(halt: HaltReason) -> Self {
        match halt {
            HaltReason::Stopped(reason) => RefusalCode::RUN_STOPPED.because(reason),
            HaltReason::Failed(cause) => RefusalCode::FIX_FAILED.because(cause),
        }
    }
}

pub fn json_response(status: u16, body: &impl ToString) -> Response<Chunks> {
    let mut response = bulwark_http::handler::whole(status, body.to_string());
    response.headers_mut().insert(http::header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

impl Shield {
    /// Logs the refusal of `what`, and gives its response.
    fn refuse(
        &self,
        what: &str,
        ShieldRefusal { code: RefusalCode(status, code), message }: ShieldRefusal,
    ) -> Response<Chunks> {
        self.log(&format!("refused {} ({code}): {message}", clip(&without_secrets(what), MAX_NOTE_CHARS)));
        let mut response = json_response(status, &json!({"error": {"code": code, "message": message}}));
        response.headers_mut().insert("bulwark-refusal", HeaderValue::from_static(code));
        // The official SDKs of several services would retry a 409 or a 502 without these.
        if status != 503 {
            for name in ["x-should-retry", "stripe-should-retry"] {
                response.headers_mut().insert(name, HeaderValue::from_static("false"));
            }
        }
        response
    }

    pub(super) fn refuse_tunnel(&self, origin: &http::Uri) -> Option<ResponseFuture> {
        let refusal = self.service_at("", origin).err()?;
        let host = origin.host().unwrap_or_default();
        Some(futures::future::ok(self.refuse(&format!("a tunnel to {host}"), refusal)).boxed())
    }

    /// Calls `handle`, and turns a refusal into its error response.
    pub(super) async fn respond<B, F: Future<Output = ShieldReply>>(
        &self,
        request: Request<B>,
        handle: impl FnOnce(Request<B>) -> F,
    ) -> Result<Response<Chunks>, Disconnected> {
        let (method, uri) = (request.method().clone(), request.uri().clone());
        handle(request).await.unwrap_or_else(|refusal| {
            Ok(self.refuse(&format!("{method} {}{}", uri.host().unwrap_or_default(), uri.path()), refusal))
        })
    }
}
