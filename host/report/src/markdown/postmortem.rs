//! The postmortem of one fault: what broke, what was tried, and the fix.

use std::collections::{BTreeMap, BTreeSet};

use bulwark_common::text::count;
use bulwark_fix::{Attempt, FixResult};
use bulwark_publish::git::LineProvenance;
use bulwark_red::BlastRadius;
use bulwark_runner::runner::LoadedStack;
use bulwark_runner::scorecard::{FaultScore, Score};

use super::{code_block, escape, escape_keeping_code, list, render_blocks, table};
use crate::command::SuggestedCommands;
use crate::{format, page, patch};

/// The git provenance of each weak link's source line, by `file:line`.
pub type WeakLinkProvenance = BTreeMap<String, LineProvenance>;

/// Renders the postmortem of the fault at `index` in the run's scorecards.
pub fn postmortem(
    result: &FixResult,
    index: usize,
    stack: &LoadedStack,
    origins: &WeakLinkProvenance,
    commands: &SuggestedCommands,
    run: &str,
) -> String {
    let fault = &result.before.faults[index];
    let about = fault.about.as_ref().map_or(String::new(), |about| format!("{}\n\n", escape(about)));
    let mut page = format!(
        "# Postmortem: {}\n\n{about}## What broke\n\n{}",
        escape(&fault.name),
        what_broke(result, fault, commands)
    );
    let links = || fault.score.weak_links.iter();
    let radii = result
        .blast_radius
        .iter()
        .filter(|radius| links().any(|found| found.link.endpoint.as_ref() == Some(&radius.endpoint)));
    page.extend(radii.map(blast_radius));
    let locations: BTreeSet<_> = links().filter_map(|found| found.location.as_ref()).collect();
    for (location, found) in locations.into_iter().filter_map(|location| origins.get_key_value(location)) {
        page += &format!(
            "\n## Where {} came from\n{}",
            escape(location),
            render_blocks(&page::provenance_blocks(found))
        );
    }
    let attempts: Vec<_> = result.attempts.iter().filter(|attempt| attempt.fault == fault.name).collect();
    let latest = &result.proof.as_ref().unwrap_or(&result.after).faults[index].score;
    if !attempts.is_empty() {
        let row = |attempt: &&Attempt| {
            let verdict = if attempt.accepted { "accepted" } else { "rejected" };
            vec![
                escape(&attempt.fix),
                verdict.into(),
                escape_keeping_code(&[&attempt.reasons[..], &attempt.flags].concat().join(" ")),
            ]
        };
        page += &format!(
            "\n## What was tried\n\n{}",
            table(&["Proposal", "Verdict", "The Judge's reasons"], attempts.iter().map(row))
        );
    } else if fault.score.unserved() > 0 && latest.served == latest.trials {
        page += "\n## What was tried\n\nNothing more was needed: the fixes accepted for other faults hold against this one too.\n";
    }
    page += &format!("\n## Where it stands\n\n{}\n", score_summary(latest));
    if let Some(failure) = fault.score.unserved_trials().next().filter(|_| result.accepted().next().is_some())
    {
        page += &format!(
            "\nSee one seed before and after:\n\n{}",
            code_block("sh", &commands.diff(&fault.name, failure.seed, run))
        );
    }
    for attempt in attempts.iter().filter(|attempt| attempt.accepted) {
        page += &fix_section(attempt, stack);
    }
    page
}

fn blast_radius(radius: &BlastRadius) -> String {
    let lines = |what: &str, lines: &[String]| {
        (!lines.is_empty()).then(|| format!("{what}: {}.", escape(&lines.join(", "))))
    };
    let usage = format!("{} of {} call it.", radius.trials, count(radius.of_trials, "clean trial"));
    let facts = [
        lines("It is called at", &radius.call_sites),
        lines("The functions around those are called at", &radius.callers),
        Some(usage),
    ];
    let tasks = list(radius.tasks.iter().map(|task| escape(task)));
    let tasks =
        if tasks.is_empty() { tasks } else { format!("\nTasks that depend on it include:\n\n{tasks}") };
    format!(
        "\n## Blast radius of {}\n\n{}{tasks}",
        escape(&radius.endpoint),
        list(facts.into_iter().flatten())
    )
}

fn score_summary(score: &Score) -> String {
    match score.fired {
        0 => "The fault never fired, so its trials show nothing.".into(),
        _ if score.gaps > 0 => format!(
            "{} of {} pass, and {} meet a gap in the backend.",
            score.passed,
            count(score.trials, "trial"),
            score.gaps
        ),
        _ => format!(
            "{} of {} pass (95% interval: {}). The goal is met in {}, and {} are handed to a person.",
            score.passed,
            count(score.trials, "trial"),
            format::interval(score),
            score.goal_met,
            score.handed_off,
        ),
    }
}

fn what_broke(result: &FixResult, fault: &FaultScore, commands: &SuggestedCommands) -> String {
    let score = &fault.score;
    let Some(failure) = score.unserved_trials().next() else {
        return format!("Nothing, in Red's attack. {}\n", score_summary(score));
    };
    let mut section = format!(
        "The fault fired in {} of {}. Of all, {} failed, {} gave up, and {} met the goal.\n",
        score.fired,
        count(score.trials, "trial"),
        score.failed(),
        score.gave_up,
        score.goal_met
    );
    if let Some((money, amount)) = result.before.money_at_risk.as_ref().zip(score.money_at_risk) {
        let at_risk = bulwark_runner::scorecard::MoneyAtRisk { amount, ..money.clone() };
        section += &format!("Money at risk: {}.\n", escape(&format::money(&at_risk)));
    }
    let rules = score.rules_broken.iter().map(|broken| vec![escape(&broken.rule), broken.trials.to_string()]);
    if score.failed() > 0 {
        section += &format!("\n{}", table(&["Rule broken", "Trials"], rules));
    }
    if score.strikes.len() > 1 {
        let strikes = list(score.strikes.iter().map(|strike| escape(&format::strike(strike))));
        section += &format!("\nBy the call that it struck first:\n\n{strikes}");
    }
    if !score.weak_links.is_empty() {
        section += &format!(
            "\nWeak links:\n\n{}",
            list(score.weak_links.iter().map(|found| escape(&format::weak_link(found))))
        );
    }
    section
        + &format!(
            "\nSee a failure:\n\n{}",
            code_block("sh", &commands.replay(Some(&fault.name), failure.seed, None))
        )
}

fn fix_section(attempt: &Attempt, stack: &LoadedStack) -> String {
    let mut section = format!("\n## The fix: {}\n", escape(&attempt.fix));
    if !attempt.proposal.edits.is_empty() {
        let files: Vec<_> = attempt.proposal.edits.keys().map(|path| escape(path)).collect();
        section += &format!("\nIt edits {}; `fix.patch` holds the change.\n", files.join(", "));
    }
    if attempt.proposal.fixes.is_empty() {
        return section;
    }
    section += &format!(
        "\n{}\n### The same fix in your own code\n\n",
        code_block("toml", &patch::fixes_toml(&attempt.proposal.fixes))
    );
    let mut advice: Vec<_> = attempt
        .proposal
        .fixes
        .iter()
        .filter_map(|fix| {
            stack
                .fixes
                .iter()
                .find(|loaded| (&loaded.spec.uses, &loaded.spec.component) == (&fix.uses, &fix.component))
        })
        .map(|loaded| {
            format!(
                "**{}.** {}",
                escape(&loaded.spec.uses),
                escape_keeping_code(&format!("{} {}", loaded.description.summary, loaded.description.advice))
            )
        })
        .collect();
    advice.dedup();
    section + &list(advice)
}
