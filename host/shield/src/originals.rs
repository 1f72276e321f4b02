//! Keeps each message as it arrived, so that whatever the fixes leave alone is forwarded byte for byte.
//! The fixes see messages as in a trial: decompressed, and without framing. The plugin contract has no call
//! ids, so a message that comes out of the fixes is matched to its original by content.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bulwark_common::coding::{Decoder, decompress};
use bulwark_common::http::{Chunks, Disconnected, Head, Headers, Request};
use bulwark_http::relay::Payload;
use bulwark_http::upstream::{Body, Silence};
use bulwark_http::{relay, upstream};
use bulwark_sim::{Outside, Response};
use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH};
use http::{HeaderMap, HeaderName, StatusCode, request, response};
use http_body::Body as _;
use hyper::body::Incoming;

use crate::services::Services;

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
pub struct Call {
    /// The request as the fixes see it.
    pub request: Request,
    pub parts: request::Parts,
    pub body: Bytes,
    /// Whether a fix on its route may read a streamed response, which must then be decompressed.
    pub reads_streams: bool,
    /// Whether `timeout-retry` reads the response first. It must see bytes as they arrive, even compressed.
    pub is_timed: bool,
    pub responses: Mutex<VecDeque<Arc<Heard>>>,
}

/// A response as it arrived from a service.
pub struct Heard {
    /// The head as the fixes see it.
    head: Head,
    parts: response::Parts,
    /// The compressed bytes so far, up to `limits.body_bytes`, if the fixes get the body decompressed.
    packed: Option<Mutex<Vec<u8>>>,
}

/// The original requests and responses of one run's open calls.
pub struct Originals {
    services: Arc<Services>,
    calls: Mutex<VecDeque<Arc<Call>>>,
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

impl Call {
    /// Rebuilds the agent's original request, with the headers that the fixes have changed in `request`.
    fn as_sent(&self, request: &Request) -> http::Request<Body> {
        let mut parts = self.parts.clone();
        if request.headers != self.request.headers {
            apply_changes(&mut parts.headers, &self.request.headers, &request.headers);
        }
        relay::with_body(parts, Payload::Whole(self.body.clone()))
    }
}

impl Heard {
    /// Streams the body, and keeps a copy of its first `max_bytes`.
    fn keeping(self: &Arc<Self>, body: Incoming, max_bytes: u64) -> Chunks {
        let heard = self.clone();
        let keep = move |piece: &Bytes| {
            let packed = heard.packed.iter().map(lock);
            packed
                .filter(|packed| packed.len() as u64 <= max_bytes)
                .for_each(|mut packed| packed.extend(piece));
        };
        relay::chunks(body).inspect_ok(keep).boxed()
    }

    /// Returns the original compressed bytes, if they decompress to `plain`.
    fn packed_as(&self, plain: &Bytes) -> Option<Bytes> {
        let (encoding, packed) =
            (self.parts.headers.get(CONTENT_ENCODING)?.to_str().ok()?, lock(self.packed.as_ref()?));
        let is_same =
            decompress(encoding, &packed, plain.len() as u64).is_ok_and(|unpacked| unpacked == *plain);
        is_same.then(|| packed.clone().into())
    }
}

impl Originals {
    pub fn new(services: Arc<Services>) -> Self {
        Self { services, calls: Mutex::default() }
    }

    /// Keeps the call until it is closed, or long after the agent has let go of it.
    pub fn open(&self, call: Call) -> Arc<Call> {
        let (call, mut calls) = (Arc::new(call), lock(&self.calls));
        let is_abandoned = |call: &Arc<Call>| Arc::strong_count(call) == 1;
        if calls.iter().filter(|call| is_abandoned(call)).count() > MAX_ABANDONED {
            calls.iter().position(is_abandoned).map(|oldest| calls.remove(oldest));
        }
        calls.push_back(call.clone());
        call
    }

    pub fn close(&self, call: &Arc<Call>) {
        lock(&self.calls).retain(|other| !Arc::ptr_eq(other, call));
    }

