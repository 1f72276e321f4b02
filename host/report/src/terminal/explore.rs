//! The terminal output of `explore`.

use bulwark_common::text::{count, one_line};
use bulwark_explore::{ExhaustiveReport, ExploreFinding, ExploreReport, ExploreVerdict, SwarmReport};
use console::style;

use super::{command_line, detail, heading, tick_or_cross, warning_lines};
use crate::format;

const FINDINGS_SHOWN: usize = 20;

fn swarm(SwarmReport { trials, failed, timeouts }: &SwarmReport) -> String {
    let known: Vec<_> =
        timeouts.iter().map(|timeout| format!("{} ms at {}", timeout.ms, timeout.endpoint)).collect();
    let varied = if known.is_empty() {
        String::new()
    } else {
        format!(" Waits were varied around the agent's timeouts: {}.", known.join(", "))
    };
    format!("  Swarm: {failed} of {} failed.{varied}\n", count(*trials, "trial"))
}

fn exhaustive(report: &ExhaustiveReport, schedules: u64) -> String {
    let sizes: Vec<_> = report
        .schedules_by_size
        .iter()
        .enumerate()
        .map(|(size, schedules)| format!("{schedules} with {size}"))
        .collect();
    let (most, schedules) = (count(report.max_faults as u64, "injection"), count(schedules, "schedule"));
    format!("  Placements of up to {most}: {} of {schedules} failed ({}).\n", report.failed, sizes.join(", "))
}

fn finding(finding: &ExploreFinding) -> String {
    let size = match finding.injections.len() as u64 {
        0 => "it fails with no fault at all".into(),
        injections => format!(
            "{}{}",
            count(injections, "injection"),
            if finding.minimal { "" } else { ", or perhaps fewer" }
        ),
    };
    let mut out = format!(
        "\n  {} {}: {size} (from {})\n",
        tick_or_cross(false),
        style(&finding.name).bold(),
        count(finding.failures, "failure")
    );
    out.extend(
        finding
            .acts
            .iter()
            .enumerate()
            .map(|(index, act)| detail(if index == 0 { "first" } else { "then" }, act)),
    );
    out.extend(finding.rules.iter().map(|rule| detail("broke", rule)));
    out.extend(finding.cause.iter().map(|cause| detail("ended", cause)));
    out.extend(finding.weak_links.iter().map(|found| detail("weak link", &format::weak_link(found))));
    if !finding.also_by.is_empty() {
        out += &detail("also by", &Vec::from_iter(finding.also_by.iter().cloned()).join(", "));
    }
    out + &command_line("see it", &finding.replay) + &command_line("fix it", &finding.fix)
}

pub fn explore(search: &ExploreReport) -> String {
    let time = if search.hermetic { "virtual time" } else { "real time, not hermetic" };
    let mut out = heading(&format!(
        "Search of {}: {}, seed {}, {time}",
        search.target,
        count(search.faults.len() as u64, "fault"),
        search.seed
    )) + "\n";
    out.extend(search.swarm.iter().map(swarm));
    out.extend(search.exhaustive.iter().map(|report| exhaustive(report, search.schedules)));
    out.extend(search.findings.iter().take(FINDINGS_SHOWN).map(finding));
    if search.findings.len() > FINDINGS_SHOWN {
        out += &format!("\n  … and {} more, in explore.json\n", search.findings.len() - FINDINGS_SHOWN);
    }
    let idle =
        search.never_struck.iter().map(|name| format!("`{name}` never struck, so nothing is known of it."));
    let gaps =
        search.gaps.gap.iter().map(|gap| {
            format!("{} met a gap in the backend, such as: {gap}", count(search.gaps.gaps, "trial"))
        });
    out += &warning_lines(idle.chain(gaps).chain(format::rule_warnings(&search.rules)));
    let reach = match search.exhaustive.as_ref().and_then(|report| report.complete_to) {
        Some(most) => format!(
            "No placement of up to {} breaks a rule, on these seeds.",
            count(most as u64, "injection")
        ),
        None => "Nothing is shown.".into(),
    };
    let reach = match search.never_struck.len() {
        0 => reach,
        idle => format!("{reach} But {idle} of the {} faults never struck.", search.faults.len()),
    };
    let is_cut_short =
        search.exhaustive.as_ref().is_some_and(|report| report.complete_to != Some(report.max_faults));
    let more = if is_cut_short { " The search ended early; raise --timeout or --max-schedules." } else { "" };
    out += &match search.verdict {
        ExploreVerdict::Verified => format!("\n  {} {reach}\n", style("VERIFIED").green().bold()),
        ExploreVerdict::Violated => format!(
            "\n  {} {}.{more}\n",
            style("VIOLATED").red().bold(),
            count(search.findings.len() as u64, "finding")
        ),
        ExploreVerdict::Inconclusive if search.gaps.gaps == 0 => format!(
            "\n  {} {reach} Name those that apply with `--fault`.\n",
            style("INCONCLUSIVE").yellow().bold()
        ),
        ExploreVerdict::Inconclusive => format!(
            "\n  {} No rule broke, but some trials have no verdict.\n",
            style("INCONCLUSIVE").yellow().bold()
        ),
        ExploreVerdict::Timeout => format!("\n  {} {reach}{more}\n", style("TIMEOUT").yellow().bold()),
    };
    if let Some(report) = &search.exhaustive {
        let seeds: Vec<_> = report.scenario_seeds.iter().map(u64::to_string).collect();
        out += &format!("\n  Held fixed\n    - Scenario seeds: {}.\n", seeds.join(", "));
        out.extend(report.held_fixed.iter().map(|held| format!("    - {}\n", one_line(held))));
    }
    out
}
