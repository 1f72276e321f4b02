//! The report of `check`: the comparison with the baseline, and the regression tests.

use bulwark_common::text::count;
use bulwark_fix::baseline::{BaselineComparison, ComparedScore, Counts, ScoreChange};
use bulwark_fix::guard::CheckReport;

use super::blocks::{ITEMS_LISTED, Page};
use crate::command::SuggestedCommands;
use crate::format;

fn row(score: &ComparedScore) -> Vec<String> {
    let change = |of: fn(&Counts) -> u64| {
        let rate = |counts: &Counts| match counts.trials {
            0 => "not run".into(),
            trials => format::percent_of(of(counts), trials),
        };
        format!("{} → {}", rate(&score.before), rate(&score.now))
    };
    vec![
        score.fault.clone().unwrap_or_else(|| "(no fault)".into()),
        score.before.trials.to_string(),
        change(|counts| counts.passed),
        change(|counts| counts.goal_met),
        format::status(score.status).into(),
    ]
}

fn add_comparison(page: &mut Page, compared: &BaselineComparison, commands: &SuggestedCommands) {
    page.text(format::against_baseline(compared));
    page.table(&["Fault", "Trials", "Pass", "Goal met", "Finding"], compared.scores.iter().map(row));
    let dropped = compared.scores.iter().filter(|score| score.status == ScoreChange::Dropped);
    let replay = |score: &ComparedScore| Some(commands.replay(score.fault.as_deref(), score.seed?, None));
    page.commands(dropped.take(ITEMS_LISTED).filter_map(replay));
    if !compared.new_faults.is_empty() {
        page.text("These faults are not in the baseline, and were not run. `--update-baseline` adds them.");
        page.list(compared.new_faults.clone());
    }
}

/// Builds a page with only the baseline comparison, for the terminal, which lists the tests itself.
pub fn baseline(compared: &BaselineComparison, commands: &SuggestedCommands) -> Page {
    let verdict = match compared.failure() {
        Some(_) => "FAILED",
        None if compared.passed => "held",
        None => "INCONCLUSIVE",
    };
    let mut page = Page::new(format!("Baseline: {verdict}"));
    add_comparison(&mut page, compared, commands);
    page
}

pub fn check(report: &CheckReport, commands: &SuggestedCommands) -> Page {
    let mut page = Page::new(format::check_title(report));
    page.list(report.conclusion.reasons.clone());
    if let Some(compared) = &report.baseline {
        add_comparison(page.section("Baseline"), compared, commands);
    }
    if report.tests.is_empty() {
        return page;
    }
    let passed = report.tests.iter().filter(|test| test.passed).count();
    let tests = count(report.tests.len() as u64, "test");
    page.section("Regression tests").text(format!("{passed} of {tests} passed."));
    let failed = || report.tests.iter().filter_map(|test| Some((test, test.failures.first()?)));
    page.list(failed().map(|(test, first)| format!("`{}` breaks: {}", test.file, first.rules.join(" "))));
    let replays =
        failed().map(|(test, first)| commands.replay_parts(test.fault.as_deref(), first.seed, &first.parts));
    page.commands(replays.take(ITEMS_LISTED));
    page
}
