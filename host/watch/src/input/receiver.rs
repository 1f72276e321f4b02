//! Receives OTLP over HTTP. An export is acknowledged only once it is on disk.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use axum::body::to_bytes;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use bulwark_common::InputError;
use bulwark_common::encoding::{DecompressError, decompress};
use bulwark_common::seed::Digest;
use prost::Message;
use serde_json::json;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::export;
use crate::episode::ObservedSpan;
use crate::limits::MAX_EXPORT_BYTES;

pub const TOKEN_VARIABLE: &str = "BULWARK_WATCH_TOKEN";
const PROTOBUF: &str = "application/x-protobuf";
const JSON: &str = "application/json";
/// How many exports are received at once. This bounds the memory that their bodies take.
const EXPORTS_AT_ONCE: usize = 8;
const EXPORT_TIMEOUT: Duration = Duration::from_secs(30);

/// A callback that stores spans, and returns how many it rejected.
pub type SpanSink = Box<dyn Fn(Vec<ObservedSpan>) -> Result<u64> + Send + Sync>;
type ExportRejection = (StatusCode, String);

pub struct OtlpReceiver {
    listener: TcpListener,
    credential: Option<Digest>,
}

struct ReceiverState {
    credential: Option<Digest>,
    sink: SpanSink,
    permits: Semaphore,
    log: fn(&str),
}

/// The message `google.rpc.Status`. It also serves as `ExportTracePartialSuccess`, which has the same fields.
#[derive(Message)]
struct RpcStatus {
    #[prost(int64, tag = "1")]
    number: i64,
    #[prost(string, tag = "2")]
    message: String,
}

#[derive(Message)]
struct ExportResponse {
    #[prost(message, optional, tag = "1")]
    partial_success: Option<RpcStatus>,
}

fn header_text(headers: &HeaderMap, name: header::HeaderName) -> &str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

fn too_large() -> ExportRejection {
    (StatusCode::PAYLOAD_TOO_LARGE, format!("an export is at most {} MiB", MAX_EXPORT_BYTES >> 20))
}

fn decode(body: &[u8], encoding: &str, is_json: bool) -> Result<Vec<ObservedSpan>, ExportRejection> {
    let bad = |problem: String| (StatusCode::BAD_REQUEST, format!("the export {problem}"));
    let body = decompress(encoding, body, MAX_EXPORT_BYTES).map_err(|error| match error {
        DecompressError::TooLarge(_) => too_large(),
        error => bad(format!("has a body {error}")),
    })?;
    export::from_body(&body, is_json).map_err(|error| bad(error.to_string()))
}

impl ReceiverState {
    async fn receive(self: &Arc<Self>, request: Request, kind: &str) -> Result<u64, ExportRejection> {
        let (head, body) = request.into_parts();
        let unavailable = |why: String| (StatusCode::SERVICE_UNAVAILABLE, why);
        if head.headers.contains_key(header::ORIGIN) {
            return Err((StatusCode::FORBIDDEN, "a web page cannot send traces".into()));
        }
        let credential = Digest::of(header_text(&head.headers, header::AUTHORIZATION));
        if self.credential.is_some_and(|own| own != credential) {
            let advice = "send the watchdog's token as `Authorization: Bearer TOKEN`";
            return Err((StatusCode::UNAUTHORIZED, advice.into()));
        }
        if ![PROTOBUF, JSON].contains(&kind) {
            return Err((StatusCode::UNSUPPORTED_MEDIA_TYPE, format!("an export is {PROTOBUF} or {JSON}")));
        }
        if header_text(&head.headers, header::CONTENT_LENGTH).parse().unwrap_or(0u64) > MAX_EXPORT_BYTES {
            return Err(too_large());
        }
        let permit = timeout(EXPORT_TIMEOUT, self.permits.acquire()).await;
        let _permit = permit.map_err(|_| unavailable("too many exports are coming in".into()))?;
        let body = timeout(EXPORT_TIMEOUT, to_bytes(body, MAX_EXPORT_BYTES as usize)).await;
        let body = body
            .map_err(|_| (StatusCode::REQUEST_TIMEOUT, "the export came too slowly".to_owned()))?
            .map_err(|_| too_large())?;
        let (state, is_json) = (self.clone(), kind == JSON);
        let store = move || {
            let spans = decode(&body, header_text(&head.headers, header::CONTENT_ENCODING), is_json)?;
            (state.sink)(spans).map_err(|error| unavailable(format!("the export was not stored: {error:#}")))
        };
        tokio::task::spawn_blocking(store).await.map_err(|error| unavailable(error.to_string()))?
    }
}

async fn handle_export(State(state): State<Arc<ReceiverState>>, request: Request) -> Response {
    let content_type = header_text(request.headers(), header::CONTENT_TYPE);
    let kind = content_type.split(';').next().unwrap_or_default().trim().to_lowercase();
    let (status, json, protobuf) = match state.receive(request, &kind).await {
        Ok(0) => (StatusCode::OK, json!({}), Vec::new()),
        Ok(rejected) => {
            let message = "their traces are over the watchdog's limits".to_owned();
            let partial = json!({"rejectedSpans": rejected.to_string(), "errorMessage": message});
            let response =
                ExportResponse { partial_success: Some(RpcStatus { number: rejected as i64, message }) };
            (StatusCode::OK, json!({"partialSuccess": partial}), response.encode_to_vec())
        }
        Err((status, message)) => {
            (state.log)(&format!("refused an export ({}): {message}", status.as_u16()));
            (status, json!({"message": message}), RpcStatus { number: 0, message }.encode_to_vec())
        }
    };
    let (kind, body) = if kind == PROTOBUF { (PROTOBUF, protobuf) } else { (JSON, json.to_string().into()) };
    (status, [(header::CONTENT_TYPE, kind)], body).into_response()
}

impl OtlpReceiver {
    pub fn bind(address: SocketAddr, token: Option<String>) -> Result<Self, InputError> {
        if token.is_none() && !address.ip().is_loopback() {
            let risk =
                format!("{address} is beyond loopback, so anybody who reaches it could get an agent paused");
            let hint = format!("set {TOKEN_VARIABLE} to a secret, which exporters send as a bearer token");
            return Err(InputError::new(risk).hint(hint));
        }
        let listener = TcpListener::bind(address).map_err(|error| {
            InputError::new(format!("cannot listen on {address}: {error}"))
                .hint("choose another address with `--listen`")
        })?;
        Ok(Self { listener, credential: token.map(|token| Digest::of(format!("Bearer {token}"))) })
    }

    pub fn address(&self) -> std::io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    pub(crate) fn serve(self, sink: SpanSink, log: fn(&str)) -> Result<()> {
        let permits = Semaphore::new(EXPORTS_AT_ONCE);
        let state = Arc::new(ReceiverState { credential: self.credential, sink, permits, log });
        let routes =
            Router::new().route("/v1/traces", post(handle_export)).route("/health", get(async || "ok\n"));
        self.listener.set_nonblocking(true)?;
        // One export is unpacked at a time.
        let runtime =
            tokio::runtime::Builder::new_current_thread().max_blocking_threads(1).enable_all().build()?;
        let _entered = runtime.enter();
        let server = axum::serve(tokio::net::TcpListener::from_std(self.listener)?, routes.with_state(state));
        Ok(runtime.block_on(server.into_future())?)
    }
}
