//! The API's errors and their codes, and helpers that its routes share.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use bulwark_common::InputError;
use bulwark_redact::hide_secrets;
use serde_json::{Value, json};

pub type ApiResult<T = Json<Value>> = Result<T, ApiError>;

/// An HTTP status, and the `code` in the body.
pub struct ErrorCode(StatusCode, pub &'static str);

pub struct ApiError {
    pub code: ErrorCode,
    pub message: String,
}

impl ErrorCode {
    pub const UNAUTHORIZED: Self = Self(StatusCode::UNAUTHORIZED, "unauthorized");
    pub const FOREIGN_HOST: Self = Self(StatusCode::FORBIDDEN, "foreign_host");
    pub const FOREIGN_ORIGIN: Self = Self(StatusCode::FORBIDDEN, "foreign_origin");
    pub const NOT_YOURS: Self = Self(StatusCode::FORBIDDEN, "not_yours");
    pub const WRONG_METHOD: Self = Self(StatusCode::METHOD_NOT_ALLOWED, "wrong_method");
    pub const NOT_NOW: Self = Self(StatusCode::CONFLICT, "not_now");
    pub const TOO_LARGE: Self = Self(StatusCode::PAYLOAD_TOO_LARGE, "too_large");
    pub const NOT_REPLAYED: Self = Self(StatusCode::UNPROCESSABLE_ENTITY, "not_replayed");
    pub const BUSY: Self = Self(StatusCode::TOO_MANY_REQUESTS, "busy");

    pub fn error(self, message: impl ToString) -> ApiError {
        ApiError { code: self, message: message.to_string() }
    }
}

impl ApiError {
    /// Builds the error response, adding the fields of `body` beside `error`.
    pub fn into_response_with(self, mut body: Value) -> Response {
        body["error"] = json!({"code": self.code.1, "message": self.message});
        (self.code.0, scrubbed_json(body)).into_response()
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        self.into_response_with(json!({}))
    }
}

pub fn bad_request(message: impl ToString) -> ApiError {
    ErrorCode(StatusCode::BAD_REQUEST, "bad_request").error(message)
}

pub fn not_found(message: &str) -> ApiError {
    ErrorCode(StatusCode::NOT_FOUND, "not_found").error(message)
}

pub fn internal_error(cause: impl ToString) -> ApiError {
    ErrorCode(StatusCode::INTERNAL_SERVER_ERROR, "failed").error(cause)
}

/// Returns an error's message as the terminal gives it, with its hint.
pub fn with_hint(error: &anyhow::Error) -> String {
    let hint = error.downcast_ref::<InputError>().and_then(|input| input.hint.as_ref());
    format!("{error:#}{}", hint.map_or(String::new(), |hint| format!("\nhint: {hint}")))
}

pub fn scrubbed_json(mut body: Value) -> Json<Value> {
    hide_secrets(&mut body);
    Json(body)
}

/// Runs blocking work, such as file access, off the thread that serves requests.
pub async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> ApiResult<T> + Send + 'static,
) -> ApiResult<T> {
    tokio::task::spawn_blocking(work).await.map_err(internal_error)?
}
