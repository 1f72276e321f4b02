//! An HTTP client for requests that carry a secret, with its retry policy.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use bulwark_common::http::{Headers, Request, TimedResponse};
use bulwark_common::text::{clip, one_line};
use bulwark_http::client::HttpClient;
use bulwark_redact::{remember_secret, without_secrets};
use serde_json::Value;
use url::{Position, Url};

/// The largest response that is read. It fits a page of a hundred of the longest comments.
const MAX_RESPONSE_BYTES: u64 = 256 << 20;
const EXCERPT_CHARS: usize = 300;
const RETRIES: u32 = 3;
const FIRST_WAIT: Duration = Duration::from_millis(500);
const LONGEST_WAIT: Duration = Duration::from_secs(60);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

pub struct ServiceClient {
    upstream: Result<HttpClient, String>,
    headers: Vec<(String, String)>,
    /// When all requests, and the waits between them, must be over.
    deadline: Option<Instant>,
    /// The timeout of each request, if there is no deadline.
    request_timeout: Duration,
}

/// A request that did not succeed.
pub struct RequestError {
    /// The response's status. It is `None` if no response came, and 0 if the request could not be made.
    pub status: Option<u16>,
    /// What went wrong, as the end of a sentence such as "GitHub …".
    pub message: String,
    /// Whether a rate limit refused the request, which means that it was not carried out.
    pub is_rate_limit: bool,
    retry_after: Option<Duration>,
}

#[expect(clippy::disallowed_methods, reason = "outside services keep real time")]
fn now() -> (Instant, SystemTime) {
    (Instant::now(), SystemTime::now())
}

fn retry_after(headers: &Headers) -> Option<Duration> {
    let until = |then: SystemTime| then.duration_since(now().1).unwrap_or_default();
    if let Some(wait) = bulwark_http::client::retry_after(headers) {
        return Some(wait);
    }
    let reset =
        headers.get("x-ratelimit-reset").filter(|_| headers.get("x-ratelimit-remaining") == Some("0"))?;
    UNIX_EPOCH.checked_add(Duration::from_secs(reset.parse().ok()?)).map(until)
}

impl RequestError {
    pub fn new(message: String) -> Self {
        Self { status: None, message, is_rate_limit: false, retry_after: None }
    }

    pub fn is_retryable(&self) -> bool {
        self.is_rate_limit || self.status.is_none_or(|status| status >= 500)
    }
}

/// Shortens a response body for an error. It removes secrets, since a server may echo what it was sent.
fn excerpt(body: &[u8]) -> String {
    clip(&one_line(&without_secrets(&String::from_utf8_lossy(body))), EXCERPT_CHARS)
}

impl ServiceClient {
    /// Creates a client that always sends `headers`. Their values and `others` are registered as secrets.
    pub fn new(headers: Vec<(String, String)>, others: &[&str]) -> Self {
        let values = headers.iter().map(|(_, value)| value.as_str()).chain(others.iter().copied());
        values.for_each(remember_secret);
        Self {
            upstream: HttpClient::new().map_err(|error| format!("{error:#}")),
            headers,
            deadline: None,
            request_timeout: REQUEST_TIMEOUT,
        }
    }

    pub fn without_proxy(self) -> Self {
        Self { upstream: HttpClient::direct().map_err(|error| format!("{error:#}")), ..self }
    }

    pub fn with_total_timeout(self, limit: Duration) -> Self {
        Self { deadline: now().0.checked_add(limit), ..self }
    }

    pub fn with_request_timeout(self, request_timeout: Duration) -> Self {
        Self { request_timeout, ..self }
    }

    pub fn time_left(&self) -> Option<Duration> {
        self.deadline.map(|deadline| deadline.saturating_duration_since(now().0))
    }

    /// Sends a request once, and returns the response whatever its status. `extra` holds non-secret headers.
    pub fn send(
        &self,
        method: &str,
        url: &Url,
        extra: &[(&str, &str)],
        body: Vec<u8>,
    ) -> Result<TimedResponse, RequestError> {
        let agent = [("user-agent", concat!("bulwark/", env!("CARGO_PKG_VERSION")))];
        let extra = extra.iter().chain(&agent).map(|(name, value)| (name.to_string(), value.to_string()));
        let refuse = |cause: &str| RequestError {
            status: Some(0),
            ..RequestError::new(format!("cannot be called: {cause}"))
        };
        let headers = Headers::new(self.headers.iter().cloned().chain(extra).collect())
            .map_err(|_| refuse("its key or its headers are not valid in HTTP"))?;
        let request = Request {
            service: 0,
            method: method.into(),
            path: url[Position::BeforePath..Position::AfterQuery].into(),
            headers,
            body: body.into(),
        };
        let (upstream, limit) = (
            self.upstream.as_ref().map_err(|cause| refuse(cause))?,
            self.time_left().unwrap_or(self.request_timeout),
        );
        let response =
            upstream.call_with_timeout(limit, &url[..Position::BeforePath], &request, MAX_RESPONSE_BYTES);
        response.map_err(|error| {
            RequestError::new(format!("cannot be reached: {}", excerpt(error.cause.as_bytes())))
        })
    }

    pub fn require_success(&self, response: TimedResponse) -> Result<TimedResponse, RequestError> {
        let (status, retry_after) = (response.head.status, retry_after(&response.head.headers));
        if response.head.is_success() {
            return Ok(response);
        }
        let message = format!("answered {status} {}", excerpt(&response.body)).trim_end().into();
        // GitHub's rate limit may be a 403.
        Err(RequestError {
            status: Some(status),
            message,
            is_rate_limit: status == 429 || (status == 403 && retry_after.is_some()),
            retry_after,
        })
    }

    /// Sends a JSON request once, and returns the successful response's JSON, or null if it is not JSON.
    pub fn send_json(&self, method: &str, url: &Url, body: Option<&Value>) -> Result<Value, RequestError> {
        let (kind, bytes) =
            ([("content-type", "application/json")], body.map(Value::to_string).unwrap_or_default());
        let response = self.require_success(self.send(
            method,
            url,
            if body.is_some() { &kind } else { &[] },
            bytes.into(),
        )?)?;
        Ok(serde_json::from_slice(&response.body).unwrap_or_default())
    }

    /// Runs `attempt`, and retries temporary failures. It waits as the server asks, unless that is too long.
    pub fn send_with_retries<T>(
        &self,
        mut attempt: impl FnMut() -> Result<T, RequestError>,
    ) -> Result<T, RequestError> {
        for retry in 0..RETRIES {
            match attempt() {
                Err(failure) if failure.is_retryable() => {
                    let wait = failure.retry_after.unwrap_or(FIRST_WAIT * (1 << retry));
                    if wait > self.time_left().unwrap_or(LONGEST_WAIT) {
                        return Err(failure);
                    }
                    std::thread::sleep(wait);
                }
                done => return done,
            }
        }
        attempt()
    }
}
