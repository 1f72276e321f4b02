//! The host's implementation of the `chain` and `control` interfaces, which layers import.

use std::sync::Arc;

use bulwark_common::limits::{LAYER_REQUEST_FACTOR, Limits, MAX_NOTE_CHARS};
use bulwark_common::text::clip;
use bulwark_core::trace::{EventKind, Role};
use futures::StreamExt;
use tokio::sync::Mutex;
use wasmtime::component::{Accessor, HasSelf, Resource};
use wasmtime::{AsContextMut, Result};

use super::{Caller, SharedChunks};
use crate::bindings::{self, chain, control, types};
use crate::clock::sleep_ms;
use crate::delivery::dispatch;
use crate::error::{PluginError, exceeded, malformed};
use crate::message::{self, PendingResponse, Responder, Response, ResponseBody};
use crate::sandbox::Sandbox;

/// The run id in every trial. Trials share no state, so it need not be unique. It must not reveal the seed.
const RUN_ID: &str = "trial";

type LayerData = HasSelf<Sandbox>;

impl Sandbox {
    /// Resets the per-call counters. In a trial, which stores all traffic, what is sent counts in total.
    pub(super) fn reset_counts(&mut self) {
        if self.party.role == Role::Fix {
            self.layer.expression_cost = 0;
        }
        if self.trial.production.is_some() {
            (self.layer.requests, self.layer.sent_bytes) = (0, 0);
        }
    }

    /// Counts `bytes` more sent by the layer, in a body now `body_so_far` long. Fails past a limit.
    fn charge(&mut self, bytes: usize, body_so_far: usize) -> Result<()> {
        let Limits { body_bytes, traffic_bytes, .. } = self.trial.target.limits;
        self.layer.sent_bytes += bytes as u64;
        if body_so_far as u64 > body_bytes {
            return exceeded(format!("sent a body of more than {body_bytes} bytes (limits.body_bytes)"));
        }
        if self.layer.sent_bytes > traffic_bytes * self.peak_calls {
            return exceeded(format!("sent more than {traffic_bytes} bytes in all (limits.traffic_bytes)"));
        }
        Ok(())
    }

    /// Counts a response, but only in a trial. Breaking a long real one would make its caller retry.
    fn charge_response(&mut self, bytes: usize, body_bytes: usize) -> Result<()> {
        if self.trial.production.is_some() { Ok(()) } else { self.charge(bytes, body_bytes) }
    }

    fn forward(&mut self, request: types::Request) -> Result<PendingResponse> {
        let limit = self.trial.target.limits.requests * LAYER_REQUEST_FACTOR;
        self.layer.requests += 1;
        if self.layer.requests > limit * self.peak_calls {
            let why = format!("{LAYER_REQUEST_FACTOR} times limits.requests");
            return exceeded(format!("sent more than {limit} requests ({why})"));
        }
        let head_bytes = request.path.len()
            + request.headers.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>();
        self.charge(head_bytes + request.body.len(), request.body.len())?;
        let (service, request) = bindings::from_guest(&self.trial.target, request).map_err(malformed)?;
        Ok(match self.trial.route(&self.party, service, request) {
            Ok(routed) => {
                let agent = self.layer.open_writes.agent_hang_up_for(&routed);
                dispatch(&self.trial, self.layer.next_position, routed.into(), agent)
            }
            Err(not_found) => {
                let (responder, pending) = message::response_channel();
                responder.respond(not_found);
                pending
            }
        })
    }
}

impl chain::Host for Sandbox {}

/// Tops up the fuel of the layer that is about to be given these bytes.
fn add_fuel_for(accessor: &Accessor<Sandbox, LayerData>, bytes: usize) -> Result<()> {
    accessor.with(|mut store| Sandbox::add_fuel_for(store.as_context_mut(), bytes))
}

impl chain::HostWithStore<Sandbox> for LayerData {
    async fn next(
        accessor: &Accessor<Sandbox, Self>,
        request: types::Request,
    ) -> Result<Result<chain::Response, chain::Failure>> {
        let (pending, is_built_in) =
            accessor.with(|mut store| (store.get().forward(request), store.get().layer.is_built_in));
        let check = |response: Response| if is_built_in { Ok(response) } else { response.check_connected() };
        let answer = pending?.await.and_then(check);
        let Ok(Response { head, body }) = answer else { return Ok(Err(chain::Failure::Disconnected)) };
        let body = match body {
            ResponseBody::Whole(bytes) => {
                add_fuel_for(accessor, bytes.len())?;
                chain::Body::Whole(bytes.into())
            }
            ResponseBody::Streamed(chunks) => {
                let chunks = SharedChunks(Arc::new(Mutex::new(chunks)));
                chain::Body::Streamed(accessor.with(|mut store| store.get().table.push(chunks))?)
            }
        };
        Ok(Ok(chain::Response { head: head.into(), body }))
    }
}

