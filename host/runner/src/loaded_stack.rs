//! A stack that is ready to run, and the pairing of one with a fault.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, bail};
use bulwark_common::InputError;
use bulwark_common::limits::MAX_FIXES;
use bulwark_common::temp::TempFolder;
use bulwark_core::trace::Role;
use bulwark_sim::{Agent, LoadedLayer, Parties, World};

use crate::loaded_fault::{LoadedFault, TrialFaults};
use crate::schedule::seeds;
use crate::stack::Stack;
use crate::usual_answers::UsualAnswers;

/// A stack with its agent and fixes loaded.
pub struct LoadedStack {
    pub config: Stack,
    pub fixes: Vec<Arc<LoadedLayer>>,
    pub(crate) agent: Arc<dyn Agent>,
    /// The edited copy of the target that the agent runs from, if the stack has edits.
    pub(crate) workspace: Option<Arc<TempFolder>>,
    pub(crate) usual_answers: UsualAnswers,
}

impl LoadedStack {
    pub(crate) fn load(
        world: &World,
        config: Stack,
        agent: Arc<dyn Agent>,
        workspace: Option<Arc<TempFolder>>,
    ) -> Result<Arc<Self>> {
        if config.fixes.len() > MAX_FIXES {
            bail!(InputError::new(format!("a target has at most {MAX_FIXES} fixes")));
        }
        let fixes = config.fixes.iter().map(|fix| world.load_layer(fix, Role::Fix)).collect::<Result<_>>()?;
        let usual_answers = UsualAnswers::new(&world.target);
        Ok(Arc::new(Self { config, fixes, agent, workspace, usual_answers }))
    }

    pub(crate) fn parties<'a>(&'a self, faults: &'a TrialFaults) -> Parties<'a> {
        Parties { agent: &*self.agent, fixes: &self.fixes, faults: &faults.layers, setup: &faults.setup }
    }
}

/// What a trial runs: one stack, under one fault or none.
#[derive(Clone, Copy)]
pub struct TrialSpec<'a> {
    pub stack: &'a LoadedStack,
    pub fault: Option<&'a LoadedFault>,
}

impl<'a> TrialSpec<'a> {
    pub fn fault_name(&self) -> Option<&'a str> {
        self.fault.map(LoadedFault::name)
    }

    /// Derives the seeds of the trials with these numbers. They depend on the fault, not on the stack.
    pub fn seeds(&self, base: u64, numbers: Range<u64>) -> Vec<u64> {
        seeds(self.fault_name(), base, numbers)
    }
}
