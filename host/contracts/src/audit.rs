//! The options of an audit, and what each of its passes works with.

use std::cell::RefCell;
use std::collections::BTreeMap;

use anyhow::Result;
use bulwark_audit::{AuditPass, AuditProgress, PassResult};
use bulwark_llm::ModelClient;
use serde::de::DeserializeOwned;

use crate::asker::Asker;
use crate::compiled::{Compiled, Contract};
use crate::project::Project;
use crate::scope::Origin;
use crate::workspace::{ToolOptions, Workspace};

pub struct ContractOptions<'a> {
    pub seed: u64,
    /// The fuzzer's runs and the time limit of each test, if they are to replace the settings.
    pub runs: Option<u64>,
    pub timeout_s: Option<u32>,
    pub tools: ToolOptions,
    /// The text of the owners' `audit.toml`, or of `--context`.
    pub context: &'a str,
    pub models: BTreeMap<AuditPass, ModelClient>,
    pub note: &'a (dyn Fn(&str) + Sync),
    pub warn: &'a (dyn Fn(&str) + Sync),
}

/// What one pass works with.
pub(crate) struct Audit<'a> {
    pub project: &'a Project,
    pub options: &'a ContractOptions<'a>,
    pub workspace: &'a Workspace,
    /// The project as its owners wrote it.
    pub compiled: &'a Compiled,
    /// Every contract so far that is no test's, with the libraries that only generated tests import.
    pub known: &'a RefCell<Vec<Contract>>,
    pub progress: &'a AuditProgress,
    pub pass: AuditPass,
    pub asker: Option<Asker<'a>>,
}

/// Reads what a pass stored in its `details`.
pub(crate) fn details<T: DeserializeOwned + Default>(work: Option<&PassResult>) -> T {
    work.and_then(|work| T::deserialize(&work.details).ok()).unwrap_or_default()
}

impl Audit<'_> {
    pub fn asker(&self) -> &Asker<'_> {
        self.asker.as_ref().expect("this work is skipped without a model")
    }

    /// Builds the project with these files among its tests. The inner error is the compiler's.
    pub fn build_with(&self, files: &BTreeMap<String, String>) -> Result<Result<Compiled, String>> {
        self.workspace.set_generated(files)?;
        let compiled = Compiled::build(self.project, self.workspace)?;
        let new = compiled
            .iter()
            .flat_map(|compiled| &compiled.contracts)
            .filter(|contract| contract.origin != Origin::Test);
        let mut known = self.known.borrow_mut();
        for contract in new {
            if known.iter().all(|other| other.code != contract.code) {
                known.push(contract.clone());
            }
        }
        Ok(compiled.map_err(|log| format!("it does not compile:\n{log}")))
    }
}
