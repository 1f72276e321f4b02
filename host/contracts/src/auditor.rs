//! Runs each pass on a copy of the project, which it makes and builds when the first pass needs it.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use bulwark_audit::{AuditPass, AuditProgress, AuditSubject, PassNames, PassResult};
use bulwark_llm::ModelClient;
use bulwark_sandbox::Isolation;
use serde::de::DeserializeOwned;

use crate::compiled::{Compiled, Contract};
use crate::fuzzing::Fuzzer;
use crate::models::Asker;
use crate::project::Project;
use crate::scope::Origin;
use crate::symbolic::Prover;
use crate::tools::Tool;
use crate::workspace::Workspace;

pub const PASS_NAMES: PassNames = ["reconnaissance", "analysts", "proofs", "fuzzing", "symbolic", "review"];

/// How Forge, Slither and Halmos are confined.
pub struct ToolOptions {
    /// Bulwark's own program.
    pub supervisor: PathBuf,
    pub isolation: Isolation,
    /// Whether the project's own tests may run commands. A model's never may.
    pub allows_ffi: bool,
}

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

pub struct ContractAuditor<'a> {
    project: &'a Project,
    options: &'a ContractOptions<'a>,
    built: OnceCell<(Workspace, Compiled)>,
    known: RefCell<Vec<Contract>>,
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

impl<'a> ContractAuditor<'a> {
    pub fn new(project: &'a Project, options: &'a ContractOptions<'a>) -> Self {
        Self { project, options, built: OnceCell::new(), known: RefCell::default() }
    }

    fn built(&self) -> Result<&(Workspace, Compiled)> {
        if let Some(built) = self.built.get() {
            return Ok(built);
        }
        (self.options.note)("building a copy of the project");
        let workspace = Workspace::new(self.project, &self.options.tools)?;
        let compiled = Compiled::of_project(self.project, &workspace)?;
        self.known.replace(
            compiled.contracts.iter().filter(|contract| contract.origin != Origin::Test).cloned().collect(),
        );
        Ok(self.built.get_or_init(|| (workspace, compiled)))
    }
}

impl AuditSubject for ContractAuditor<'_> {
    fn has_model(&self, pass: AuditPass) -> bool {
        self.options.models.contains_key(&pass)
    }

    fn run_pass(&self, pass: AuditPass, progress: &AuditProgress) -> Result<PassResult> {
        let halmos = (pass == AuditPass::Exhaustive).then_some(Tool::Halmos);
        if let Some(work) = [Tool::Forge].into_iter().chain(halmos).find_map(Tool::missing) {
            // The tests of earlier findings are kept for the run that has the tool.
            let details = progress
                .last_saved(pass)
                .filter(|_| pass > AuditPass::Analysts)
                .map(|saved| saved.details.clone());
            return Ok(PassResult { details: details.unwrap_or_default(), ..work });
        }
        let (Self { project, options, known, .. }, (workspace, compiled)) = (self, self.built()?);
        let max_calls = project.settings.model_of(pass).1;
        let asker = options.models.get(&pass).map(|client| Asker::new(client, max_calls, options.warn));
        let audit = Audit { project, options, workspace, compiled, known, progress, pass, asker };
        workspace.set_generated(&BTreeMap::new())?;
        match pass {
            AuditPass::Reconnaissance => audit.run_reconnaissance(),
            AuditPass::Analysts => Ok(audit.run_analysts()),
            AuditPass::Gate => audit.run_proofs(),
            AuditPass::Swarm => audit.test_properties(&Fuzzer::new(&audit)),
            AuditPass::Exhaustive => audit.test_properties(&Prover::new(&audit)),
            AuditPass::Review => Ok(audit.review()),
        }
    }

    fn warn(&self, text: &str) {
        (self.options.warn)(text);
    }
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
