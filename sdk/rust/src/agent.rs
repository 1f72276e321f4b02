//! A small blocking HTTP client and a clock, for agents.
//!
//! ```no_run
//! use bulwark_sdk::agent::{Request, env};
//!
//! fn run(task: String) -> Result<String, String> {
//!     let base = env("MAIL_URL").ok_or("MAIL_URL is not set")?;
//!     let reply = Request::post(format!("{base}/v1/messages")).body(task).timeout_ms(2_000).send()?;
//!     Ok(reply.text())
//! }
//! bulwark_sdk::export_agent!(run);
//! ```

use std::fmt;

use serde::Serialize;
use serde::de::DeserializeOwned;
use wasip2::clocks::monotonic_clock;

use crate::bindings::agent::bulwark::direct::http;
use crate::http::{Headers, find_header};

const NANOS_PER_MS: u64 = 1_000_000;

/// Exports `fn(String) -> Result<String, String>` as the agent: a task goes in, an answer comes out.
#[macro_export]
macro_rules! export_agent {
    ($run:path) => {
        const _: () = {
            struct Agent;
            impl $crate::bindings::agent::Guest for Agent {
                fn run(task: String) -> Result<String, String> {
                    $crate::agent::print_panics();
                    $run(task)
                }
            }
    $crate::bindings::agent::export_agent_world!(Agent with_types_in $crate::bindings::agent);
        };
    };
}

/// Sends panic messages to stderr, where Bulwark looks for the cause of a crash.
#[doc(hidden)]
pub fn print_panics() {
    std::panic::set_hook(Box::new(|panic| {
        let stderr = wasip2::cli::stderr::get_stderr();
        for piece in panic.to_string().as_bytes().chunks(4096) {
            let _ = stderr.blocking_write_and_flush(piece);
        }
    }));
}

/// An environment variable: a service's base URL, or one that the manifest sets.
pub fn env(name: &str) -> Option<String> {
    wasip2::cli::environment::get_environment()
        .into_iter()
        .find(|(key, _)| key == name)
        .map(|(_, value)| value)
}

/// Virtual milliseconds since the trial began.
pub fn now_ms() -> u64 {
    monotonic_clock::now() / NANOS_PER_MS
}

/// Waits in virtual time, which costs no real time.
pub fn sleep_ms(ms: u64) {
    monotonic_clock::subscribe_duration(ms.saturating_mul(NANOS_PER_MS)).block();
}

/// Why a request got no complete response. An error status is a response, not an `Error`.
#[derive(Debug, Clone, PartialEq)]
pub enum Error {
    /// The request's timeout passed.
    Timeout,
    /// The connection was refused or broke.
    Connection(String),
    /// The URL, a header or the method is malformed.
    Invalid(String),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Timeout => f.write_str("the request timed out"),
            Self::Connection(cause) => write!(f, "the connection failed: {cause}"),
            Self::Invalid(what) => write!(f, "invalid {what}"),
        }
    }
}

impl std::error::Error for Error {}

impl From<Error> for String {
    fn from(error: Error) -> Self {
        error.to_string()
    }
}

impl From<http::Error> for Error {
    fn from(error: http::Error) -> Self {
        // An agent may put these words in its answer, so they are part of its traces.
        match error {
            http::Error::Timeout => Self::Timeout,
            http::Error::Denied => Self::Connection("ErrorCode::HttpRequestDenied".into()),
            http::Error::Disconnected => Self::Connection("ErrorCode::ConnectionTerminated".into()),
            http::Error::CutShort => Self::Connection("the body was cut".into()),
            http::Error::Invalid(what) => Self::Invalid(what),
        }
    }
}

/// A request to send.
#[derive(Debug, Clone)]
pub struct Request {
    method: String,
    url: String,
    headers: Headers,
    body: Vec<u8>,
    timeout_ms: Option<u64>,
}

impl Request {
    /// A request with no headers, body or timeout.
    pub fn new(method: &str, url: impl Into<String>) -> Self {
        Self {
            method: method.into(),
            url: url.into(),
            headers: Vec::new(),
            body: Vec::new(),
            timeout_ms: None,
        }
    }

    /// A `GET`.
    pub fn get(url: impl Into<String>) -> Self {
        Self::new("GET", url)
    }

    /// A `POST`.
    pub fn post(url: impl Into<String>) -> Self {
        Self::new("POST", url)
    }

    /// Adds a header.
    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    /// Sets the body.
    pub fn body(mut self, body: impl Into<Vec<u8>>) -> Self {
        self.body = body.into();
        self
    }

    /// Sets a JSON body and its content type. Panics if the value has no JSON form.
    pub fn json(self, value: &impl Serialize) -> Self {
        let body = serde_json::to_vec(value).expect("the body has a JSON form");
        self.header("content-type", "application/json").body(body)
    }

    /// Limits the whole exchange, to the last byte of the body.
    pub fn timeout_ms(mut self, ms: u64) -> Self {
        self.timeout_ms = Some(ms);
        self
    }

    /// Sends the request and reads the whole response.
    pub fn send(&self) -> Result<Response, Error> {
        let http::Response { status, headers, body } =
            http::fetch(&self.method, &self.url, &self.headers, &self.body, self.timeout_ms)?;
        Ok(Response { status, body, headers })
    }
}

/// A complete response.
#[derive(Debug)]
pub struct Response {
    /// The status code.
    pub status: u16,
    /// The whole body.
    pub body: Vec<u8>,
    headers: Headers,
}

impl Response {
    /// Whether the status is 2xx.
    pub fn is_success(&self) -> bool {
        (200..300).contains(&self.status)
    }

    /// The first value of a header.
    pub fn header(&self, name: &str) -> Option<String> {
        find_header(&self.headers, name).map(String::from)
    }

    /// The body as text, with any invalid UTF-8 replaced.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    /// The body, parsed as JSON.
    pub fn json<T: DeserializeOwned>(&self) -> serde_json::Result<T> {
        serde_json::from_slice(&self.body)
    }
}
