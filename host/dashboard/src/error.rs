//! The API's errors and their codes, and helpers that its routes share.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use bulwark_redact::hide_secrets;
use serde_json::{Value, json};

pub type ApiResult<T = Json<Value>> = Result<T, ApiError>;

pub struct ApiErrorCode(StatusCode, &'static str);

pub struct ApiError {
    code: ApiErrorCode,
    message: String,
}

impl ApiErrorCode {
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

    pub fn with_message(self, message: impl ToString) -> ApiError {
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

pub fn internal_error(cause: impl ToString) -> ApiError {
    ApiErrorCode::FAILED.with_message(cause)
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
