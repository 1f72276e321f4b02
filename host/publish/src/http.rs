//! An HTTP client for requests that carry a secret, with its retry policy.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use bulwark_common::http::{Headers, Heard, Request};
use bulwark_common::text::{clip, one_line};
use bulwark_http::upstream::Upstream;
use bulwark_redact::{remember_secret, without_secrets};
use serde_json::Value;
use url::{Position, Url};

/// The largest response that is read. It fits a page of a hundred of the longest comments.
const MAX_RESPONSE_BYTES: u64 = 256 << 20;
const EXCERPT_CHARS: usize = 300;
const RETRIES: u32 = 3;
const FIRST_WAIT: Duration = Duration::from_millis(500);
const LONGEST_WAIT: Duration = Duration::from_secs(60);
const ANSWER_LIMIT: Duration = Duration::from_secs(30);

pub struct Client {
    upstream: Result<Upstream, String>,
    headers: Vec<(String, String)>,
    /// When all requests, and the waits between them, must be over.
    deadline: Option<Instant>,
    /// The timeout of each request, if there is no deadline.
    answer_limit: Duration,
}

/// A request that did not succeed.
pub struct Failure {
    /// The response's status. It is `None` if no response came, and 0 if the request could not be made.
    pub status: Option<u16>,
    /// What went wrong, as the end of a sentence such as "GitHub …".
    pub says: String,
    /// Whether a rate limit refused the request, which means that it was not carried out.
    pub is_rate_limit: bool,
    asked_wait: Option<Duration>,
}

#[expect(clippy::disallowed_methods, reason = "outside services keep real time")]
fn now() -> (Instant, SystemTime) {
    (Instant::now(), SystemTime::now())
}

fn asked_wait(headers: &Headers) -> Option<Duration> {
    let until = |then: SystemTime| then.duration_since(now().1).unwrap_or_default();
    if let Some(wait) = bulwark_http::upstream::asked_wait(headers) {
        return Some(wait);
    }
    let reset =
        headers.get("x-ratelimit-reset").filter(|_| headers.get("x-ratelimit-remaining") == Some("0"))?;
    UNIX_EPOCH.checked_add(Duration::from_secs(reset.parse().ok()?)).map(until)
}

impl Failure {
    pub fn new(says: String) -> Self {
        Self { status: None, says, is_rate_limit: false, asked_wait: None }
    }

    pub fn may_pass(&self) -> bool {
        self.is_rate_limit || self.status.is_none_or(|status| status >= 500)
    }
}

/// Shortens a response body for an error. It removes secrets, since a server may echo what it was sent.
fn excerpt(body: &[u8]) -> String {
    clip(&one_line(&without_secrets(&String::from_utf8_lossy(body))), EXCERPT_CHARS)
}

impl Client {
    /// Creates a client that always sends `headers`. Their values and `others` are registered as secrets.
    pub fn new(headers: Vec<(String, String)>, others: &[&str]) -> Self {
        let values = headers.iter().map(|(_, value)| value.as_str()).chain(others.iter().copied());
        values.for_each(remember_secret);
        Self {
            upstream: Upstream::new().map_err(|error| format!("{error:#}")),
            headers,
            deadline: None,
            answer_limit: ANSWER_LIMIT,
        }
    }

    pub fn past_any_proxy(self) -> Self {
        Self { upstream: Upstream::direct().map_err(|error| format!("{error:#}")), ..self }
    }

    pub fn within(self, limit: Duration) -> Self {
        Self { deadline: now().0.checked_add(limit), ..self }
    }

    pub fn each_within(self, answer_limit: Duration) -> Self {
        Self { answer_limit, ..self }
    }

    pub fn time_left(&self) -> Option<Duration> {
        self.deadline.map(|deadline| deadline.saturating_duration_since(now().0))
    }

    /// Sends a request once, and returns the response whatever its status. `extra` holds non-secret headers.
    pub fn exchange(
        &self,
        method: &str,
        url: &Url,
        extra: &[(&str, &str)],
        body: Vec<u8>,
    ) -> Result<Heard, Failure> {
        let agent = [("user-agent", concat!("bulwark/", env!("CARGO_PKG_VERSION")))];
        let extra = extra.iter().chain(&agent).map(|(name, value)| (name.to_string(), value.to_string()));
        let refuse =
            |cause: &str| Failure { status: Some(0), ..Failure::new(format!("cannot be called: {cause}")) };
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
            self.time_left().unwrap_or(self.answer_limit),
        );
        let heard = upstream.call_within(limit, &url[..Position::BeforePath], &request, MAX_RESPONSE_BYTES);
        heard.map_err(|silence| {
            Failure::new(format!("cannot be reached: {}", excerpt(silence.cause.as_bytes())))
        })
    }

    pub fn success(&self, heard: Heard) -> Result<Heard, Failure> {
        let (status, asked_wait) = (heard.head.status, asked_wait(&heard.head.headers));
        if heard.head.is_success() {
            return Ok(heard);
        }
        let says = format!("answered {status} {}", excerpt(&heard.body)).trim_end().into();
        // GitHub's rate limit may be a 403.
        Err(Failure {
            status: Some(status),
            says,
            is_rate_limit: status == 429 || (status == 403 && asked_wait.is_some()),
            asked_wait,
        })
    }

    /// Sends a JSON request once, and returns the successful response's JSON, or null if it is not JSON.
    pub fn json(&self, method: &str, url: &Url, body: Option<&Value>) -> Result<Value, Failure> {
        let (kind, bytes) =
            ([("content-type", "application/json")], body.map(Value::to_string).unwrap_or_default());
        let heard = self.success(self.exchange(
            method,
            url,
            if body.is_some() { &kind } else { &[] },
            bytes.into(),
        )?)?;
        Ok(serde_json::from_slice(&heard.body).unwrap_or_default())
    }

    /// Runs `attempt`, and retries temporary failures. It waits as the server asks, unless that is too long.
    pub fn persist<T>(&self, mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T, Failure> {
        for retry in 0..RETRIES {
            match attempt() {
                Err(failure) if failure.may_pass() => {
                    let wait = failure.asked_wait.unwrap_or(FIRST_WAIT * (1 << retry));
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
