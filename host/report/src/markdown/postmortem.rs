//! The postmortem of one fault: what broke, what was tried, and the fix.

use std::collections::{BTreeMap, BTreeSet};

use bulwark_common::text::count;
use bulwark_fix::advice::Advice;
use bulwark_fix::{Attempt, FixResult};
use bulwark_publish::git::LineProvenance;
use bulwark_red::BlastRadius;
use bulwark_runner::{FaultScore, LoadedStack, LocatedWeakLink, MoneyAtRisk, Score};
use itertools::Itertools;

use super::text::{code, code_block, escape, escape_keeping_code, list, render_blocks, table};
use crate::command::SuggestedCommands;
use crate::page::{Page, add_provenance};
use crate::{format, patch};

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
    let mut page = format!("# Postmortem: {}\n\n{about}## What broke\n\n", escape(&fault.name));
    page += &what_broke(result, fault, commands);
    let links = || fault.score.weak_links.iter();
    let is_weak = |endpoint| links().any(|found| found.link.endpoint.as_ref() == Some(endpoint));
    page.extend(result.blast_radius.iter().filter(|radius| is_weak(&radius.endpoint)).map(blast_radius));
    let locations: BTreeSet<_> = links().filter_map(|found| found.location.as_ref()).collect();
    for (location, found) in locations.into_iter().filter_map(|location| origins.get_key_value(location)) {
        let mut origin = Page::default();
        add_provenance(&mut origin, found);
        page += &format!("\n## Where {} came from\n{}", code(location), render_blocks(&origin.blocks));
    }
    let attempts: Vec<_> = result.attempts.iter().filter(|attempt| attempt.fault == fault.name).collect();
    let latest = &result.proof.as_ref().unwrap_or(&result.after).faults[index].score;
    if !attempts.is_empty() {
        let row = |attempt: &&Attempt| {
            let verdict = if attempt.accepted { "accepted" } else { "rejected" };
            let reasons = attempt.reasons.iter().chain(&attempt.flags).join(" ");
            vec![code(&attempt.fix), verdict.into(), escape_keeping_code(&reasons)]
        };
        page += "\n## What was tried\n\n";
        page += &table(&["Proposal", "Verdict", "The Judge's reasons"], attempts.iter().map(row));
    } else if fault.score.unserved() > 0 && latest.served == latest.trials {
        page += "\n## What was tried\n\nNothing more was needed: the fixes accepted for other faults hold against this one too.\n";
    }
    page += &format!("\n## Where it stands\n\n{}\n", score_summary(latest));
    if let Some(failure) = fault.score.unserved_trials().next().filter(|_| result.accepted().next().is_some())
    {
        page += "\nSee one seed before and after:\n\n";
        page += &code_block("sh", &commands.diff(&fault.name, failure.seed, run));
    }
    let advice = result.advice.iter().filter(|advice| advice.fault == fault.name);
    let has_code = advice.clone().any(|advice| advice.code.is_some());
    for attempt in attempts.iter().filter(|attempt| attempt.accepted) {
        page += &fix_section(attempt, stack, has_code);
    }
    let advice =
        advice.unique_by(|advice| (&advice.link.endpoint, &advice.change)).map(advice_section).join("");
    if !advice.is_empty() {
        page += &format!(
            "\n## In your own code\n{advice}\nAfter a change by hand, this proves the agent as it stands, and writes its regression tests:\n\n"
        );
        page += &code_block("sh", &commands.prove());
    }
    page
}

/// Starts a line about an endpoint with its name, or with nothing if the line is about no endpoint.
fn endpoint_label(endpoint: Option<&String>) -> String {
    endpoint.map_or(String::new(), |endpoint| format!("{}: ", code(endpoint)))
}

fn weak_link(found: &LocatedWeakLink) -> String {
    let location = found.location.as_ref().map_or(String::new(), |location| format!(" ({})", code(location)));
    format!("{}{}{location}", endpoint_label(found.link.endpoint.as_ref()), escape(&found.says))
}

fn advice_section(Advice { link, location, line, library, change, code: example, .. }: &Advice) -> String {
    let mut out =
        format!("\n### {}{}\n\n", endpoint_label(link.endpoint.as_ref()), escape(&link.to_string()));
    if let Some((location, line)) = location.as_ref().zip(line.as_ref()) {
        out += &format!("The call is at {}:\n\n{}\n", code(location), code_block("", line));
    }
    out += &format!("{}\n", escape_keeping_code(change));
    if let Some((library, example)) = library.zip(example.as_ref()) {
        out += &format!("\nWith `{library}`:\n\n{}", code_block("", example));
    }
    out
}

