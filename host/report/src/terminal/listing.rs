//! The terminal output of `faults` and `rules`.

use bulwark_common::text::{NAMES_LISTED, count, join_limited, one_line};
use console::{Alignment, measure_text_width, pad_str, style};
use itertools::Itertools;

use super::parts::{detail, heading};
use crate::listing::{FaultListing, ListedFault, ListedRule, PatternListing, RuleListing};

fn fault(fault: &ListedFault, width: usize, in_target: bool) -> String {
    let hits =
        if fault.hits.is_empty() { "nothing here".into() } else { join_limited(&fault.hits, NAMES_LISTED) };
    let when = match fault.runs {
        "always" => String::new(),
        "by-name" => " (only by name)".into(),
        flag => format!(" (with --{flag})"),
    };
    let mut lines = Vec::from_iter(fault.about.clone());
    if in_target {
        lines.insert(0, format!("hits {hits}{when}"));
    }
    if !fault.parts.is_empty() {
        lines.push(format!("together: {}", fault.parts.join(", ")));
    }
    let mut lines = lines.iter().map(|line| one_line(line));
    let name = style(pad_str(&fault.name, width, Alignment::Left, None)).bold();
    let first = format!("    {name}  {}\n", lines.next().unwrap_or_default());
    first + &lines.map(|line| format!("    {:width$}  {}\n", "", style(line).dim())).collect::<String>()
}

pub fn faults(listing: &FaultListing) -> String {
    let mut out =
        heading(&listing.target.as_ref().map_or("Faults".into(), |target| format!("Faults of {target}")));
    let width = listing.faults.iter().map(|fault| measure_text_width(&fault.name)).max().unwrap_or_default();
    for group in listing.faults.chunk_by(|a, b| a.source == b.source) {
        out += &format!("\n  From {}\n", one_line(&group[0].source));
        out.extend(group.iter().map(|listed| fault(listed, width, listing.target.is_some())));
    }
    for group in listing.candidates.chunk_by(|a, b| a.source == b.source) {
        let names = group.iter().map(|candidate| &candidate.name).join(", ");
        out += &format!("\n  Fixes offered by {}: {names}\n", one_line(&group[0].source));
    }
    if listing.unlisted > 0 {
        out += &format!(
            "\n  {} more are built in. `--all` lists them, and `--pack NAME` or `--fault NAME` runs them.\n",
            listing.unlisted
        );
    }
    out
}

fn rule(rule: &ListedRule, trials: u64) -> String {
    let source = match (rule.pattern, &rule.model) {
        (Some(pattern), _) => format!("the pattern \"{pattern}\""),
        (_, Some(model)) => format!("{model}, in rules.lock"),
        _ => "written in the manifest".into(),
    };
    let mut out = format!("\n  {}\n", style(one_line(&rule.says)).bold());
    out.extend([detail("source", &source), detail("check", &rule.check), detail("means", &rule.means)]);
    if let Some(tried) = &rule.tried {
        out += &match &tried.needs {
            Some(needs) => detail("trials", &format!("NEVER EXERCISED: that takes a trial in which {needs}")),
            None => detail("trials", &format!("exercised, and broken in {} of {trials}", tried.broken_in)),
        };
        for field in &tried.absent_fields {
            out += &detail("warning", &format!("no trial holds `{field}`"));
        }
    }
    out
}

pub fn rules(RuleListing { target, trials, rules, .. }: &RuleListing) -> String {
    let mut out = heading(&format!("Rules of {target}"));
    out.extend(rules.iter().map(|listed| rule(listed, *trials)));
    if *trials > 0 {
        let idle = rules.iter().flat_map(|rule| &rule.tried).filter(|tried| !tried.exercised).count();
        let (rules, trials) = (count(rules.len() as u64, "rule"), count(*trials, "trial"));
        out += &format!("\n  {idle} of {rules} never exercised in {trials}\n");
    }
    out
}

pub fn patterns(listing: &PatternListing) -> String {
    let width = listing.patterns.iter().map(|pattern| pattern.name.len()).max().unwrap_or_default();
    let lines = listing.patterns.iter().map(|pattern| {
        format!("  {}  {}\n", style(format!("{:width$}", pattern.name)).dim(), pattern.example)
    });
    heading("Sentences that need no check") + "\n" + &lines.collect::<String>()
}
