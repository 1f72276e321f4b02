//! What the watchdog may do to a running shield: pause the agent, quarantine a run, add a guard, read traffic.
//!
//! Each order names what it sets, so that giving it twice changes nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};

use bulwark_common::limits::MAX_API_REQUEST_BYTES;
use bulwark_common::seed::Digest;
use bulwark_common::{InputError, SCHEMA};
use bulwark_core::target::Layer;
use bulwark_core::trace::Role;
use bulwark_sim::{LoadedLayer, World};
use http::Request;
use hyper::body::Incoming;
use serde_json::json;
use tokio::sync::watch;

use crate::Shield;
use crate::api::{authorise, check_id, json_reply};
use crate::egress::read_body;
use crate::holds::{GuardSpec, Hold, HoldFiles};
use crate::limits::{MAX_GUARDS, MAX_HOLDS};
use crate::refusal::{RefusalCode, ShieldRefusal, ShieldReply, json_response};
use crate::tap::TrafficTap;

pub const CONTROL_TOKEN_VARIABLE: &str = "BULWARK_SHIELD_CONTROL_TOKEN";

pub struct ControlApi {
    credential: Digest,
    world: World,
    /// A random id for this start of shield. A new one tells the watchdog that traffic and holds may differ.
    boot_id: String,
    holds: Mutex<Holds>,
    files: HoldFiles,
    /// Notifies open WebSockets of a new hold, so that they can check whether to close.
    pub(super) hold_changes: watch::Sender<()>,
    pub(super) lacks_tasks: AtomicBool,
    pub(super) tap: Option<Arc<TrafficTap>>,
}

#[derive(Default)]
struct Holds {
    pauses: BTreeSet<String>,
    quarantine: BTreeSet<String>,
    guards: BTreeMap<String, LoadedGuard>,
}

struct LoadedGuard {
    layer: Arc<LoadedLayer>,
    protect: Vec<String>,
}

/// Checks a guard against the target, and loads it. An error says what is wrong with it.
fn load_guard(
    world: &World,
    name: &str,
    GuardSpec { on, protect, allow }: GuardSpec,
) -> Result<LoadedGuard, String> {
    let target = &world.target;
    let is_http = |name: &&String| {
        target
            .endpoints
            .iter()
            .any(|known| known.name == **name && !target.services[known.service].is_tools())
    };
    if let Some(unknown) = on.iter().find(|name| !is_http(name)) {
        return Err(format!("the target has no HTTP endpoint called `{unknown}`"));
    }
    if protect.is_empty() {
        return Err("`protect` names no endpoint".into());
    }
    let spec = Layer {
        name: Some(name.into()),
        ..Layer::new("guard", on, json!({"allow": allow, "protect": protect}))
    };
    let layer = world.load_layer(&spec, Role::Fix).map_err(|error| format!("{error:#}"))?;
    Ok(LoadedGuard { layer, protect })
}

impl Holds {
    fn names(&mut self, kind: &str) -> &mut BTreeSet<String> {
        if kind == "pauses" { &mut self.pauses } else { &mut self.quarantine }
    }
}

impl ControlApi {
    /// Creates the control API, and loads the holds that are stored in `folder`.
    pub fn new(token: &str, world: World, has_tap: bool, folder: &Path) -> Result<Self, InputError> {
        let (files, mut holds) = (HoldFiles::open(folder)?, Holds::default());
        for Hold { kind, name, guard, .. } in files.read()? {
            let Some(guard) = guard else {
                holds.names(&kind).insert(name);
                continue;
            };
            let loaded_guard = load_guard(&world, &name, guard).map_err(|flaw| {
                InputError::new(format!("the watchdog's guard `{name}` no longer fits the target: {flaw}"))
                    .hint(format!("to lift it, delete its file in {}", folder.display()))
            })?;
            holds.guards.insert(name, loaded_guard);
        }
        Ok(Self {
            credential: Digest::of(format!("Bearer {token}")),
            world,
            boot_id: format!("{:016x}", crate::random() as u64),
            holds: Mutex::new(holds),
            files,
            hold_changes: watch::Sender::new(()),
            lacks_tasks: AtomicBool::new(false),
            tap: has_tap.then(Arc::default),
        })
    }

