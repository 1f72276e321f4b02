//! The options of an audit, and the state that its passes share.

use std::path::PathBuf;

use anyhow::Result;
use bulwark_explore::TimeUsed;
use bulwark_llm::ModelClient;
use bulwark_runner::{Profile, Runner};

use crate::checkpoint::{AuditProgress, PassResult};
use crate::context::AuditContext;
use crate::pass::AuditPass;
use crate::subject::PassChoice;

pub struct AuditOptions<'a> {
    pub seed: u64,
    /// The trials for each fault and each claim. The searches' budgets are multiples of it.
    pub trials: u64,
    pub max_faults: usize,
    pub choice: PassChoice<'a>,
    pub context: &'a AuditContext,
    /// The packs that `--pack` named, saved so that later commands can load the same target.
    pub packs: Vec<PathBuf>,
    pub analyst: Option<&'a ModelClient>,
    pub reviewer: Option<&'a ModelClient>,
    pub start_timer: &'a dyn Fn() -> TimeUsed,
}

pub struct Auditor<'a> {
    pub runner: &'a Runner,
    pub options: &'a AuditOptions<'a>,
    pub progress: &'a AuditProgress,
}

impl Auditor<'_> {
    pub fn profile(&self) -> Result<Profile> {
        Ok(Profile::from_trace(&self.runner.target, &self.runner.clean_trace(self.options.seed)?))
    }

    /// Returns a copy of a pass's result, which is empty if the pass has not run.
    pub fn earlier(&self, pass: AuditPass) -> PassResult {
        self.progress.result(pass).cloned().unwrap_or_default()
    }
}
