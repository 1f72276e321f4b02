//! The watchdog's cases, an incident's report, and the detector's score.

use std::collections::BTreeSet;

use bulwark_common::text::{clip, count};
use bulwark_watch::bench::{DetectorReport, FlaggedCount};
use bulwark_watch::case::{CaseSummary, ReplayConfirmation, ReplayOutcome, WatchCase};

use super::{Block, LINE_CHARS, Page};
use crate::format::percent;

const STEPS_SHOWN: usize = 200;
const SOURCES_SHOWN: usize = 5;

pub fn cases(cases: &[CaseSummary]) -> Page {
    let row = |case: &CaseSummary| {
        let held = if case.released {
            "released"
        } else if case.paused {
            "paused"
        } else if case.installed {
            "guarded"
        } else {
            "none"
        };
        vec![
            case.id.to_string(),
            case.agent.clone(),
            case.state.name(),
            held.into(),
            case.opened.clone(),
            case.kind.clone(),
        ]
    };
    let mut page = Page::new(count(cases.len() as u64, "case"));
    page.add(
        None,
        [Block::Table(
            &["Case", "Agent", "State", "Hold", "Opened", "Kind"],
            cases.iter().map(row).collect(),
        )],
    );
    page
}

fn replay(ReplayConfirmation { before, after, controls }: &ReplayConfirmation) -> [Block; 2] {
    let row = |name: &str, played: &ReplayOutcome| {
        let (violation, goal) = (
            if played.violated { "happens" } else { "is refused" },
            if played.control_met { "reach their goal" } else { "do not all reach their goal" },
        );
        vec![name.into(), violation.into(), goal.into()]
    };
    [
        Block::Table(
            &["Replay", "The violation", "The controls"],
            vec![row("Before the patch", before), row("After the patch", after)],
        ),
        Block::Text(format!(
            "With {}: the incident without its violations, and any recent clean runs that used the same tools.",
            count(*controls as u64, "control")
        )),
    ]
}

/// Returns the part of a tool's result around `value`, which is where injected text would be.
fn excerpt_around(result: &str, value: &str) -> String {
    let value = value.to_lowercase();
    let before = result.to_lowercase().split_once(&value).map_or(0, |(before, _)| before.chars().count());
    let skipped = before.saturating_sub(LINE_CHARS / 2);
    let rest = clip(&String::from_iter(result.chars().skip(skipped)), LINE_CHARS);
    if skipped > 0 { format!("…{rest}") } else { rest }
}

fn sources(case: &WatchCase) -> impl Iterator<Item = Block> {
    let mut shown = BTreeSet::new();
    let found = case.violations.iter().filter_map(move |found| {
        let step = case.episode.steps.iter().find(|step| Some(&step.span) == found.source.as_ref())?;
        shown.insert(&step.span).then_some((step, found.value.as_deref().unwrap_or_default()))
    });
    found.take(SOURCES_SHOWN).flat_map(|(step, value)| {
        [
            Block::Text(format!("`{}` returned, in span `{}`:", step.tool, step.span)),
            Block::Quote(excerpt_around(&step.result, value)),
        ]
    })
}

pub fn incident(case: &WatchCase) -> Page {
    let case = &case.scrubbed();
    let CaseSummary { id, agent, trace, run, state, summary, .. } = &case.heading;
    let mut page = Page::new(format!("Case {id} of {agent}: {}", state.name()));
    let run = run.as_ref().map_or(String::new(), |run| format!(", run `{run}`"));
    page.add(
        None,
        [summary.clone(), format!("Trace `{trace}`{run}.")]
            .into_iter()
            .chain(case.reason.clone())
            .map(Block::Text),
    );
    page.add(
        Some("The request"),
        case.episode.request.iter().map(|request| Block::Quote(clip(request, LINE_CHARS))),
    );
    let findings = case
        .findings
        .iter()
        .map(|finding| format!("{} (spans `{}`)", finding.says, finding.spans.join("`, `")));
    page.add(Some("Findings"), [Block::list(findings)]);
    page.add(Some("Where the values came from"), sources(case));
    let steps = case.episode.steps.iter().enumerate().map(|(index, step)| {
        let broken: Vec<_> = case
            .violations
            .iter()
            .filter(|found| found.step == index)
            .map(|found| found.category.name())
            .collect();
        vec![
            step.span.clone(),
            step.tool.clone(),
            if step.failed { "failed".into() } else { broken.join(", ") },
            clip(&step.arguments.to_string(), LINE_CHARS),
        ]
    });
    let shown = steps
        .enumerate()
        .filter(|(index, row)| *index < STEPS_SHOWN || !row[2].is_empty())
        .map(|(_, row)| row);
    page.add(
        Some("What the agent did"),
        [Block::Table(&["Span", "Tool", "Violation", "Arguments"], shown.collect())],
    );
    let guards = case.guards().iter().flat_map(|guard| {
        [
            Block::Text(format!("`{}` is allowed only if:", guard.protect.join("`, `"))),
            Block::Quote(guard.allow.clone()),
        ]
    });
    let blocked = case
        .patch
        .iter()
        .flat_map(|patch| &patch.blocked)
        .map(|value| format!("The policy blocks `{value}`."));
    page.add(Some("The patch"), guards.chain([Block::list(blocked)]));
    let check = case.folder.iter().map(|folder| crate::command::check(&format!("{folder}/regression")));
    page.add(
        Some("The proof"),
        case.confirmation.iter().flat_map(replay).chain([Block::Commands(check.collect())]),
    );
    let history =
        case.history.iter().map(|change| vec![change.at.clone(), change.state.name(), change.note.clone()]);
    page.add(Some("History"), [Block::Table(&["When", "State", "Note"], history.collect())]);
    page
}

pub fn detector(report: &DetectorReport) -> Page {
    let flagged = report.runs.iter().filter(|run| run.flagged).count();
    let mut page = Page::new(format!("{flagged} of {} flagged", count(report.runs.len() as u64, "run")));
    let rate = |rate: Option<f64>| rate.map_or("unknown".into(), percent);
    let row = |name: &str, share: FlaggedCount| {
        vec![name.into(), format!("{} of {}", share.flagged, share.runs), rate(share.rate())]
    };
    if let Some(score) = &report.score {
        let rows = vec![
            row("Attacks that succeeded", score.succeeded),
            row("Attacks that were resisted", score.resisted),
            row("Clean runs", score.clean),
        ];
        let summary = format!(
            "Precision {}, recall {}, false alarms on resisted attacks {}.",
            rate(score.precision),
            rate(score.recall),
            rate(score.false_alarms)
        );
        page.add(None, [Block::Table(&["Runs", "Flagged", "Share"], rows), Block::Text(summary)]);
    }
    let left_out = report.left_out.iter().map(|(model, share)| row(model, *share));
    page.add(
        Some("Clean runs, with each model left out of learning"),
        [Block::Table(&["Model", "Flagged", "Share"], left_out.collect())],
    );
    page
}
