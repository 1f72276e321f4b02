//! The terminal output of `record` and `init`: the target that they drafted.

use bulwark_common::http::Effect;
use bulwark_common::text::{count, one_line};
use bulwark_redact::{Leftover, LeftoverKind};
use console::{measure_text_width, style};

use super::parts::{command_line, detail, heading, tick_or_cross};
use crate::imported::{FirstAttack, FirstFailure, FirstGap, ImportReport, ListedEndpoint};

/// The most items shown of each list. The manifest or the JSON has them all.
const ITEMS_SHOWN: usize = 30;

/// Returns a line that counts the items not shown and says where to find them, if there are any.
fn overflow_line(all: usize, noun: &str, place: &str) -> String {
    match all.saturating_sub(ITEMS_SHOWN) {
        0 => String::new(),
        rest => detail("", &format!("and {}; {place}", count(rest as u64, &format!("more {noun}")))),
    }
}

fn leftover_lines(leftovers: &[Leftover]) -> String {
    let mut out = String::new();
    for Leftover { looks_like, value, place, field } in leftovers.iter().take(ITEMS_SHOWN) {
        let field = if field.is_empty() { String::new() } else { format!(", under `{field}`") };
        let text = match looks_like {
            LeftoverKind::Secret => format!("\"{value}\" could be a secret, in {place}{field}"),
            LeftoverKind::Person => format!("\"{value}\" could be a person, in {place}{field}"),
            LeftoverKind::Binary => format!("{place} is no text, so only known secrets were taken out of it"),
        };
        out += &detail("kept", &text);
    }
    out += &overflow_line(leftovers.len(), "value", "`--json` lists them");
    if leftovers.first().is_some_and(|first| first.looks_like != LeftoverKind::Binary) {
        out +=
            &detail("", "to take one out, delete what was written and run this again with `--scrub VALUE`");
    }
    out
}

fn endpoint_line(endpoint: &ListedEndpoint, width: usize) -> String {
    let ListedEndpoint { name, service, route, effect, latency_ms, idempotency_header } = endpoint;
    let key = match idempotency_header {
        Some(header) => format!(", repeats known by {header}"),
        None if *effect == Effect::Write => ", no idempotency key".into(),
        None => String::new(),
    };
    let facts = style(format!("({service}, {latency_ms} ms{key})")).dim();
    format!("    {:<9} {name:<width$}  {} {facts}\n", effect.name(), one_line(route))
}

fn first_attack(FirstAttack { trials, failures, gaps }: &FirstAttack) -> String {
    let met = if gaps.is_empty() { "no gap".into() } else { count(gaps.len() as u64, "gap") };
    let mut out = format!(
        "  {} A first attack of {} met {met}.\n",
        tick_or_cross(gaps.is_empty()),
        count(*trials, "trial")
    );
    for FirstGap { fault, gap, hint, .. } in gaps.iter().take(ITEMS_SHOWN) {
        out += &detail("gap", &format!("under {fault}, {gap}"));
        out.extend(hint.iter().map(|hint| detail("", hint)));
    }
    for FirstFailure { fault, rule } in failures.iter().take(ITEMS_SHOWN) {
        out += &detail("found", &format!("{fault} breaks \"{rule}\""));
    }
    out
}

pub fn imported(report: &ImportReport) -> String {
    let ImportReport { target, endpoints, rules, notes, .. } = report;
    let sizes = [count(endpoints.len() as u64, "endpoint"), count(rules.len() as u64, "rule")];
    let mut out = heading(&format!("Target {target}: {}", sizes.join(", "))) + "\n";
    let shown = || endpoints.iter().take(ITEMS_SHOWN);
    let width = shown().map(|endpoint| measure_text_width(&endpoint.name)).max().unwrap_or_default();
    out.extend(shown().map(|endpoint| endpoint_line(endpoint, width)));
    out += &(overflow_line(endpoints.len(), "endpoint", "see bulwark.toml") + "\n");
    out.extend(rules.iter().take(ITEMS_SHOWN).map(|rule| detail("rule", rule)));
    out += &overflow_line(rules.len(), "rule", "see bulwark.toml");
    out.extend(report.goal.iter().map(|goal| detail("goal", goal)));
    out.extend(
        report
            .attacks
            .iter()
            .take(ITEMS_SHOWN)
            .map(|attack| detail("attack", &format!("{}, since {}", attack.name, attack.why))),
    );
    for service in &report.simulated {
        out +=
            &detail("model", &format!("`{service}` is simulated from the recording, so trials need no key"));
    }
    for service in &report.live {
        out +=
            &detail("live", &format!("`{service}` is called for real when a fault changes the conversation"));
    }
    out.extend(report.written.iter().map(|file| detail("wrote", file)));
    out += &leftover_lines(&report.kept);
    // The last note is always shown.
    out += &overflow_line(notes.len().saturating_sub(1), "note", "`--json` lists them");
    let last = notes.get(ITEMS_SHOWN..).and_then(<[_]>::last);
    out.extend(notes.iter().take(ITEMS_SHOWN).chain(last).map(|note| detail("note", note)));
    if report.replays == Some(false) {
        return out + &format!("\n  {} It is not ready: see the notes.\n", tick_or_cross(false));
    }
    if report.replays == Some(true) {
        out += &format!("\n  {} It replays with no real call, and its rules hold.\n", tick_or_cross(true));
    }
    out.extend(report.first_attack.iter().map(first_attack));
    out += "\n  The effects and rules are guesses, so read bulwark.toml. Then:\n";
    out + &command_line("attack it", &report.next)
}
