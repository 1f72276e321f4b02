//! The files of one run's folder.

use anyhow::Result;
use bulwark_common::text::slug;
use bulwark_core::Target;
use bulwark_explore::ExploreReport;
use bulwark_fix::FixResult;
use bulwark_runner::{FaultScore, LoadedStack, Scorecard, gap_hint};
use bulwark_store::run_files::{BEFORE, Files, PATCH, PULL_REQUEST, RESULT, SCORECARD, json};

use crate::command::SuggestedCommands;
pub use crate::markdown::WeakLinkProvenance;
use crate::notices::{self, NoticeLevel};
use crate::{badge, format, markdown, patch};

/// Keeps for the run's page the warnings and notes that the terminal shows within a scorecard.
pub fn keep_notices(card: &Scorecard, commands: &SuggestedCommands) {
    format::scorecard_warnings(card).iter().for_each(|text| notices::keep(NoticeLevel::Warning, text));
    format::scorecard_notes(card).iter().for_each(|text| notices::keep(NoticeLevel::Note, text));
    let gaps = card.scores().flat_map(|score| &score.unanswered);
    gaps.for_each(|listed| keep_gap_hint(&listed.gap));
    let live = |fault: &FaultScore| commands.live_replay(Some(&fault.name), &fault.score, None);
    if let Some(command) = card.faults.iter().find_map(live) {
        let says = format!(
            "A weak link rests on a choice of the simulated model. To see the real one's: `{command}`"
        );
        notices::keep(NoticeLevel::Hint, &says);
    }
}

/// Keeps for the run's page the warnings that the terminal shows within the result of a search.
pub fn keep_search_notices(search: &ExploreReport) {
    format::rule_warnings(&search.rules).iter().for_each(|text| notices::keep(NoticeLevel::Warning, text));
    search.gaps.gap.iter().for_each(|gap| keep_gap_hint(gap));
}

fn keep_gap_hint(gap: &str) {
    if let Some(hint) = gap_hint(gap) {
        notices::keep(NoticeLevel::Hint, &format!("To close a gap in the backend, {hint}."));
    }
}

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
