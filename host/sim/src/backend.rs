//! Answers requests that passed all layers, from a backend component, a cassette, a model or the manifest.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use bulwark_common::http::Reply;
use bulwark_common::limits::{MAX_NOTE_CHARS, MAX_PLUGIN_RECORDS};
use bulwark_common::seed;
use bulwark_common::seed::Digest;
use bulwark_common::source::Origin;
use bulwark_common::text::{clip, one_line};
use bulwark_core::fault::StateOverride;
use bulwark_core::trace::{Call, CallEnd, EventKind, Party, Role};
use bulwark_core::variation::Variation;
use bulwark_core::{Target, target};
use bytes::Bytes;
use serde_json::Value;
use tokio::sync::{mpsc, oneshot};
use wasmtime::Store;
use wasmtime::component::HasSelf;

use crate::bindings::backend::{Backend, BackendPre};
use crate::bindings::{self, service};
use crate::clock::{real_date, sleep_ms};
use crate::message::{self, Responder, Response, ResponseBody};
use crate::plugin::{self, PluginKind};
use crate::reply_source::ReplySource;
use crate::sandbox::{self, InstanceIdentity, Sandbox, exceeded, malformed};
use crate::trial::{Delivery, RunningTrial};
use crate::{Simulator, models, reply_source};

const BUILT_IN: [(&str, &[u8]); 1] = [("stripe", include_bytes!("../../../targets/backends/stripe.wasm"))];

/// A backend sets this header to report a gap. The reply's body gives the reason.
const GAP_HEADER: &str = "bulwark-gap";

pub enum BackendJob {
    /// Sets the backend up with the task and any state changes. The reply is the task and the fixtures.
    Setup(Option<String>, Vec<StateOverride>, oneshot::Sender<(Option<String>, Value)>),
    Serve(Delivery),
    Ledger(oneshot::Sender<Value>),
}

pub struct LoadedBackend {
    /// The service that it answers for, or `None` for the target's main backend.
    pub service: Option<usize>,
    pub file: String,
    pub digest: Digest,
    pre: BackendPre<Sandbox<()>>,
    is_built_in: bool,
    chooser: Arc<str>,
    config: Value,
    origin: Origin,
}

impl LoadedBackend {
    pub fn load(
        simulator: &Simulator,
        target: &Target,
        spec: &target::BackendConfig,
        service: Option<usize>,
    ) -> Result<Self> {
        let refuse = |message: String| spec.origin.key("component").error(message);
        let bytes = match BUILT_IN.iter().find(|(name, _)| *name == spec.component) {
            _ if !spec.is_built_in => {
                let unreadable =
                    |error| refuse(plugin::unreadable_message(&target.files, &spec.component, &error));
                target.component(&spec.component).map_err(unreadable)?.to_vec()
            }
            Some((_, bytes)) => bytes.to_vec(),
            None => {
                let error = spec
                    .origin
                    .key("use")
                    .error(format!("there is no built-in backend called `{}`", spec.component));
                return Err(error.suggest(&spec.component, BUILT_IN.map(|(name, _)| name)).into());
            }
        };
        let plugin = simulator.compile(PluginKind::Backend, &spec.component, &bytes).map_err(refuse)?;
        let mut linker = sandbox::linker(plugin.component.engine(), !plugin.has_runtime)?;
        Backend::add_to_linker::<_, HasSelf<_>>(&mut linker, |sandbox| sandbox)?;
        let pre = linker.instantiate_pre(&plugin.component).and_then(BackendPre::new);
        let mut config = spec.config.clone();
        if let Some(config) = config.as_object_mut().filter(|_| spec.is_built_in) {
            let latencies = target.endpoints.iter().map(|endpoint| (&endpoint.name, endpoint.latency_ms));
            config.insert("latency_ms".into(), latencies.collect());
        }
        Ok(Self {
            service,
            is_built_in: spec.is_built_in,
            file: spec.component.clone(),
            digest: Digest::of(&bytes),
            pre: pre
                .map_err(|error| refuse(PluginKind::Backend.mismatch_message(&spec.component, &error)))?,
            chooser: service
                .map_or("backend".into(), |index| format!("backend {}", target.services[index].name).into()),
            config,
            origin: spec.origin.clone(),
        })
    }

