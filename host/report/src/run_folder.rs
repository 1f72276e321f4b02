//! The files of one run's folder.

use anyhow::Result;
use bulwark_common::text::slug;
use bulwark_core::Target;
use bulwark_fix::FixResult;
use bulwark_runner::{LoadedStack, Scorecard};
use bulwark_store::run_files::{BEFORE, Files, PATCH, PULL_REQUEST, RESULT, SCORECARD, json};

use crate::command::SuggestedCommands;
pub use crate::markdown::WeakLinkProvenance;
use crate::{badge, markdown, patch};

pub fn for_chaos(scorecard: &Scorecard) -> Result<Files> {
    Ok([(SCORECARD.into(), json(scorecard)?)].into())
}

pub fn for_fix(
    target: &Target,
    result: &FixResult,
    stack: &LoadedStack,
    origins: &WeakLinkProvenance,
    commands: &SuggestedCommands,
    run: &str,
) -> Result<Files> {
    let mut files = Files::new();
    files.insert(BEFORE.into(), json(&result.before)?);
    files.insert("after.json".into(), json(&result.after)?);
    if let Some(proof) = &result.proof {
        files.insert("proof.json".into(), json(proof)?);
    }
    files.insert(RESULT.into(), json(result)?);
    files.insert(PULL_REQUEST.into(), markdown::pull_request(target, result, commands));
    files.insert("remaining-risk.md".into(), markdown::remaining_risk(result));
    files.insert("badge.svg".into(), badge::svg(result));
    let patch = patch::patch(target, result, stack)?;
    // `git apply` refuses an empty patch.
    if !patch.is_empty() {
        files.insert(PATCH.into(), patch);
    }
    files.extend(result.regressions.iter().map(|test| (test.path(), test.to_toml())));
    for (index, fault) in result.before.faults.iter().enumerate() {
        let mut path = format!("postmortems/{}.md", slug(&fault.name));
        if files.contains_key(&path) {
            path = format!("postmortems/{}.{index}.md", slug(&fault.name));
        }
        files.insert(path, markdown::postmortem(result, index, stack, origins, commands, run));
    }
    Ok(files)
}
