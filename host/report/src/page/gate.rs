//! The report of `gate`: how a change compares with its base.

use bulwark_common::text::count;
use bulwark_gate::{
    EarlierGate, GateFinding, GateReport, MeasureComparison, MeasureScope, NewError, NewErrorKind,
};
use itertools::Itertools;

use super::Page;
use crate::command::SuggestedCommands;
use crate::format;

/// Below this many pairs of trials, even a drop in most of them may not be significant.
const FEW_PAIRS: u64 = 10;
const REPLAYS_LISTED: usize = 5;

fn measure(row: &MeasureComparison) -> Vec<String> {
    let finding = match row.finding {
        GateFinding::Same if row.worse + row.better == 0 => "same",
        GateFinding::Same if row.pairs < FEW_PAIRS => "too few pairs",
        GateFinding::Same => "noise",
        GateFinding::Better => "better",
        GateFinding::Warns => "WARNS",
        GateFinding::Blocks => "BLOCKS",
    };
    vec![
        format!("{}, {}", row.measure.label(), row.scope_label()),
        row.measure.format_value(row.base),
        row.measure.format_value(row.change),
        format!("{} / {} of {}", row.worse, row.better, row.pairs),
        finding.into(),
    ]
}

fn new_error(error: &NewError) -> String {
    let kind = if error.kind == NewErrorKind::Gap { "Gap in the backend" } else { "Regression" };
    format!("{kind}, in {}: {}", count(error.trials, "trial"), error.error)
}

fn add_trend(page: &mut Page, report: &GateReport) {
    if report.trend.is_empty() {
        return page.text("No earlier gate of this target is kept.");
    }
    let GateReport { verdict, pass_rate, .. } = *report;
    let now = EarlierGate { run: "this one".into(), verdict, confidence: report.confidence.score, pass_rate };
    let row = |gate: &EarlierGate| {
        let pass_rate = format::percent_or_unknown(gate.pass_rate);
        vec![gate.run.clone(), gate.verdict.name().into(), gate.confidence.to_string(), pass_rate]
    };
    page.table(&["Gate", "Verdict", "Confidence", "Pass rate"], report.trend.iter().chain([&now]).map(row));
}

pub fn gate(report: &GateReport, commands: &SuggestedCommands) -> Page {
    let GateReport { base, seed, measures, new_errors, .. } = report;
    let mut page = Page::new(format::gate_title(report));
    page.list(report.reasons.clone());
    let tasks = if report.tasks == 0 { "the backend's tasks".into() } else { count(report.tasks, "task") };
    page.text(format!(
        "Against `{}` ({}): {} of trials on {tasks}, with seed {seed}. {}",
        base.name,
        format::commit(&base.commit),
        count(report.pairs, "pair"),
        format::rules_and_goal(report.rules_held, report.goal_met)
    ));

    let shown =
        measures.iter().filter(|row| row.scope != MeasureScope::Fault || row.finding != GateFinding::Same);
    let header = &["Measure", "Base", "Change", "Pairs worse / better", "Finding"];
    page.section("Measures").table(header, shown.map(measure));
    if let Some(grading) = report.grading.as_ref().filter(|grading| grading.pairs > 0) {
        let noise = grading.noise.iter().map(|noise| format!("{:.2}", noise.mean_difference)).join(", ");
        page.text(format!(
            "{} marked {}, from 0 for the best to 1. Two markings of one answer differ by {noise} on the three graded measures, and no smaller change counts.",
            grading.model,
            count(grading.pairs, "clean pair"),
        ));
    }
    page.section("New errors").list(new_errors.iter().map(new_error));

    let replays =
        report.worse_trials().map(|trial| commands.replay(trial.fault.as_deref(), trial.seed, None));
    page.section("See for yourself").commands(replays.unique().take(REPLAYS_LISTED));
    page.section("Prompts and model calls").list(report.model_changes.clone());

    let deductions = &report.confidence.deductions;
    let deducted = deductions.iter().map(|cut| format!("{} (confidence −{})", cut.reason, cut.points));
    let others = report.untested.iter().filter(|what| deductions.iter().all(|cut| cut.reason != **what));
    page.section("What this run could not test").list(deducted.chain(others.cloned()));
    add_trend(page.section("Trend"), report);
    page
}
