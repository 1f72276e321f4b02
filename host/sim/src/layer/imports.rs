//! The host's implementation of the `chain` and `control` interfaces, which layers import.

use std::sync::Arc;

use bulwark_common::http::{Chunks, Disconnected};
use bulwark_common::limits::{LAYER_REQUEST_FACTOR, MAX_NOTE_CHARS};
use bulwark_common::text::clip;
use bulwark_core::target::Layer;
use bulwark_core::trace::{EventKind, Role};
use futures::StreamExt;
use tokio::sync::Mutex;
use wasmtime::component::{Accessor, HasSelf, Resource};
use wasmtime::{AsContextMut, Result};

use super::expressions::ExpressionCache;
use super::open_writes::OpenWrites;
use crate::bindings::{self, chain, control, types};
use crate::clock::sleep_ms;
use crate::message;
use crate::message::{ChunkSender, HangUp, PendingResponse, Responder, Response, ResponseBody};
use crate::sandbox::{PluginError, Sandbox, exceeded, malformed};

/// The run id in every trial. Trials share no state, so it need not be unique. It must not reveal the seed.
const RUN_ID: &str = "trial";

type LayerSandbox = Sandbox<LayerState>;
type LayerData = HasSelf<LayerSandbox>;

pub struct LayerState {
    /// The position in the stack to which this layer forwards requests.
    next_position: usize,
    is_built_in: bool,
    /// Whether `gone` also returns when the agent hangs up, even if a fix in between is still waiting.
    watches_agent: bool,
    /// Whether the layer times bodies as they arrive. If so, a real body is decompressed only after it.
    times_bodies: bool,
    pub(super) open_writes: OpenWrites,
    requests: u64,
    sent_bytes: u64,
    pub(super) expressions: Arc<ExpressionCache>,
    pub(super) expression_cost: u64,
}

impl LayerState {
    /// Creates the state of one instance. `spec` is `None` if it is only being described or checked.
    pub fn new(next_position: usize, spec: Option<&Layer>, expressions: Arc<ExpressionCache>) -> Self {
        Self {
            next_position,
            is_built_in: spec.is_some_and(|spec| spec.component.is_none()),
            watches_agent: spec.is_some_and(|spec| spec.is_built_in("idempotency")),
            times_bodies: spec.is_some_and(|spec| spec.is_built_in("timeout-retry")),
            open_writes: OpenWrites::default(),
            requests: 0,
            sent_bytes: 0,
            expressions,
            expression_cost: 0,
        }
    }
}

pub struct SharedChunks(Arc<Mutex<Chunks>>);

pub struct Caller {
    endpoint: usize,
    responder: Option<Responder>,
    agent: HangUp,
    stream: Option<ChunkSender>,
    streamed_bytes: usize,
}

impl Caller {
    pub fn new(endpoint: usize, responder: Responder, agent: HangUp) -> Self {
        Self { endpoint, responder: Some(responder), agent, stream: None, streamed_bytes: 0 }
    }

    fn take_responder(&mut self) -> Result<Responder> {
        self.responder.take().ok_or_else(|| malformed("two responses to one request".into()))
    }
}

impl LayerSandbox {
    /// Resets the per-call counters. In a trial, which stores all traffic, what is sent counts in total.
    pub(super) fn reset_counts(&mut self) {
        if self.party.role == Role::Fix {
            self.plugin_state.expression_cost = 0;
        }
        if self.trial.production.is_some() {
            (self.plugin_state.requests, self.plugin_state.sent_bytes) = (0, 0);
        }
    }

    /// Counts `bytes` more sent by the layer, in a body now `body_bytes` long. Fails past a limit.
    fn charge(&mut self, bytes: usize, body_bytes: usize) -> Result<()> {
        let limits = self.trial.target.limits;
        self.plugin_state.sent_bytes += bytes as u64;
        if body_bytes as u64 > limits.body_bytes {
            return exceeded(format!(
                "sent a body of more than {} bytes (limits.body_bytes)",
                limits.body_bytes
            ));
        }
        if self.plugin_state.sent_bytes > limits.traffic_bytes * self.peak_calls {
            return exceeded(format!(
                "sent more than {} bytes in all (limits.traffic_bytes)",
                limits.traffic_bytes
            ));
        }
        Ok(())
    }

