//! What the watchdog may do to a running shield: pause the agent, quarantine a run, add a guard, read traffic.
//!
//! Each order names what it sets, so that giving it twice changes nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, bail, ensure};
use bulwark_common::limits::MAX_API_REQUEST_BYTES;
use bulwark_common::seed::Digest;
use bulwark_common::{InputError, SCHEMA};
use bulwark_core::Target;
use bulwark_core::target::Layer;
use bulwark_core::trace::Role;
use bulwark_http::ProxyRequest;
use bulwark_http::relay::CloseSignal;
use bulwark_sim::{LoadedLayer, World};
use futures::FutureExt;
use hyper::body::Incoming;
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::watch;
use uuid::Uuid;

use crate::holds::{GuardSpec, Hold, HoldFiles, HoldKind};
use crate::limits::{MAX_GUARDS, MAX_HOLDS};
use crate::refusal::{RefusalCode, ShieldRefusal, ShieldReply, ShieldResult, json_reply};
use crate::request::{authorise, check_id, credential, read_body};
use crate::shield::ShieldRun;
use crate::tap::TrafficTap;

pub const CONTROL_TOKEN_VARIABLE: &str = "BULWARK_SHIELD_CONTROL_TOKEN";
const ROUTES: &str = "the routes are GET /control and /control/traffic, and PUT or DELETE on \
    /control/pauses/NAME, /control/quarantine/RUN and /control/guards/NAME";

pub struct ControlApi {
    credential: Digest,
    world: World,
    /// A random id for this start of shield. A new one tells the watchdog that traffic and holds may differ.
    boot_id: String,
    holds: Mutex<Holds>,
    files: HoldFiles,
    /// Notifies open WebSockets of a new hold, so that they can check whether to close.
    hold_changes: watch::Sender<()>,
    lacks_tasks: AtomicBool,
    pub(crate) tap: Option<Arc<TrafficTap>>,
}

type Guards = [Arc<LoadedLayer>];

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

/// The names of the endpoints whose calls shield can see.
fn http_endpoints(target: &Target) -> Vec<&String> {
    let endpoints = target.endpoints.iter().filter(|endpoint| !target.services[endpoint.service].is_tools());
    endpoints.map(|endpoint| &endpoint.name).collect()
}

/// Checks a guard against the target, and loads it.
fn load_guard(world: &World, name: &str, GuardSpec { on, protect, allow }: GuardSpec) -> Result<LoadedGuard> {
    let known = http_endpoints(&world.target);
    if let Some(unknown) = on.iter().find(|name| !known.contains(name)) {
        bail!("the target has no HTTP endpoint called `{unknown}`");
    }
    ensure!(!protect.is_empty(), "`protect` names no endpoint");
    let mut spec = Layer::new("guard", on, json!({"allow": allow, "protect": protect}));
    spec.name = Some(name.into());
    Ok(LoadedGuard { layer: world.load_layer(&spec, Role::Fix)?, protect })
}

fn too_many(limit: usize) -> ShieldRefusal {
    RefusalCode::TOO_MANY_HOLDS.because(format!("shield holds {limit} of these, which is the limit"))
}

fn not_stored(error: std::io::Error) -> ShieldRefusal {
    RefusalCode::NOT_STORED.because(format!("the order cannot be kept for a restart: {error}"))
}

impl Holds {
    fn names(&mut self, kind: HoldKind) -> &mut BTreeSet<String> {
        if kind == HoldKind::Pauses { &mut self.pauses } else { &mut self.quarantine }
    }
}

impl ControlApi {
    /// Creates the control API, and loads the holds that are stored in `folder`.
    pub fn new(token: &str, world: World, has_tap: bool, folder: &Path) -> Result<Self, InputError> {
        let (files, mut holds) = (HoldFiles::open(folder)?, Holds::default());
        for Hold { kind, name, guard, .. } in files.read()? {
            let Some(guard) = guard else {
                holds.names(kind).insert(name);
                continue;
            };
            let guard = load_guard(&world, &name, guard).map_err(|flaw| {
                InputError::new(format!("the watchdog's guard `{name}` no longer fits the target: {flaw:#}"))
                    .hint(format!("to lift it, delete its file in {}", folder.display()))
            })?;
            holds.guards.insert(name, guard);
        }
        Ok(Self {
            credential: credential(token),
            world,
            boot_id: format!("{:016x}", Uuid::new_v4().as_u128() as u64),
            holds: Mutex::new(holds),
            files,
            hold_changes: watch::Sender::new(()),
            lacks_tasks: AtomicBool::new(false),
            tap: has_tap.then(Arc::default),
        })
    }

    pub(crate) fn guards(&self) -> Vec<Arc<LoadedLayer>> {
        self.holds.lock().guards.values().map(|guard| guard.layer.clone()).collect()
    }

    pub(crate) fn check_run(&self, id: &str) -> ShieldResult<()> {
        self.check_call(id, &[], &[])
    }

    /// Refuses a call if its run is held, or if one of `endpoints` has a guard that is not among the run's
    /// `own`. Layers cannot be added to an open run.
    pub(crate) fn check_call(&self, id: &str, own: &Guards, endpoints: &[usize]) -> ShieldResult<()> {
        let holds = self.holds.lock();
        if holds.quarantine.contains(id) {
            return Err(RefusalCode::QUARANTINED.because("the watchdog has quarantined this run"));
        }
        if !holds.pauses.is_empty() {
            return Err(RefusalCode::PAUSED.because("the watchdog has paused this agent"));
        }
        for name in endpoints.iter().map(|index| &self.world.target.endpoints[*index].name) {
            let mut guards = holds.guards.values().filter(|guard| guard.protect.contains(name));
            if guards.any(|guard| own.iter().all(|layer| layer.spec != guard.layer.spec)) {
                let message = format!("`{name}` has a guard that is newer than this run");
                return Err(RefusalCode::RUN_UNGUARDED.because(message));
            }
        }
        Ok(())
    }

