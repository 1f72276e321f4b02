//! Loads a fault or a fix, and has it check its own configuration.

mod expressions;
mod imports;
mod open_writes;
mod pack;
mod run;

use std::sync::Arc;

use anyhow::Result;
use bulwark_common::InputError;
use bulwark_common::http::Effect;
use bulwark_common::limits::SETTLE_MS;
use bulwark_common::seed::Digest;
use bulwark_core::Target;
use bulwark_core::choice::fault_chooser;
use bulwark_core::target::{Endpoint, Layer};
use bulwark_core::trace::{Party, Role};
use bulwark_manifest::{PackLayer, PackSources};
use wasmtime::Store;
use wasmtime::component::HasSelf;

use self::expressions::ExpressionCache;
use self::imports::LayerState;
pub use self::imports::{Caller, SharedChunks};
pub use self::pack::pack;
pub use self::run::LayerJob;
use crate::Simulator;
use crate::bindings::layer::{Layer as LayerWorld, LayerPre};
use crate::bindings::middleware::{self, Needs};
use crate::bindings::types;
use crate::plugin::{self, PluginKind};
use crate::sandbox::{self, InstanceIdentity, PluginError, Sandbox};
use crate::trial::RunningTrial;
use crate::world::{World, runtime};

const FAULT_INTERPRETER: &[u8] = include_bytes!("../../../../faults/interpreter.wasm");
const PLAYBOOK: &[u8] = include_bytes!("../../../../playbooks/standard.wasm");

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

type LayerStore = Store<Sandbox<LayerState>>;

/// A layer's description of itself.
#[derive(Debug, Clone, Default)]
pub struct LayerDescription {
    pub summary: String,
    /// How to get the same protection in one's own code.
    pub advice: String,
}

pub struct LayerComponent {
    pre: LayerPre<Sandbox<LayerState>>,
    expressions: Arc<ExpressionCache>,
}

/// A layer that is configured, checked, and ready to be instantiated in each trial.
pub struct LoadedLayer {
    pub spec: Layer,
    pub description: LayerDescription,
    /// The name of the layer's component file. `digest` is that file's hash.
    pub file: String,
    pub digest: Digest,
    pub needs_task: bool,
    pub needs_outcome: bool,
    component: Arc<LayerComponent>,
    party: Party,
    chooser: Arc<str>,
    setup: middleware::Setup,
    /// For each endpoint, whether its requests go through this layer.
    bound: Vec<bool>,
    /// Whether a new instance may replace one that failed. It may if no write depends on the lost state.
    can_restart: bool,
}

impl World {
    /// Loads and checks a layer, with `role` `Fault` or `Fix`. Its component comes from the original target.
    pub fn load_layer(&self, spec: &Layer, role: Role) -> Result<Arc<LoadedLayer>> {
        self.load_layer_of(&self.target, spec, role)
    }

    /// Loads and checks a layer whose component is in `owner`, which may be another version of the target.
    pub fn load_layer_of(&self, owner: &Target, spec: &Layer, role: Role) -> Result<Arc<LoadedLayer>> {
        let target = &self.target;
        let refuse = |message: String| spec.error("component", &message);
        let own;
        let (file, bytes) = match (&spec.component, role) {
            (Some(file), _) => {
                own = owner
                    .component(file)
                    .map_err(|error| refuse(plugin::unreadable_message(&owner.files, file, &error)))?;
                (file.as_str(), &*own)
            }
            (None, Role::Fault) => ("the fault interpreter", FAULT_INTERPRETER),
            (None, _) => ("the playbook", PLAYBOOK),
        };
        let digest = Digest::of(bytes);
        let chooser = match role {
            Role::Fault => fault_chooser(spec.label()),
            _ => format!("fix {} on {}", spec.label(), spec.on.join(" ")),
        };
        let mut layer = LoadedLayer {
            spec: spec.clone(),
            description: LayerDescription::default(),
            file: file.into(),
            digest,
            needs_task: false,
            needs_outcome: false,
            component: self.simulator.layer_component(digest, file, bytes)?.map_err(refuse)?,
            party: Party { role, name: spec.label().into() },
            chooser: chooser.into(),
            setup: setup(target, spec),
            bound: target.endpoints.iter().map(|endpoint| handles_endpoint(target, spec, endpoint)).collect(),
            can_restart: false,
        };
        let (description, needs) = layer.describe_and_check(target)?;
        (layer.description, layer.needs_task, layer.needs_outcome) =
            (description, needs.contains(Needs::TASK), needs.contains(Needs::OUTCOME));
        let guards_writes = spec.is_built_in("idempotency")
            || target.endpoints.iter().any(|endpoint| spec.is_bound_to(endpoint) && spec.may_guard(endpoint));
        layer.can_restart = !layer.needs_task && !layer.needs_outcome && !guards_writes;
        Ok(Arc::new(layer))
    }
}

