//! The files of one run's folder.

use anyhow::Result;
use bulwark_common::text::slug;
use bulwark_core::Target;
use bulwark_fix::FixResult;
use bulwark_runner::runner::LoadedStack;
use bulwark_runner::scorecard::Scorecard;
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
    let scorecards = [
        (BEFORE, Some(&result.before)),
        ("after.json", Some(&result.after)),
        ("proof.json", result.proof.as_ref()),
    ];
    for (name, scorecard) in scorecards {
        files.extend(scorecard.map(json).transpose()?.map(|contents| (name.into(), contents)));
    }
    files.insert(RESULT.into(), json(result)?);
    files.insert(PULL_REQUEST.into(), markdown::pull_request(target, result, commands));
    files.insert("remaining-risk.md".into(), markdown::remaining_risk(result));
    files.insert("badge.svg".into(), badge::svg(result));
    // `git apply` refuses an empty patch.
    files.extend(
        Some(patch::patch(target, result, stack)?)
            .filter(|patch| !patch.is_empty())
            .map(|patch| (PATCH.into(), patch)),
    );
    files.extend(result.regressions.iter().map(|test| (test.path(), test.to_toml())));
    for (index, fault) in result.before.faults.iter().enumerate() {
        let plain = format!("postmortems/{}.md", slug(&fault.name));
        let path = if files.contains_key(&plain) {
            format!("postmortems/{}.{index}.md", slug(&fault.name))
        } else {
            plain
        };
        files.insert(path, markdown::postmortem(result, index, stack, origins, commands, run));
    }
    Ok(files)
}
