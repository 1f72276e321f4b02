//! The HTTP client for calls to real services.

mod connect;
mod trust;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bulwark_common::http::{Head, Headers, Request, TimedResponse};
use bulwark_common::limits::{MAX_HEADERS, UPSTREAM_WAIT_MS};
use bytes::Bytes;
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_LENGTH, PROXY_AUTHORIZATION};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::Client;
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use percent_encoding::percent_decode_str;
use tokio::time::{Instant, timeout};

use self::connect::Connector;
pub use self::trust::trusted_roots;

/// How long to keep an idle connection. Many servers close one after 5 s, which could break a request.
const IDLE_LIMIT: Duration = Duration::from_secs(4);
/// Headers that Bulwark's own calls leave out. Without `accept-encoding`, bodies arrive uncompressed.
const OMITTED_HEADERS: [&str; 5] = ["accept-encoding", "expect", "proxy-authorization", "te", "upgrade"];

type BoxError = Box<dyn std::error::Error + Send + Sync>;
pub type RequestBody = UnsyncBoxBody<Bytes, BoxError>;

/// An HTTP client that honours the proxy and CA variables. It follows no redirect and adds no header.
#[derive(Clone)]
pub struct HttpClient {
    client: Client<HttpsConnector<Connector>, RequestBody>,
    proxies: Arc<Matcher>,
}

pub(crate) fn whole_body(bytes: Bytes) -> RequestBody {
    Full::new(bytes).map_err(Into::into).boxed_unsync()
}

/// Returns an error's root cause, which says the most and holds no URL. A URL's query may hold a key.
pub fn root_cause(error: impl Into<anyhow::Error>) -> String {
    error.into().root_cause().to_string()
}

/// Builds the HTTP request for a call that Bulwark or a fix has made. `base` goes before its path.
pub fn build_request(base: &str, request: &Request) -> Result<http::Request<RequestBody>, TransportError> {
    let invalid =
        |what| TransportError { cause: format!("the {what} is not valid"), may_have_arrived: false };
    let mut url = url::Url::parse(&format!("{base}{}", request.path)).map_err(|_| invalid("URL"))?;
    let mut composed = http::Request::new(whole_body(request.body.clone()));
    *composed.method_mut() = request.method.parse().map_err(|_| invalid("method"))?;
    *composed.headers_mut() = request.headers.to_map();
    if !request.body.is_empty() || ["POST", "PUT", "PATCH"].contains(&request.method.as_str()) {
        composed.headers_mut().insert(CONTENT_LENGTH, request.body.len().into());
    }
    if !url.username().is_empty() {
        let login = format!("{}:{}", url.username(), url.password().unwrap_or_default());
        let basic = format!("Basic {}", BASE64_STANDARD.encode(Vec::from_iter(percent_decode_str(&login))));
        composed
            .headers_mut()
            .entry(AUTHORIZATION)
            .or_insert(basic.parse().expect("base64 fits in a header"));
        url.set_username("").and(url.set_password(None)).map_err(|()| invalid("URL"))?;
    }
    *composed.uri_mut() = url.as_str().parse().map_err(|_| invalid("URL"))?;
    Ok(composed)
}

/// Converts the head of a real response to the form that trials and fixes see.
pub fn head_of(response: &http::response::Parts) -> Result<Head, String> {
    let head = Headers::from_map(&response.headers)
        .and_then(|headers| Head::new(response.status.as_u16(), headers.fields().into()));
    head.map_err(|flaw| format!("its response has {flaw}"))
}

/// The reason that a request got no complete response.
#[derive(Debug)]
pub struct TransportError {
    pub cause: String,
    /// Whether the service may have received the request. It is false only if no connection was made.
    pub may_have_arrived: bool,
}

impl<T: Into<String>> From<T> for TransportError {
    fn from(cause: T) -> Self {
        Self { cause: cause.into(), may_have_arrived: true }
    }
}

impl std::fmt::Display for TransportError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.cause)
    }
}

/// Reads the wait from `retry-after-ms`, or else `Retry-After`. A date is compared with `Date`, if present.
#[expect(clippy::disallowed_methods, reason = "outside services keep real time")]
pub fn retry_after(headers: &Headers) -> Option<Duration> {
    let span = |name, seconds: f64| {
        Duration::try_from_secs_f64(headers.get(name)?.parse::<f64>().ok()? * seconds).ok()
    };
    let date = |name| httpdate::parse_http_date(headers.get(name)?).ok();
    let until = || {
        Some(
            date("retry-after")?
                .duration_since(date("date").unwrap_or_else(SystemTime::now))
                .unwrap_or_default(),
        )
    };
    span("retry-after-ms", 0.001).or_else(|| span("retry-after", 1.0)).or_else(until)
}

