//! Loads a fault or a fix, and has it check its own configuration.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use bulwark_common::InputError;
use bulwark_common::http::Effect;
use bulwark_common::seed::Digest;
use bulwark_core::Target;
use bulwark_core::choice::fault_chooser;
use bulwark_core::target::{Endpoint, Layer};
use bulwark_core::trace::{Party, Role};
use bulwark_manifest::{PackLayer, PackSources, blank_target};

use super::{LayerComponent, LayerDescription, LoadedLayer};
use crate::bindings::layer::LayerPre;
use crate::bindings::middleware::{self, Description, Needs};
use crate::bindings::types;
use crate::error::PluginError;
use crate::linker::PluginKind;
use crate::plugin::unreadable_message;
use crate::sandbox::InstanceIdentity;
use crate::{Simulator, World};

pub const FAULT_INTERPRETER: &[u8] = include_bytes!("../../../../faults/interpreter.wasm");
const PLAYBOOK: &[u8] = include_bytes!("../../../../playbooks/standard.wasm");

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
                    .map_err(|error| refuse(unreadable_message(&owner.files, file, error)))?;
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
        let component =
            self.simulator.layer_component(digest, file, bytes).map_err(|error| refuse(error.message))?;
        let identity =
            InstanceIdentity { party: Party { role, name: spec.label().into() }, chooser: chooser.into() };
        let setup = setup(target, spec);
        let checked = component.with_temporary_instance(target.clone(), &identity, async |guest, store| {
            let description =
                match find_description(guest.call_describe(&mut *store).await?, spec, role, file) {
                    Ok(description) => description,
                    Err(error) => return Ok(Err(error)),
                };
            let needs = guest.call_check(store, &setup).await?;
            let needs = needs.map_err(|error| spec.config_error(&error.pointer, &error.message));
            Ok(needs.map(|needs| (description, needs)))
        });
        let (description, needs) = checked.map_err(|error| {
            let message = format!("{} {error}, while it was being checked", identity.party);
            if let PluginError::Host(_) = error {
                anyhow!(message)
            } else {
                spec.error("use", &message).into()
            }
        })??;
        let (needs_task, needs_outcome) = (needs.contains(Needs::TASK), needs.contains(Needs::OUTCOME));
        let guards_writes = spec.is_built_in("idempotency")
            || target.endpoints.iter().any(|endpoint| spec.is_bound_to(endpoint) && spec.may_guard(endpoint));
        Ok(Arc::new(LoadedLayer {
            spec: spec.clone(),
            description,
            file: file.into(),
            digest,
            needs_task,
            needs_outcome,
            component,
            identity,
            setup,
            bound: target.endpoints.iter().map(|endpoint| handles_endpoint(target, spec, endpoint)).collect(),
            can_restart: !needs_task && !needs_outcome && !guards_writes,
        }))
    }
}

impl Simulator {
    /// Lists the layers that a pack's component offers. An error names the file, and why it is refused.
    pub fn describe(&self, file: &str, bytes: &[u8]) -> Result<Vec<PackLayer>, InputError> {
        let offer = |layer: Description| PackLayer {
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
        let described = self.descriptions("the fault interpreter", FAULT_INTERPRETER);
        let described = described.map_err(|error| anyhow!(error.message))?;
        Ok(serde_json::from_str(described.first().map_or("", |layer| &layer.config_schema))?)
    }

    fn descriptions(&self, file: &str, bytes: &[u8]) -> Result<Vec<Description>, InputError> {
        let component = self.layer_component(Digest::of(bytes), file, bytes)?;
        let (blank, party) =
            (blank_target(PackSources::NONE)?, Party { role: Role::Fault, name: file.into() });
        let identity = InstanceIdentity { party, chooser: file.into() };
        component
            .with_temporary_instance(blank.into(), &identity, async |guest, store| {
                guest.call_describe(store).await
            })
            .map_err(|error| InputError::new(format!("{file} {error}, while it was describing itself")))
    }

    /// Compiles and links a layer's component, unless that has been done.
    fn layer_component(
        &self,
        digest: Digest,
        file: &str,
        bytes: &[u8],
    ) -> Result<Arc<LayerComponent>, InputError> {
        let mut known = self.layer_components.lock();
        if let Some(component) = known.get(&digest) {
            return Ok(component.clone());
        }
        let pre = self.compile(PluginKind::Layer, file, bytes)?.link(false, LayerPre::new)?;
        Ok(known
            .entry(digest)
            .or_insert(Arc::new(LayerComponent { pre, expressions: Arc::default() }))
            .clone())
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

fn find_description(
    mut described: Vec<Description>,
    spec: &Layer,
    role: Role,
    file: &str,
) -> Result<LayerDescription, InputError> {
    described.retain(|layer| (layer.role == middleware::Role::Fault) == (role == Role::Fault));
    let Some(found) = described.iter().find(|layer| layer.name == spec.uses).cloned() else {
        let noun = if role == Role::Fault { "fault" } else { "fix" };
        let error = spec.error("use", &format!("{file} has no {noun} called `{}`", spec.uses));
        return Err(error.suggest(&spec.uses, described.iter().map(|layer| &layer.name)));
    };
    Ok(LayerDescription { summary: found.summary, advice: found.advice })
}
