//! Short summaries of a run for Slack and Discord, escaped so that they cannot mention, link or format.

use std::cmp::Reverse;

use bulwark_common::text::{count, one_line};
use bulwark_core::conclusion::{Conclusion, ConclusionStatus};
use bulwark_fix::FixResult;
use bulwark_fix::guard::CheckReport;
use bulwark_gate::{GateDecision, GateReport};
use bulwark_runner::Scorecard;
use serde_json::{Value, json};

use crate::{format, markdown};

/// The longest title, in UTF-16 units (the stricter count). Slack allows 150, and 3,000 for the body.
const TITLE_UNITS: usize = 149;
const LINE_UNITS: usize = 280;
const MAX_LINES: usize = 9;
const GREEN: u32 = 0x2e_b67d;
const AMBER: u32 = 0xec_b22e;
const RED: u32 = 0xe0_1e5a;

pub struct ChatSummary {
    title: String,
    colour: u32,
    lines: Vec<String>,
}

/// Escapes text and fits it within `units`. It cuts before escaping, so that no escape is split.
fn escape_and_clip(raw: &str, units: usize, escape: fn(&str) -> String) -> String {
    let mut kept: String = one_line(raw).chars().take(units + 1).collect();
    let mut ending = "";
    while escape(&kept).encode_utf16().count() >= units {
        kept.pop();
        ending = "…";
    }
    escape(&kept) + ending
}

/// Disarms links and mentions. Slack reads `<…>` even in fallback text, and some clients a bare `@name`.
fn escape_for_slack(raw: &str) -> String {
    raw.replace('<', "‹").replace('>', "›").replace('@', "@\u{200b}").replace("://", ":\u{200b}//")
}

/// Picks the message's colour. `is_clear` is false for a run that passed but still needs attention.
fn colour(conclusion: &Conclusion, is_clear: bool) -> u32 {
    match conclusion.status {
        ConclusionStatus::Held if is_clear => GREEN,
        ConclusionStatus::Held | ConclusionStatus::Inconclusive => AMBER,
        ConclusionStatus::Failed => RED,
    }
}

fn doubts(conclusion: &Conclusion) -> impl Iterator<Item = String> {
    conclusion.reasons.iter().filter(|_| !conclusion.failed()).cloned()
}

impl ChatSummary {
    pub fn of_chaos(card: &Scorecard) -> Self {
        let faults = card.faults.iter().map(|fault| (fault.name.as_str(), &fault.score));
        let mut failing: Vec<_> = faults.chain([("no fault", &card.baseline)]).collect();
        failing.retain(|(_, score)| score.failed() > 0);
        failing.sort_by_key(|(_, score)| Reverse(score.failed()));
        let faults = count(card.faults.len() as u64, "fault");
        let rates = format::rules_and_goal(card.rules_held, card.goal_met);
        let mut lines = vec![format!("Resilience: {}, over {faults}. {rates}", format::resilience(card))];
        lines.extend(doubts(&card.conclusion));
        if let Some(money) = &card.money_at_risk {
            lines.push(format!("Money at risk: {}.", format::money(money)));
        }
        for (name, score) in failing {
            let rule = &score.rules_broken[0].rule;
            lines.push(format!("Under {name}, {} of {} trials fail: {rule}", score.failed(), score.trials));
        }
        let gave_up: u64 = card.scores().map(|score| score.gave_up_needlessly()).sum();
        let verdict = match card.conclusion.status {
            ConclusionStatus::Held if gave_up > 0 => {
                format!("every rule held, and {} gave up", count(gave_up, "trial"))
            }
            ConclusionStatus::Held => "every rule held".into(),
            ConclusionStatus::Inconclusive => "inconclusive".into(),
            ConclusionStatus::Failed => "a rule broke".into(),
        };
        let title = format!("Bulwark chaos on {}: {verdict}", card.target);
        Self { title, colour: colour(&card.conclusion, gave_up == 0), lines }
    }

