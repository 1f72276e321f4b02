use futures::stream::{self, LocalBoxStream};
use futures::{Stream, StreamExt};
use serde_json::Value;

use super::event_loop::{Event, wait};
use crate::bindings::layer::bulwark::direct::waits;
use crate::bindings::layer::bulwark::plugin::chain;
pub use crate::bindings::layer::bulwark::plugin::chain::Failure;
use crate::http::{Head, Request};

/// A response, or a broken connection.
pub type Answer = Result<Response, Failure>;

/// Sends a request towards the backend and waits for the head of its response.
/// Dropping the future ends the wait, but the request still lands.
pub async fn next(request: &Request) -> Answer {
    let Event::Response(answer) = wait(|id| waits::next(id, request)).await else {
        unreachable!("`next` ends with a response")
    };
    let chain::Response { head, body } = answer?;
    Ok(Response { head, body: Body(Source::Host(body)) })
}

/// A response whose body may still be arriving.
pub struct Response {
    /// The status and headers.
    pub head: Head,
    /// The body.
    pub body: Body,
}

impl Response {
    /// A response with a whole body.
    pub fn new(head: Head, body: impl Into<Vec<u8>>) -> Self {
        Self { head, body: Body(Source::Host(chain::Body::Whole(body.into()))) }
    }

    /// A JSON response.
    pub fn json(status: u16, value: &Value) -> Self {
        Self::new(Head::new(status, "application/json"), value.to_string())
    }

    /// A response whose chunks go out as the stream yields them. An error breaks the connection.
    pub fn streamed(head: Head, chunks: impl Stream<Item = Result<Vec<u8>, Failure>> + 'static) -> Self {
        Self { head, body: Body(Source::Local(chunks.boxed_local())) }
    }

    /// Waits for the whole body.
    pub async fn read(self) -> Result<(Head, Vec<u8>), Failure> {
        if let Source::Host(chain::Body::Whole(bytes)) = self.body.0 {
            return Ok((self.head, bytes));
        }
        let mut chunks = self.body.into_chunks();
        let mut bytes = Vec::new();
        while let Some(chunk) = chunks.next().await {
            bytes.extend(chunk?);
        }
        Ok((self.head, bytes))
    }
}

/// A response's body. One that a layer leaves alone is relayed by the host, chunk for chunk.
pub struct Body(pub(super) Source);

pub(super) enum Source {
    Host(chain::Body),
    Local(LocalBoxStream<'static, Result<Vec<u8>, Failure>>),
}

impl Body {
    /// Whether all of it is here, so that reading it holds nothing back.
    pub fn is_whole(&self) -> bool {
        matches!(self.0, Source::Host(chain::Body::Whole(_)))
    }

    /// The chunks, as they arrive. The stream ends after an error.
    pub fn into_chunks(self) -> LocalBoxStream<'static, Result<Vec<u8>, Failure>> {
        match self.0 {
            Source::Local(chunks) => chunks,
            Source::Host(chain::Body::Whole(bytes)) => stream::iter([Ok(bytes)]).boxed_local(),
            Source::Host(chain::Body::Streamed(chunks)) => {
                stream::unfold(Some(chunks), |chunks| async move {
                    let chunks = chunks?;
                    let Event::Chunk(chunk) = wait(|id| waits::read(id, &chunks)).await else {
                        unreachable!("`read` ends with a chunk")
                    };
                    let chunk = chunk.transpose()?;
                    let rest = chunk.is_ok().then_some(chunks);
                    Some((chunk, rest))
                })
                .boxed_local()
            }
        }
    }
}
