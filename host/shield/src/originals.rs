//! Keeps each message as it arrived, so that whatever the fixes leave alone is forwarded byte for byte.
//! The fixes see messages as in a trial: decompressed, and without framing. The plugin contract has no call
//! ids, so a message that comes out of the fixes is matched to its original by content.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bulwark_common::encoding::{Decoder, decompress};
use bulwark_common::http::{Chunks, Disconnected, Head, Headers, Request};
use bulwark_http::client::{RequestBody, TransportError};
use bulwark_http::relay::BufferedBody;
use bulwark_http::{client, relay};
use bulwark_sim::{ProductionIo, Response};
use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH};
use http::{HeaderMap, HeaderName, StatusCode, request, response};
use http_body::Body as _;
use hyper::body::Incoming;

use crate::services::RealServices;

/// How long to wait for a body of known length to arrive in one piece, which is cheaper for the fixes.
const WHOLE_BODY_WAIT: Duration = Duration::from_millis(1);
/// A compressed stream is unpacked in slices of this size, so that it makes no difference how much arrives at once.
const SLICE_BYTES: usize = 1 << 10;
/// The most that one slice may decompress to. Only a decompression bomb comes near it.
const MAX_UNPACKED_SLICE_BYTES: u64 = 16 << 20;
/// The most calls to keep that the agent has given up on, and that a fix may still send again.
const MAX_ABANDONED: usize = 16;
/// The most responses to keep for one call. A call has several if a fix retries it.
const MAX_RESPONSES: usize = 64;

/// One of the agent's requests, kept while the fixes handle it.
pub struct OriginalCall {
    /// The request as the fixes see it.
    pub request: Request,
    pub parts: request::Parts,
    pub body: Bytes,
    /// Whether a fix on its route may read a streamed response, which must then be decompressed.
    pub reads_streams: bool,
    /// Whether `timeout-retry` reads the response first. It must see bytes as they arrive, even compressed.
    pub is_timed: bool,
    pub responses: Mutex<VecDeque<Arc<OriginalResponse>>>,
}

/// A response as it arrived from a service.
pub struct OriginalResponse {
    /// The head as the fixes see it.
    head: Head,
    parts: response::Parts,
    /// The compressed bytes so far, up to `limits.body_bytes`, if the fixes get the body decompressed.
    compressed: Option<Mutex<Vec<u8>>>,
}

/// The original requests and responses of one run's open calls.
pub struct Originals {
    services: Arc<RealServices>,
    calls: Mutex<VecDeque<Arc<OriginalCall>>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no holder panics")
}

/// Applies to `original` the header changes that the fixes made, from `before` to `after`.
fn apply_changes(original: &mut HeaderMap, before: &Headers, after: &Headers) {
    let (before, after) = (before.to_map(), after.to_map());
    let is_changed = |name: &HeaderName| before.get_all(name) != after.get_all(name);
    relay::remove_headers(original, is_changed);
    after
        .iter()
        .filter(|(name, _)| is_changed(name))
        .for_each(|(name, value)| _ = original.append(name, value.clone()));
}

impl OriginalCall {
    /// Rebuilds the agent's original request, with the headers that the fixes have changed in `request`.
    fn rebuild_request(&self, request: &Request) -> http::Request<RequestBody> {
        let mut parts = self.parts.clone();
        if request.headers != self.request.headers {
            apply_changes(&mut parts.headers, &self.request.headers, &request.headers);
        }
        relay::with_body(parts, BufferedBody::Whole(self.body.clone()))
    }
}

impl OriginalResponse {
    /// Streams the body, and keeps a copy of its first `max_bytes`.
    fn stream_and_keep(self: &Arc<Self>, body: Incoming, max_bytes: u64) -> Chunks {
        let received = self.clone();
        let keep = move |piece: &Bytes| {
            let packed = received.compressed.iter().map(lock);
            packed
                .filter(|packed| packed.len() as u64 <= max_bytes)
                .for_each(|mut packed| packed.extend(piece));
        };
        relay::chunks(body).inspect_ok(keep).boxed()
    }

