//! The API's errors and their codes, and helpers that its routes share.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use bulwark_redact::hide_secrets;
use serde_json::{Value, json};

pub type Reply<T = Json<Value>> = Result<T, Refusal>;

pub struct Code(StatusCode, &'static str);

pub struct Refusal {
    code: Code,
    message: String,
}

impl Code {
    pub const BAD_REQUEST: Self = Self(StatusCode::BAD_REQUEST, "bad_request");
    pub const UNAUTHORIZED: Self = Self(StatusCode::UNAUTHORIZED, "unauthorized");
    pub const FOREIGN_HOST: Self = Self(StatusCode::FORBIDDEN, "foreign_host");
    pub const FOREIGN_ORIGIN: Self = Self(StatusCode::FORBIDDEN, "foreign_origin");
    pub const NOT_YOURS: Self = Self(StatusCode::FORBIDDEN, "not_yours");
    pub const NOT_FOUND: Self = Self(StatusCode::NOT_FOUND, "not_found");
    pub const WRONG_METHOD: Self = Self(StatusCode::METHOD_NOT_ALLOWED, "wrong_method");
    pub const NOT_NOW: Self = Self(StatusCode::CONFLICT, "not_now");
    pub const TOO_LARGE: Self = Self(StatusCode::PAYLOAD_TOO_LARGE, "too_large");
    pub const NOT_REPLAYED: Self = Self(StatusCode::UNPROCESSABLE_ENTITY, "not_replayed");
    pub const BUSY: Self = Self(StatusCode::TOO_MANY_REQUESTS, "busy");
    pub const FAILED: Self = Self(StatusCode::INTERNAL_SERVER_ERROR, "failed");

    pub fn because(self, message: impl ToString) -> Refusal {
        Refusal { code: self, message: message.to_string() }
    }
}

impl Refusal {
    /// Builds the error response, adding the fields of `body` beside `error`.
    pub fn with(self, mut body: Value) -> Response {
        body["error"] = json!({"code": self.code.1, "message": self.message});
        (self.code.0, scrubbed(body)).into_response()
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        self.with(json!({}))
    }
}

pub fn failed(cause: impl ToString) -> Refusal {
    Code::FAILED.because(cause)
}

pub fn scrubbed(mut body: Value) -> Json<Value> {
    hide_secrets(&mut body);
    Json(body)
}

/// Runs blocking work, such as file access, off the thread that serves requests.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Reply<T> + Send + 'static) -> Reply<T> {
    tokio::task::spawn_blocking(work).await.map_err(failed)?
}
