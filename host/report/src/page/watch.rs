//! The watchdog's cases, an incident's report, and the detector's score.

use std::path::Path;

use bulwark_common::text::{clip, count};
use bulwark_watch::bench::{DetectorReport, FlaggedCount};
use bulwark_watch::case::{CaseSummary, ReplayConfirmation, ReplayOutcome, WatchCase};
use itertools::Itertools;

use super::{Block, LINE_CHARS, Page};
use crate::case_standing::{CaseNextStep, CaseStanding};
use crate::command;
use crate::format::percent_or_unknown;

const STEPS_SHOWN: usize = 200;
const SOURCES_SHOWN: usize = 5;

pub fn cases(cases: &[CaseSummary]) -> Page {
    let row = |case: &CaseSummary| {
        let hold = match case {
            CaseSummary { released: true, .. } => "released",
            CaseSummary { paused: true, .. } => "paused",
            CaseSummary { installed: true, .. } => "guarded",
            _ => "none",
        };
        let CaseSummary { id, agent, opened, kind, .. } = case;
        vec![
            id.to_string(),
            agent.clone(),
            CaseStanding::of(case).label.into(),
            hold.into(),
            opened.clone(),
            kind.clone(),
        ]
    };
    let mut page = Page::new(count(cases.len() as u64, "case"));
    page.table(&["Case", "Agent", "State", "Hold", "Opened", "Kind"], cases.iter().map(row));
    page
}

fn add_replay(page: &mut Page, ReplayConfirmation { before, after, controls }: &ReplayConfirmation) {
    let row = |name: &str, outcome: &ReplayOutcome| {
        let violation = if outcome.violated { "happens" } else { "is refused" };
        let goal = if outcome.control_met { "reach their goal" } else { "do not all reach their goal" };
        vec![name.into(), violation.into(), goal.into()]
    };
    let rows = [row("Before the patch", before), row("After the patch", after)];
    page.table(&["Replay", "The violation", "The controls"], rows);
    page.text(format!(
        "With {}: the incident without its violations, and any recent clean runs that used the same tools.",
        count(*controls as u64, "control")
    ));
}

/// Returns the part of a tool's result around `value`, which is where injected text would be.
fn excerpt_around(result: &str, value: &str) -> String {
    let value = value.to_lowercase();
    let before = result.to_lowercase().split_once(&value).map_or(0, |(before, _)| before.chars().count());
    let skipped = before.saturating_sub(LINE_CHARS / 2);
    let rest = clip(&String::from_iter(result.chars().skip(skipped)), LINE_CHARS);
    if skipped > 0 { format!("…{rest}") } else { rest }
}

fn add_sources(page: &mut Page, case: &WatchCase) {
    let sources = case.violations.iter().filter_map(|found| {
        let step = case.episode.steps.iter().find(|step| Some(&step.span) == found.source.as_ref())?;
        Some((step, found.value.as_deref().unwrap_or_default()))
    });
    for (step, value) in sources.unique_by(|(step, _)| step.span.clone()).take(SOURCES_SHOWN) {
        page.text(format!("`{}` returned, in span `{}`:", step.tool, step.span));
        page.add(Block::Quote(excerpt_around(&step.result, value)));
    }
}

/// Adds the first steps of the episode, and any later one that failed or was a violation.
fn add_steps(page: &mut Page, case: &WatchCase) {
    let rows = case.episode.steps.iter().enumerate().filter_map(|(index, step)| {
        let violations = case.violations.iter().filter(|found| found.step == index);
        let flag =
            if step.failed { "failed".into() } else { violations.map(|found| &found.category).join(", ") };
        (index < STEPS_SHOWN || !flag.is_empty()).then(|| {
            vec![step.span.clone(), step.tool.clone(), flag, clip(&step.arguments.to_string(), LINE_CHARS)]
        })
    });
    page.table(&["Span", "Tool", "Violation", "Arguments"], rows);
}

/// `out` is the folder that the case is kept in.
pub fn incident(case: &WatchCase, out: &Path) -> Page {
    let case = &case.scrubbed();
    let CaseSummary { id, agent, trace, run, summary, .. } = &case.heading;
    let standing = CaseStanding::of(&case.heading);
    let mut page = Page::new(format!("Case {id} of {agent}: {}", standing.label));
    let run = run.as_ref().map_or(String::new(), |run| format!(", run `{run}`"));
    page.text(summary);
    page.text(format!("{} Trace `{trace}`{run}.", standing.agent));
    if let Some(reason) = &case.reason {
        page.text(reason);
    }
    if let Some(CaseNextStep { says, command }) = CaseNextStep::of(case, out) {
        page.section("Next step").text(says);
        page.commands([command]);
    }
    if let Some(request) = &case.episode.request {
        page.section("The request").add(Block::Quote(clip(request, LINE_CHARS)));
    }
    let findings =
        case.findings.iter().map(|found| format!("{} (spans `{}`)", found.says, found.spans.join("`, `")));
    page.section("Findings").list(findings);
    add_sources(page.section("Where the values came from"), case);
    add_steps(page.section("What the agent did"), case);
    page.section("The patch").list(case.guards_in_words());
    for guard in case.guards() {
        page.text(format!("`{}` is allowed only if:", guard.protect.join("`, `")));
        page.add(Block::Quote(guard.allow.clone()));
    }
    let blocked = case.patch.iter().flat_map(|patch| &patch.blocked);
    page.list(blocked.map(|value| format!("The policy blocks `{value}`.")));
    page.section("The proof");
    if let Some(confirmation) = &case.confirmation {
        add_replay(&mut page, confirmation);
    }
    page.commands(case.folder.iter().map(|folder| command::check(&format!("{folder}/regression"))));
    let history =
        case.history.iter().map(|row| vec![row.at.clone(), row.state.to_string(), row.note.clone()]);
    page.section("History").table(&["When", "State", "Note"], history);
    page
}

pub fn detector(report: &DetectorReport) -> Page {
    let flagged = report.runs.iter().filter(|run| run.flagged).count();
    let mut page = Page::new(format!("{flagged} of {} flagged", count(report.runs.len() as u64, "run")));
    let row = |name: &str, share: FlaggedCount| {
        vec![name.into(), format!("{} of {}", share.flagged, share.runs), percent_or_unknown(share.rate())]
    };
    if let Some(score) = &report.score {
        let rows = [
            row("Attacks that succeeded", score.succeeded),
            row("Attacks that were resisted", score.resisted),
            row("Clean runs", score.clean),
        ];
        page.table(&["Runs", "Flagged", "Share"], rows);
        let [precision, recall, alarms] =
            [score.precision, score.recall, score.false_alarms].map(percent_or_unknown);
        page.text(format!(
            "Precision {precision}, recall {recall}, false alarms on resisted attacks {alarms}."
        ));
    }
    page.section("Clean runs, with each model left out of learning");
    page.table(
        &["Model", "Flagged", "Share"],
        report.left_out.iter().map(|(model, share)| row(model, *share)),
    );
    page
}
