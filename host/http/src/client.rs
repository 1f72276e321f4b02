//! The HTTP client for calls to real services.

use std::sync::{Arc, LazyLock, mpsc};
use std::time::Duration;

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
use tokio::runtime::{Builder, Runtime};
use tokio::time::{Instant, timeout};

use crate::connect::{BoxError, Connector};
use crate::trust;

/// How long to keep an idle connection. Many servers close one after 5 s, which could break a request.
const IDLE_LIMIT: Duration = Duration::from_secs(4);
/// Headers that Bulwark's own calls leave out. Without `accept-encoding`, bodies arrive uncompressed.
const OMITTED_HEADERS: [&str; 5] = ["accept-encoding", "expect", "proxy-authorization", "te", "upgrade"];
const TIMED_OUT: &str = "it did not answer in time";

/// Runs the blocking calls. A caller's own runtime cannot: it may be blocked, or have a trial's paused clock.
static RUNTIME: LazyLock<std::io::Result<Runtime>> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(2).enable_all().build());

type CallResult = Result<TimedResponse, TransportError>;
pub type SendResult = Result<http::Response<Incoming>, TransportError>;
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
    let mut headers = request.headers.to_map();
    if !request.body.is_empty() || ["POST", "PUT", "PATCH"].contains(&request.method.as_str()) {
        headers.insert(CONTENT_LENGTH, request.body.len().into());
    }
    if !url.username().is_empty() {
        let login = format!("{}:{}", url.username(), url.password().unwrap_or_default());
        let basic = format!("Basic {}", BASE64_STANDARD.encode(Vec::from_iter(percent_decode_str(&login))));
        headers.entry(AUTHORIZATION).or_insert(basic.parse().expect("base64 fits in a header"));
        url.set_username("").and(url.set_password(None)).map_err(|()| invalid("URL"))?;
    }
    let mut composed = http::Request::new(whole_body(request.body.clone()));
    *composed.headers_mut() = headers;
    *composed.method_mut() = request.method.parse().map_err(|_| invalid("method"))?;
    *composed.uri_mut() = url.as_str().parse().map_err(|_| invalid("URL"))?;
    Ok(composed)
}

/// Converts the head of a real response to the form that trials and fixes see.
pub fn head_of(response: &http::response::Parts) -> Result<Head, TransportError> {
    let head = Headers::from_map(&response.headers)
        .and_then(|headers| Head::new(response.status.as_u16(), headers.fields().into()));
    head.map_err(|flaw| format!("its response has {flaw}").into())
}

/// The reason that a request got no complete response.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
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

impl HttpClient {
    /// Creates a client that keeps no idle connection, so that no call meets one that a server has closed.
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
    pub(crate) async fn send(&self, mut request: http::Request<RequestBody>) -> SendResult {
        if request.uri().scheme_str() == Some("http")
            && let Some(proxy) = self.proxies.intercept(request.uri())
            && let Some(credentials) = proxy.basic_auth()
        {
            request.headers_mut().insert(PROXY_AUTHORIZATION, credentials.clone());
        }
        self.client.request(request).await.map_err(|error| {
            let may_have_arrived = !error.is_connect();
            TransportError { cause: root_cause(error), may_have_arrived }
        })
    }

    /// Sends a request and blocks until the whole response is in. It is safe on a thread that runs a trial.
    pub fn call(&self, base: &str, request: &Request, max_bytes: u64) -> CallResult {
        self.call_with_timeout(Duration::MAX, base, request, max_bytes)
    }

    pub fn call_with_timeout(
        &self,
        limit: Duration,
        base: &str,
        request: &Request,
        max_bytes: u64,
    ) -> CallResult {
        let call = self.clone().fetch(build_request(base, request)?, max_bytes);
        let (sender, receiver) = mpsc::channel();
        let runtime = RUNTIME.as_ref().map_err(ToString::to_string)?;
        runtime.spawn(async move { sender.send(timeout(limit, call).await) });
        receiver.recv().map_err(|_| "the call panicked")?.map_err(|_| TIMED_OUT)?
    }

    async fn fetch(self, mut request: http::Request<RequestBody>, max_bytes: u64) -> CallResult {
        let (started, wait) = (Instant::now(), Duration::from_millis(UPSTREAM_WAIT_MS));
        for name in OMITTED_HEADERS {
            request.headers_mut().remove(name);
        }
        request.headers_mut().entry(ACCEPT).or_insert(http::HeaderValue::from_static("*/*"));
        let response = timeout(wait, self.send(request)).await.map_err(|_| TIMED_OUT)??;
        let latency_ms = started.elapsed().as_millis() as u64;
        let (parts, mut frames) = response.into_parts();
        let (mut head, mut body) = (head_of(&parts)?, Vec::new());
        while let Some(frame) = timeout(wait, frames.frame()).await.map_err(|_| TIMED_OUT)? {
            body.extend(frame.map_err(root_cause)?.into_data().unwrap_or_default());
            if body.len() as u64 > max_bytes {
                return Err(format!("its response is over {max_bytes} bytes").into());
            }
        }
        let body = head.headers.decompress_body(body, max_bytes);
        let body = body.map_err(|flaw| format!("it sent a body {flaw}"))?.into();
        let body_ms = started.elapsed().as_millis() as u64 - latency_ms;
        Ok(TimedResponse { head, body, latency_ms, body_ms })
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Read, Write};
    use std::net::TcpListener;
    use std::thread::JoinHandle;

    use super::*;

    const HELLO: &[u8] = b"HTTP/1.1 200 OK\r\ncontent-length: 5\r\nx-id: 7\r\n\r\nhello";