impl Simulator {
    /// Lists the layers that a pack's component offers. An error names the file, and why it is refused.
    pub fn describe(&self, file: &str, bytes: &[u8]) -> Result<Vec<PackLayer>, String> {
        let offer = |layer: middleware::Description| PackLayer {
            name: layer.name,
            role: if layer.role == middleware::Role::Fault { Role::Fault } else { Role::Fix },
            summary: layer.summary,
            on: layer.on,
            apis: layer.apis,
            group: layer.group,
        };
        Ok(self.descriptions(file, bytes)?.into_iter().map(offer).collect())
    }

    /// The JSON Schema of a fault spec's trigger and steps.
    pub fn spec_schema(&self) -> Result<serde_json::Value> {
        let described =
            self.descriptions("the fault interpreter", FAULT_INTERPRETER).map_err(anyhow::Error::msg)?;
        Ok(serde_json::from_str(described.first().map_or("", |layer| &layer.config_schema))?)
    }

    fn descriptions(&self, file: &str, bytes: &[u8]) -> Result<Vec<middleware::Description>, String> {
        let component =
            self.layer_component(Digest::of(bytes), file, bytes).map_err(|error| format!("{error:#}"))??;
        let blank = bulwark_manifest::blank_target(PackSources::NONE).map_err(|error| error.to_string())?;
        let identity =
            InstanceIdentity { party: Party { role: Role::Fault, name: file.into() }, chooser: file.into() };
        let described = component.with_temporary_instance(Arc::new(blank), identity, async |guest, store| {
            guest.call_describe(store).await
        });
        described.map_err(|plugin_error| format!("{file} {plugin_error}, while it was describing itself"))
    }

    fn layer_component(
        &self,
        digest: Digest,
        file: &str,
        bytes: &[u8],
    ) -> Result<Result<Arc<LayerComponent>, String>> {
        let mut known = self.layer_components.lock().expect("loading does not panic");
        if let Some(component) = known.get(&digest) {
            return Ok(Ok(component.clone()));
        }
        let plugin = match self.compile(PluginKind::Layer, file, bytes) {
            Ok(plugin) => plugin,
            Err(refusal) => return Ok(Err(refusal)),
        };
        let mut linker = sandbox::linker(plugin.component.engine(), !plugin.has_runtime)?;
        LayerWorld::add_to_linker::<_, HasSelf<_>>(&mut linker, |sandbox| sandbox)?;
        let pre = linker.instantiate_pre(&plugin.component).and_then(LayerPre::new);
        let pre = pre.map_err(|error| PluginKind::Layer.mismatch_message(file, &error));
        Ok(pre.map(|pre| {
            known
                .entry(digest)
                .or_insert(Arc::new(LayerComponent { pre, expressions: Arc::default() }))
                .clone()
        }))
    }
}

/// Whether requests to `endpoint` pass the layer. `idempotency` also gets its services' other writes,
/// since one of those may undo a write that it protects.
fn handles_endpoint(target: &Target, spec: &Layer, endpoint: &Endpoint) -> bool {
    let is_beside = |bound: &Endpoint| bound.service == endpoint.service && spec.is_bound_to(bound);
    spec.is_bound_to(endpoint)
        || (spec.is_built_in("idempotency")
            && endpoint.effect == Effect::Write
            && target.endpoints.iter().any(is_beside))
}

/// Orders the layers as listed, but moves a `timeout-retry` behind any buffering fix on its endpoints.
/// In front of one, the timer would see nothing until a body had ended, and would cut off a long, healthy one.
pub(crate) fn in_running_order(mut layers: Vec<&Arc<LoadedLayer>>) -> Vec<&Arc<LoadedLayer>> {
    for index in (0..layers.len()).rev() {
        let timer = layers[index];
        if !timer.spec.is_built_in("timeout-retry") {
            continue;
        }
        let holds_its_bodies = |layer: &&Arc<LoadedLayer>| {
            BUFFERING_FIXES.iter().any(|reader| layer.spec.is_built_in(reader))
                && layer.bound.iter().zip(&timer.bound).any(|(one, other)| *one && *other)
        };
        if let Some(holder) = layers.iter().rposition(holds_its_bodies).filter(|holder| *holder > index) {
            layers[index..=holder].rotate_left(1);
        }
    }
    layers
}