    /// Runs an instance of the backend for one trial. If it fails, the trial has no verdict.
    pub async fn run(
        self: Arc<Self>,
        trial: Arc<RunningTrial>,
        mut jobs: mpsc::UnboundedReceiver<BackendJob>,
    ) {
        let party = Party { role: Role::Backend, name: self.file.as_str().into() };
        let identity = InstanceIdentity { party: party.clone(), chooser: self.chooser.clone() };
        let mut store = Sandbox::new_store(self.pre.engine(), trial.clone(), identity, None, ());
        let work = async {
            let instance = self.pre.instantiate_async(&mut store).await?;
            while let Some(job) = jobs.recv().await {
                self.run_job(instance.bulwark_plugin_service(), &mut store, job).await?;
            }
            wasmtime::Result::<()>::Ok(())
        };
        if let Err(error) = work.await {
            let sandbox = store.data();
            trial.fail(
                sandbox
                    .check_build()
                    .map_or_else(Into::into, |()| anyhow!("{party} {}", sandbox.classify_error(&error))),
            );
        }
    }

    async fn run_job(
        &self,
        guest: &service::Guest,
        store: &mut Store<Sandbox<()>>,
        job: BackendJob,
    ) -> wasmtime::Result<()> {
        let trial = store.data().trial.clone();
        match job {
            BackendJob::Setup(task, changes, done) => {
                let mut config = self.config.clone();
                changes
                    .iter()
                    .flat_map(|state| &state.with)
                    .for_each(|(key, value)| config[key] = value.clone());
                if self.is_built_in && !trial.target.has_virtual_time() {
                    config["real_start"] = real_date().as_secs().into();
                }
                let origin =
                    changes.last().map_or_else(|| self.origin.key("with"), |state| state.origin.clone());
                let seeding = service::Seeding {
                    seed: seed::derive(trial.seed, &self.chooser, 0),
                    config: config.to_string(),
                    task,
                };
                match guest.call_setup(&mut *store, &seeding).await? {
                    Ok(scenario) => {
                        _ = done.send((scenario.task, parse_json(&trial, "fixtures", &scenario.fixtures)?))
                    }
                    Err(reason) => {
                        store.data().check_build().unwrap_or_else(|error| trial.fail(error.into()));
                        trial.fail(origin.error(format!("the backend cannot start: {reason}")).into())
                    }
                }
            }
            BackendJob::Serve(delivery) => {
                let (request, route) = bindings::to_guest(&trial.target, &delivery.routed);
                store.data_mut().serving_endpoint = Some(delivery.routed.endpoint);
                let reply = guest.call_serve(&mut *store, &request, &route, trial.clock.now_ms()).await?;
                store.data_mut().serving_endpoint = None;
                let reply = checked_reply(&trial.target, delivery.routed.endpoint, reply)?;
                let gap_reason = |(_, bytes): &(u64, Bytes)| {
                    clip(&one_line(&String::from_utf8_lossy(bytes)), MAX_NOTE_CHARS)
                };
                let gap = reply
                    .head
                    .headers
                    .get(GAP_HEADER)
                    .map(|_| reply.chunks.first().map(gap_reason).unwrap_or_default());
                reply_or_gap(&trial, delivery, gap.map_or(Ok(reply), Err));
            }
            BackendJob::Ledger(done) => {
                _ = done.send(parse_json(&trial, "a ledger", &guest.call_ledger(store).await?)?)
            }
        }
        Ok(())
    }
}

fn parse_json(trial: &RunningTrial, what: &str, json: &str) -> wasmtime::Result<Value> {
    let limit = trial.target.limits.body_bytes;
    if json.len() as u64 > limit {
        return exceeded(format!("sent {what} of more than {limit} bytes (limits.body_bytes)"));
    }
    serde_json::from_str(json).map_err(|error| malformed(format!("{what} that is not JSON: {error}")))
}

