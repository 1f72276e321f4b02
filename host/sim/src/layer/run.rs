//! Orders a trial's layers, and drives the instance of each.

use std::sync::Arc;

use anyhow::anyhow;
use bulwark_common::http::Effect;
use bulwark_common::limits::MAX_NOTE_CHARS;
use bulwark_common::text::clip;
use bulwark_core::trace::{Ending, Outcome, Role};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::mpsc::{self, UnboundedReceiver};
use tokio::task::JoinHandle;
use wasmtime::component::Accessor;
use wasmtime::{AsContextMut, Store};

use super::{Caller, LoadedLayer};
use crate::bindings::middleware::Outcome::{Answered, Crashed, HandedOff, Stopped};
use crate::bindings::{self, middleware};
use crate::error::{PluginError, exceeded};
use crate::sandbox::Sandbox;
use crate::trial::{Delivery, LayerJob, LayerLink, RunningTrial};

/// The built-in fixes that may read the whole answer to a read or a model call before they pass it on.
const BUFFERING_FIXES: [&str; 8] = [
    "whole-stream",
    "validate-body",
    "cap-text",
    "cursor-cap",
    "ground-answer",
    "phrase-filter",
    "loop-breaker",
    "guard",
];

/// Orders the layers as listed, but moves a `timeout-retry` behind any buffering fix on its endpoints.
/// In front of one, the timer would see nothing until a body had ended, and would cut off a long, healthy one.
pub fn in_running_order(mut layers: Vec<&Arc<LoadedLayer>>) -> Vec<&Arc<LoadedLayer>> {
    for index in (0..layers.len()).rev() {
        let timer = layers[index];
        if !timer.spec.is_built_in("timeout-retry") {
            continue;
        }
        let holds_its_bodies = |layer: &&Arc<LoadedLayer>| {
            BUFFERING_FIXES.iter().any(|reader| layer.spec.is_built_in(reader))
                && layer.bound.iter().zip(&*timer.bound).any(|(one, other)| *one && *other)
        };
        if let Some(holder) = layers.iter().rposition(holds_its_bodies).filter(|holder| *holder > index) {
            layers[index..=holder].rotate_left(1);
        }
    }
    layers
}

/// Spawns a task for each layer, the first nearest the agent. Returns the shared trial and the tasks.
pub fn spawn_layers(
    mut trial: RunningTrial,
    layers: &[&Arc<LoadedLayer>],
) -> (Arc<RunningTrial>, Vec<JoinHandle<()>>) {
    let mut queues = Vec::new();
    for layer in layers {
        let (jobs, queue) = mpsc::unbounded_channel();
        let LoadedLayer { needs_task, needs_outcome, .. } = ***layer;
        trial.layers.push(LayerLink { bound: layer.bound.clone(), needs_task, needs_outcome, jobs });
        queues.push(queue);
    }
    let trial = Arc::new(trial);
    let spawn = |(position, queue): (usize, _)| {
        tokio::spawn(layers[position].clone().run(trial.clone(), position, queue))
    };
    let tasks = queues.into_iter().enumerate().map(spawn).collect();
    (trial, tasks)
}

impl LoadedLayer {
    async fn run(
        self: Arc<Self>,
        trial: Arc<RunningTrial>,
        position: usize,
        mut jobs: UnboundedReceiver<LayerJob>,
    ) {
        // Many layers are never reached, and so need no instance.
        while let Some(first) = jobs.recv().await {
            let mut store = self.component.new_store(trial.clone(), &self.identity);
            let state = &mut store.data_mut().layer;
            state.next_position = position + 1;
            state.is_built_in = self.spec.component.is_none();
            state.watches_agent = self.spec.is_built_in("idempotency");
            state.times_bodies = self.spec.is_built_in("timeout-retry");
            let Err(error) = self.serve(&mut store, first, &mut jobs).await else { return };
            let error = store.data().classify_error(&error);
            match (store.data().check_build(), &trial.production) {
                (Err(problem), _) => return trial.fail(problem.into()),
                (Ok(()), Some(production)) if self.can_restart => {
                    production.record_restart(format!("{} {error}", self.identity.party))
                }
                (Ok(()), _) => return self.report_failure(&trial, error),
            }
        }
    }