fn setup(target: &Target, spec: &Layer) -> middleware::Setup {
    let endpoints = target.endpoints.iter().map(|endpoint| types::Endpoint {
        name: endpoint.name.clone(),
        service: target.services[endpoint.service].name.clone(),
        method: endpoint.route.method.clone(),
        path: target.full_path(endpoint),
        effect: endpoint.effect.into(),
    });
    let bound = target.endpoints.iter().filter(|endpoint| spec.is_bound_to(endpoint));
    middleware::Setup {
        name: spec.uses.clone(),
        config: spec.with.to_string(),
        endpoints: endpoints.collect(),
        bound: bound.map(|endpoint| endpoint.name.clone()).collect(),
        on_task: spec.on_task(),
        deadline_ms: target.limits.deadline_ms,
        max_body_bytes: target.limits.body_bytes,
    }
}

impl LayerComponent {
    /// Creates the store for one instance of the layer, which is at `position` in the trial's stack.
    fn new_store(
        &self,
        trial: Arc<RunningTrial>,
        identity: InstanceIdentity,
        position: usize,
        spec: Option<&Layer>,
    ) -> LayerStore {
        Sandbox::new_store(
            self.pre.engine(),
            trial,
            identity,
            None,
            LayerState::new(position + 1, spec, self.expressions.clone()),
        )
    }

    /// Runs `questions` against a temporary instance, in an otherwise empty trial.
    fn with_temporary_instance<T>(
        &self,
        target: Arc<Target>,
        identity: InstanceIdentity,
        questions: impl AsyncFnOnce(&middleware::Guest, &mut LayerStore) -> wasmtime::Result<T>,
    ) -> Result<T, PluginError> {
        runtime(true).map_err(|error| PluginError::Host(format!("{error:#}")))?.block_on(async {
            let mut store =
                self.new_store(Arc::new(RunningTrial::new(target, 0, Default::default())), identity, 0, None);
            let answers = async {
                let instance = self.pre.instantiate_async(&mut store).await?;
                questions(instance.bulwark_plugin_middleware(), &mut store).await
            };
            match tokio::time::timeout(std::time::Duration::from_millis(SETTLE_MS), answers).await {
                Ok(answers) => answers.map_err(|error| store.data().classify_error(&error)),
                Err(_) => Err(PluginError::Trapped("never answered".into())),
            }
        })
    }
}

impl LoadedLayer {
    /// Whether requests to this endpoint go through the layer.
    pub fn handles(&self, endpoint: usize) -> bool {
        self.bound[endpoint]
    }

    fn identity(&self) -> InstanceIdentity {
        InstanceIdentity { party: self.party.clone(), chooser: self.chooser.clone() }
    }

    /// Gets the layer's description, and has the layer check its configuration.
    fn describe_and_check(&self, target: &Arc<Target>) -> Result<(LayerDescription, Needs)> {
        let answers =
            self.component.with_temporary_instance(target.clone(), self.identity(), async |guest, store| {
                let description = match self.find_description(guest.call_describe(&mut *store).await?) {
                    Ok(description) => description,
                    Err(error) => return Ok(Err(error)),
                };
                let checked = guest.call_check(store, &self.setup).await?;
                let needs = checked.map_err(|error| self.spec.config_error(&error.pointer, &error.message));
                Ok(needs.map(|needs| (description, needs)))
            });
        let answers = answers.map_err(|plugin_error| {
            let message = format!("{} {plugin_error}, while it was being checked", self.party);
            if let PluginError::Host(_) = plugin_error {
                anyhow::anyhow!(message)
            } else {
                self.spec.error("use", &message).into()
            }
        });
        Ok(answers??)
    }

    fn find_description(
        &self,
        mut described: Vec<middleware::Description>,
    ) -> Result<LayerDescription, InputError> {
        let (role, noun) = if self.party.role == Role::Fault {
            (middleware::Role::Fault, "fault")
        } else {
            (middleware::Role::Fix, "fix")
        };
        described.retain(|layer| layer.role == role);
        let Some(found) = described.iter().find(|layer| layer.name == self.spec.uses).cloned() else {
            let error =
                self.spec.error("use", &format!("{} has no {noun} called `{}`", self.file, self.spec.uses));
            return Err(error.suggest(&self.spec.uses, described.iter().map(|layer| &layer.name)));
        };
        Ok(LayerDescription { summary: found.summary, advice: found.advice })
    }
}
