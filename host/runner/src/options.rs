//! The options of a runner.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use anyhow::Result;
use bulwark_common::files::Files;
use bulwark_core::fault::{Fault, Group, Selected};
use bulwark_native::{ModelCodePolicy, NetworkAccess};
use bulwark_sandbox::{Isolation, Mounts};
use bulwark_sim::ModelSampler;

use crate::event::Observer;
use crate::stack::Stack;

/// Builds the agent in a workspace that holds a stack's edits. An `InputError` rejects the proposal.
/// It is the one seam by which edits are built, so that the runner need know no toolchain.
pub type Rebuild = Box<dyn Fn(&Files, &Stack) -> Result<()> + Send + Sync>;

pub struct RunnerOptions {
    /// How many trials run at once.
    pub jobs: usize,
    /// The faults named with `--fault`. If empty, the run uses the default faults.
    pub faults: Vec<String>,
    /// The groups of opt-in faults to use as well.
    pub groups: Vec<Group>,
    /// The program that supervises native agents.
    pub supervisor: PathBuf,
    /// What a native agent can reach.
    pub reach: NetworkAccess,
    pub isolation: Isolation,
    /// Whether a native agent runs on the real clock, and so needs no trial to find out how it can run.
    pub real_time: bool,
    /// The folders that a native agent sees in place of others, such as a checkout for the working tree.
    pub mounts: Option<Mounts>,
    pub models: Option<Arc<dyn ModelSampler>>,
    pub rebuild: Rebuild,
    pub model_code: ModelCodePolicy,
    pub observer: Observer,
    /// The number of trials run so far, by all the runners that share this counter.
    pub trials_run: Arc<AtomicU64>,
}

impl Default for RunnerOptions {
    fn default() -> Self {
        Self {
            jobs: 1,
            faults: Vec::new(),
            groups: Vec::new(),
            supervisor: PathBuf::new(),
            reach: NetworkAccess::Isolated,
            isolation: Isolation::default(),
            real_time: false,
            mounts: None,
            models: None,
            rebuild: Box::new(|_, _| Ok(())),
            model_code: ModelCodePolicy::default(),
            observer: Box::new(|_| {}),
            trials_run: Arc::default(),
        }
    }
}

/// Whether a run with these `--fault` names and groups uses the fault.
pub fn is_selected(fault: &Fault, names: &[String], groups: &[Group]) -> bool {
    names.contains(&fault.name)
        || match fault.selected {
            Selected::Always => names.is_empty(),
            Selected::With(group) => groups.contains(&group),
            Selected::ByName => false,
        }
}
