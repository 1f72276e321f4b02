//! The terminal output of `record` and `init`: the target that they drafted.

use bulwark_common::http::Effect;
use bulwark_common::text::{count, one_line};
use bulwark_redact::{Leftover, LeftoverKind};
use console::{measure_text_width, style};

use super::{command_line, detail, heading, tick_or_cross};
use crate::imported::{ImportReport, ListedEndpoint};

/// The most items shown of each list. The manifest or the JSON has them all.
const ITEMS_SHOWN: usize = 30;

/// Returns a line that counts the items not shown and says where to find them, if there are any.
fn overflow_line(all: usize, noun: &str, whereabouts: &str) -> Option<String> {
    let rest = all.checked_sub(ITEMS_SHOWN).filter(|rest| *rest > 0)?;
    Some(detail("", &format!("and {}; {whereabouts}", count(rest as u64, &format!("more {noun}")))))
}

fn leftover_lines(leftovers: &[Leftover]) -> String {
    let line = |Leftover { looks_like, value, place, field }: &Leftover| {
        let field = if field.is_empty() { String::new() } else { format!(", under `{field}`") };
        detail(
            "kept",
            &match looks_like {
                LeftoverKind::Secret => format!("\"{value}\" could be a secret, in {place}{field}"),
                LeftoverKind::Person => format!("\"{value}\" could be a person, in {place}{field}"),
                LeftoverKind::Binary => {
                    format!("{place} is no text, so only known secrets were taken out of it")
                }
            },
        )
    };
    let remedy = "to take one out, delete what was written and run this again with `--scrub VALUE`";
    let lines = leftovers.iter().take(ITEMS_SHOWN).map(line).chain(overflow_line(
        leftovers.len(),
        "value",
        "`--json` lists them",
    ));
    lines
        .chain(
            leftovers
                .first()
                .filter(|first| first.looks_like != LeftoverKind::Binary)
                .map(|_| detail("", remedy)),
        )
        .collect()
}

pub fn imported(drafted: &ImportReport) -> String {
    let (endpoints, rules) =
        (count(drafted.endpoints.len() as u64, "endpoint"), count(drafted.rules.len() as u64, "rule"));
    let mut out = heading(&format!("Target {}: {endpoints}, {rules}", drafted.target)) + "\n";
    let shown = || drafted.endpoints.iter().take(ITEMS_SHOWN);
    let width = shown().map(|endpoint| measure_text_width(&endpoint.name)).max().unwrap_or_default();
    let line =
        |ListedEndpoint { name, service, route, effect, latency_ms, idempotency_header }: &ListedEndpoint| {
            let key = match idempotency_header {
                Some(header) => format!(", repeats known by {header}"),
                None if *effect == Effect::Write => ", no idempotency key".into(),
                None => String::new(),
            };
            let facts = style(format!("({service}, {latency_ms} ms{key})")).dim();
            format!("    {:<9} {name:<width$}  {} {facts}\n", effect.name(), one_line(route))
        };
    out.extend(
        shown()
            .map(line)
            .chain(overflow_line(drafted.endpoints.len(), "endpoint", "see bulwark.toml"))
            .chain(["\n".into()]),
    );
    out.extend(drafted.rules.iter().take(ITEMS_SHOWN).map(|rule| detail("rule", rule)));
    out.extend(overflow_line(drafted.rules.len(), "rule", "see bulwark.toml"));
    out.extend(drafted.goal.iter().map(|goal| detail("goal", goal)));
    out.extend(drafted.live.iter().map(|service| {
        detail("live", &format!("`{service}` is called for real when a fault changes the conversation"))
    }));
    out.extend(drafted.written.iter().map(|file| detail("wrote", file)));
    out += &leftover_lines(&drafted.kept);
    out.extend(overflow_line(drafted.notes.len().saturating_sub(1), "note", "`--json` lists them"));
    out.extend(
        drafted
            .notes
            .iter()
            .take(ITEMS_SHOWN)
            .chain(drafted.notes.get(ITEMS_SHOWN..).and_then(<[_]>::last))
            .map(|note| detail("note", note)),
    );
    out.extend(drafted.replays.map(|replays| {
        let verdict = if replays {
            "It replays with no real call, and its rules hold."
        } else {
            "It is not ready: see the notes."
        };
        format!("\n  {} {verdict}\n", tick_or_cross(replays))
    }));
    if drafted.replays == Some(false) {
        return out;
    }
    out + "\n  The effects and rules are guesses, so read bulwark.toml. Then:\n"
        + &command_line("attack it", &drafted.next)
}
