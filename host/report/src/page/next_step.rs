//! The one step to take after a run that did not pass. The terminal ends with it, and the dashboard shows it.

use std::path::Path;

use bulwark_audit::AuditReport;
use bulwark_explore::{ExploreReport, ExploreVerdict};
use bulwark_fix::FixResult;
use bulwark_fix::baseline::ScoreChange;
use bulwark_fix::guard::CheckReport;
use bulwark_gate::{GateDecision, GateReport};
use bulwark_runner::Scorecard;

use super::Page;
use crate::command::SuggestedCommands;

fn step(says: impl Into<String>, command: impl Into<Option<String>>) -> Option<Page> {
    let mut page = Page::new("Next step");
    page.text(says);
    page.commands(command.into());
    Some(page)
}

/// Returns the step for an agent that fails with no fault, since nothing else is worth doing until it passes.
fn for_baseline(card: &Scorecard, commands: &SuggestedCommands) -> Option<Page> {
    let replay = commands.replay(None, card.baseline.failures.first()?.seed, None);
    if card.could_not_start.is_some() {
        let says = "Correct that error in the agent, or in its `command` or `env` in bulwark.toml. Then try one clean trial:";
        return step(says, replay);
    }
    step("The agent fails with no fault at all, so no fix can be proven yet. This trial shows why:", replay)
}

/// Returns `None` for a run that only met gaps, which ends in an error with a hint of its own.
pub fn after_attack(card: &Scorecard, commands: &SuggestedCommands) -> Option<Page> {
    if card.baseline.failed() > 0 {
        for_baseline(card, commands)
    } else if card.gaps() > 0 && !card.conclusion.failed() {
        None
    } else if card.scores().any(|score| score.unserved() > 0) {
        step("Have Bulwark find fixes and prove them:", commands.fix_same_faults())
    } else if !card.held() {
        let says = "Not every fault was tested. Compare the calls that each would strike with those that the agent makes:";
        step(says, commands.faults())
    } else {
        None
    }
}

/// `folder` is the run's own. Returns `None` for a proven run.
pub fn after_fix(result: &FixResult, commands: &SuggestedCommands, run: &str, folder: &Path) -> Option<Page> {
    if result.proven {
        return None;
    }
    if result.before.baseline.failed() > 0 {
        return for_baseline(&result.before, commands);
    }
    let latest = result.proof.as_ref().unwrap_or(&result.after);
    let clean = [(None, &latest.baseline)].into_iter();
    let mut scores = clean.chain(latest.faults.iter().map(|fault| (Some(fault.name.as_str()), &fault.score)));
    if let Some((fault, gap)) =
        scores.clone().find_map(|(fault, score)| Some((fault, score.unanswered.first()?)))
    {
        let says = "Some trials sent a request that the backend cannot answer. This names it, and says how to add an answer:";
        return step(says, commands.replay(fault, gap.seed, Some(run)));
    }
    match scores.find_map(|(fault, score)| Some((fault, score.unserved_trials().next()?.seed))) {
        Some((None, seed)) => step(
            "Some users go unserved with no fault at all. This trial shows why:",
            commands.replay(None, seed, Some(run)),
        ),
        Some((Some(fault), _)) if let Some(why) = result.why_unfixed(fault) => step(
            format!("Nothing holds against `{fault}` yet. {why} Then run this again:"),
            commands.fix_same_faults(),
        ),
        Some((Some(fault), _)) => {
            let postmortems = folder.join("postmortems");
            let says = format!(
                "Nothing holds against `{fault}` yet. Change your own code as its postmortem in `{}` says, and then run this again:",
                postmortems.display()
            );
            step(says, commands.fix_same_faults())
        }
        None => step(
            "No trial failed, but the first item under \"Remaining risk\" stands in the way of a proof. Deal with it, and then run this again:",
            commands.fix_same_faults(),
        ),
    }
}

/// Returns the step that takes a run's accepted fixes into the target.
pub fn apply_patch(command: String) -> Option<Page> {
    step("Add the fixes, their tests and their proof to the target:", command)
}

/// Like [`apply_patch`], for a run that commits its fixes itself.
pub fn merge_branch() -> Option<Page> {
    let says =
        "Review and merge the branch to which this run commits the fixes. It comes first in this list:";
    step(says, "git branch --list 'bulwark/fix-*' --sort=-committerdate".to_owned())
}

pub fn after_check(report: &CheckReport, commands: &SuggestedCommands) -> Option<Page> {
    let scores = || report.baseline.iter().flat_map(|compared| &compared.scores);
    let failed_test = report.tests.iter().find_map(|test| {
        let first = test.failures.first()?;
        Some(commands.replay_parts(test.fault.as_deref(), first.seed, &first.parts))
    });
    let has_dropped =
        report.baseline.as_ref().is_some_and(|compared| compared.overall == ScoreChange::Dropped);
    let worse = scores().filter(|score| score.status == ScoreChange::Dropped);
    let worse = worse.chain(scores().filter(|score| has_dropped && score.status == ScoreChange::Noise));
    let mut dropped =
        worse.filter_map(|score| Some(commands.replay(score.fault.as_deref(), score.seed?, None)));
    let has_edits = report.tests.iter().any(|test| !test.edits.is_empty())
        || report.baseline.iter().any(|compared| !compared.edits.is_empty());
    if report.passed {
        None
    } else if let Some(replay) = failed_test.or_else(|| dropped.next()) {
        step("The agent does worse than it did. This trial shows how:", replay)
    } else if has_edits {
        step(
            "If you meant to edit the rules, faults or endpoints, record that:",
            commands.check("--accept-edits"),
        )
    } else if report.conclusion.failed() {
        step(
            "If a fault was meant to go, or to stop firing, write a new baseline:",
            commands.check("--update-baseline"),
        )
    } else {
        step("An attack shows what kept the baseline from being compared:", commands.first_chaos(false))
    }
}

/// Returns `None` for an inconclusive gate too, which ends in an error of its own.
pub fn after_gate(report: &GateReport, commands: &SuggestedCommands) -> Option<Page> {
    match (report.verdict, report.worse_trials().next()) {
        (GateDecision::Approved | GateDecision::Inconclusive, _) => None,
        (_, Some(trial)) => step(
            "The change does worse than its base. This trial shows how:",
            commands.replay(trial.fault.as_deref(), trial.seed, None),
        ),
        (_, None) => step(format!("Review this before you merge: {}", report.reasons.first()?), None),
    }
}

pub fn after_search(search: &ExploreReport, commands: &SuggestedCommands) -> Option<Page> {
    match (search.findings.first(), search.verdict) {
        (Some(first), _) if first.injections.is_empty() => {
            step("The agent fails with no fault at all. This trial shows why:", first.replay.clone())
        }
        (Some(first), _) => {
            step("Have Bulwark find a fix for the first finding, and prove it:", first.fix.clone())
        }
        (None, ExploreVerdict::Timeout) => step(
            "Search again with a higher `--timeout` or `--max-schedules`, or a lower `--max-faults`.",
            None,
        ),
        (None, ExploreVerdict::Inconclusive) if search.gaps.gaps == 0 => step(
            "See which calls each fault would strike, and name those that apply with `--fault`:",
            commands.faults(),
        ),
        _ => None,
    }
}

pub fn after_audit(report: &AuditReport) -> Option<Page> {
    step(
        "Start with the most severe finding. This command shows it:",
        report.findings.first()?.replay.clone(),
    )
}
