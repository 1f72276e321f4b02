//! Runs a finding's test again on today's files. A model may have written it, so it stays in the sandbox.

use anyhow::{Result, bail};
use bulwark_audit::{AuditPass, TestEvidence};
use bulwark_common::InputError;

use crate::auditor::ToolOptions;
use crate::forge::GeneratedTest;
use crate::model_source::MODEL_FILE;
use crate::project::Project;
use crate::workspace::{Author, Workspace};
use crate::{proofs, replay, symbolic};

pub struct Rerun {
    /// Forge's own account of each call.
    pub trace: String,
    pub shows_the_bug: bool,
}

pub fn rerun(
    project: &Project,
    tools: &ToolOptions,
    found_by: AuditPass,
    evidence: &TestEvidence,
) -> Result<Rerun> {
    let workspace = Workspace::new(project, tools)?;
    workspace.set_generated(&evidence.files)?;
    let author = if evidence.files.contains_key(MODEL_FILE) { Author::Model } else { Author::Project };
    let test: &GeneratedTest = if found_by == AuditPass::Gate { &proofs::TEST } else { &replay::TEST };
    let cannot_run = |why: &str| {
        InputError::new(format!("the finding's test no longer runs: {why}"))
            .hint("run `bulwark audit` to learn whether the bug is gone")
    };
    let result = workspace.run_generated(test, author)?.map_err(|why| cannot_run(&why))?;
    let shows_the_bug = match found_by {
        AuditPass::Gate if !proofs::attack_began(&result) => bail!(cannot_run(result.reason())),
        AuditPass::Gate => result.passed(),
        _ if result.passed() => false,
        _ if result.could_not_run() => bail!(cannot_run(result.reason())),
        AuditPass::Exhaustive => symbolic::failed_an_assertion(&result, true),
        _ => true,
    };
    Ok(Rerun { trace: workspace.trace_of(test, author)?, shows_the_bug })
}
