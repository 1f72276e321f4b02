//! The `chain` and `control` interfaces.

use std::sync::Arc;

use bulwark_core::limits::{LAYER_REQUEST_FACTOR, MAX_NOTE_CHARS};
use bulwark_core::text::clip;
use bulwark_core::trace::Happening;
use futures::StreamExt;
use tokio::sync::Mutex;
use wasmtime::Result;
use wasmtime::component::{Accessor, HasSelf, Resource};

use super::expressions::ExpressionCache;
use crate::bindings::{self, chain, control, types};
use crate::clock::sleep_ms;
use crate::message::{self, Body, ChunkSender, Chunks, Disconnected, Pending, Responder, Response};
use crate::sandbox::{Downfall, Sandbox, exceeded, malformed};

/// Each trial has a world of its own, so the id need not be unique, and must not give away the seed.
const RUN_ID: &str = "trial";

type Host = Sandbox<LayerState>;
type Data = HasSelf<Host>;

pub struct LayerState {
    /// Where in the stack this layer's requests go on from.
    next_position: usize,
    requests: u64,
    sent_bytes: u64,
    pub(super) expressions: Arc<ExpressionCache>,
    pub(super) expression_cost: u64,
}

impl LayerState {
    pub fn new(next_position: usize, expressions: Arc<ExpressionCache>) -> Self {
        Self { next_position, requests: 0, sent_bytes: 0, expressions, expression_cost: 0 }
    }
}

pub struct SharedChunks(Arc<Mutex<Chunks>>);

pub struct Caller {
    endpoint: usize,
    responder: Option<Responder>,
    stream: Option<ChunkSender>,
    streamed_bytes: usize,
}

impl Caller {
    pub fn new(endpoint: usize, responder: Responder) -> Self {
        Self { endpoint, responder: Some(responder), stream: None, streamed_bytes: 0 }
    }

    fn take_responder(&mut self) -> Result<Responder> {
        self.responder.take().ok_or_else(|| malformed("two responses to one request".into()))
    }
}

impl Host {
    /// Counts `bytes` more that the layer sends, in a body that now holds `body_bytes`.
    fn charge(&mut self, bytes: usize, body_bytes: usize) -> Result<()> {
        let limits = self.trial.target.limits;
        self.own.sent_bytes += bytes as u64;
        if body_bytes as u64 > limits.body_bytes {
            return exceeded(format!(
                "sent a body of more than {} bytes (limits.body_bytes)",
                limits.body_bytes
            ));
        }
        if self.own.sent_bytes > limits.traffic_bytes {
            return exceeded(format!(
                "sent more than {} bytes in all (limits.traffic_bytes)",
                limits.traffic_bytes
            ));
        }
        Ok(())
    }

    fn forward(&mut self, request: types::Request) -> Result<Pending> {
        let limit = self.trial.target.limits.requests * LAYER_REQUEST_FACTOR;
        self.own.requests += 1;
        if self.own.requests > limit {
            return exceeded(format!(
                "sent more than {limit} requests ({LAYER_REQUEST_FACTOR} times limits.requests)"
            ));
        }
        let head_bytes = request.path.len()
            + request.headers.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>();
        self.charge(head_bytes + request.body.len(), request.body.len())?;
        let request = bindings::from_guest(&self.trial.target, request).map_err(malformed)?;
        Ok(match self.trial.route(&self.party, request) {
            Ok(routed) => self.trial.dispatch(self.own.next_position, routed),
            Err(not_found) => {
                let (responder, pending) = message::exchange();
                responder.respond(not_found);
                pending
            }
        })
    }
}

impl From<Disconnected> for chain::Failure {
    fn from(_: Disconnected) -> Self {
        Self::Disconnected
    }
}

impl chain::Host for Host {}

impl<T: Send> chain::HostWithStore<T> for Data {
    async fn next(
        accessor: &Accessor<T, Self>,
        request: types::Request,
    ) -> Result<Result<chain::Response, chain::Failure>> {
        let Response { head, body } = match accessor.with(|mut store| store.get().forward(request))?.await {
            Ok(response) => response,
            Err(broken) => return Ok(Err(broken.into())),
        };
        let body = match body {
            Body::Whole(bytes) => chain::Body::Whole(bytes.into()),
            Body::Streamed(chunks) => chain::Body::Streamed(
                accessor
                    .with(|mut store| store.get().table.push(SharedChunks(Arc::new(Mutex::new(chunks)))))?,
            ),
        };
        Ok(Ok(chain::Response { head: head.into(), body }))
    }
}

impl chain::HostChunks for Host {
    fn drop(&mut self, chunks: Resource<SharedChunks>) -> Result<()> {
        Ok(self.table.delete(chunks).map(drop)?)
    }
}

