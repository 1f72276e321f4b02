//! Runs a finding's test again on today's files. A model may have written it, so it stays in the sandbox.

use anyhow::{Result, bail};
use bulwark_audit::{AuditPass, TestEvidence};
use bulwark_common::InputError;

use crate::compiled::{Compiled, Contract, function_name};
use crate::forge::{GeneratedTest, PROOF, REPLAY, TestResult};
use crate::project::Project;
use crate::trace::{Actor, Stage, Steps};
use crate::workspace::{Author, MODEL_FILE, ToolOptions, Workspace};
use crate::{proofs, symbolic};

pub struct Rerun {
    /// Forge's own account of each call.
    pub trace: String,
    pub shows_the_bug: bool,
}

/// Says why a replay no longer makes the calls that it was written for. It holds addresses and selectors, which an edit can change.
fn why_astray(evidence: &TestEvidence, result: &TestResult, contracts: &[Contract]) -> Option<String> {
    let steps = Steps::read(result, Actor::Test, contracts);
    let deployment = &result.calls().next()?.data[2..];
    let test = contracts.iter().find(|contract| contract.is_deployed_by(deployment))?;
    let mut of_test = steps
        .list
        .iter()
        .filter(|step| step.call.kind == "DELEGATECALL" && step.call.address == steps.list[0].call.address);
    if of_test.any(|step| test.function_with(step.call.selector()).is_none()) {
        return Some("the test function that it calls is gone".into());
    }
    let is_made = |(name, function): &(&str, &str)| {
        let mut calls = steps.real_calls();
        calls.any(|(step, contract)| {
            step.stage != Stage::Setup
                && contract.name == *name
                && contract.function_with(step.call.selector()) == Some(function)
        })
    };
    let calls = evidence.steps.iter().filter_map(|step| function_name(step).split_once('.'));
    let (name, function) = calls.filter(|_| result.passed()).find(|call| !is_made(call))?;
    Some(format!("its call of `{name}.{function}` no longer gets there"))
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
    let test: &GeneratedTest = if found_by == AuditPass::Gate { &PROOF } else { &REPLAY };
    let cannot_run = |why: &str| {
        InputError::new(format!("the finding's test no longer runs: {why}"))
            .hint("run `bulwark audit` to learn whether the bug is gone")
    };
    let compiled = Compiled::build(project, &workspace)?.map_err(|why| cannot_run(&why))?;
    let result = workspace.run_generated(test, author)?.map_err(|why| cannot_run(&why))?;
    if let Some(why) =
        why_astray(evidence, &result, &compiled.contracts).filter(|_| found_by != AuditPass::Gate)
    {
        bail!(cannot_run(&why));
    }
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
