//! JUnit XML, for `check` and `gate`.

use anyhow::Result;
use bulwark_common::text::one_line;
use bulwark_fix::guard::CheckReport;
use bulwark_gate::{GateDecision, GateFinding, GateReport};
use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};

use crate::command::SuggestedCommands;
use crate::format;

/// Puts text on one line, and replaces U+FFFE and U+FFFF, which XML cannot represent.
fn xml_text(raw: &str) -> String {
    one_line(raw).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}

/// Builds a test case. It fails if `failure` is given, whose first line becomes the message.
fn test_case(name: &str, failure: Option<Vec<String>>) -> TestCase {
    let mut status = TestCaseStatus::success();
    if let Some(lines) = failure {
        let lines: Vec<_> = lines.iter().map(|line| xml_text(line)).collect();
        status = TestCaseStatus::non_success(NonSuccessKind::Failure);
        status.set_message(lines.first().cloned().unwrap_or_default()).set_description(lines.join("\n"));
    }
    TestCase::new(xml_text(name), status)
}

fn document(target: &str, suites: Vec<(&str, Vec<TestCase>)>) -> Result<String> {
    let mut report = Report::new("bulwark");
    for (name, mut cases) in suites.into_iter().filter(|(_, cases)| !cases.is_empty()) {
        let name = xml_text(&format!("{target}.{name}"));
        cases.iter_mut().for_each(|case| _ = case.set_classname(name.as_str()));
        let mut suite = TestSuite::new(name);
        suite.add_test_cases(cases);
        report.add_test_suite(suite);
    }
    Ok(report.to_string()?)
}

pub fn check(report: &CheckReport, commands: &SuggestedCommands) -> Result<String> {
    let tests = report.tests.iter().map(|test| {
        let mut lines = Vec::new();
        for failure in &test.failures {
            lines.push(failure.rules.join(" "));
            lines.push(commands.replay_parts(test.fault.as_deref(), failure.seed, &failure.parts));
        }
        lines.extend(
            test.edits.iter().map(|name| format!("Removed or edited since the test was made: {name}")),
        );
        test_case(&test.file, (!test.passed).then_some(lines))
    });
    let mut scores = Vec::new();
    if let Some(compared) = &report.baseline {
        let is_doubted = !compared.passed && compared.failure().is_none();
        let lines = if is_doubted {
            Some(report.conclusion.reasons.clone())
        } else {
            compared.overall.fails().then(|| vec![format::against_baseline(compared)])
        };
        scores.push(test_case("all faults", lines));
        for score in &compared.scores {
            let (before, now, status) = (score.before, score.now, format::status(score.status));
            let counts = format!(
                "{status}: of {} trials, {} passed and {} met the goal; now {} and {}",
                before.trials, before.passed, before.goal_met, now.passed, now.goal_met
            );
            let replay = score.seed.map(|seed| commands.replay(score.fault.as_deref(), seed, None));
            let lines = score.status.fails().then(|| [counts].into_iter().chain(replay).collect());
            scores.push(test_case(score.fault.as_deref().unwrap_or("no fault"), lines));
        }
    }
    document(&report.target, vec![("regressions", tests.collect()), ("baseline", scores)])
}

/// Renders a gate's report as JUnit XML. If `is_strict`, warnings count as failures.
pub fn gate(report: &GateReport, commands: &SuggestedCommands, is_strict: bool) -> Result<String> {
    let fails = !report.conclusion.held() || (is_strict && report.verdict == GateDecision::Warning);
    let measures = report.measures.iter().map(|row| {
        let fails = row.finding == GateFinding::Blocks || (is_strict && row.finding == GateFinding::Warns);
        let replay =
            row.example.iter().map(|example| commands.replay(example.fault.as_deref(), example.seed, None));
        let name = format!("{}, {}", row.measure.label(), row.scope_label());
        test_case(&name, fails.then(|| [row.says()].into_iter().chain(replay).collect()))
    });
    let verdict = test_case("verdict", fails.then(|| report.reasons.clone()));
    document(&report.target, vec![("gate", [verdict].into_iter().chain(measures).collect())])
}
