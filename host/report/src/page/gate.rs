//! The report of `gate`: how a change compares with its base.

use bulwark_common::text::count;
use bulwark_gate::{
    EarlierGate, GateFinding, GateReport, MeasureComparison, MeasureScope, NewError, NewErrorKind,
};

use super::{Block, Page};
use crate::command::SuggestedCommands;
use crate::format;

/// Below this many pairs of trials, even a drop in most of them may not be significant.
const FEW_PAIRS: u64 = 10;
const REPLAYS_LISTED: usize = 5;
const COMMIT_CHARS: usize = 10;

fn measure(row: &MeasureComparison) -> Vec<String> {
    let finding = match row.finding {
        GateFinding::Same if row.worse + row.better > 0 => {
            if row.pairs < FEW_PAIRS {
                "too few pairs"
            } else {
                "noise"
            }
        }
        GateFinding::Same => "same",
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

fn trend(report: &GateReport) -> Block {
    let now = EarlierGate {
        run: "this one".into(),
        verdict: report.verdict,
        confidence: report.confidence.score,
        pass_rate: report.pass_rate,
    };
    let row = |gate: &EarlierGate| {
        vec![
            gate.run.clone(),
            gate.verdict.name().into(),
            gate.confidence.to_string(),
            gate.pass_rate.map_or("unknown".into(), format::percent),
        ]
    };
    match report.trend.is_empty() {
        true => Block::Text("No earlier gate of this target is kept.".into()),
        false => Block::Table(
            &["Gate", "Verdict", "Confidence", "Pass rate"],
            report.trend.iter().chain([&now]).map(row).collect(),
        ),
    }
}

pub fn gate(report: &GateReport, commands: &SuggestedCommands) -> Page {
    let mut page = Page::new(format::gate_title(report));
    let tasks = if report.tasks == 0 { "the backend's tasks".into() } else { count(report.tasks, "task") };
    let (base, commit) =
        (&report.base.name, &report.base.commit[..COMMIT_CHARS.min(report.base.commit.len())]);
    let scope = format!(
        "Against `{base}` ({commit}): {} of trials on {tasks}, with seed {}. {}",
        count(report.pairs, "pair"),
        report.seed,
        format::rules_and_goal(report.rules_held, report.goal_met)
    );
    page.add(None, [Block::list(report.reasons.clone()), Block::Text(scope)]);

    let shown = report
        .measures
        .iter()
        .filter(|row| row.scope != MeasureScope::Fault || row.finding != GateFinding::Same);
    page.add(
        Some("Measures"),
        [Block::Table(
            &["Measure", "Base", "Change", "Pairs worse / better", "Finding"],
            shown.map(measure).collect(),
        )],
    );
    let grading = report.grading.iter().filter(|grading| grading.pairs > 0).map(|grading| {
        let noise: Vec<_> = grading.noise.iter().map(|noise| format!("{:.2}", noise.mean_difference)).collect();
        Block::Text(format!(
            "{} marked {}, from 0 for the best to 1. Two markings of one answer differ by {} on the three graded measures, and no smaller change counts.",
            grading.model,
            count(grading.pairs, "clean pair"),
            noise.join(", ")
        ))
    });
    page.add(None, grading);
    page.add(Some("New errors"), [Block::list(report.new_errors.iter().map(new_error))]);

    let worse =
        report.measures.iter().filter(|row| matches!(row.finding, GateFinding::Warns | GateFinding::Blocks));
    let leads =
        report.leads.iter().filter(|lead| lead.finding != GateFinding::Same).map(|lead| &lead.example);
    let mut replays = Vec::new();
    for example in leads
        .chain(report.new_errors.iter().map(|error| &error.example))
        .chain(worse.flat_map(|row| &row.example))
    {
        let replay = commands.replay(example.fault.as_deref(), example.seed, None);
        if replays.len() < REPLAYS_LISTED && !replays.contains(&replay) {
            replays.push(replay);
        }
    }
    page.add(Some("See for yourself"), [Block::Commands(replays)]);
    page.add(Some("Prompts and model calls"), [Block::list(report.model_changes.clone())]);

    let deductions = &report.confidence.deductions;
    let deducted =
        deductions.iter().map(|deduction| format!("{} (confidence −{})", deduction.reason, deduction.points));
    let others =
        report.untested.iter().filter(|what| deductions.iter().all(|deduction| deduction.reason != **what));
    page.add(Some("What this run could not test"), [Block::list(deducted.chain(others.cloned()))]);
    page.add(Some("Trend"), [trend(report)]);
    page
}