    /// The calls that `request` could be, the likeliest first.
    fn matching(&self, request: &Request) -> Vec<Arc<Call>> {
        let is_same = |call: &&Arc<Call>| call.request.is_same_but_for_headers(request);
        let mut calls: Vec<_> = lock(&self.calls).iter().rev().filter(is_same).cloned().collect();
        let has_changed = |field: &&(String, String)| !request.headers.fields().contains(field);
        calls.sort_by_key(|call| call.request.headers.fields().iter().filter(has_changed).count());
        calls
    }
}

/// Turns the fixes' `response` to `call` into the agent's, restoring what they left alone. `keeps_length`
/// says that none of the fixes changes the length of a body that it streams.
pub fn restore(call: &Call, response: Response, keeps_length: bool) -> http::Response<Chunks> {
    let candidates: Vec<_> =
        lock(&call.responses).iter().rev().filter(|heard| heard.head == response.head).cloned().collect();
    let Some(latest) = candidates.first() else { return response.into_http() };
    let as_packed = response
        .whole_body()
        .and_then(|plain| candidates.iter().find_map(|heard| Some((heard, heard.packed_as(plain)?))));
    if let Some((heard, packed)) = as_packed {
        return http::Response::from_parts(heard.parts.clone(), stream::iter([Ok(packed)]).boxed());
    }
    let mut parts = latest.parts.clone();
    let length = parts.headers.get(CONTENT_LENGTH).cloned();
    let has_no_body = call.parts.method == http::Method::HEAD || parts.status == StatusCode::NOT_MODIFIED;
    let is_unpacked = latest.packed.is_some();
    let length = match response.whole_body() {
        _ if has_no_body => length,
        Some(body) => length.map(|_| body.len().into()),
        None => {
            let is_certain = candidates.iter().all(|heard| {
                heard.packed.is_none() && heard.parts.headers.get(CONTENT_LENGTH) == length.as_ref()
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
async fn promptly(head: Head, body: Incoming, max_bytes: u64) -> Response {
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
async fn hear(
    response: http::Response<Incoming>,
    call: Option<&Call>,
    max_bytes: u64,
) -> Result<(Response, Vec<Arc<Heard>>), String> {
    let (parts, body) = response.into_parts();
    let head = upstream::head_of(&parts)?;
    let mut plain_head = head.clone();
    plain_head.headers.retain(|name| name != "content-encoding");
    let heard = |head: &Head, packed: Option<Vec<u8>>| {
        Arc::new(Heard { head: head.clone(), parts: parts.clone(), packed: packed.map(Mutex::new) })
    };
    let encoding = head.headers.get("content-encoding").filter(|_| !body.is_end_stream());
    let is_stream = head.headers.get("content-type").is_some_and(bulwark_protocols::is_stream);
    let decoder = encoding
        .filter(|_| is_stream && call.is_none_or(|call| call.reads_streams))
        .and_then(|encoding| Decoder::new(encoding, MAX_UNPACKED_SLICE_BYTES));
    if let Some(mut decoder) = decoder {
        let heard = heard(&plain_head, Some(Vec::new()));
        let slices = heard.keeping(body, max_bytes).map_ok(slices_of).try_flatten();
        let plain = slices.map(move |slice| decoder.push(&slice?).map(Bytes::from).map_err(|_| Disconnected));
        return Ok((Response::streamed(plain_head, plain.boxed()), vec![heard]));
    }
    let as_it_came = heard(&head, None);
    let Some(encoding) = encoding.filter(|_| !is_stream) else {
        return Ok((promptly(head.clone(), body, max_bytes).await, vec![as_it_came]));
    };
    if parts.status.is_success() && call.is_some_and(|call| call.is_timed) {
        let unpacked = heard(&plain_head, Some(Vec::new()));
        return Ok((
            Response::streamed(head.clone(), unpacked.keeping(body, max_bytes)),
            vec![as_it_came, unpacked],
        ));
    }
    Ok(match Payload::read(relay::chunks(body), max_bytes).await.map_err(|_| "its response was cut")? {
        Payload::TooLong(chunks) => (Response::streamed(head.clone(), chunks), vec![as_it_came]),
        Payload::Whole(packed) => match decompress(encoding, &packed, max_bytes) {
            Ok(plain) => (
                Response::whole(plain_head.clone(), plain.into()),
                vec![heard(&plain_head, Some(packed.into()))],
            ),
            Err(_) => (Response::whole(head.clone(), packed), vec![as_it_came]),
        },
    })
}

impl Outside for Originals {
    fn send(&self, request: Request) -> BoxFuture<'static, Result<Response, Disconnected>> {
        let (services, calls) = (self.services.clone(), self.matching(&request));
        let exchange = async move {
            let outgoing = match calls.first() {
                Some(call) => call.as_sent(&request),
                None => upstream::compose(&services.origins[request.service], &request)
                    .map_err(|_| Disconnected)?,
            };
            let response = match services.send(request.service, outgoing).await {
                Ok(response) => response,
                Err(Silence { may_have_landed: false, .. }) => return Ok(Response::not_connected()),
                Err(_) => return Err(Disconnected),
            };
            let heard =
                hear(response, calls.first().map(Arc::as_ref), services.target.limits.body_bytes).await;
            let (response, heard) = heard
                .inspect_err(|cause| services.report(request.service, cause))
                .map_err(|_| Disconnected)?;
            for call in &calls {
                let mut responses = lock(&call.responses);
                responses.extend(heard.iter().cloned());
                let excess = responses.len().saturating_sub(heard.len() * MAX_RESPONSES.max(calls.len()));
                responses.drain(..excess);
            }
            Ok(response)
        };
        exchange.boxed()
    }

    fn tell(&self, line: &str) {
        (self.services.tell)(line);
    }
}