impl<T: Send> chain::HostChunksWithStore<T> for Data {
    async fn read(
        accessor: &Accessor<T, Self>,
        chunks: Resource<SharedChunks>,
    ) -> Result<Result<Option<Vec<u8>>, chain::Failure>> {
        let chunks =
            accessor.with(|mut store| store.get().table.get(&chunks).map(|chunks| chunks.0.clone()))?;
        let chunk = chunks.lock().await.next().await;
        Ok(chunk.transpose().map(|chunk| chunk.map(Vec::from)).map_err(Into::into))
    }
}

impl chain::HostCaller for Host {
    fn respond(&mut self, caller: Resource<Caller>, response: chain::Response) -> Result<()> {
        let body = match response.body {
            chain::Body::Whole(bytes) => {
                self.charge(bytes.len(), bytes.len()).map(|()| Body::Whole(bytes.into()))?
            }
            chain::Body::Streamed(chunks) => {
                let chunks = Arc::into_inner(self.table.delete(chunks)?.0);
                Body::Streamed(
                    chunks.ok_or_else(|| malformed("a body that it was still reading".into()))?.into_inner(),
                )
            }
        };
        let head = response.head.try_into().map_err(malformed)?;
        self.table
            .get_mut(&caller)?
            .take_responder()
            .map(|responder| responder.respond(Response { head, body }))
    }

    fn begin(&mut self, caller: Resource<Caller>, head: types::Head) -> Result<()> {
        let caller = self.table.get_mut(&caller)?;
        let (sender, chunks) = message::pipe();
        caller
            .take_responder()?
            .respond(Response { head: head.try_into().map_err(malformed)?, body: Body::Streamed(chunks) });
        caller.stream = Some(sender);
        Ok(())
    }

    fn finish(&mut self, caller: Resource<Caller>) -> Result<()> {
        let stream = self
            .table
            .get_mut(&caller)?
            .stream
            .take()
            .ok_or_else(|| malformed("an end to a body that is not open".into()))?;
        // The pipe may be full, and this call cannot wait.
        tokio::spawn(async move { stream.send(None).await });
        Ok(())
    }

    fn choose(&mut self, caller: Resource<Caller>, label: String, weights: Vec<f64>) -> Result<u32> {
        let endpoint = self.table.get(&caller)?.endpoint;
        Sandbox::choose(self, Some(endpoint), &label, &weights)
    }

    fn drop(&mut self, caller: Resource<Caller>) -> Result<()> {
        Ok(self.table.delete(caller).map(drop)?)
    }
}

impl<T: Send> chain::HostCallerWithStore<T> for Data {
    async fn write(accessor: &Accessor<T, Self>, caller: Resource<Caller>, chunk: Vec<u8>) -> Result<bool> {
        let stream = accessor.with(|mut store| {
            let host = store.get();
            let caller = host.table.get_mut(&caller)?;
            caller.streamed_bytes += chunk.len();
            let (stream, body_bytes) = (caller.stream.clone(), caller.streamed_bytes);
            host.charge(chunk.len(), body_bytes)?;
            stream.ok_or_else(|| malformed("a chunk of a body that is not open".into()))
        })?;
        Ok(stream.send(Some(chunk.into())).await.is_ok())
    }

    async fn gone(accessor: &Accessor<T, Self>, caller: Resource<Caller>) -> Result<()> {
        let gone = accessor.with(|mut store| {
            store.get().table.get(&caller).map(|caller| caller.responder.as_ref().map(Responder::gone))
        })?;
        if let Some(gone) = gone {
            gone.await;
        }
        Ok(())
    }
}

impl control::Host for Host {
    fn now_ms(&mut self) -> Result<u64> {
        Ok(self.trial.clock.now_ms())
    }

    fn unix_ms(&mut self) -> Result<u64> {
        Ok(self.trial.clock.date().as_millis() as u64)
    }

    fn run_id(&mut self) -> Result<String> {
        Ok(self.trial.real.as_ref().map_or(RUN_ID, |real| &real.id).into())
    }

    fn stop(&mut self, reason: String) -> Result<()> {
        self.trial.stop(format!("stopped by {}: {}", self.party, clip(&reason, MAX_NOTE_CHARS)));
        self.record(Happening::Acted {
            by: self.party.clone(),
            endpoint: None,
            what: "stopped the agent".into(),
        })
    }

    fn acted(&mut self, endpoint: Option<String>, what: String) -> Result<()> {
        let endpoint = endpoint
            .and_then(|name| self.trial.target.endpoints.iter().position(|endpoint| endpoint.name == name));
        self.record(Happening::Acted { by: self.party.clone(), endpoint, what: clip(&what, MAX_NOTE_CHARS) })
    }

    fn misconfigured(&mut self, pointer: String, reason: String) -> Result<()> {
        Err(Downfall::Misconfigured {
            pointer: clip(&pointer, MAX_NOTE_CHARS),
            reason: clip(&reason, MAX_NOTE_CHARS),
        }
        .into())
    }
}

impl<T: Send> control::HostWithStore<T> for Data {
    async fn sleep(_: &Accessor<T, Self>, ms: u64) -> Result<()> {
        sleep_ms(ms).await;
        Ok(())
    }
}