impl HttpClient {
    /// Creates a client that pools no connections, since each call may run on a runtime of its own.
    pub fn new() -> Result<Self> {
        Self::pooled(0)
    }

    /// Creates a client that ignores the proxy variables, for plain HTTP on this machine.
    pub fn direct() -> Result<Self> {
        Self::with_proxies(Matcher::builder().build(), 0)
    }

    /// Creates a client for use on one runtime, which keeps up to this many idle connections to each host.
    pub fn pooled(connections: usize) -> Result<Self> {
        Self::with_proxies(Matcher::from_env(), connections)
    }

    fn with_proxies(proxies: Matcher, connections: usize) -> Result<Self> {
        let proxies = Arc::new(proxies);
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_max_idle_per_host(connections)
            .pool_idle_timeout(IDLE_LIMIT)
            .http1_preserve_header_case(true)
            .http1_max_headers(MAX_HEADERS)
            .build(Connector::with_tls(proxies.clone(), trust::client_config()?));
        Ok(Self { client, proxies })
    }

    /// Sends a request as it is, and waits for the head of its response for as long as that takes.
    pub(crate) async fn send(
        &self,
        mut request: http::Request<RequestBody>,
    ) -> Result<http::Response<Incoming>, TransportError> {
        let proxy =
            self.proxies.intercept(request.uri()).filter(|_| request.uri().scheme_str() == Some("http"));
        if let Some(credentials) = proxy.as_ref().and_then(|proxy| proxy.basic_auth()) {
            request.headers_mut().insert(PROXY_AUTHORIZATION, credentials.clone());
        }
        let response = self.client.request(request).await;
        response.map_err(|error| TransportError {
            may_have_arrived: !error.is_connect(),
            cause: root_cause(error),
        })
    }

    /// Sends a request and blocks until the whole response is in. It is safe on a thread that runs a trial.
    pub fn call(
        &self,
        base: &str,
        request: &Request,
        max_bytes: u64,
    ) -> Result<TimedResponse, TransportError> {
        self.call_with_timeout(Duration::MAX, base, request, max_bytes)
    }

    pub fn call_with_timeout(
        &self,
        limit: Duration,
        base: &str,
        request: &Request,
        max_bytes: u64,
    ) -> Result<TimedResponse, TransportError> {
        const LATE: &str = "it did not answer in time";
        let call = async {
            let started = Instant::now();
            let (mut request, wait) =
                (build_request(base, request)?, Duration::from_millis(UPSTREAM_WAIT_MS));
            OMITTED_HEADERS.iter().for_each(|name| drop(request.headers_mut().remove(*name)));
            request.headers_mut().entry(ACCEPT).or_insert(http::HeaderValue::from_static("*/*"));
            let (response, mut frames) =
                timeout(wait, self.send(request)).await.map_err(|_| LATE)??.into_parts();
            let (mut head, latency_ms, mut body) =
                (head_of(&response)?, started.elapsed().as_millis() as u64, Vec::new());
            while let Some(frame) = timeout(wait, frames.frame()).await.map_err(|_| LATE)? {
                body.extend(frame.map_err(root_cause)?.into_data().unwrap_or_default());
                if body.len() as u64 > max_bytes {
                    return Err(format!("its response is over {max_bytes} bytes").into());
                }
            }
            let body = head
                .headers
                .decompress_body(body, max_bytes)
                .map_err(|flaw| format!("it sent a body {flaw}"))?;
            Ok(TimedResponse {
                head,
                body: body.into(),
                latency_ms,
                body_ms: started.elapsed().as_millis() as u64 - latency_ms,
            })
        };
        let run = || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            let runtime = runtime.map_err(|error| error.to_string())?;
            let timed = runtime.block_on(async { timeout(limit, call).await });
            // A lookup of the host's name cannot be cancelled, and must not be waited for.
            runtime.shutdown_background();
            timed.unwrap_or_else(|_| Err(LATE.into()))
        };
        std::thread::scope(|scope| scope.spawn(run).join())
            .unwrap_or_else(|_| Err("the call panicked".into()))
    }
}
