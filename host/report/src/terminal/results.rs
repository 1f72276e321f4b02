//! The terminal output of `fix`, `check` and `replay-failures`, and what a run spent.

use bulwark_common::text::{count, one_line};
use bulwark_fix::FixResult;
use bulwark_fix::guard::CheckReport;
use bulwark_fix::rerun::{Rerun, RerunReport, RerunStatus};
use bulwark_llm::ModelSpend;
use bulwark_runner::{Score, Scorecard};
use console::style;
use itertools::{Itertools, izip};

use super::parts::{command_line, detail, heading, inconclusive, worst_symbol};
use super::scorecard::{failure_details, score_symbol, unless_zero};
use super::table::table;
use crate::command::SuggestedCommands;
use crate::{format, page};

fn rate(score: &Score) -> String {
    if score.fired == 0 { "never fired".into() } else { format::pass_rate(score) }
}

fn comparison(result: &FixResult, proof: &Scorecard) -> String {
    let rows =
        izip!(&result.before.faults, &result.after.faults, &proof.faults).map(|(before, after, proof)| {
            let score = &proof.score;
            let symbol = if score.fired == 0 { style("?").yellow() } else { score_symbol(score) };
            vec![
                format!("{symbol} {}", before.name),
                rate(&before.score),
                rate(&after.score),
                format!("{}/{}", score.served, score.trials),
                score.fired.to_string(),
                score.rules_held.to_string(),
                score.goal_met.to_string(),
                unless_zero(score.handed_off),
            ]
        });
    let header =
        ["fault", "before", "after", "unused seeds", "fired", "rules held", "goal met", "handed off"];
    table(&header, &rows.collect_vec())
}

pub fn fix(result: &FixResult, commands: &SuggestedCommands, run: &str) -> String {
    let FixResult { before, after, .. } = result;
    let mut out = heading("Result");
    if before.could_not_start.is_some() {
        return out + &format!("\n  {} The agent could not start.\n", style("NOT PROVEN").red().bold());
    }
    if let Some(proof) = &result.proof {
        out += &format!("\n{}", comparison(result, proof));
        out += &failure_details(None, &proof.baseline, commands, Some(run));
        for fault in &proof.faults {
            out += &failure_details(Some(&fault.name), &fault.score, commands, Some(run));
        }
    }
    let [from, to] = [before, after].map(format::resilience);
    out += &format!("\n  Resilience: {from} → {}\n", style(to).bold());
    out += &format!("  {}\n", format::rules_and_goal_change(before, after));
    if let (Some(before), Some(after)) = (&before.money_at_risk, &after.money_at_risk) {
        let change = format::amount(&before.currency, before.amount) + " → " + &format::money(after);
        out += &format!("  Money at risk: {}\n", one_line(&change));
    }
    let accepted = result.accepted().count();
    let rejected = result.attempts.len() - accepted;
    let tests = count(result.regressions.len() as u64, "regression test");
    out += &format!("  Proposals: {accepted} accepted, {rejected} rejected; {tests}\n");
    let verdict = match &result.claim {
        Some(claim) => format!("{} {}", style("PROVEN").green().bold(), format::claim(claim, result.slo)),
        None => style("NOT PROVEN").red().bold().to_string(),
    };
    out += &format!("\n  {verdict}\n\n  Remaining risk\n");
    out.extend(result.remaining_risk.iter().map(|risk| format!("    - {}\n", one_line(risk))));
    out
}

pub fn check(report: &CheckReport, commands: &SuggestedCommands) -> String {
    let baseline = report.baseline.as_ref().map(|compared| page::baseline(compared, commands).terminal());
    let ending = baseline.unwrap_or_default() + &inconclusive(&report.conclusion);
    if report.tests.is_empty() {
        return ending;
    }
    let mut out = heading(&format!("Regression tests of {}", report.target)) + "\n";
    for test in &report.tests {
        let symbol = worst_symbol(!test.passed && !test.failures.is_empty(), !test.passed, false);
        out += &format!("  {symbol} {} ({})\n", one_line(&test.file), count(test.trials, "trial"));
        for failure in &test.failures {
            out.extend(failure.rules.iter().map(|rule| format!("      broke: {}\n", one_line(rule))));
            let replay = commands.replay_parts(test.fault.as_deref(), failure.seed, &failure.parts);
            out += &format!("      {}\n", style(replay).cyan());
        }
    }
    let passed = report.tests.iter().filter(|test| test.passed).count();
    out + &format!("\n  {passed} of {} passed\n{ending}", count(report.tests.len() as u64, "test"))
}

/// Renders the reruns of one fault's failures.
fn rerun_group(group: &[Rerun], commands: &SuggestedCommands) -> String {
    let with = |status| group.iter().filter(move |rerun| rerun.status == status);
    let (fails, passes) = (with(RerunStatus::Fails).count(), with(RerunStatus::Passes).count());
    let counts = [
        (fails, "still failing"),
        (passes, "passing"),
        (with(RerunStatus::NotFired).count(), "with no strike this time"),
        (with(RerunStatus::Unavailable).count(), "not run"),
    ];
    let mut counts = counts
        .iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, words)| format!("{count} {words}"))
        .join(", ");
    let gave_up = group.iter().filter(|rerun| rerun.gave_up).count();
    if gave_up > 0 {
        counts += &format!(", of which {gave_up} gave up");
    }
    let (fault, symbol) =
        (group[0].recorded.fault.as_deref(), worst_symbol(fails > 0, passes < group.len(), gave_up > 0));
    let mut out = format!("\n  {symbol} {}: {counts}\n", style(one_line(fault.unwrap_or("baseline"))).bold());
    if let Some(Rerun { recorded, rules, .. }) = with(RerunStatus::Fails).next() {
        out.extend(rules.iter().map(|rule| detail("broke", rule)));
        let replay = commands.with_packs(&recorded.packs).replay_parts(fault, recorded.seed, &recorded.parts);
        out += &command_line("", &replay);
    }
    if let Some(Rerun { cause: Some(cause), .. }) = with(RerunStatus::Unavailable).next() {
        out += &detail("because", cause);
    }
    out
}

pub fn reruns(report: &RerunReport, commands: &SuggestedCommands) -> String {
    let all = &report.failures;
    let mut out = heading(&format!("Recorded failures of {}, run again", report.target));
    for group in all.chunk_by(|a, b| a.recorded.fault == b.recorded.fault) {
        out += &rerun_group(group, commands);
    }
    let fails = all.iter().filter(|rerun| rerun.status == RerunStatus::Fails).count();
    let goal_met = all.iter().filter(|rerun| rerun.goal_met).count();
    out += &format!("\n  {fails} of {} still fail, and {goal_met} meet the goal\n", all.len());
    out += &inconclusive(&report.conclusion);
    out.extend(report.written.iter().map(|path| format!("  Wrote {}\n", path.display())));
    out
}

/// Describes what a run spent on the model in one of Bulwark's own roles.
pub fn spent(spent: &ModelSpend) -> String {
    let ModelSpend { role, model, input_tokens, output_tokens, .. } = spent;
    let (calls, dollars) = (count(spent.calls, "call"), format::dollars(spent.dollars()));
    let assumed = if spent.price.assumed { " at an assumed price" } else { "" };
    format!(
        "As {role}, {model} took {calls}: {input_tokens} tokens in and {output_tokens} out, or {dollars}{assumed}."
    )
}