fn blast_radius(radius: &BlastRadius) -> String {
    let mut out = format!("\n## Blast radius of {}\n\n", code(&radius.endpoint));
    let places = |places: &[String]| places.iter().map(|place| code(place)).join(", ");
    if !radius.call_sites.is_empty() {
        out += &format!("- It is called at: {}.\n", places(&radius.call_sites));
    }
    if !radius.callers.is_empty() {
        out += &format!("- The functions around those are called at: {}.\n", places(&radius.callers));
    }
    out += &format!("- {} of {} call it.\n", radius.trials, count(radius.of_trials, "clean trial"));
    out + &titled_list("Tasks that depend on it include", radius.tasks.iter().map(|task| escape(task)))
}

/// Renders a list of Markdown items under a title, or nothing if there are none.
fn titled_list(title: &str, items: impl Iterator<Item = String>) -> String {
    let items = list(items);
    if items.is_empty() { items } else { format!("\n{title}:\n\n{items}") }
}

fn score_summary(score: &Score) -> String {
    let Score { passed, gaps, goal_met, handed_off, .. } = *score;
    let (trials, interval) = (count(score.trials, "trial"), format::interval(score.ci95));
    match (score.fired, gaps) {
        (0, _) => "The fault never fired, so its trials show nothing.".into(),
        (_, 0) => format!(
            "{passed} of {trials} pass (95% interval: {interval}). The goal is met in {goal_met}, and {handed_off} are handed to a person."
        ),
        _ => format!("{passed} of {trials} pass, and {gaps} meet a gap in the backend."),
    }
}

fn what_broke(result: &FixResult, fault: &FaultScore, commands: &SuggestedCommands) -> String {
    let score = &fault.score;
    let Some(failure) = score.unserved_trials().next() else {
        return format!("Nothing, in Red's attack. {}\n", score_summary(score));
    };
    let Score { fired, gave_up, goal_met, .. } = score;
    let mut out = format!("The fault fired in {fired} of {}. ", count(score.trials, "trial"));
    out += &format!("Of all, {} failed, {gave_up} gave up, and {goal_met} met the goal.\n", score.failed());
    if let Some((money, amount)) = result.before.money_at_risk.clone().zip(score.money_at_risk) {
        out += &format!("Money at risk: {}.\n", escape(&format::money(&MoneyAtRisk { amount, ..money })));
    }
    let rules = score.rules_broken.iter().map(|broken| vec![escape(&broken.rule), broken.trials.to_string()]);
    if score.failed() > 0 {
        out += &format!("\n{}", table(&["Rule broken", "Trials"], rules));
    }
    if score.strikes.len() > 1 {
        let strikes = score.strikes.iter().map(|strike| format::strike(strike, code));
        out += &titled_list("By the call that it struck first", strikes);
    }
    out += &titled_list("Weak links", score.weak_links.iter().map(weak_link));
    out + "\nSee a failure:\n\n" + &code_block("sh", &commands.replay(Some(&fault.name), failure.seed, None))
}

/// Describes an accepted fix. A built-in one's general advice is left out if the postmortem `has_code` instead.
fn fix_section(Attempt { fix, proposal, .. }: &Attempt, stack: &LoadedStack, has_code: bool) -> String {
    let mut out = format!("\n## The fix: {}\n", code(fix));
    if !proposal.edits.is_empty() {
        let files = proposal.edits.keys().map(|path| code(path)).join(", ");
        out += &format!("\nIt edits {files}; `fix.patch` holds the change.\n");
    }
    if proposal.fixes.is_empty() {
        return out;
    }
    out += &format!("\n{}", code_block("toml", &patch::fixes_toml(&proposal.fixes)));
    let advice = proposal.fixes.iter().filter_map(|fix| {
        let mut loaded = stack.fixes.iter();
        let own = loaded.find(|own| own.spec.uses == fix.uses && own.spec.component == fix.component)?;
        let advice = if has_code && fix.component.is_none() { "" } else { &own.description.advice };
        let words = format!("{} {advice}", own.description.summary);
        Some(format!("**{}.** {}", escape(&fix.uses), escape_keeping_code(words.trim_end())))
    });
    out + "\n" + &list(advice.dedup())
}
