//! An HTTP client for requests that carry a secret, with its retry policy.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use bulwark_common::http::{Headers, Request, TimedResponse};
use bulwark_common::text;
use bulwark_http::client::HttpClient;
use bulwark_http::{retry, retry_after};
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
pub const JSON_TYPE: (&str, &str) = ("content-type", "application/json");
const USER_AGENT: (&str, &str) = ("user-agent", concat!("bulwark/", env!("CARGO_PKG_VERSION")));

pub struct ServiceClient {
    http: anyhow::Result<HttpClient>,
    headers: Vec<(String, String)>,
    /// When all requests, and the waits between them, must be over.
    deadline: Option<Instant>,
    /// The timeout of each request, if there is no deadline.
    request_timeout: Duration,
}

/// Why a request did not succeed. The text ends a sentence such as "GitHub …", and holds no secret.
#[derive(Debug, thiserror::Error)]
pub enum RequestError {
    #[error("cannot be called: {0}")]
    Unsendable(String),
    #[error("cannot be reached: {0}")]
    Unreachable(String),
    #[error("answered {status}{}{body}", if .body.is_empty() { "" } else { " " })]
    Refused { status: u16, body: String, retry_after: Option<Duration> },
    #[error("answered with no {0}")]
    Missing(&'static str),
    #[error("lists more than {0} of them")]
    TooMany(usize),
}

#[expect(clippy::disallowed_methods, reason = "outside services keep real time")]
fn now() -> (Instant, SystemTime) {
    (Instant::now(), SystemTime::now())
}

/// Reads when GitHub's rate limit ends, if it is used up.
fn rate_limit_reset(headers: &Headers) -> Option<Duration> {
    headers.get("x-ratelimit-remaining").filter(|left| *left == "0")?;
    let reset = Duration::from_secs(headers.get("x-ratelimit-reset")?.parse().ok()?);
    Some(UNIX_EPOCH.checked_add(reset)?.duration_since(now().1).unwrap_or_default())
}

impl RequestError {
    /// Whether a rate limit refused the request, which was then not carried out. GitHub's may be a 403.
    pub fn is_rate_limit(&self) -> bool {
        matches!(
            self,
            Self::Refused { status: 429, .. } | Self::Refused { status: 403, retry_after: Some(_), .. }
        )
    }

    /// Whether the service answered with one of these statuses, and not because of a rate limit.
    pub fn has_status(&self, statuses: &[u16]) -> bool {
        matches!(self, Self::Refused { status, .. } if statuses.contains(status)) && !self.is_rate_limit()
    }

    pub fn is_retryable(&self) -> bool {
        self.is_rate_limit() || !matches!(self, Self::Unsendable(_) | Self::Refused { status: ..500, .. })
    }
}

/// Shortens a response body for an error. It removes secrets, since a server may echo what it was sent.
fn excerpt(body: &str) -> String {
    text::excerpt(&without_secrets(body), EXCERPT_CHARS)
}

pub fn require_success(response: TimedResponse) -> Result<TimedResponse, RequestError> {
    let head = &response.head;
    if head.is_success() {
        return Ok(response);
    }
    let retry_after = retry_after(&head.headers).or_else(|| rate_limit_reset(&head.headers));
    Err(RequestError::Refused { status: head.status, body: excerpt(&response.text()), retry_after })
}

pub fn bearer(token: String) -> (String, String) {
    ("authorization".into(), format!("Bearer {token}"))
}

/// Returns the last segment of a webhook's path, which is its secret.
pub fn webhook_secret(url: &Url) -> &str {
    url.path().rsplit('/').next().unwrap_or_default()
}

/// Returns the URL with `path` appended to its own path.
pub fn append_path(url: &Url, path: &str) -> Url {
    let mut joined = url.clone();
    joined.set_path(&format!("{}{path}", url.path().trim_end_matches('/')));
    joined
}

impl ServiceClient {
    /// Creates a client that always sends `headers`. Their values and `others` are registered as secrets.
    pub fn new(headers: Vec<(String, String)>, others: &[&str]) -> Self {
        headers.iter().map(|(_, value)| &**value).chain(others.iter().copied()).for_each(remember_secret);
        // A test reaches only its own listener, whatever proxy the machine has.
        let http = if cfg!(test) { HttpClient::direct() } else { HttpClient::new() };
        Self { http, headers, deadline: None, request_timeout: REQUEST_TIMEOUT }
    }

    pub fn without_proxy(self) -> Self {
        Self { http: HttpClient::direct(), ..self }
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
        let extra = extra.iter().chain([&USER_AGENT]).map(|&(name, value)| (name.into(), value.into()));
        let headers = Headers::new(self.headers.iter().cloned().chain(extra).collect())
            .map_err(|_| RequestError::Unsendable("its key or its headers are not valid in HTTP".into()))?;
        let path = url[Position::BeforePath..Position::AfterQuery].into();
        let request = Request { method: method.into(), path, headers, body: body.into() };
        let http = self.http.as_ref().map_err(|error| RequestError::Unsendable(format!("{error:#}")))?;
        let limit = self.time_left().unwrap_or(self.request_timeout);
        http.call_with_timeout(limit, &url[..Position::BeforePath], &request, MAX_RESPONSE_BYTES)
            .map_err(|error| RequestError::Unreachable(excerpt(&error.cause)))
    }

    /// Sends a JSON request once, and returns the successful response's JSON, or null if it is not JSON.
    pub fn send_json(&self, method: &str, url: &Url, body: Option<&Value>) -> Result<Value, RequestError> {
        let extra: &[_] = if body.is_some() { &[JSON_TYPE] } else { &[] };
        let response =
            self.send(method, url, extra, body.map(Value::to_string).unwrap_or_default().into())?;
        Ok(serde_json::from_slice(&require_success(response)?.body).unwrap_or_default())
    }

    /// Sends a JSON request, with retries. Use it only for a request that is safe to repeat.
    pub fn call(&self, method: &str, url: &Url, body: Option<&Value>) -> Result<Value, RequestError> {
        self.with_retries(|| self.send_json(method, url, body))
    }

    /// Runs `attempt`, and retries temporary failures. It waits as the server asks, unless that is too long.
    pub fn with_retries<T>(
        &self,
        mut attempt: impl FnMut() -> Result<T, RequestError>,
    ) -> Result<T, RequestError> {
        let delay = |error: &RequestError, retries: u32| {
            let wait = match error {
                RequestError::Refused { retry_after: Some(wait), .. } => *wait,
                _ => FIRST_WAIT * (1 << retries),
            };
            (error.is_retryable() && wait <= self.time_left().unwrap_or(LONGEST_WAIT)).then_some(wait)
        };
        retry(RETRIES, |_| attempt(), delay)
    }
}
