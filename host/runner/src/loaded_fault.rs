//! A loaded fault, and the layers and state that it adds to one trial.

use std::sync::Arc;

use anyhow::Result;
use bulwark_common::InputError;
use bulwark_core::Target;
use bulwark_core::aim::Aim;
use bulwark_core::choice::{Choices, Steer, fault_chooser};
use bulwark_core::fault::{DefinedIn, Fault, FaultPart, FaultSetup, PartAction, Selected, StateOverride};
use bulwark_core::trace::Role;
use bulwark_sim::{LoadedLayer, World};
use itertools::Itertools;

pub struct LoadedFault {
    pub definition: Fault,
    pub parts: Vec<LoadedPart>,
    /// The names of the endpoints at which a seed may aim the fault.
    pub endpoints: Vec<String>,
}

/// One part of a fault, with its layer loaded if it has one.
#[derive(Clone)]
pub struct LoadedPart {
    pub part: FaultPart,
    layer: Option<Arc<LoadedLayer>>,
}

/// The faults of one trial: their layers, starting states and steering.
#[derive(Default)]
pub struct TrialFaults {
    pub layers: Vec<Arc<LoadedLayer>>,
    pub setup: FaultSetup,
}

impl LoadedPart {
    pub fn load(world: &World, part: FaultPart) -> Result<Self> {
        Ok(Self { layer: part.layer().map(|layer| world.load_layer(layer, Role::Fault)).transpose()?, part })
    }
}

impl TrialFaults {
    /// Adds a fault's part after those already there, optionally steered.
    pub fn add(&mut self, part: &LoadedPart, steer: Option<Steer>) {
        self.layers.extend(part.layer.clone());
        if let PartAction::State(state) = &part.part.action {
            self.setup.states.push(state.clone());
        }
        self.setup.steering.extend(steer.map(|steer| (fault_chooser(&part.part.name), steer)));
    }
}

/// Makes a fault that a run came up with. No target defines it, and it runs only when it is named.
pub fn found_fault(name: String, about: Option<String>, parts: Vec<FaultPart>) -> Fault {
    let (defined_in, selected) = (DefinedIn::Manifest, Selected::ByName);
    Fault { name, about, defined_in, selected, implicit: false, parts, pick: None }
}

/// Draws `count` distinct indexes below `total`, and returns them sorted.
pub fn sample_indexes(choices: &mut Choices, total: usize, count: usize) -> Vec<usize> {
    let mut weights = vec![1.0; total];
    for _ in 0..count {
        if let Some(index) = choices.choose("sample", "", "next", &weights) {
            weights[index] = 0.0;
        }
    }
    (0..total).filter(|index| weights[*index] == 0.0).collect()
}

impl LoadedFault {
    pub fn load(world: &World, fault: Fault) -> Result<Self> {
        let parts = fault.parts.iter().map(|part| LoadedPart::load(world, part.clone())).try_collect()?;
        Ok(Self::of(world, fault, parts))
    }

    pub fn name(&self) -> &str {
        &self.definition.name
    }

    fn of(world: &World, fault: Fault, parts: Vec<LoadedPart>) -> Self {
        let bound = world.target.endpoints.iter().filter(|endpoint| fault.is_bound_to(endpoint));
        Self { endpoints: bound.map(|endpoint| endpoint.name.clone()).collect(), definition: fault, parts }
    }

    /// Loads a fault of `owner`, which may be another version of the world's target.
    pub fn load_from(world: &World, owner: &Target, fault: &Fault) -> Result<Self> {
        let adopt = |part: &FaultPart| -> Result<LoadedPart> {
            let mut part = part.clone();
            if let PartAction::State(StateOverride { service: Some(service), .. }) = &mut part.action {
                let name = &owner.services[*service].name;
                let here = world.target.services.iter().position(|service| service.name == *name);
                *service = here.ok_or_else(|| InputError::new(format!("there is no service `{name}`")))?;
            }
            let layer = part.layer().map(|layer| world.load_layer_of(owner, layer, Role::Fault));
            Ok(LoadedPart { layer: layer.transpose()?, part })
        };
        Ok(Self::of(world, fault.clone(), fault.parts.iter().map(adopt).collect::<Result<_>>()?))
    }

    fn parts_for_seed(&self, seed: u64) -> impl Iterator<Item = &LoadedPart> {
        let all = self.parts.len();
        let sample = |pick| sample_indexes(&mut Choices::new(seed), all, pick);
        let indexes = self.definition.pick.map_or_else(|| (0..all).collect(), sample);
        indexes.into_iter().map(|index| &self.parts[index])
    }

    /// Names the parts that this seed picks, if the fault has `pick`. Adding faults changes the picks.
    pub fn picked_parts(&self, seed: u64) -> Vec<String> {
        let picked = self.parts_for_seed(seed).filter(|_| self.definition.pick.is_some());
        picked.map(|part| part.part.name.clone()).collect()
    }

    /// Returns the part to aim, if the fault has only one and sets neither `at` nor `pick`.
    pub fn aimable_part(&self) -> Option<&LoadedPart> {
        let [part] = &self.parts[..] else { return None };
        Some(part).filter(|part| part.part.at.is_none() && self.definition.pick.is_none())
    }

    /// Returns the seed of the clean trial that matches this seed's trial up to the first strike.
    pub fn clean_seed(&self, seed: u64) -> u64 {
        self.trial_faults(seed).1
    }

    /// Returns the faults of this seed's trial, and the plain seed to run it with.
    pub(crate) fn trial_faults(&self, seed: u64) -> (TrialFaults, u64) {
        let mut faults = TrialFaults::default();
        if let Some(part) = self.aimable_part()
            && let Some((aim, draw)) = Aim::from_seed(seed, &part.part.name, &self.endpoints)
        {
            faults.add(part, Some(Steer::Aim(aim)));
            return (faults, draw.unaimed_seed());
        }
        self.parts_for_seed(seed).for_each(|part| faults.add(part, part.part.at.clone().map(Steer::At)));
        (faults, seed)
    }
}
