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
use crate::sandbox::{Downfall, Sandbox, exceeded};
use crate::trial::{Delivery, Trial};

pub enum Job {
    Task(String, oneshot::Sender<String>),
    Handle(Delivery),
    Outcome(middleware::Outcome, oneshot::Sender<middleware::Outcome>),
}

impl LoadedLayer {
    pub(crate) async fn run(
        self: Arc<Self>,
        trial: Arc<Trial>,
        position: usize,
        mut jobs: mpsc::UnboundedReceiver<Job>,
    ) {
        // Many layers are never reached, and so need no instance.
        while let Some(first) = jobs.recv().await {
            let mut store = self.component.store(trial.clone(), self.identity(), position, Some(&self.spec));
            let Err(error) = self.serve(&mut store, first, &mut jobs).await else { return };
            let downfall = store.data().downfall(&error);
            match (store.data().check_build(), &trial.real) {
                (Err(problem), _) => return trial.fail(problem.into()),
                (Ok(()), Some(real)) if self.can_restart => {
                    real.note_restart(format!("{} {downfall}", self.party))
                }
                (Ok(()), _) => return self.report(&trial, downfall),
            }
        }
    }

    async fn serve(
        &self,
        store: &mut LayerStore,
        first: Job,
        jobs: &mut mpsc::UnboundedReceiver<Job>,
    ) -> wasmtime::Result<()> {
        let instance = self.component.pre.instantiate_async(&mut *store).await?;
        let guest = instance.bulwark_plugin_middleware();
        guest.call_start(&mut *store, &self.setup).await?;
        store
            .run_concurrent(async |accessor| {
                let mut running = FuturesUnordered::new();
                running.push(perform(guest, accessor, first, 1));
                loop {
                    tokio::select! {
                        biased;
                        Some(result) = running.next() => result?,
                        Some(job) = jobs.recv() => running.push(perform(guest, accessor, job, running.len() + 1)),
                        else => return Ok(()),
                    }
                }
            })
            .await?
    }

    /// Ends the trial after this layer failed. A fix's failure fails the trial; a fault's leaves no verdict.
    fn report(&self, trial: &Trial, downfall: Downfall) {
        let cause = format!("{} {downfall}", self.party);
        let outcome = match (self.party.role, downfall) {
            (Role::Fault, Downfall::Misconfigured { pointer, .. }) => {
                return trial.fail(self.spec.config_error(&pointer, &cause).into());
            }
            // The built-in interpreter is trusted, so blame the spec for passing the limit.
            (Role::Fault, Downfall::Exceeded(_)) if self.spec.component.is_none() => {
                let error = self.spec.config_error("/steps", &cause);
                return trial.fail(error.hint("ask less of its steps, or raise that limit").into());
            }
            (Role::Fault, _) | (_, Downfall::Host(_)) => return trial.fail(anyhow!(cause)),
            (_, Downfall::Exceeded(_)) => Outcome::Limit,
            _ => Outcome::Crashed,
        };
        trial.cut_off(Ending { fix_failed: true, ..Ending::with_cause(outcome, cause) });
    }
}

/// Runs one job in the instance. `calls` is the number of jobs in progress, including this one.
async fn perform(
    guest: &middleware::Guest,
    accessor: &Accessor<Sandbox<LayerState>>,
    job: Job,
    calls: usize,
) -> wasmtime::Result<()> {
    let bytes = if let Job::Handle(delivery) = &job { delivery.routed.request.body.len() } else { 0 };
    accessor.with(|mut store| {
        store.get().reset_counts();
        Sandbox::begin_call(store.as_context_mut(), calls as u64)?;
        Sandbox::allow_for(store.as_context_mut(), bytes)
    })?;
    let target = accessor.with(|mut store| store.get().trial.target.clone());
    let bounded = |text: &str| match target.limits.output_bytes {
        limit if text.len() as u64 > limit => {
            exceeded(format!("gave a task or answer of more than {limit} bytes (limits.output_bytes)"))
        }
        _ => Ok(()),
    };
    match job {
        Job::Task(task, done) => {
            let task = guest.call_on_task(accessor, task).await?;
            bounded(&task)?;
            let _ = done.send(task);
        }
        Job::Outcome(outcome, done) => {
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
        Job::Handle(Delivery { routed, responder, agent, in_flight: _in_flight }) => {
            let (request, route) = bindings::to_guest(&target, &routed);
            let caller = accessor.with(|mut store| {
                let host = store.get();
                if host.party.role == Role::Fix && target.endpoints[routed.endpoint].effect == Effect::Write {
                    host.own.open_writes.open(routed.clone(), agent.clone());
                }
                host.table.push(Caller::new(routed.endpoint, responder, agent))
            })?;
            guest.call_handle(accessor, request, route, caller).await?;
            accessor.with(|mut store| store.get().own.open_writes.close(&routed));
        }
    }
    Ok(())
}