    /// Resolves once the watchdog would refuse this run a new call to one of the endpoints.
    pub(crate) fn until_held(self: Arc<Self>, run: &ShieldRun, endpoints: Vec<usize>) -> CloseSignal {
        let (id, own) = (run.production.id().to_owned(), run.guards.clone());
        let mut changes = self.hold_changes.subscribe();
        let is_allowed = move || self.check_call(&id, &own, &endpoints).is_ok();
        CloseSignal(async move { while changes.changed().await.is_ok() && is_allowed() {} }.boxed().shared())
    }

    pub(crate) fn log_task(&self, run: &str, task: Option<&str>) {
        self.lacks_tasks.fetch_or(task.is_none(), Relaxed);
        if let (Some(tap), Some(task)) = (&self.tap, task) {
            drop(tap.begin(run, json!({"task": task})));
        }
    }

    fn state(&self) -> ShieldReply {
        let (holds, target) = (self.holds.lock(), &self.world.target);
        let state = json!({
            "schema": SCHEMA, "boot": self.boot_id, "target": target.name, "tap": self.tap.is_some(),
            "endpoints": http_endpoints(target), "has_tasks": !self.lacks_tasks.load(Relaxed),
            "pauses": holds.pauses, "quarantined": holds.quarantine.len(),
            "guards": Vec::from_iter(holds.guards.keys()),
        });
        json_reply(200, state)
    }

    fn traffic(&self, query: Option<&str>) -> ShieldReply {
        let Some(tap) = &self.tap else {
            return Err(RefusalCode::NOT_FOUND.because("shield was started without `--tap`"));
        };
        let from = query.map_or(Some(0), |query| query.strip_prefix("from=")?.parse().ok());
        let from = from.ok_or_else(|| RefusalCode::BAD_REQUEST.because("the query is `from=NUMBER`"))?;
        json_reply(200, tap.page(&self.boot_id, from))
    }

    /// Adds a pause or a quarantine, and returns whether it is new. It takes effect even if it cannot be stored.
    fn add_hold(&self, kind: HoldKind, name: &str) -> ShieldResult<bool> {
        check_id(name)?;
        let mut holds = self.holds.lock();
        let names = holds.names(kind);
        if names.len() >= MAX_HOLDS && !names.contains(name) {
            return Err(too_many(MAX_HOLDS));
        }
        let is_new = names.insert(name.into());
        self.hold_changes.send_replace(());
        self.files.put(kind, name, None).map(|()| is_new).map_err(not_stored)
    }

    /// Adds or replaces a guard, and returns whether that changed anything.
    async fn add_guard(&self, name: &str, body: Incoming) -> ShieldResult<bool> {
        check_id(name)?;
        let bad = |flaw: String| RefusalCode::BAD_REQUEST.because(flaw);
        let body = read_body(body, MAX_API_REQUEST_BYTES as u64, "the size of a guard").await?;
        let spec: GuardSpec = serde_json::from_slice(&body)
            .map_err(|_| bad("a guard has the lists `on` and `protect`, and the condition `allow`".into()))?;
        let (world, label, copy) = (self.world.clone(), name.to_owned(), spec.clone());
        let guard = tokio::task::spawn_blocking(move || load_guard(&world, &label, copy)).await;
        let guard =
            guard.map_err(|error| bad(error.to_string()))?.map_err(|flaw| bad(format!("{flaw:#}")))?;
        let guards = &mut self.holds.lock().guards;
        if guards.len() >= MAX_GUARDS && !guards.contains_key(name) {
            return Err(too_many(MAX_GUARDS));
        }
        let is_new = guards.get(name).is_none_or(|earlier| earlier.layer.spec != guard.layer.spec);
        guards.insert(name.into(), guard);
        self.hold_changes.send_replace(());
        self.files.put(HoldKind::Guards, name, Some(spec)).map(|()| is_new).map_err(not_stored)
    }

    /// Lifts a hold once its file is gone, and returns whether there was one.
    fn lift(&self, kind: HoldKind, name: &str) -> ShieldResult<bool> {
        if kind != HoldKind::Guards {
            check_id(name)?;
        }
        self.files.remove(kind, name).map_err(not_stored)?;
        match kind {
            HoldKind::Guards => Ok(self.holds.lock().guards.remove(name).is_some()),
            _ => Ok(self.holds.lock().names(kind).remove(name)),
        }
    }

    /// Handles a request to the control API. `path` is what follows `/control`.
    pub(crate) async fn route(&self, path: &[&str], request: ProxyRequest, log: fn(&str)) -> ShieldReply {
        authorise(request.headers(), Some(&self.credential))?;
        let (method, kind) = (request.method().clone(), path.first().and_then(|kind| kind.parse().ok()));
        let has_changed = match (method.as_str(), kind, path) {
            ("GET", _, []) => return self.state(),
            ("GET", _, ["traffic"]) => return self.traffic(request.uri().query()),
            ("PUT", Some(HoldKind::Guards), [_, name]) => self.add_guard(name, request.into_body()).await?,
            ("PUT", Some(kind), [_, name]) => self.add_hold(kind, name)?,
            ("DELETE", Some(kind), [_, name]) => self.lift(kind, name)?,
            _ => return Err(RefusalCode::NOT_FOUND.because(ROUTES)),
        };
        if has_changed {
            log(&format!("control: {method} {}", path.join("/")));
        }
        json_reply(200, json!({"schema": SCHEMA, "changed": has_changed}))
    }
}
