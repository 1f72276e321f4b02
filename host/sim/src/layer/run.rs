//! Drives one layer's instance through one trial.

use std::sync::Arc;

use anyhow::anyhow;
use bulwark_common::http::Effect;
use bulwark_common::limits::MAX_NOTE_CHARS;
use bulwark_common::text::clip;
use bulwark_core::trace::{Ending, Outcome, Role};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::{mpsc, oneshot};
use wasmtime::AsContextMut;
use wasmtime::component::Accessor;

use super::imports::{Caller, LayerState};
use super::{LayerStore, LoadedLayer};
use crate::bindings::{self, middleware};
use crate::sandbox::{PluginError, Sandbox, exceeded};
use crate::trial::{Delivery, RunningTrial};

pub enum LayerJob {
    Task(String, oneshot::Sender<String>),
    Handle(Delivery),
    Outcome(middleware::Outcome, oneshot::Sender<middleware::Outcome>),
}

impl LoadedLayer {
    pub(crate) async fn run(
        self: Arc<Self>,
        trial: Arc<RunningTrial>,
        position: usize,
        mut jobs: mpsc::UnboundedReceiver<LayerJob>,
    ) {
        // Many layers are never reached, and so need no instance.
        while let Some(first) = jobs.recv().await {
            let mut store =
                self.component.new_store(trial.clone(), self.identity(), position, Some(&self.spec));
            let Err(error) = self.serve(&mut store, first, &mut jobs).await else { return };
            let plugin_error = store.data().classify_error(&error);
            match (store.data().check_build(), &trial.production) {
                (Err(problem), _) => return trial.fail(problem.into()),
                (Ok(()), Some(real)) if self.can_restart => {
                    real.record_restart(format!("{} {plugin_error}", self.party))
                }
                (Ok(()), _) => return self.report_failure(&trial, plugin_error),
            }
        }
    }

    async fn serve(
        &self,
        store: &mut LayerStore,
        first: LayerJob,
        jobs: &mut mpsc::UnboundedReceiver<LayerJob>,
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
    fn report_failure(&self, trial: &RunningTrial, plugin_error: PluginError) {
        let cause = format!("{} {plugin_error}", self.party);
        let outcome = match (self.party.role, plugin_error) {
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
    accessor: &Accessor<Sandbox<LayerState>>,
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
    let bounded = |text: &str| match target.limits.output_bytes {
        limit if text.len() as u64 > limit => {
            exceeded(format!("gave a task or answer of more than {limit} bytes (limits.output_bytes)"))
        }
        _ => Ok(()),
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
                middleware::Outcome::Answered(answer) | middleware::Outcome::HandedOff(answer) => {
                    bounded(answer)?
                }
                middleware::Outcome::Crashed(cause) | middleware::Outcome::Stopped(cause) => {
                    *cause = clip(cause, 2 * MAX_NOTE_CHARS)
                }
            }
            let _ = done.send(outcome);
        }
        LayerJob::Handle(Delivery { routed, responder, agent, in_flight: _in_flight }) => {
            let (request, route) = bindings::to_guest(&target, &routed);
            let caller = accessor.with(|mut store| {
                let host = store.get();
                if host.party.role == Role::Fix && target.endpoints[routed.endpoint].effect == Effect::Write {
                    host.plugin_state.open_writes.open(routed.clone(), agent.clone());
                }
                host.table.push(Caller::new(routed.endpoint, responder, agent))
            })?;
            guest.call_handle(accessor, request, route, caller).await?;
            accessor.with(|mut store| store.get().plugin_state.open_writes.close(&routed));
        }
    }
    Ok(())
}
