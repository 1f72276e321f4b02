//! The terminal output of `explore`.

use bulwark_common::text::{count, one_line};
use bulwark_core::native_mode::describe_clock;
use bulwark_explore::{ExhaustiveReport, ExploreFinding, ExploreReport, ExploreVerdict, SwarmReport};
use console::style;
use itertools::Itertools;

use super::parts::{command_line, detail, heading, tick_or_cross, warning_lines};
use crate::format;

const FINDINGS_SHOWN: usize = 20;

fn swarm(SwarmReport { trials, failed, timeouts }: &SwarmReport) -> String {
    let mut out = format!("  Swarm: {failed} of {} failed.", count(*trials, "trial"));
    if !timeouts.is_empty() {
        let known =
            timeouts.iter().map(|timeout| format!("{} ms at {}", timeout.ms, timeout.endpoint)).join(", ");
        out += &format!(" Waits were varied around the agent's timeouts: {known}.");
    }
    out + "\n"
}

fn exhaustive(report: &ExhaustiveReport, schedules: u64) -> String {
    let sizes = report.schedules_by_size.iter().enumerate();
    let sizes = sizes.map(|(size, schedules)| format!("{schedules} with {size}")).join(", ");
    let (most, schedules) = (count(report.max_faults as u64, "injection"), count(schedules, "schedule"));
    format!("  Placements of up to {most}: {} of {schedules} failed ({sizes}).\n", report.failed)
}

fn finding(finding: &ExploreFinding) -> String {
    let size = match finding.injections.len() as u64 {
        0 => "it fails with no fault at all".into(),
        injections => {
            count(injections, "injection") + if finding.minimal { "" } else { ", or perhaps fewer" }
        }
    };
    let (name, failures) = (style(&finding.name).bold(), count(finding.failures, "failure"));
    let mut out = format!("\n  {} {name}: {size} (from {failures})\n", tick_or_cross(false));
    for (index, act) in finding.acts.iter().enumerate() {
        out += &detail(if index == 0 { "first" } else { "then" }, act);
    }
    out.extend(finding.rules.iter().map(|rule| detail("broke", rule)));
    out.extend(finding.cause.iter().map(|cause| detail("ended", cause)));
    out.extend(finding.weak_links.iter().map(|found| detail("weak link", &format::weak_link(found))));
    if !finding.also_by.is_empty() {
        out += &detail("also by", &finding.also_by.iter().join(", "));
    }
    out + &command_line("see it", &finding.replay) + &command_line("fix it", &finding.fix)
}

fn verdict(search: &ExploreReport) -> String {
    let mut shown = match search.exhaustive.as_ref().and_then(|report| report.complete_to) {
        Some(most) => format!(
            "No placement of up to {} breaks a rule, on these seeds.",
            count(most as u64, "injection")
        ),
        None => "Nothing is shown.".into(),
    };
    if let idle @ 1.. = search.never_struck.len() {
        shown += &format!(" But {idle} of the {} faults never struck.", search.faults.len());
    }
    let is_cut_short = search.exhaustive.iter().any(|report| report.complete_to != Some(report.max_faults));
    let more = if is_cut_short { " The search ended early; raise --timeout or --max-schedules." } else { "" };
    let findings = count(search.findings.len() as u64, "finding");
    let (label, text) = match search.verdict {
        ExploreVerdict::Verified => (style("VERIFIED").green(), shown),
        ExploreVerdict::Violated => (style("VIOLATED").red(), format!("{findings}.{more}")),
        ExploreVerdict::Inconclusive if search.gaps.gaps == 0 => {
            (style("INCONCLUSIVE").yellow(), shown + " Name those that apply with `--fault`.")
        }
        ExploreVerdict::Inconclusive => {
            (style("INCONCLUSIVE").yellow(), "No rule broke, but some trials have no verdict.".into())
        }
        ExploreVerdict::Timeout => (style("TIMEOUT").yellow(), shown + more),
    };
    format!("\n  {} {text}\n", label.bold())
}

pub fn explore(search: &ExploreReport) -> String {
    let ExploreReport { target, seed, findings, gaps, .. } = search;
    let time = describe_clock(search.hermetic, search.native.as_ref());
    let faults = count(search.faults.len() as u64, "fault");
    let mut out = heading(&format!("Search of {target}: {faults}, seed {seed}, {time}")) + "\n";
    out.extend(search.swarm.iter().map(swarm));
    out.extend(search.exhaustive.iter().map(|report| exhaustive(report, search.schedules)));
    out.extend(findings.iter().take(FINDINGS_SHOWN).map(finding));
    if findings.len() > FINDINGS_SHOWN {
        out += &format!("\n  … and {} more, in explore.json\n", findings.len() - FINDINGS_SHOWN);
    }
    let idle =
        search.never_struck.iter().map(|name| format!("`{name}` never struck, so nothing is known of it."));
    let trials = count(gaps.gaps, "trial");
    let gap = gaps.gap.iter().map(|gap| format!("{trials} met a gap in the backend, such as: {gap}"));
    out += &warning_lines(idle.chain(gap).chain(format::rule_warnings(&search.rules)));
    out += &verdict(search);
    if let Some(report) = &search.exhaustive {
        out +=
            &format!("\n  Held fixed\n    - Scenario seeds: {}.\n", report.scenario_seeds.iter().join(", "));
        out.extend(report.held_fixed.iter().map(|held| format!("    - {}\n", one_line(held))));
    }
    out
}