fn checked_reply(target: &Target, endpoint: usize, reply: service::Reply) -> wasmtime::Result<Reply> {
    let (bytes, limit) =
        (reply.chunks.iter().map(|chunk| chunk.bytes.len() as u64).sum::<u64>(), target.limits.body_bytes);
    if bytes > limit || reply.chunks.len() as u64 > MAX_PLUGIN_RECORDS {
        return exceeded(format!(
            "sent a body of more than {limit} bytes (limits.body_bytes) or {MAX_PLUGIN_RECORDS} chunks"
        ));
    }
    Ok(Reply {
        delay_ms: reply.delay_ms.map_or(target.endpoints[endpoint].latency_ms, u64::from),
        head: reply.head.try_into().map_err(malformed)?,
        chunks: reply.chunks.into_iter().map(|chunk| (chunk.delay_ms.into(), chunk.bytes.into())).collect(),
        repeat: reply.repeat,
    })
}

/// Answers a request that has passed every layer.
pub fn deliver(trial: &Arc<RunningTrial>, delivery: Delivery) {
    let service = delivery.routed.request.service;
    match reply_source::find_reply(trial, &delivery.routed) {
        ReplySource::Ready(reply) => reply_or_gap(trial, delivery, reply),
        ReplySource::Sample(number) => models::reply_with_sample(trial, delivery, number),
        ReplySource::Component => match &trial.backends[service] {
            Some(jobs) => drop(jobs.send(BackendJob::Serve(delivery))),
            None => unreachable!("the manifest gives every endpoint an answer"),
        },
    }
}

/// Sends the reply, or records a gap and sends a 404 if there is none.
pub fn reply_or_gap(trial: &Arc<RunningTrial>, delivery: Delivery, reply: Result<Reply, String>) {
    match reply {
        Ok(reply) => record_and_send(trial, delivery, reply),
        Err(why) => {
            let call = Call::new(delivery.routed.clone(), trial.clock.now_ms());
            trial.state().unanswered.push(call);
            trial.record(EventKind::Gap { endpoint: delivery.routed.endpoint, why });
            delivery.responder.respond(Response::not_found("The backend has no answer for this request."));
        }
    }
}

/// Records the request as served, and sends the reply with its delays.
fn record_and_send(trial: &Arc<RunningTrial>, delivery: Delivery, mut reply: Reply) {
    if let Some(variation) = &trial.variation {
        variation.apply(&trial.target, delivery.routed.endpoint, &mut reply);
    }
    let at_ms = trial.clock.now_ms();
    let chunks: Vec<Bytes> = reply.chunks.iter().map(|(_, bytes)| bytes.clone()).collect();
    let ended_ms = at_ms + reply.delay_ms + reply.chunks.iter().map(|(delay_ms, _)| delay_ms).sum::<u64>();
    let (mut state, endpoint) = (trial.state(), delivery.routed.endpoint);
    let is_lost = trial.variation == Some(Variation::LostReply(endpoint))
        && state.served.iter().all(|call| call.endpoint() != endpoint);
    state.served_bytes += chunks.iter().map(|chunk| chunk.len() as u64).sum::<u64>();
    let (index, served_bytes, head) = (state.served.len(), state.served_bytes, Some(reply.head.clone()));
    state.served.push(Call {
        head,
        chunks,
        end: CallEnd::Complete,
        ended_ms,
        repeat: reply.repeat,
        ..Call::new(delivery.routed, at_ms)
    });
    drop(state);
    trial.record(EventKind::Served(index));
    let limit = trial.target.limits.traffic_bytes;
    if served_bytes > limit {
        return trial.agent_exceeded(&format!(
            "drew more than {limit} bytes from the backend (limits.traffic_bytes)"
        ));
    }
    if !is_lost {
        tokio::spawn(send_reply(reply, delivery.responder));
    }
}

async fn send_reply(Reply { delay_ms, head, chunks, .. }: Reply, responder: Responder) {
    sleep_ms(delay_ms).await;
    if let [] | [(0, _)] = chunks[..] {
        let whole = chunks.into_iter().next().map(|(_, bytes)| bytes).unwrap_or_default();
        return responder.respond(Response { head, body: ResponseBody::Whole(whole) });
    }
    let (sender, stream) = message::chunk_channel();
    responder.respond(Response { head, body: ResponseBody::Streamed(stream) });
    for (delay_ms, bytes) in chunks {
        sleep_ms(delay_ms).await;
        if sender.send(Some(bytes)).await.is_err() {
            return;
        }
    }
    let _ = sender.send(None).await;
}
