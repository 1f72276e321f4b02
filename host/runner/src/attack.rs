//! A loaded fault, and the layers and state that it adds to one trial.

use std::sync::Arc;

use anyhow::Result;
use bulwark_common::InputError;
use bulwark_core::Target;
use bulwark_core::aim::Aim;
use bulwark_core::choice::{Choices, Steer, fault_chooser};
use bulwark_core::fault::{Act, Fault, Part, Plot, State};
use bulwark_core::trace::Role;
use bulwark_sim::{LoadedLayer, World};

pub struct Attack {
    pub fault: Fault,
    pub actors: Vec<Actor>,
    /// The names of the endpoints at which a seed may aim the fault.
    pub endpoints: Vec<String>,
}

/// One part of a fault, with its layer loaded if it has one.
#[derive(Clone)]
pub struct Actor {
    pub part: Part,
    layer: Option<Arc<LoadedLayer>>,
}

/// The faults of one trial: their layers, starting states and steering.
#[derive(Default)]
pub struct Staging {
    pub layers: Vec<Arc<LoadedLayer>>,
    pub plot: Plot,
}

impl Actor {
    pub fn load(world: &World, part: Part) -> Result<Self> {
        Ok(Self { layer: part.layer().map(|layer| world.load_layer(layer, Role::Fault)).transpose()?, part })
    }
}

impl Staging {
    /// Adds a fault's part after those already there, optionally steered.
    pub fn add(&mut self, actor: &Actor, steer: Option<Steer>) {
        self.layers.extend(actor.layer.clone());
        if let Act::State(state) = &actor.part.act {
            self.plot.states.push(state.clone());
        }
        self.plot.steering.extend(steer.map(|steer| (fault_chooser(&actor.part.name), steer)));
    }
}

/// Draws `count` distinct indexes below `total`, and returns them sorted.
pub fn sample(choices: &mut Choices, total: usize, count: usize) -> Vec<usize> {
    let mut weights = vec![1.0; total];
    for _ in 0..count {
        choices.choose("sample", "", "next", &weights).into_iter().for_each(|index| weights[index] = 0.0);
    }
    (0..total).filter(|index| weights[*index] == 0.0).collect()
}

impl Attack {
    pub fn load(world: &World, fault: Fault) -> Result<Self> {
        let actors =
            fault.parts.iter().map(|part| Actor::load(world, part.clone())).collect::<Result<_>>()?;
        Ok(Self::of(world, fault, actors))
    }

    fn of(world: &World, fault: Fault, actors: Vec<Actor>) -> Self {
        let bound = world.target.endpoints.iter().filter(|endpoint| fault.is_bound_to(endpoint));
        Self { endpoints: bound.map(|endpoint| endpoint.name.clone()).collect(), fault, actors }
    }

    /// Loads a fault of `owner`, which may be another version of the world's target.
    pub fn adopt(world: &World, owner: &Target, fault: &Fault) -> Result<Self> {
        let adopt = |part: &Part| -> Result<Actor> {
            let mut part = part.clone();
            if let Act::State(State { service: Some(service), .. }) = &mut part.act {
                let name = &owner.services[*service].name;
                let here = world.target.services.iter().position(|service| service.name == *name);
                *service = here.ok_or_else(|| InputError::new(format!("there is no service `{name}`")))?;
            }
            let layer =
                part.layer().map(|layer| world.load_layer_of(owner, layer, Role::Fault)).transpose()?;
            Ok(Actor { layer, part })
        };
        Ok(Self::of(world, fault.clone(), fault.parts.iter().map(adopt).collect::<Result<_>>()?))
    }

    fn present(&self, seed: u64) -> impl Iterator<Item = &Actor> {
        let all = self.actors.len();
        let indexes = self
            .fault
            .pick
            .map_or_else(|| (0..all).collect(), |pick| sample(&mut Choices::new(seed), all, pick));
        indexes.into_iter().map(|index| &self.actors[index])
    }

    /// Names the parts that this seed picks, if the fault has `pick`. Adding faults changes the picks.
    pub fn picked(&self, seed: u64) -> Vec<String> {
        self.present(seed)
            .filter(|_| self.fault.pick.is_some())
            .map(|actor| actor.part.name.clone())
            .collect()
    }

    /// Returns the part to aim, if the fault has only one and sets neither `at` nor `pick`.
    pub fn aimable(&self) -> Option<&Actor> {
        let [actor] = &self.actors[..] else { return None };
        Some(actor).filter(|actor| actor.part.at.is_none() && self.fault.pick.is_none())
    }

    /// Returns the seed of the clean trial that matches this seed's trial up to the first strike.
    pub fn clean_seed(&self, seed: u64) -> u64 {
        self.stage(seed).1
    }

    /// Returns the faults of this seed's trial, and the plain seed to run it with.
    pub(crate) fn stage(&self, seed: u64) -> (Staging, u64) {
        let mut staging = Staging::default();
        if let Some(actor) = self.aimable()
            && let Some((aim, draw)) = Aim::read(seed, &actor.part.name, &self.endpoints)
        {
            staging.add(actor, Some(Steer::Aim(aim)));
            return (staging, draw.plain_seed());
        }
        self.present(seed).for_each(|actor| staging.add(actor, actor.part.at.clone().map(Steer::At)));
        (staging, seed)
    }
}
