//! Loads a fault or a fix, and has it check its own configuration.

mod expressions;
mod imports;
mod run;

use std::sync::Arc;

use anyhow::Result;
use bulwark_core::seed::Digest;
use bulwark_core::target::Layer;
use bulwark_core::trace::{Party, Role};
use bulwark_core::{InputError, Target};
use wasmtime::Store;
use wasmtime::component::HasSelf;

use self::expressions::ExpressionCache;
use self::imports::LayerState;
pub use self::imports::{Caller, SharedChunks};
pub use self::run::Job;
use crate::bindings::layer::{Layer as LayerWorld, LayerPre};
use crate::bindings::middleware::{self, Needs};
use crate::bindings::types;
use crate::plugin::{self, Kind};
use crate::sandbox::{self, Downfall, Identity, Sandbox};
use crate::trial::Trial;
use crate::world::{World, runtime};

const FAULT_INTERPRETER: &[u8] = include_bytes!("../../../../faults/interpreter.wasm");
const PLAYBOOK: &[u8] = include_bytes!("../../../../playbooks/standard.wasm");

type LayerStore = Store<Sandbox<LayerState>>;

/// What a layer says of itself.
#[derive(Debug, Clone)]
pub struct Description {
    pub summary: String,
    /// How to get the same protection in one's own code.
    pub advice: String,
    pub config_schema: String,
}

pub struct LayerComponent {
    pre: LayerPre<Sandbox<LayerState>>,
    expressions: Arc<ExpressionCache>,
}

/// A layer that is configured, checked, and ready to be instantiated in each trial.
pub struct LoadedLayer {
    pub spec: Layer,
    pub description: Description,
    /// The file that holds it, and that file's hash.
    pub file: String,
    pub digest: Digest,
    pub needs_task: bool,
    pub needs_outcome: bool,
    component: Arc<LayerComponent>,
    party: Party,
    chooser: Arc<str>,
    setup: middleware::Setup,
    bound: Vec<bool>,
}

impl World {
    /// `role` is `Fault` or `Fix`. A layer's component always comes from the original target.
    pub fn load_layer(&self, spec: &Layer, role: Role) -> Result<Arc<LoadedLayer>> {
        let target = &self.target;
        let refuse = |message: String| spec.error("component", &message);
        let (file, bytes) = match (&spec.component, role) {
            (Some(file), _) => (file.as_str(), plugin::read(&target.files, file).map_err(refuse)?.into()),
            (None, Role::Fault) => ("the fault interpreter", std::borrow::Cow::from(FAULT_INTERPRETER)),
            (None, _) => ("the playbook", PLAYBOOK.into()),
        };
        let digest = Digest::of(&bytes);
        let chooser = match role {
            Role::Fault => format!("fault {}", spec.label()),
            _ => format!("fix {} on {}", spec.label(), spec.on.join(" ")),
        };
        let mut layer = LoadedLayer {
            spec: spec.clone(),
            description: Description {
                summary: String::new(),
                advice: String::new(),
                config_schema: String::new(),
            },
            file: file.into(),
            digest,
            needs_task: false,
            needs_outcome: false,
            component: self.layer_component(digest, file, &bytes)?.map_err(refuse)?,
            party: Party { role, name: spec.label().into() },
            chooser: chooser.into(),
            setup: setup(target, spec),
            bound: target.endpoints.iter().map(|endpoint| spec.is_bound_to(endpoint)).collect(),
        };
        let (description, needs) = runtime(true)?.block_on(layer.interview(Trial::new(target.clone(), 0)))?;
        (layer.description, layer.needs_task, layer.needs_outcome) =
            (description, needs.contains(Needs::TASK), needs.contains(Needs::OUTCOME));
        Ok(Arc::new(layer))
    }

    fn layer_component(
        &self,
        digest: Digest,
        file: &str,
        bytes: &[u8],
    ) -> Result<Result<Arc<LayerComponent>, String>> {
        let engine = &self.simulator.concurrent;
        let mut known = self.simulator.layer_components.lock().expect("loading does not panic");
        if let Some(component) = known.get(&digest) {
            return Ok(Ok(component.clone()));
        }
        let mut linker = sandbox::linker(engine)?;
        LayerWorld::add_to_linker::<_, HasSelf<_>>(&mut linker, |sandbox| sandbox)?;
        let pre = plugin::compile(engine, Kind::Layer, file, bytes).and_then(|component| {
            linker
                .instantiate_pre(&component)
                .and_then(LayerPre::new)
                .map_err(|error| Kind::Layer.mismatch(file, &error))
        });
        Ok(pre.map(|pre| {
            known
                .entry(digest)
                .or_insert(Arc::new(LayerComponent { pre, expressions: Arc::default() }))
                .clone()
        }))
    }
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
    }
}

impl LoadedLayer {
    pub(crate) fn is_bound_to(&self, endpoint: usize) -> bool {
        self.bound[endpoint]
    }

    /// `position` is the layer's own place in the trial's stack.
    fn store(&self, trial: Arc<Trial>, position: usize) -> LayerStore {
        let identity = Identity { party: self.party.clone(), chooser: self.chooser.clone() };
        let state = LayerState::new(position + 1, self.component.expressions.clone());
        Sandbox::store(self.component.pre.engine(), trial, identity, &[], state)
    }

    /// Asks a throwaway instance what the layer is, and whether its configuration is sound.
    async fn interview(&self, trial: Trial) -> Result<(Description, Needs)> {
        let mut store = self.store(Arc::new(trial), 0);
        let questions = async {
            let instance = self.component.pre.instantiate_async(&mut store).await?;
            let guest = instance.bulwark_plugin_middleware();
            let description = match self.find(guest.call_describe(&mut store).await?) {
                Ok(description) => description,
                Err(error) => return Ok(Err(error)),
            };
            let checked = guest.call_check(&mut store, &self.setup).await?;
            let needs = checked.map_err(|error| self.spec.config_error(&error.pointer, &error.message));
            wasmtime::Result::<_>::Ok(needs.map(|needs| (description, needs)))
        };
        let patience = std::time::Duration::from_millis(bulwark_core::limits::SETTLE_MS);
        let downfall = match tokio::time::timeout(patience, questions).await {
            Ok(Ok(answers)) => return Ok(answers?),
            Ok(Err(error)) => store.data().downfall(&error),
            Err(_) => Downfall::Trapped("never answered".into()),
        };
        let message = format!("{} {downfall}, while it was being checked", self.party);
        Err(if let Downfall::Host(_) = downfall {
            anyhow::anyhow!(message)
        } else {
            self.spec.error("use", &message).into()
        })
    }

    fn find(&self, mut described: Vec<middleware::Description>) -> Result<Description, InputError> {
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
        Ok(Description { summary: found.summary, advice: found.advice, config_schema: found.config_schema })
    }
}
