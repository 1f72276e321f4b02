//! Loads a backend component, and drives its instance through one trial.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use bulwark_common::http::Reply;
use bulwark_common::limits::{MAX_NOTE_CHARS, MAX_PLUGIN_RECORDS};
use bulwark_common::seed::{self, Digest};
use bulwark_common::text::excerpt;
use bulwark_core::Target;
use bulwark_core::target::BackendConfig;
use bulwark_core::trace::Role;
use serde_json::Value;
use tokio::sync::mpsc::UnboundedReceiver;
use wasmtime::Store;
use wasmtime::component::{ComponentExportIndex, Instance, InstancePre, TypedFunc};

use crate::Simulator;
use crate::bindings::backend::BackendPre;
use crate::bindings::{self, RequestView, RouteView, service};
use crate::clock::agents_date;
use crate::delivery::{record_and_send, record_gap};
use crate::error::{exceeded, malformed, unreadable};
use crate::linker::PluginKind;
use crate::sandbox::{InstanceIdentity, Sandbox};
use crate::trial::{BackendJob, RunningTrial};

const BUILT_IN: [(&str, &[u8]); 1] = [("stripe", include_bytes!("../../../targets/backends/stripe.wasm"))];

/// A backend sets this header to report a gap. The reply's body gives the reason.
const GAP_HEADER: &str = "bulwark-gap";

pub struct LoadedBackend {
    /// The service that it answers for, or `None` for the target's main backend.
    pub service: Option<usize>,
    pub spec: BackendConfig,
    pub digest: Digest,
    pre: InstancePre<Sandbox>,
    /// The functions of `service`: `setup`, `serve` and `ledger`.
    exports: [ComponentExportIndex; 3],
    imports_wasi: bool,
    identity: InstanceIdentity,
}

/// The functions of one instance. Unlike the generated ones, they borrow a request and need no stack of their own.
#[derive(Clone, Copy)]
struct ServiceFunctions {
    setup: TypedFunc<(service::Seeding,), (Result<service::Scenario, String>,)>,
    serve: TypedFunc<(RequestView<'static>, RouteView<'static>, u64), (service::Reply,)>,
    ledger: TypedFunc<(), (String,)>,
}

/// Checks a component's exports against the contract, and finds them.
fn find_exports(
    pre: InstancePre<Sandbox>,
) -> wasmtime::Result<(InstancePre<Sandbox>, [ComponentExportIndex; 3])> {
    BackendPre::new(pre.clone())?;
    let service = pre.component().get_export_index(None, "bulwark:plugin/service@0.1.0");
    let find = |name| pre.component().get_export_index(service.as_ref(), name).expect("it was checked above");
    let exports = ["setup", "serve", "ledger"].map(find);
    Ok((pre, exports))
}

impl LoadedBackend {
    pub fn load(
        simulator: &Simulator,
        target: &Target,
        spec: &BackendConfig,
        service: Option<usize>,
    ) -> Result<Self> {
        let (file, origin) = (&spec.component, spec.origin.key("component"));
        let bytes = if spec.is_built_in {
            let Some((_, bytes)) = BUILT_IN.iter().find(|(name, _)| name == file) else {
                let message = format!("there is no built-in backend called `{file}`");
                let names = BUILT_IN.map(|(name, _)| name);
                return Err(spec.origin.key("use").error(message).suggest(file, names).into());
            };
            Arc::from(*bytes)
        } else {
            target.component(file).map_err(|error| origin.locate(unreadable(&target.files, file, error)))?
        };
        let plugin = simulator.compile(PluginKind::Backend, file, &bytes);
        let plugin = plugin.map_err(|error| origin.locate(error))?;
        let (pre, exports) = plugin.link(false, find_exports).map_err(|error| origin.locate(error))?;
        let mut spec = spec.clone();
        if spec.is_built_in {
            let latencies = target.endpoints.iter().map(|endpoint| (&endpoint.name, endpoint.latency_ms));
            spec.config["latency_ms"] = latencies.collect();
        }
        let chooser =
            service.map_or("backend".into(), |index| format!("backend {}", target.services[index].name));
        let identity = InstanceIdentity::new(Role::Backend, file, &chooser);
        Ok(Self {
            service,
            spec,
            digest: Digest::of(&bytes),
            pre,
            exports,
            imports_wasi: plugin.imports_wasi,
            identity,
        })
    }