    /// Returns the original compressed bytes, if they decompress to `plain`.
    fn compressed_form_of(&self, plain: &Bytes) -> Option<Bytes> {
        let (encoding, packed) =
            (self.parts.headers.get(CONTENT_ENCODING)?.to_str().ok()?, lock(self.compressed.as_ref()?));
        let is_same =
            decompress(encoding, &packed, plain.len() as u64).is_ok_and(|unpacked| unpacked == *plain);
        is_same.then(|| packed.clone().into())
    }
}

impl Originals {
    pub fn new(services: Arc<RealServices>) -> Self {
        Self { services, calls: Mutex::default() }
    }

    /// Keeps the call until it is closed, or long after the agent has let go of it.
    pub fn open(&self, call: OriginalCall) -> Arc<OriginalCall> {
        let (call, mut calls) = (Arc::new(call), lock(&self.calls));
        let is_abandoned = |call: &Arc<OriginalCall>| Arc::strong_count(call) == 1;
        if calls.iter().filter(|call| is_abandoned(call)).count() > MAX_ABANDONED {
            calls.iter().position(is_abandoned).map(|oldest| calls.remove(oldest));
        }
        calls.push_back(call.clone());
        call
    }

    pub fn close(&self, call: &Arc<OriginalCall>) {
        lock(&self.calls).retain(|other| !Arc::ptr_eq(other, call));
    }

    /// The calls that `request` could be, the likeliest first.
    fn matching(&self, request: &Request) -> Vec<Arc<OriginalCall>> {
        let is_same = |call: &&Arc<OriginalCall>| call.request.eq_ignoring_headers(request);
        let mut calls: Vec<_> = lock(&self.calls).iter().rev().filter(is_same).cloned().collect();
        let has_changed = |field: &&(String, String)| !request.headers.fields().contains(field);
        calls.sort_by_key(|call| call.request.headers.fields().iter().filter(has_changed).count());
        calls
    }
}

/// Turns the fixes' `response` to `call` into the agent's, restoring what they left alone. `keeps_length`
/// says that none of the fixes changes the length of a body that it streams.
pub fn restore(call: &OriginalCall, response: Response, keeps_length: bool) -> http::Response<Chunks> {
    let candidates: Vec<_> = lock(&call.responses)
        .iter()
        .rev()
        .filter(|received| received.head == response.head)
        .cloned()
        .collect();
    let Some(latest) = candidates.first() else { return response.into_http() };
    let as_packed = response.whole_body().and_then(|plain| {
        candidates.iter().find_map(|received| Some((received, received.compressed_form_of(plain)?)))
    });
    if let Some((received, packed)) = as_packed {
        return http::Response::from_parts(received.parts.clone(), stream::iter([Ok(packed)]).boxed());
    }
    let mut parts = latest.parts.clone();
    let length = parts.headers.get(CONTENT_LENGTH).cloned();
    let has_no_body = call.parts.method == http::Method::HEAD || parts.status == StatusCode::NOT_MODIFIED;
    let is_unpacked = latest.compressed.is_some();
    let length = match response.whole_body() {
        _ if has_no_body => length,
        Some(body) => length.map(|_| body.len().into()),
        None => {
            let is_certain = candidates.iter().all(|received| {
                received.compressed.is_none() && received.parts.headers.get(CONTENT_LENGTH) == length.as_ref()
            });
            length.filter(|_| keeps_length && is_certain)
        }
    };
    relay::remove_headers(&mut parts.headers, |name| {
        (name == CONTENT_LENGTH && length.is_none()) || (name == CONTENT_ENCODING && is_unpacked)
    });
    length.map(|length| parts.headers.insert(CONTENT_LENGTH, length));
    http::Response::from_parts(parts, response.into_http().into_body())
}

/// Makes a response with a whole body if it arrives at once, and otherwise with a streamed one.
async fn whole_or_streamed(head: Head, body: Incoming, max_bytes: u64) -> Response {
    let (length, mut chunks) = (body.size_hint().exact(), relay::chunks(body));
    let first = match length.filter(|length| *length <= max_bytes) {
        Some(0) => return Response::whole(head, Bytes::new()),
        None => None,
        Some(length) => match tokio::time::timeout(WHOLE_BODY_WAIT, chunks.next()).await {
            Ok(Some(Ok(chunk))) if chunk.len() as u64 == length => return Response::whole(head, chunk),
            first => first.ok().flatten(),
        },
    };
    Response::streamed(head, stream::iter(first).chain(chunks).boxed())
}

