//! The terminal output of `init` from a template, `build` and `doctor`.

use bulwark_common::text::one_line;
use console::style;

use super::parts::{command_line, detail, heading, tick_or_cross};
use crate::setup::{BuildSummary, DoctorCheck, DoctorReport, ScaffoldReport};

pub fn scaffolded(scaffolded: &ScaffoldReport) -> String {
    let written = scaffolded.written.iter().map(|file| detail("wrote", file));
    written.chain(scaffolded.next.iter().map(|next| command_line("next", next))).collect()
}

pub fn built(built: &BuildSummary) -> String {
    let tick = tick_or_cross(true);
    if built.components.is_empty() {
        return format!("  {tick} The target loads, and has nothing to build.\n");
    }
    let lines = built.components.iter().map(|component| {
        let state = if component.rebuilt { "is built" } else { "is up to date" };
        format!("  {tick} {} {state}\n", one_line(&component.file))
    });
    lines.collect()
}

pub fn doctor(report: &DoctorReport) -> String {
    let line = |check: &DoctorCheck| {
        let sign = if check.ok || check.needed { tick_or_cross(check.ok) } else { style("!").yellow() };
        let mend =
            check.mend.as_ref().map(|mend| command_line("to fix", &one_line(mend))).unwrap_or_default();
        format!("  {sign} {}: {}\n{mend}", one_line(&check.name), one_line(&check.found))
    };
    let (needed, other): (Vec<_>, Vec<_>) = report.checks.iter().partition(|check| check.needed);
    let rest = if needed.is_empty() { "This machine" } else { "What other work may need" };
    let section = |(title, checks): (&str, Vec<&DoctorCheck>)| {
        (!checks.is_empty()).then(|| heading(title) + &checks.into_iter().map(line).collect::<String>())
    };
    [("What this target needs", needed), (rest, other)].into_iter().filter_map(section).collect()
}