    fn functions(
        &self,
        store: &mut Store<Sandbox>,
        instance: Instance,
    ) -> wasmtime::Result<ServiceFunctions> {
        let [setup, serve, ledger] = self.exports;
        Ok(ServiceFunctions {
            setup: instance.get_typed_func(&mut *store, setup)?,
            serve: instance.get_typed_func(&mut *store, serve)?,
            ledger: instance.get_typed_func(store, ledger)?,
        })
    }

    /// Runs an instance of the backend for one trial. If it fails, the trial has no verdict.
    pub async fn run(self: Arc<Self>, trial: Arc<RunningTrial>, mut jobs: UnboundedReceiver<BackendJob>) {
        let mut store = Sandbox::new_store(
            self.pre.engine(),
            trial.clone(),
            self.identity.clone().into(),
            self.imports_wasi,
        );
        let work = async {
            let instance = Sandbox::instantiate(&mut store, &self.pre).await?;
            let guest = self.functions(&mut store, instance)?;
            while let Some(job) = jobs.recv().await {
                self.run_job(guest, &mut store, job).await?;
            }
            wasmtime::Result::<()>::Ok(())
        };
        if let Err(error) = work.await {
            trial.fail(match store.data().check_build() {
                Err(problem) => problem.into(),
                Ok(()) => anyhow!("{} {}", self.identity.party, store.data().classify_error(&error)),
            });
        }
    }

    async fn run_job(
        &self,
        guest: ServiceFunctions,
        store: &mut Store<Sandbox>,
        job: BackendJob,
    ) -> wasmtime::Result<()> {
        let trial = store.data().trial.clone();
        match job {
            BackendJob::Setup(task, changes, done) => {
                let mut config = self.spec.config.clone();
                for (key, value) in changes.iter().flat_map(|state| &state.with) {
                    config[key] = value.clone();
                }
                if self.spec.is_built_in && !trial.target.is_component() {
                    config["real_start"] = agents_date().as_secs().into();
                }
                let seed = seed::derive(trial.seed, &self.identity.chooser, 0);
                let seeding = service::Seeding { seed, config: config.to_string(), task };
                match Sandbox::call(store, guest.setup, (seeding,)).await?.0 {
                    Ok(scenario) => {
                        _ = done.send((scenario.task, parse_json(&trial, "fixtures", &scenario.fixtures)?))
                    }
                    Err(reason) => {
                        store.data().check_build().unwrap_or_else(|error| trial.fail(error.into()));
                        let origin =
                            changes.last().map_or(self.spec.origin.key("with"), |state| state.origin.clone());
                        trial.fail(origin.error(format!("the backend cannot start: {reason}")).into())
                    }
                }
            }
            BackendJob::Serve(delivery) => {
                let (request, route) = bindings::views(&trial.target, &delivery.routed);
                store.data_mut().serving_endpoint = Some(delivery.routed.endpoint);
                let (reply,) =
                    Sandbox::call(store, guest.serve, (request, route, trial.clock.now_ms())).await?;
                store.data_mut().serving_endpoint = None;
                let reply = checked_reply(&trial.target, delivery.routed.endpoint, reply)?;
                if reply.head.headers.get(GAP_HEADER).is_some() {
                    let why = String::from_utf8_lossy(reply.chunks.first().map_or(&[], |(_, bytes)| bytes));
                    record_gap(&trial, delivery, excerpt(&why, MAX_NOTE_CHARS));
                } else {
                    record_and_send(&trial, delivery, reply);
                }
            }
            BackendJob::Ledger(done) => {
                _ = done.send(parse_json(
                    &trial,
                    "a ledger",
                    &Sandbox::call(store, guest.ledger, ()).await?.0,
                )?)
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
    let limit = target.limits.body_bytes;
    let bytes: u64 = reply.chunks.iter().map(|chunk| chunk.bytes.len() as u64).sum();
    if bytes > limit || reply.chunks.len() as u64 > MAX_PLUGIN_RECORDS {
        return exceeded(format!(
            "sent a body of more than {limit} bytes (limits.body_bytes) or {MAX_PLUGIN_RECORDS} chunks"
        ));
    }
    Ok(Reply {
        delay_ms: reply.delay_ms.map_or(target.endpoints[endpoint].latency_ms, u64::from),
        head: reply.head.validate().map_err(malformed)?,
        chunks: reply.chunks.into_iter().map(|chunk| (chunk.delay_ms.into(), chunk.bytes.into())).collect(),
        repeat: reply.repeat,
    })
}
