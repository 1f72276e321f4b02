//! Responses on their way from one party in a trial to the next.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bulwark_common::http::{Chunks, Disconnected, HEAD_LENGTH, Head, Headers};
use bulwark_protocols::{NOT_CONNECTED, is_stream};
use bytes::Bytes;
use futures::stream;
use http::StatusCode;
use http::header::CONTENT_LENGTH;
use tokio::sync::{SetOnce, mpsc, oneshot};

/// How many chunks a body's writer may get ahead of its reader.
const CHUNKS_BUFFERED: usize = 1_024;

pub enum ResponseBody {
    Whole(Bytes),
    Streamed(Chunks),
}

pub struct Response {
    pub head: Head,
    pub(crate) body: ResponseBody,
}

impl Response {
    pub fn whole(head: Head, body: Bytes) -> Self {
        Self { head, body: ResponseBody::Whole(body) }
    }

    pub fn streamed(head: Head, chunks: Chunks) -> Self {
        Self { head, body: ResponseBody::Streamed(chunks) }
    }

    /// Makes the response that means "could not connect". Only the built-in fixes see it as a response.
    pub fn not_connected() -> Self {
        let head = Head::new(502, vec![(NOT_CONNECTED.into(), "true".into())]);
        Self::whole(head.expect("a valid head"), Bytes::new())
    }

    /// Turns the "could not connect" response into `Disconnected`, and returns any other unchanged.
    pub(crate) fn check_connected(self) -> Result<Self, Disconnected> {
        if self.head.headers.get(NOT_CONNECTED).is_some() { Err(Disconnected) } else { Ok(self) }
    }

    /// Returns the body, unless it is streamed.
    pub fn whole_body(&self) -> Option<&Bytes> {
        if let ResponseBody::Whole(bytes) = &self.body { Some(bytes) } else { None }
    }

    /// Undoes the `content-encoding` of a whole body. A stream, or a body that cannot be unpacked, stays as it is.
    pub(crate) fn decompress(&mut self, max_bytes: u64) {
        if let ResponseBody::Whole(body) = &mut self.body
            && !body.is_empty()
            && self.head.headers.get("content-encoding").is_some()
            && !self.head.headers.get("content-type").is_some_and(is_stream)
            && let Ok(plain) = self.head.headers.decompress_body(body.to_vec(), max_bytes)
        {
            *body = plain.into();
        }
    }

    pub(crate) fn not_found(message: &str) -> Self {
        Self::json(404, serde_json::json!({"error": {"code": "not_found", "message": message}}).to_string())
    }

    pub(crate) fn json(status: u16, body: String) -> Self {
        Self::whole(Head { status, headers: Headers::content_type("application/json") }, body.into())
    }

    /// Converts to an `http` response, with a `content-length` if the body is whole.
    pub fn into_http(self) -> http::Response<Chunks> {
        let mut headers = self.head.headers.to_map();
        let head_length = headers.remove(HEAD_LENGTH);
        let chunks: Chunks = match self.body {
            ResponseBody::Streamed(chunks) => chunks,
            ResponseBody::Whole(bytes) => {
                headers.insert(CONTENT_LENGTH, bytes.len().into());
                Box::pin(stream::iter((!bytes.is_empty()).then_some(Ok(bytes))))
            }
        };
        if let Some(length) = head_length {
            headers.insert(CONTENT_LENGTH, length);
        }
        let mut response = http::Response::new(chunks);
        *response.status_mut() = StatusCode::from_u16(self.head.status).expect("a head's status is valid");
        *response.headers_mut() = headers;
        response
    }
}

/// A signal that is set once a caller has stopped waiting for its response.
pub type HangUp = Arc<SetOnce<()>>;

/// Creates the channel that carries the response to one request.
pub fn response_channel() -> (Responder, PendingResponse) {
    let (sender, receiver) = oneshot::channel();
    let gone = Arc::new(SetOnce::new());
    (Responder { sender, gone: gone.clone() }, PendingResponse { receiver, gone })
}

/// The sending end of a response channel. Dropping it breaks the connection.
pub struct Responder {
    sender: oneshot::Sender<Response>,
    pub gone: HangUp,
}

impl Responder {
    pub fn respond(self, response: Response) {
        // The caller may have given up.
        let _ = self.sender.send(response);
    }

    /// Waits until the caller has stopped waiting for the response.
    pub fn gone(&self) -> impl Future<Output = ()> + Send + use<> {
        let gone = self.gone.clone();
        async move { *gone.wait().await }
    }
}

/// The receiving end of a response channel. Dropping it hangs up, but the request is still delivered.
pub struct PendingResponse {
    receiver: oneshot::Receiver<Response>,
    gone: HangUp,
}

impl Drop for PendingResponse {
    fn drop(&mut self) {
        let _ = self.gone.set(());
    }
}

impl Future for PendingResponse {
    type Output = Result<Response, Disconnected>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.receiver).poll(context).map_err(|_| Disconnected)
    }
}

/// The sending end of a streamed body. `None` is its clean end; dropping it sooner breaks the connection.
pub type ChunkSender = mpsc::Sender<Option<Bytes>>;

pub fn chunk_channel() -> (ChunkSender, Chunks) {
    let (sender, receiver) = mpsc::channel::<Option<Bytes>>(CHUNKS_BUFFERED);
    let chunks = stream::try_unfold(receiver, |mut receiver| async move {
        Ok(receiver.recv().await.ok_or(Disconnected)?.map(|chunk| (chunk, receiver)))
    });
    (sender, Box::pin(chunks))
}
