//! A fault: one or more parts that act in the same trial, on the wire, the task or the starting state.

use bulwark_common::source::Origin;
use itertools::Itertools;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use strum::IntoStaticStr;

use crate::choice::{Site, Steering};
use crate::endpoint::Endpoint;
use crate::layer::Layer;
use crate::variation::Variation;

/// The name of the built-in layer that runs fault specs.
pub const INTERPRETER: &str = "spec";

/// Faults that run only when their flag is given.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema, IntoStaticStr)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Group {
    GameDay,
    Stale,
    Degrade,
}

impl Group {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// When a fault takes part in a run. The variants' names are hashed into criteria, so do not rename them.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Selected {
    Always,
    With(Group),
    ByName,
}

/// Where a fault or a candidate was written.
#[derive(Debug, Clone, PartialEq)]
pub enum DefinedIn {
    Manifest,
    BuiltIn(&'static str),
    /// It came from a pack. Holds an index into the target's packs.
    Pack(usize),
}

#[derive(Clone)]
pub struct Fault {
    pub name: String,
    pub about: Option<String>,
    pub defined_in: DefinedIn,
    pub selected: Selected,
    /// Whether it is a generic fault that the user did not ask for by name. Such a fault need not strike.
    pub implicit: bool,
    /// The parts, in order. The first is nearest the agent.
    pub parts: Vec<FaultPart>,
    /// Each trial takes this many of the parts, by seed.
    pub pick: Option<usize>,
}

#[derive(Clone)]
pub struct FaultPart {
    pub name: String,
    pub action: PartAction,
    /// If set, the part strikes at exactly these chances, whatever its rate.
    pub at: Option<Vec<Site>>,
    /// Whether no agent can recover from it, in which case giving up and saying so is correct.
    pub permanent: bool,
    /// Whether, once it has struck, the simulated model carries on after a tool fails.
    pub ignored_by_model: bool,
}

#[derive(Clone)]
pub enum PartAction {
    Layer(Layer),
    State(StateOverride),
}

/// A change to the state that a backend starts from.
#[derive(Clone)]
pub struct StateOverride {
    pub name: String,
    pub rate: f64,
    /// The index of the service whose backend is changed, or `None` for the main backend.
    pub service: Option<usize>,
    /// Settings that are merged over the backend's `with`.
    pub with: serde_json::Map<String, Value>,
    pub origin: Origin,
}

/// What a trial's faults set up besides their layers: changes to the starting state, and steering.
#[derive(Clone, Default)]
pub struct FaultSetup {
    pub states: Vec<StateOverride>,
    pub steering: Steering,
    /// For a trial with no fault: how its healthy services differ from the target's usual ones.
    pub variation: Option<Variation>,
}

impl FaultPart {
    pub fn layer(&self) -> Option<&Layer> {
        if let PartAction::Layer(layer) = &self.action { Some(layer) } else { None }
    }

    /// Whether it is a component's own code, as opposed to a spec or a state.
    pub fn is_code(&self) -> bool {
        self.layer().is_some_and(|layer| layer.component.is_some())
    }

    /// Names what the part can strike: endpoints, `task` or `starting state`.
    pub fn hits(&self, endpoints: &[Endpoint]) -> Vec<String> {
        let Some(layer) = self.layer() else { return vec!["starting state".into()] };
        let bound = endpoints.iter().filter(|endpoint| layer.is_bound_to(endpoint));
        let mut hits: Vec<_> = bound.map(|endpoint| endpoint.name.clone()).collect();
        if layer.on_task() {
            hits.push("task".into());
        }
        hits
    }
}

impl Fault {
    pub fn is_bound_to(&self, endpoint: &Endpoint) -> bool {
        self.parts.iter().filter_map(FaultPart::layer).any(|layer| layer.is_bound_to(endpoint))
    }

    /// Whether a trial can meet more than one of its parts.
    pub fn is_combined(&self) -> bool {
        self.pick.unwrap_or(self.parts.len()) > 1
    }

    /// Names everything that any of its parts can strike, sorted.
    pub fn hits(&self, endpoints: &[Endpoint]) -> Vec<String> {
        self.parts.iter().flat_map(|part| part.hits(endpoints)).sorted().dedup().collect()
    }
}