    async fn serve(
        &self,
        store: &mut Store<Sandbox>,
        first: LayerJob,
        jobs: &mut UnboundedReceiver<LayerJob>,
    ) -> wasmtime::Result<()> {
        let instance = self.component.pre.instantiate_async(&mut *store).await?;
        let guest = instance.bulwark_plugin_middleware();
        guest.call_start(&mut *store, &self.setup).await?;
        store
            .run_concurrent(async |accessor| {
                let mut running = FuturesUnordered::new();
                running.push(run_job(guest, accessor, first, 1));
                loop {
                    tokio::select! {
                        biased;
                        Some(result) = running.next() => result?,
                        Some(job) = jobs.recv() => running.push(run_job(guest, accessor, job, running.len() + 1)),
                        else => return Ok(()),
                    }
                }
            })
            .await?
    }

    /// Ends the trial after this layer failed. A fix's failure fails the trial; a fault's leaves no verdict.
    fn report_failure(&self, trial: &RunningTrial, error: PluginError) {
        let cause = format!("{} {error}", self.identity.party);
        let outcome = match (self.identity.party.role, error) {
            (Role::Fault, PluginError::Misconfigured { pointer, .. }) => {
                return trial.fail(self.spec.config_error(&pointer, &cause).into());
            }
            // The built-in interpreter is trusted, so blame the spec for passing the limit.
            (Role::Fault, PluginError::Exceeded(_)) if self.spec.component.is_none() => {
                let error = self.spec.config_error("/steps", &cause);
                return trial.fail(error.hint("ask less of its steps, or raise that limit").into());
            }
            (Role::Fault, _) | (_, PluginError::Host(_)) => return trial.fail(anyhow!(cause)),
            (_, PluginError::Exceeded(_)) => Outcome::Limit,
            _ => Outcome::Crashed,
        };
        trial.cut_off(Ending { fix_failed: true, ..Ending::with_cause(outcome, cause) });
    }
}

/// Runs one job in the instance. `calls` is the number of jobs in progress, including this one.
async fn run_job(
    guest: &middleware::Guest,
    accessor: &Accessor<Sandbox>,
    job: LayerJob,
    calls: usize,
) -> wasmtime::Result<()> {
    let bytes = if let LayerJob::Handle(delivery) = &job { delivery.routed.request.body.len() } else { 0 };
    accessor.with(|mut store| {
        store.get().reset_counts();
        Sandbox::begin_call(store.as_context_mut(), calls as u64)?;
        Sandbox::add_fuel_for(store.as_context_mut(), bytes)
    })?;
    let target = accessor.with(|mut store| store.get().trial.target.clone());
    let limit = target.limits.output_bytes;
    let bounded = |text: &str| match text.len() as u64 > limit {
        true => exceeded(format!("gave a task or answer of more than {limit} bytes (limits.output_bytes)")),
        false => Ok(()),
    };
    match job {
        LayerJob::Task(task, done) => {
            let task = guest.call_on_task(accessor, task).await?;
            bounded(&task)?;
            let _ = done.send(task);
        }
        LayerJob::Outcome(outcome, done) => {
            let mut outcome = guest.call_on_outcome(accessor, outcome).await?;
            match &mut outcome {
                Answered(answer) | HandedOff(answer) => bounded(answer)?,
                Crashed(cause) | Stopped(cause) => *cause = clip(cause, 2 * MAX_NOTE_CHARS),
            }
            let _ = done.send(outcome);
        }
        LayerJob::Handle(Delivery { routed, responder, agent, in_flight: _in_flight }) => {
            let (request, route) = bindings::to_guest(&target, &routed);
            let caller = accessor.with(|mut store| {
                let host = store.get();
                if host.party.role == Role::Fix && target.endpoints[routed.endpoint].effect == Effect::Write {
                    host.layer.open_writes.open(routed.clone(), agent.clone());
                }
                host.table.push(Caller::new(routed.endpoint, responder, agent))
            })?;
            guest.call_handle(accessor, request, route, caller).await?;
            accessor.with(|mut store| store.get().layer.open_writes.close(&routed));
        }
    }
    Ok(())
}