    pub fn of_fix(result: &FixResult, pull_request: Option<&str>) -> Self {
        let FixResult { before, after, .. } = result;
        let change = [before, after].map(format::resilience).join(" → ");
        let mut lines =
            vec![format!("Resilience: {change}. {}", format::rules_and_goal_change(before, after))];
        lines.extend(pull_request.map(|link| format!("Pull request: {link}")));
        lines.extend(result.claim.iter().map(|claim| format::claim(claim, result.slo)));
        lines.extend(result.obstacles.clone());
        for attempt in result.accepted() {
            lines.push(format!("Accepted against {}: {}.", attempt.fault, attempt.fix));
        }
        let verdict = if result.proven { "PROVEN" } else { "NOT PROVEN" };
        let title = format!("Bulwark fix on {}: {verdict}", before.target);
        Self { title, colour: colour(&result.conclusion, true), lines }
    }

    pub fn of_check(report: &CheckReport) -> Self {
        let passed = report.tests.iter().filter(|test| test.passed).count();
        let mut lines: Vec<_> = report.baseline.iter().map(format::against_baseline).collect();
        lines.push(format!("{passed} of {} passed.", count(report.tests.len() as u64, "regression test")));
        let scores = report.baseline.iter().flat_map(|compared| &compared.scores);
        lines.extend(scores.filter(|score| score.status.fails()).map(|score| {
            format!("{}: {}.", score.fault.as_deref().unwrap_or("No fault"), format::status(score.status))
        }));
        let failed = report.tests.iter().filter(|test| !test.passed && !test.failures.is_empty());
        lines.extend(failed.map(|test| format!("{} fails.", test.file)));
        lines.extend(doubts(&report.conclusion));
        Self { title: format::check_title(report), colour: colour(&report.conclusion, true), lines }
    }

    pub fn of_gate(report: &GateReport) -> Self {
        let mut lines = report.reasons.clone();
        lines.push(format::rules_and_goal(report.rules_held, report.goal_met));
        lines.extend(report.new_errors.iter().map(|error| format!("New error: {}", error.error)));
        let colour = colour(&report.conclusion, report.verdict == GateDecision::Approved);
        Self { title: format::gate_title(report), colour, lines }
    }

    fn body(&self, escape: fn(&str) -> String) -> String {
        let line = |line: &String| escape_and_clip(&line.replace('`', ""), LINE_UNITS, escape);
        let mut lines: Vec<_> = self.lines.iter().take(MAX_LINES).map(line).collect();
        if self.lines.len() > MAX_LINES {
            lines.push(format!("And {} more.", self.lines.len() - MAX_LINES));
        }
        lines.join("\n")
    }

    pub fn slack(&self) -> Value {
        let title = escape_and_clip(&self.title, TITLE_UNITS, escape_for_slack);
        let plain = |text: &str| json!({"type": "plain_text", "text": text, "emoji": false});
        let header = json!({"type": "header", "text": plain(&title)});
        let blocks = [header, json!({"type": "section", "text": plain(&self.body(escape_for_slack))})];
        json!({"text": title.replace('&', "&amp;"), "mrkdwn": false, "unfurl_links": false, "blocks": blocks})
    }

    pub fn discord(&self) -> Value {
        let title = escape_and_clip(&self.title, TITLE_UNITS, markdown::escape);
        let embed = json!({"title": title, "description": self.body(markdown::escape), "color": self.colour});
        json!({"embeds": [embed], "allowed_mentions": {"parse": []}})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_and_hostile_text_fits_and_mentions_nobody() {
        let hostile = "<!channel> @everyone 🙂".repeat(500);
        let summary = ChatSummary { title: hostile.clone(), colour: RED, lines: vec![hostile; 50] };
        let (slack, discord) = (summary.slack(), summary.discord());
        let units = |text: &Value| text.as_str().unwrap().encode_utf16().count();
        assert!(
            units(&slack["blocks"][0]["text"]["text"]) <= 150
                && units(&slack["blocks"][1]["text"]["text"]) <= 3_000
        );
        assert!(
            units(&discord["embeds"][0]["title"]) <= 256
                && units(&discord["embeds"][0]["description"]) <= 4_096
        );
        for message in [slack, discord].map(|message| message.to_string()) {
            assert!(!message.contains("@everyone") && !message.contains("<!channel>"), "{message}");
        }
    }
}