    /// Answers one request. The thread returns what it was sent, but only once the client has hung up.
    fn serve_once(reply: &[u8]) -> (String, JoinHandle<std::io::Result<String>>) {
        let (listener, reply) = (TcpListener::bind("127.0.0.1:0").unwrap(), reply.to_vec());
        let base = format!("http://{}", listener.local_addr().unwrap());
        let server = std::thread::spawn(move || {
            let (mut stream, mut request) = (BufReader::new(listener.accept()?.0), String::new());
            stream.get_ref().set_read_timeout(Some(Duration::from_secs(30)))?;
            while !request.ends_with("\r\n\r\n") && stream.read_line(&mut request)? > 0 {}
            stream.get_mut().write_all(&reply)?;
            stream.read_to_string(&mut request).map(|_| request)
        });
        (base, server)
    }

    fn request(method: &str, fields: &[(&str, &str)]) -> Request {
        let fields = fields.iter().map(|(name, value)| (name.to_string(), value.to_string()));
        let headers = Headers::new(fields.collect()).unwrap();
        Request { method: method.into(), path: "/a?b=1".into(), headers, body: Bytes::new() }
    }

    fn get(base: &str, max_bytes: u64) -> CallResult {
        HttpClient::direct().unwrap().call(base, &request("GET", &[]), max_bytes)
    }

    fn failure(result: CallResult) -> (String, bool) {
        let Err(error) = result else { panic!("the call worked") };
        (error.to_string(), error.may_have_arrived)
    }

    #[test]
    fn a_call_gets_the_whole_response_and_keeps_no_connection() {
        let ((base, server), client) = (serve_once(HELLO), HttpClient::direct().unwrap());
        let request = request("GET", &[("accept-encoding", "gzip"), ("x-key", "k")]);
        let TimedResponse { head, body, .. } = client.call(&base, &request, 5).unwrap();
        assert_eq!((head.status, head.headers.get("x-id"), &body[..]), (200, Some("7"), &b"hello"[..]));
        let sent = server.join().unwrap().unwrap();
        let mut lines = Vec::from_iter(sent.trim_end().lines());
        lines.sort();
        assert_eq!(
            lines,
            ["GET /a?b=1 HTTP/1.1", "accept: */*", &base.replace("http://", "host: "), "x-key: k"]
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_call_works_from_a_paused_runtime_and_leaves_its_clock_alone() {
        let before = Instant::now();
        assert_eq!(get(&serve_once(HELLO).0, 5).unwrap().body, "hello");
        assert_eq!(before.elapsed(), Duration::ZERO);
    }

    #[test]
    fn a_body_is_limited_as_sent_and_as_decompressed() {
        assert_eq!(failure(get(&serve_once(HELLO).0, 4)), ("its response is over 4 bytes".into(), true));
        let mut packed = Vec::new();
        flate2::read::GzEncoder::new(&[b'a'; 500][..], Default::default()).read_to_end(&mut packed).unwrap();
        let head =
            format!("HTTP/1.1 200 OK\r\ncontent-encoding: gzip\r\ncontent-length: {}\r\n\r\n", packed.len());
        let reply = [head.as_bytes(), &packed].concat();
        let response = get(&serve_once(&reply).0, 500).unwrap();
        assert_eq!((response.body.len(), response.head.headers.get("content-encoding")), (500, None));
        assert_eq!(
            failure(get(&serve_once(&reply).0, 499)).0,
            "it sent a body that unpacks to more than 499 bytes"
        );
    }

    #[test]
    fn only_a_refused_connection_is_known_not_to_have_arrived() {
        // The port is the test's own, and nothing listens on it.
        let closed = tokio::net::TcpSocket::new_v4().unwrap();
        closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
        assert!(!failure(get(&format!("http://{}", closed.local_addr().unwrap()), 5)).1);

        let silent = TcpListener::bind("127.0.0.1:0").unwrap();
        let (base, limit) = (format!("http://{}", silent.local_addr().unwrap()), Duration::from_millis(20));
        let result = HttpClient::direct().unwrap().call_with_timeout(limit, &base, &request("GET", &[]), 5);
        assert_eq!(failure(result), ("it did not answer in time".into(), true));
    }

    #[test]
    fn an_http_proxy_gets_the_absolute_url_and_its_login() {
        let (proxy, server) = serve_once(HELLO);
        let proxies = Matcher::builder().http(proxy.replace("//", "//me:pw@")).build();
        let client = HttpClient::with_proxies(proxies, 0).unwrap();
        client.call("http://pay.invalid", &request("GET", &[]), 5).unwrap();
        let sent = server.join().unwrap().unwrap();
        assert!(sent.starts_with("GET http://pay.invalid/a?b=1 HTTP/1.1\r\n"), "{sent}");
        assert!(sent.contains("proxy-authorization: Basic bWU6cHc=\r\n"), "{sent}");
    }

    #[test]
    fn a_login_in_the_url_becomes_a_header_unless_there_is_one() {
        let built = build_request("https://me:p%77@pay.invalid/v1", &request("POST", &[])).unwrap();
        assert_eq!(built.uri(), "https://pay.invalid/v1/a?b=1");
        assert_eq!(built.headers()[AUTHORIZATION], "Basic bWU6cHc=");
        assert_eq!(built.headers()[CONTENT_LENGTH], "0");
        let built =
            build_request("https://me:pw@pay.invalid", &request("GET", &[("authorization", "own")])).unwrap();
        assert_eq!(built.headers()[AUTHORIZATION], "own");
        assert!(!built.headers().contains_key(CONTENT_LENGTH));
    }

    #[test]
    fn an_invalid_request_is_not_sent() {
        assert_eq!(failure(get("no url", 5)), ("the URL is not valid".into(), false));
        let error = build_request("http://pay.invalid", &request("G T", &[])).unwrap_err();
        assert_eq!(error.cause, "the method is not valid");
    }
}