fn slices_of(piece: Bytes) -> Chunks {
    let slices: Vec<_> = piece.chunks(SLICE_BYTES).map(|slice| Ok(piece.slice_ref(slice))).collect();
    stream::iter(slices).boxed()
}

/// Converts a service's response for the fixes, and returns its original under each head they may see.
/// A body that cannot be unpacked keeps its `content-encoding`. A request of a fix's own has no `call`.
async fn decode_response(
    response: http::Response<Incoming>,
    call: Option<&OriginalCall>,
    max_bytes: u64,
) -> Result<(Response, Vec<Arc<OriginalResponse>>), String> {
    let (parts, body) = response.into_parts();
    let head = client::head_of(&parts)?;
    let mut plain_head = head.clone();
    plain_head.headers.retain(|name| name != "content-encoding");
    let received = |head: &Head, packed: Option<Vec<u8>>| {
        Arc::new(OriginalResponse {
            head: head.clone(),
            parts: parts.clone(),
            compressed: packed.map(Mutex::new),
        })
    };
    let encoding = head.headers.get("content-encoding").filter(|_| !body.is_end_stream());
    let is_stream = head.headers.get("content-type").is_some_and(bulwark_protocols::is_stream);
    let decoder = encoding
        .filter(|_| is_stream && call.is_none_or(|call| call.reads_streams))
        .and_then(|encoding| Decoder::new(encoding, MAX_UNPACKED_SLICE_BYTES));
    if let Some(mut decoder) = decoder {
        let received = received(&plain_head, Some(Vec::new()));
        let slices = received.stream_and_keep(body, max_bytes).map_ok(slices_of).try_flatten();
        let plain = slices.map(move |slice| decoder.push(&slice?).map(Bytes::from).map_err(|_| Disconnected));
        return Ok((Response::streamed(plain_head, plain.boxed()), vec![received]));
    }
    let unchanged = received(&head, None);
    let Some(encoding) = encoding.filter(|_| !is_stream) else {
        return Ok((whole_or_streamed(head.clone(), body, max_bytes).await, vec![unchanged]));
    };
    if parts.status.is_success() && call.is_some_and(|call| call.is_timed) {
        let unpacked = received(&plain_head, Some(Vec::new()));
        return Ok((
            Response::streamed(head.clone(), unpacked.stream_and_keep(body, max_bytes)),
            vec![unchanged, unpacked],
        ));
    }
    Ok(
        match BufferedBody::read(relay::chunks(body), max_bytes).await.map_err(|_| "its response was cut")? {
            BufferedBody::TooLong(chunks) => (Response::streamed(head.clone(), chunks), vec![unchanged]),
            BufferedBody::Whole(packed) => match decompress(encoding, &packed, max_bytes) {
                Ok(plain) => (
                    Response::whole(plain_head.clone(), plain.into()),
                    vec![received(&plain_head, Some(packed.into()))],
                ),
                Err(_) => (Response::whole(head.clone(), packed), vec![unchanged]),
            },
        },
    )
}

impl ProductionIo for Originals {
    fn send(&self, request: Request) -> BoxFuture<'static, Result<Response, Disconnected>> {
        let (services, calls) = (self.services.clone(), self.matching(&request));
        let exchange = async move {
            let outgoing = match calls.first() {
                Some(call) => call.rebuild_request(&request),
                None => client::build_request(&services.origins[request.service], &request)
                    .map_err(|_| Disconnected)?,
            };
            let response = match services.send(request.service, outgoing).await {
                Ok(response) => response,
                Err(TransportError { may_have_arrived: false, .. }) => return Ok(Response::not_connected()),
                Err(_) => return Err(Disconnected),
            };
            let received =
                decode_response(response, calls.first().map(Arc::as_ref), services.target.limits.body_bytes)
                    .await;
            let (response, received) = received
                .inspect_err(|cause| services.log_unreachable(request.service, cause))
                .map_err(|_| Disconnected)?;
            for call in &calls {
                let mut responses = lock(&call.responses);
                responses.extend(received.iter().cloned());
                let excess = responses.len().saturating_sub(received.len() * MAX_RESPONSES.max(calls.len()));
                responses.drain(..excess);
            }
            Ok(response)
        };
        exchange.boxed()
    }

    fn log(&self, line: &str) {
        (self.services.log)(line);
    }
}
