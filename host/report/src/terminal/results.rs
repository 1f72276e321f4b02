//! The terminal output of `fix`, `check` and `replay-failures`.

use bulwark_common::text::{count, one_line};
use bulwark_fix::FixResult;
use bulwark_fix::guard::CheckReport;
use bulwark_fix::rerun::{Rerun, RerunReport, RerunStatus};
use bulwark_runner::scorecard::{Score, Scorecard};
use console::style;

use super::scorecard::{failure_details, score_symbol};
use super::table::table;
use super::{command_line, detail, heading, inconclusive, tick_or_cross};
use crate::command::SuggestedCommands;
use crate::format;

fn rate(score: &Score) -> String {
    if score.fired == 0 { "never fired".into() } else { format::pass_rate(score) }
}

fn comparison(result: &FixResult, proof: &Scorecard) -> String {
    let faults = result.before.faults.iter().zip(&result.after.faults).zip(&proof.faults);
    let rows = faults.map(|((before, after), proof)| {
        let score = &proof.score;
        let name = format!(
            "{} {}",
            if score.fired == 0 { style("?").yellow() } else { score_symbol(score) },
            before.name
        );
        let handed_off = if score.handed_off > 0 { score.handed_off.to_string() } else { String::new() };
        vec![
            name,
            rate(&before.score),
            rate(&after.score),
            format!("{}/{}", score.served, score.trials),
            score.fired.to_string(),
            score.rules_held.to_string(),
            score.goal_met.to_string(),
            handed_off,
        ]
    });
    table(
        &["fault", "before", "after", "unused seeds", "fired", "rules held", "goal met", "handed off"],
        &rows.collect::<Vec<_>>(),
    )
}

pub fn fix(result: &FixResult, commands: &SuggestedCommands, run: &str) -> String {
    let mut out = heading("Result");
    if let Some(proof) = &result.proof {
        out += &format!("\n{}", comparison(result, proof));
        out += &failure_details("baseline", None, &proof.baseline, commands, Some(run));
        out.extend(
            proof.faults.iter().map(|fault| {
                failure_details(&fault.name, Some(&fault.name), &fault.score, commands, Some(run))
            }),
        );
    }
    out += &format!(
        "\n  Resilience: {} → {}\n",
        format::resilience(&result.before),
        style(format::resilience(&result.after)).bold()
    );
    out += &format!("  {}\n", format::rules_and_goal_change(&result.before, &result.after));
    if let Some((before, after)) =
        result.before.money_at_risk.as_ref().zip(result.after.money_at_risk.as_ref())
    {
        let change =
            format!("{} → {}", format::amount(&before.currency, before.amount), format::money(after));
        out += &format!("  Money at risk: {}\n", one_line(&change));
    }
    let (accepted, tests) =
        (result.accepted().count(), count(result.regressions.len() as u64, "regression test"));
    out += &format!(
        "  Proposals: {accepted} accepted, {} rejected; {tests}\n",
        result.attempts.len() - accepted
    );
    out += &match &result.claim {
        Some(claim) => {
            format!("\n  {} {}\n", style("PROVEN").green().bold(), format::claim(claim, result.slo))
        }
        None => format!("\n  {}\n", style("NOT PROVEN").red().bold()),
    };
    out += "\n  Remaining risk\n";
    out.extend(result.remaining_risk.iter().map(|risk| format!("    - {}\n", one_line(risk))));
    out
}

pub fn check(report: &CheckReport, commands: &SuggestedCommands) -> String {
    let baseline = report
        .baseline
        .as_ref()
        .map(|compared| crate::page::baseline(compared, commands).terminal())
        .unwrap_or_default();
    if report.tests.is_empty() {
        return baseline + &inconclusive(&report.conclusion);
    }
    let mut out = heading(&format!("Regression tests of {}", report.target)) + "\n";
    for test in &report.tests {
        let sign = if test.passed || !test.failures.is_empty() {
            tick_or_cross(test.passed)
        } else {
            style("?").yellow()
        };
        out += &format!("  {sign} {} ({})\n", one_line(&test.file), count(test.trials, "trial"));
        for failure in &test.failures {
            out.extend(failure.rules.iter().map(|rule| format!("      broke: {}\n", one_line(rule))));
            out += &format!(
                "      {}\n",
                style(commands.replay_parts(test.fault.as_deref(), failure.seed, &failure.parts)).cyan()
            );
        }
    }
    let passed = report.tests.iter().filter(|test| test.passed).count();
    out + &format!("\n  {passed} of {} passed\n{baseline}", count(report.tests.len() as u64, "test"))
        + &inconclusive(&report.conclusion)
}

pub fn reruns(report: &RerunReport, commands: &SuggestedCommands) -> String {
    let mut out = heading(&format!("Recorded failures of {}, run again", report.target));
    let with = |reruns: &[Rerun], status| reruns.iter().filter(|rerun| rerun.status == status).count();
    for group in report.failures.chunk_by(|a, b| a.recorded.fault == b.recorded.fault) {
        let words = [
            (RerunStatus::Fails, "still failing"),
            (RerunStatus::Passes, "passing"),
            (RerunStatus::NotFired, "with no strike this time"),
            (RerunStatus::Unavailable, "not run"),
        ];
        let mut counts: Vec<_> = words
            .iter()
            .filter(|(status, _)| with(group, *status) > 0)
            .map(|(status, word)| format!("{} {word}", with(group, *status)))
            .collect();
        let gave_up = group.iter().filter(|rerun| rerun.gave_up).count();
        if gave_up > 0 {
            counts.push(format!("of which {gave_up} gave up"));
        }
        let sign = match () {
            () if with(group, RerunStatus::Fails) > 0 => tick_or_cross(false),
            () if with(group, RerunStatus::Passes) < group.len() => style("?").yellow(),
            () if gave_up > 0 => style("!").yellow(),
            () => tick_or_cross(true),
        };
        out += &format!(
            "\n  {sign} {}: {}\n",
            style(one_line(group[0].recorded.fault.as_deref().unwrap_or("baseline"))).bold(),
            counts.join(", ")
        );
        if let Some(Rerun { recorded, rules, .. }) =
            group.iter().find(|rerun| rerun.status == RerunStatus::Fails)
        {
            out.extend(rules.iter().map(|rule| detail("broke", rule)));
            out += &command_line(
                "",
                &commands.with_packs(&recorded.packs).replay_parts(
                    recorded.fault.as_deref(),
                    recorded.seed,
                    &recorded.parts,
                ),
            );
        }
        out.extend(
            group
                .iter()
                .find(|rerun| rerun.status == RerunStatus::Unavailable)
                .and_then(|rerun| rerun.cause.as_ref())
                .map(|cause| detail("because", cause)),
        );
    }
    out += &format!(
        "\n  {} of {} still fail, and {} meet the goal\n",
        with(&report.failures, RerunStatus::Fails),
        report.failures.len(),
        report.failures.iter().filter(|rerun| rerun.goal_met).count()
    );
    out += &inconclusive(&report.conclusion);
    out.extend(report.written.iter().map(|path| format!("  Wrote {}\n", path.display())));
    out
}