impl chain::HostChunks for Sandbox {
    fn drop(&mut self, chunks: Resource<SharedChunks>) -> Result<()> {
        Ok(self.table.delete(chunks).map(drop)?)
    }
}

impl chain::HostChunksWithStore<Sandbox> for LayerData {
    async fn read(
        accessor: &Accessor<Sandbox, Self>,
        chunks: Resource<SharedChunks>,
    ) -> Result<Result<Option<Vec<u8>>, chain::Failure>> {
        let chunks =
            accessor.with(|mut store| store.get().table.get(&chunks).map(|chunks| chunks.0.clone()))?;
        let chunk = chunks.lock().await.next().await;
        add_fuel_for(accessor, chunk.iter().flatten().map(|chunk| chunk.len()).sum())?;
        Ok(chunk.map(|chunk| chunk.map(Vec::from).or(Err(chain::Failure::Disconnected))).transpose())
    }
}

impl chain::HostCaller for Sandbox {
    fn respond(&mut self, caller: Resource<Caller>, response: chain::Response) -> Result<()> {
        let body = match response.body {
            chain::Body::Whole(bytes) => {
                self.charge_response(bytes.len(), bytes.len())?;
                ResponseBody::Whole(bytes.into())
            }
            chain::Body::Streamed(chunks) => {
                let chunks = Arc::into_inner(self.table.delete(chunks)?.0);
                let chunks = chunks.ok_or_else(|| malformed("a body that it was still reading"))?;
                ResponseBody::Streamed(chunks.into_inner())
            }
        };
        let mut response = Response { head: response.head.validate().map_err(malformed)?, body };
        if self.layer.times_bodies && self.trial.production.is_some() {
            response.decompress(self.trial.target.limits.body_bytes);
        }
        self.table.get_mut(&caller)?.take_responder().map(|responder| responder.respond(response))
    }

    fn begin(&mut self, caller: Resource<Caller>, head: types::Head) -> Result<()> {
        let caller = self.table.get_mut(&caller)?;
        let (sender, chunks) = message::chunk_channel();
        caller.take_responder()?.respond(Response::streamed(head.validate().map_err(malformed)?, chunks));
        caller.stream = Some(sender);
        Ok(())
    }

    fn finish(&mut self, caller: Resource<Caller>) -> Result<()> {
        let stream = self.table.get_mut(&caller)?.stream.take();
        let stream = stream.ok_or_else(|| malformed("an end to a body that is not open"))?;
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
            stream.ok_or_else(|| malformed("a chunk of a body that is not open"))
        })?;
        Ok(stream.send(Some(chunk.into())).await.is_ok())
    }

    async fn gone(accessor: &Accessor<T, Self>, caller: Resource<Caller>) -> Result<()> {
        let (gone, agent) = accessor.with(|mut store| {
            let host = store.get();
            let caller = host.table.get(&caller)?;
            let agent = host.layer.watches_agent.then(|| caller.agent.clone());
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

impl control::Host for Sandbox {
    fn now_ms(&mut self) -> Result<u64> {
        Ok(self.trial.clock.now_ms())
    }

    fn unix_ms(&mut self) -> Result<u64> {
        Ok(self.trial.clock.date().as_millis() as u64)
    }

    fn run_id(&mut self) -> Result<String> {
        Ok(self.trial.production.as_ref().map_or(RUN_ID, |production| &production.id).into())
    }

    fn stop(&mut self, reason: String) -> Result<()> {
        self.trial.stop(format!("stopped by {}: {}", self.party, clip(&reason, MAX_NOTE_CHARS)));
        self.acted(None, "stopped the agent".into())
    }

    fn acted(&mut self, endpoint: Option<String>, what: String) -> Result<()> {
        let endpoint = endpoint
            .and_then(|name| self.trial.target.endpoints.iter().position(|endpoint| endpoint.name == name));
        self.record(EventKind::Acted { by: self.party.clone(), endpoint, what: clip(&what, MAX_NOTE_CHARS) })
    }

    fn misconfigured(&mut self, pointer: String, reason: String) -> Result<()> {
        let (pointer, reason) = (clip(&pointer, MAX_NOTE_CHARS), clip(&reason, MAX_NOTE_CHARS));
        Err(PluginError::Misconfigured { pointer, reason }.into())
    }
}

impl<T: Send> control::HostWithStore<T> for LayerData {
    async fn sleep(_: &Accessor<T, Self>, ms: u64) -> Result<()> {
        sleep_ms(ms).await;
        Ok(())
    }
}
