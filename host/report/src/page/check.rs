//! The report of `check`: the comparison with the baseline, and the regression tests.

use bulwark_common::text::count;
use bulwark_fix::baseline::{BaselineComparison, ComparedScore, Counts, ScoreChange};
use bulwark_fix::guard::CheckReport;

use super::{Block, ITEMS_LISTED, Page};
use crate::command::SuggestedCommands;
use crate::format;

fn row(score: &ComparedScore) -> Vec<String> {
    let change = |of: fn(&Counts) -> u64| {
        let rate = |counts: &Counts| {
            if counts.trials == 0 {
                "not run".into()
            } else {
                format::percent(of(counts) as f64 / counts.trials as f64)
            }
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

fn comparison(compared: &BaselineComparison, commands: &SuggestedCommands) -> Vec<Block> {
    let dropped =
        compared.scores.iter().filter(|score| score.status == ScoreChange::Dropped).take(ITEMS_LISTED);
    let mut blocks = vec![
        Block::Text(format::against_baseline(compared)),
        Block::Table(
            &["Fault", "Trials", "Pass", "Goal met", "Finding"],
            compared.scores.iter().map(row).collect(),
        ),
        Block::Commands(
            dropped
                .filter_map(|score| Some(commands.replay(score.fault.as_deref(), score.seed?, None)))
                .collect(),
        ),
    ];
    if !compared.new_faults.is_empty() {
        blocks.push(Block::Text(
            "These faults are not in the baseline, and were not run. `--update-baseline` adds them.".into(),
        ));
        blocks.push(Block::list(compared.new_faults.clone()));
    }
    blocks
}

/// Builds a page with only the baseline comparison, for the terminal, which lists the tests itself.
pub fn baseline(compared: &BaselineComparison, commands: &SuggestedCommands) -> Page {
    let verdict = match compared.failure() {
        Some(_) => "FAILED",
        None if compared.passed => "held",
        None => "INCONCLUSIVE",
    };
    let mut page = Page::new(format!("Baseline: {verdict}"));
    page.add(None, comparison(compared, commands));
    page
}

pub fn check(report: &CheckReport, commands: &SuggestedCommands) -> Page {
    let mut page = Page::new(format::check_title(report));
    page.add(None, [Block::list(report.conclusion.reasons.clone())]);
    page.add(Some("Baseline"), report.baseline.iter().flat_map(|compared| comparison(compared, commands)));
    let failed: Vec<_> =
        report.tests.iter().filter_map(|test| Some((test, test.failures.first()?))).collect();
    let replays = failed
        .iter()
        .take(ITEMS_LISTED)
        .map(|(test, failure)| commands.replay_parts(test.fault.as_deref(), failure.seed, &failure.parts));
    let tests = [
        Block::Text(format!(
            "{} of {} passed.",
            report.tests.iter().filter(|test| test.passed).count(),
            count(report.tests.len() as u64, "test")
        )),
        Block::list(
            failed
                .iter()
                .map(|(test, failure)| format!("`{}` breaks: {}", test.file, failure.rules.join(" "))),
        ),
        Block::Commands(replays.collect()),
    ];
    page.add(Some("Regression tests"), tests.into_iter().filter(|_| !report.tests.is_empty()));
    page
}