    /// Counts a response, but only in a trial. Breaking a long real one would make its caller retry.
    fn charge_response(&mut self, bytes: usize, body_bytes: usize) -> Result<()> {
        if self.trial.production.is_some() { Ok(()) } else { self.charge(bytes, body_bytes) }
    }

    fn forward(&mut self, request: types::Request) -> Result<PendingResponse> {
        let limit = self.trial.target.limits.requests * LAYER_REQUEST_FACTOR;
        self.plugin_state.requests += 1;
        if self.plugin_state.requests > limit * self.peak_calls {
            return exceeded(format!(
                "sent more than {limit} requests ({LAYER_REQUEST_FACTOR} times limits.requests)"
            ));
        }
        let head_bytes = request.path.len()
            + request.headers.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>();
        self.charge(head_bytes + request.body.len(), request.body.len())?;
        let request = bindings::from_guest(&self.trial.target, request).map_err(malformed)?;
        Ok(match self.trial.route(&self.party, request) {
            Ok(routed) => {
                let agent = self.plugin_state.open_writes.agent_hang_up_for(&routed);
                self.trial.dispatch(self.plugin_state.next_position, routed, agent)
            }
            Err(not_found) => {
                let (responder, pending) = message::response_channel();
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

impl chain::Host for LayerSandbox {}

/// Tops up the fuel of the layer that is about to be given these bytes.
fn add_fuel_for(accessor: &Accessor<LayerSandbox, LayerData>, bytes: usize) -> Result<()> {
    accessor.with(|mut store| Sandbox::add_fuel_for(store.as_context_mut(), bytes))
}

impl chain::HostWithStore<LayerSandbox> for LayerData {
    async fn next(
        accessor: &Accessor<LayerSandbox, Self>,
        request: types::Request,
    ) -> Result<Result<chain::Response, chain::Failure>> {
        let (pending, is_built_in) =
            accessor.with(|mut store| (store.get().forward(request), store.get().plugin_state.is_built_in));
        let answer = pending?
            .await
            .and_then(|response| if is_built_in { Ok(response) } else { response.check_connected() });
        let Response { head, body } = match answer {
            Ok(response) => response,
            Err(broken) => return Ok(Err(broken.into())),
        };
        let body = match body {
            ResponseBody::Whole(bytes) => {
                add_fuel_for(accessor, bytes.len()).map(|()| chain::Body::Whole(bytes.into()))?
            }
            ResponseBody::Streamed(chunks) => chain::Body::Streamed(
                accessor
                    .with(|mut store| store.get().table.push(SharedChunks(Arc::new(Mutex::new(chunks)))))?,
            ),
        };
        Ok(Ok(chain::Response { head: head.into(), body }))
    }
}

impl chain::HostChunks for LayerSandbox {
    fn drop(&mut self, chunks: Resource<SharedChunks>) -> Result<()> {
        Ok(self.table.delete(chunks).map(drop)?)
    }
}

impl chain::HostChunksWithStore<LayerSandbox> for LayerData {
    async fn read(
        accessor: &Accessor<LayerSandbox, Self>,
        chunks: Resource<SharedChunks>,
    ) -> Result<Result<Option<Vec<u8>>, chain::Failure>> {
        let chunks =
            accessor.with(|mut store| store.get().table.get(&chunks).map(|chunks| chunks.0.clone()))?;
        let chunk = chunks.lock().await.next().await;
        add_fuel_for(accessor, chunk.iter().flatten().map(|chunk| chunk.len()).sum())?;
        Ok(chunk.transpose().map(|chunk| chunk.map(Vec::from)).map_err(Into::into))
    }
}

impl chain::HostCaller for LayerSandbox {
    fn respond(&mut self, caller: Resource<Caller>, response: chain::Response) -> Result<()> {
        let body = match response.body {
            chain::Body::Whole(bytes) => {
                self.charge_response(bytes.len(), bytes.len()).map(|()| ResponseBody::Whole(bytes.into()))?
            }
            chain::Body::Streamed(chunks) => {
                let chunks = Arc::into_inner(self.table.delete(chunks)?.0);
                ResponseBody::Streamed(
                    chunks.ok_or_else(|| malformed("a body that it was still reading".into()))?.into_inner(),
                )
            }
        };
        let mut response = Response { head: response.head.try_into().map_err(malformed)?, body };
        if self.plugin_state.times_bodies && self.trial.production.is_some() {
            response.decompress(self.trial.target.limits.body_bytes);
        }
        self.table.get_mut(&caller)?.take_responder().map(|responder| responder.respond(response))
    }

    fn begin(&mut self, caller: Resource<Caller>, head: types::Head) -> Result<()> {
        let caller = self.table.get_mut(&caller)?;
        let (sender, chunks) = message::chunk_channel();
        caller.take_responder()?.respond(Response {
            head: head.try_into().map_err(malformed)?,
            body: ResponseBody::Streamed(chunks),
        });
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

impl<T: Send> chain::HostCallerWithStore<T> for LayerData {
    async fn write(accessor: &Accessor<T, Self>, caller: Resource<Caller>, chunk: Vec<u8>) -> Result<bool> {
        let stream = accessor.with(|mut store| {
            let host = store.get();
            let caller = host.table.get_mut(&caller)?;
            caller.streamed_bytes += chunk.len();
            let (stream, body_bytes) = (caller.stream.clone(), caller.streamed_bytes);
            host.charge_response(chunk.len(), body_bytes)?;
            stream.ok_or_else(|| malformed("a chunk of a body that is not open".into()))
        })?;
        Ok(stream.send(Some(chunk.into())).await.is_ok())
    }

    async fn gone(accessor: &Accessor<T, Self>, caller: Resource<Caller>) -> Result<()> {
        let (gone, agent) = accessor.with(|mut store| {
            let host = store.get();
            let caller = host.table.get(&caller)?;
            let agent = host.plugin_state.watches_agent.then(|| caller.agent.clone());
            Result::<_>::Ok((caller.responder.as_ref().map(Responder::gone), agent))
        })?;
        match (gone, agent) {
            (Some(gone), Some(agent)) => tokio::select! {
                biased;
                () = gone => {}
                _ = agent.wait() => {}
            },
            (Some(gone), None) => gone.await,
            (None, _) => {}
        }
        Ok(())
    }
}

impl control::Host for LayerSandbox {
    fn now_ms(&mut self) -> Result<u64> {
        Ok(self.trial.clock.now_ms())
    }

    fn unix_ms(&mut self) -> Result<u64> {
        Ok(self.trial.clock.date().as_millis() as u64)
    }

    fn run_id(&mut self) -> Result<String> {
        Ok(self.trial.production.as_ref().map_or(RUN_ID, |real| &real.id).into())
    }

    fn stop(&mut self, reason: String) -> Result<()> {
        self.trial.stop(format!("stopped by {}: {}", self.party, clip(&reason, MAX_NOTE_CHARS)));
        self.record(EventKind::Acted {
            by: self.party.clone(),
            endpoint: None,
            what: "stopped the agent".into(),
        })
    }

    fn acted(&mut self, endpoint: Option<String>, what: String) -> Result<()> {
        let endpoint = endpoint
            .and_then(|name| self.trial.target.endpoints.iter().position(|endpoint| endpoint.name == name));
        self.record(EventKind::Acted { by: self.party.clone(), endpoint, what: clip(&what, MAX_NOTE_CHARS) })
    }

    fn misconfigured(&mut self, pointer: String, reason: String) -> Result<()> {
        Err(PluginError::Misconfigured {
            pointer: clip(&pointer, MAX_NOTE_CHARS),
            reason: clip(&reason, MAX_NOTE_CHARS),
        }
        .into())
    }
}

impl<T: Send> control::HostWithStore<T> for LayerData {
    async fn sleep(_: &Accessor<T, Self>, ms: u64) -> Result<()> {
        sleep_ms(ms).await;
        Ok(())
    }
}
