//! Runs each pass on a copy of the project, which it makes and builds when the first pass needs it.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;

use anyhow::Result;
use bulwark_audit::{AuditPass, AuditProgress, AuditSubject, PassNames, PassResult};

use crate::asker::Asker;
use crate::audit::{Audit, ContractOptions};
use crate::compiled::{Compiled, Contract};
use crate::fuzzing::Fuzzer;
use crate::project::Project;
use crate::scope::Origin;
use crate::symbolic::Prover;
use crate::tools::Tool;
use crate::workspace::Workspace;

pub const PASS_NAMES: PassNames = ["reconnaissance", "analysts", "proofs", "fuzzing", "symbolic", "review"];

pub struct ContractAuditor<'a> {
    project: &'a Project,
    options: &'a ContractOptions<'a>,
    built: OnceCell<(Workspace, Compiled)>,
    known: RefCell<Vec<Contract>>,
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