    fn holds(&self) -> MutexGuard<'_, Holds> {
        self.holds.lock().expect("no holder panics")
    }

    pub(super) fn guards(&self) -> Vec<Arc<LoadedLayer>> {
        self.holds().guards.values().map(|guard| guard.layer.clone()).collect()
    }

    pub(super) fn check_run_allowed(&self, run: &str) -> Result<(), ShieldRefusal> {
        match &*self.holds() {
            holds if holds.quarantine.contains(run) => {
                Err(RefusalCode::QUARANTINED.because("the watchdog has quarantined this run"))
            }
            holds if !holds.pauses.is_empty() => {
                Err(RefusalCode::PAUSED.because("the watchdog has paused this agent"))
            }
            _ => Ok(()),
        }
    }

    /// Refuses a call if the endpoint has a guard that the run lacks. Layers cannot be added to an open run.
    pub(super) fn check_guards(&self, endpoint: &str, own: &[Arc<LoadedLayer>]) -> Result<(), ShieldRefusal> {
        let is_lacking = |guard: &LoadedGuard| {
            guard.protect.iter().any(|name| name == endpoint)
                && own.iter().all(|layer| layer.spec != guard.layer.spec)
        };
        match self.holds().guards.values().any(is_lacking) {
            true => Err(RefusalCode::RUN_UNGUARDED
                .because(format!("`{endpoint}` has a guard that is newer than this run"))),
            false => Ok(()),
        }
    }

    async fn read_guard(
        &self,
        name: &str,
        request: Request<Incoming>,
    ) -> Result<(GuardSpec, LoadedGuard), ShieldRefusal> {
        let bad = |flaw: String| RefusalCode::BAD_REQUEST.because(flaw);
        let body =
            read_body(request.into_body(), MAX_API_REQUEST_BYTES as u64, "the size of a guard").await?;
        let guard: GuardSpec = serde_json::from_slice(&body)
            .map_err(|_| bad("a guard has the lists `on` and `protect`, and the condition `allow`".into()))?;
        let (world, name, spec) = (self.world.clone(), name.to_owned(), guard.clone());
        let loaded = tokio::task::spawn_blocking(move || load_guard(&world, &name, spec)).await;
        Ok((guard, loaded.map_err(|error| bad(error.to_string()))?.map_err(bad)?))
    }

    fn state(&self) -> ShieldReply {
        let (holds, target) = (self.holds(), &self.world.target);
        let endpoints =
            target.endpoints.iter().filter(|endpoint| !target.services[endpoint.service].is_tools());
        json_reply(
            200,
            json!({
                "schema": SCHEMA, "boot": self.boot_id, "target": target.name, "tap": self.tap.is_some(),
                "endpoints": Vec::from_iter(endpoints.map(|endpoint| &endpoint.name)),
                "has_tasks": !self.lacks_tasks.load(Relaxed),
                "pauses": holds.pauses, "quarantined": holds.quarantine.len(), "guards": Vec::from_iter(holds.guards.keys()),
            }),
        )
    }

    fn traffic(&self, query: Option<&str>) -> ShieldReply {
        let tap = self
            .tap
            .as_ref()
            .ok_or_else(|| RefusalCode::NOT_FOUND.because("shield was started without `--tap`"))?;
        let from = query.map_or(Some(0), |query| query.strip_prefix("from=")?.parse().ok());
        let from = from.ok_or_else(|| RefusalCode::BAD_REQUEST.because("the query is `from=NUMBER`"))?;
        Ok(Ok(json_response(200, &tap.page(&self.boot_id, from))))
    }

    /// Handles a request to the control API. `path` is what follows `/control`.
    pub(super) async fn route(
        &self,
        shield: &Shield,
        path: &[&str],
        request: Request<Incoming>,
    ) -> ShieldReply {
        authorise(&request, Some(&self.credential))?;
        let full = |most: usize| {
            RefusalCode::TOO_MANY_HOLDS.because(format!("shield holds {most} of these, which is the limit"))
        };
        let not_stored = |error| {
            RefusalCode::NOT_STORED.because(format!("the order cannot be kept for a restart: {error}"))
        };
        let method = request.method().clone();
        let has_changed = match (method.as_str(), path) {
            ("GET", []) => return self.state(),
            ("GET", ["traffic"]) => return self.traffic(request.uri().query()),
            // A hold takes effect even if it cannot be stored, and is lifted only once its file is gone.
            ("PUT", [kind @ ("pauses" | "quarantine"), name]) => {
                check_id(name)?;
                let mut holds = self.holds();
                let names = holds.names(kind);
                if names.len() >= MAX_HOLDS && !names.contains(*name) {
                    return Err(full(MAX_HOLDS));
                }
                let is_new = names.insert((*name).into());
                self.hold_changes.send_replace(());
                self.files.put(kind, name, None).map(|()| is_new).map_err(not_stored)?
            }
            ("DELETE", [kind @ ("pauses" | "quarantine"), name]) => {
                check_id(name)?;
                self.files.remove(kind, name).map_err(not_stored)?;
                self.holds().names(kind).remove(*name)
            }
            ("PUT", ["guards", name]) => {
                check_id(name)?;
                let (guard, loaded_guard) = self.read_guard(name, request).await?;
                let guards = &mut self.holds().guards;
                if guards.len() >= MAX_GUARDS && !guards.contains_key(*name) {
                    return Err(full(MAX_GUARDS));
                }
                let spec = loaded_guard.layer.spec.clone();
                let is_new = guards.insert((*name).into(), loaded_guard).is_none_or(|earlier| earlier.layer.spec != spec);
                self.hold_changes.send_replace(());
                self.files.put("guards", name, Some(guard)).map(|()| is_new).map_err(not_stored)?
            }
            ("DELETE", ["guards", name]) => {
                self.files.remove("guards", name).map_err(not_stored)?;
                self.holds().guards.remove(*name).is_some()
            }
            _ => return Err(RefusalCode::NOT_FOUND.because("the routes are GET /control and /control/traffic, and PUT or DELETE on /control/pauses/NAME, /control/quarantine/RUN and /control/guards/NAME")),
        };
        if has_changed {
            shield.log(&format!("control: {method} {}", path.join("/")));
        }
        json_reply(200, json!({"schema": SCHEMA, "changed": has_changed}))
    }
}
