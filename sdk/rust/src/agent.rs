//! A small blocking HTTP client and clock over WASI, for agents.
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
use wasip2::http::outgoing_handler;
use wasip2::http::types::{Fields, IncomingResponse, Method, OutgoingBody, OutgoingRequest, Scheme};
use wasip2::io::poll::{Pollable, poll};
use wasip2::io::streams::StreamError;

const NANOS_PER_MS: u64 = 1_000_000;
const READ_BYTES: u64 = 1 << 20;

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
    timer(ms).block();
}

fn timer(ms: u64) -> Pollable {
    monotonic_clock::subscribe_duration(ms.saturating_mul(NANOS_PER_MS))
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

fn connection(cause: impl fmt::Debug) -> Error {
    Error::Connection(format!("{cause:?}"))
}

/// A request to send.
#[derive(Debug, Clone)]
pub struct Request {
    method: String,
    url: String,
    headers: Vec<(String, Vec<u8>)>,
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
        let deadline = self.timeout_ms.map(timer);
        let outgoing = self.outgoing()?;
        let body = (!self.body.is_empty()).then(|| outgoing.body().expect("the body is taken once"));
        let pending = outgoing_handler::handle(outgoing, None).map_err(connection)?;
        if let Some(body) = body {
            write_body(body, &self.body)?;
        }
        wait(&pending.subscribe(), deadline.as_ref())?;
        let incoming = pending.get().and_then(Result::ok).expect("a ready response is taken once");
        read_response(incoming.map_err(connection)?, deadline.as_ref())
    }

    fn outgoing(&self) -> Result<OutgoingRequest, Error> {
        let bad_url = || Error::Invalid(format!("URL `{}`", self.url));
        let (scheme, rest) = match self.url.split_once("://") {
            Some(("https", rest)) => (Scheme::Https, rest),
            Some(("http", rest)) => (Scheme::Http, rest),
            _ => return Err(bad_url()),
        };
        let (authority, path) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        let headers =
            Fields::from_list(&self.headers).map_err(|error| Error::Invalid(format!("header: {error}")))?;
        let request = OutgoingRequest::new(headers);
        let method = match self.method.as_str() {
            // The default. Each call to the host takes longer than anything else here.
            "GET" => None,
            "POST" => Some(Method::Post),
            other => Some(Method::Other(other.into())),
        };
        method
            .map_or(Ok(()), |method| request.set_method(&method))
            .map_err(|()| Error::Invalid("method".into()))?;
        request.set_scheme(Some(&scheme)).map_err(|()| bad_url())?;
        request.set_authority(Some(authority)).map_err(|()| bad_url())?;
        request.set_path_with_query(Some(path).filter(|path| !path.is_empty())).map_err(|()| bad_url())?;
        Ok(request)
    }
}

fn write_body(body: OutgoingBody, mut bytes: &[u8]) -> Result<(), Error> {
    let stream = body.write().expect("the stream is taken once");
    while !bytes.is_empty() {
        let room = usize::try_from(stream.check_write().map_err(connection)?).unwrap_or(usize::MAX);
        if room == 0 {
            stream.subscribe().block();
            continue;
        }
        let (piece, rest) = bytes.split_at(room.min(bytes.len()));
        stream.write(piece).map_err(connection)?;
        bytes = rest;
    }
    drop(stream);
    OutgoingBody::finish(body, None).map_err(connection)
}

fn wait(ready: &Pollable, deadline: Option<&Pollable>) -> Result<(), Error> {
    match deadline {
        None => ready.block(),
        Some(deadline) if !poll(&[ready, deadline]).contains(&0) => return Err(Error::Timeout),
        Some(_) => {}
    }
    Ok(())
}

fn read_response(incoming: IncomingResponse, deadline: Option<&Pollable>) -> Result<Response, Error> {
    let source = incoming.consume().expect("the body is taken once");
    let stream = source.stream().expect("the stream is taken once");
    let mut body = Vec::new();
    loop {
        match stream.read(READ_BYTES) {
            Ok(chunk) if chunk.is_empty() => wait(&stream.subscribe(), deadline)?,
            Ok(chunk) if body.is_empty() => body = chunk,
            Ok(chunk) => body.extend(chunk),
            Err(StreamError::Closed) => return Ok(Response { status: incoming.status(), body, incoming }),
            Err(StreamError::LastOperationFailed(_)) => {
                return Err(Error::Connection("the body was cut".into()));
            }
        }
    }
}

/// A complete response.
#[derive(Debug)]
pub struct Response {
    /// The status code.
    pub status: u16,
    /// The whole body.
    pub body: Vec<u8>,
    /// Keeps the headers, which most callers never read, on the host's side.
    incoming: IncomingResponse,
}

impl Response {
    /// Whether the status is 2xx.
    pub fn is_success(&self) -> bool {
        (200..300).contains(&self.status)
    }

    /// The first value of a header.
    pub fn header(&self, name: &str) -> Option<String> {
        self.incoming.headers().get(name).first().map(|value| String::from_utf8_lossy(value).into_owned())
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
