//! The reports of an audit: its status, its findings, and the full report.

use bulwark_audit::{
    AnalystOpinion, AuditReport, AuditSeverity, DiscardedClaim, PassStatus, ReportedFinding,
};
use bulwark_common::text::count;
use bulwark_core::conclusion::ConclusionStatus;
use itertools::Itertools;

use super::{Block, Page};

const FINDINGS_SHOWN: usize = 100;

fn opinion(AnalystOpinion { analyst, breaks, severity, reason }: &AnalystOpinion) -> String {
    let weight = severity.map_or(String::new(), |severity| format!(" ({})", severity.name()));
    format!("The {analyst} says that it {}{weight}: {reason}", if *breaks { "breaks" } else { "holds" })
}

fn add_finding(page: &mut Page, ReportedFinding { finding, accepted_because, replay }: &ReportedFinding) {
    let mut facts: Vec<_> =
        finding.rules[1..].iter().map(|rule| format!("It also breaks \"{rule}\"")).collect();
    facts.extend(finding.about.clone());
    let weak_link = |link: &String| match link.split_once(": ") {
        Some((endpoint, says)) => format!("Weak link: `{endpoint}`: {says}"),
        None => format!("Weak link: {link}"),
    };
    facts.extend(finding.weak_links.iter().map(weak_link));
    facts.extend(finding.location.iter().map(|place| format!("In the source: `{place}`")));
    facts.push(format!("Found by pass {}, {}.", finding.found_by.number(), finding.found_by.name()));
    facts.extend(finding.variant_of.iter().map(|id| format!("It is finding {id}, on a similar endpoint.")));
    if finding.disputed {
        facts.push("The analysts disagree.".into());
    }
    facts.extend(finding.opinions.iter().map(opinion));
    if let Some(review) = &finding.review {
        let verb = if review.upheld { "upholds" } else { "challenges" };
        facts.push(format!("The reviewer {verb} it: {}", review.reason));
    }
    facts.extend(accepted_because.iter().map(|why| format!("Accepted: {why}")));
    page.text(format!("{} `{}` {}", finding.severity.name().to_uppercase(), finding.id, finding.title));
    page.list(facts);
    page.commands([replay.clone()]);
}

fn add_findings(page: &mut Page, findings: &[ReportedFinding]) {
    findings.iter().take(FINDINGS_SHOWN).for_each(|finding| add_finding(page, finding));
    if findings.len() > FINDINGS_SHOWN {
        page.text(format!("And {} more, which the JSON lists.", findings.len() - FINDINGS_SHOWN));
    }
}

fn add_unused_risks(page: &mut Page, report: &AuditReport) {
    page.list(report.unused_risks.iter().map(|why| format!("No finding fits this accepted risk: {why}")));
}

fn title(report: &AuditReport) -> String {
    let of = |severity| report.findings.iter().filter(|listed| listed.finding.severity == severity).count();
    let [high, medium, low] = [AuditSeverity::High, AuditSeverity::Medium, AuditSeverity::Low].map(of);
    let (all, left) = (report.passes.len(), report.unfinished().count());
    let progress =
        if left > 0 { format!(", with {} of {all} passes done", all - left) } else { String::new() };
    let doubt = match report.conclusion.status {
        _ if report.stale => "STALE, ",
        ConclusionStatus::Inconclusive => "INCONCLUSIVE, ",
        ConclusionStatus::Held | ConclusionStatus::Failed => "",
    };
    let (target, findings) = (&report.target, count(report.findings.len() as u64, "finding"));
    format!(
        "Bulwark audit of {target}: {doubt}{findings} ({high} high, {medium} medium, {low} low){progress}"
    )
}

fn add_passes(page: &mut Page, report: &AuditReport) {
    let (mut rows, mut notes) = (Vec::new(), Vec::new());
    for pass in &report.passes {
        let status = match pass.status {
            PassStatus::Done => "done",
            PassStatus::Skipped => "skipped",
            PassStatus::Incomplete => "INCOMPLETE",
            PassStatus::Pending => "pending",
        };
        rows.push(vec![format!("{} {}", pass.number, pass.name), status.into()]);
        notes.extend(pass.notes.iter().map(|note| format!("Pass {}: {note}", pass.number)));
    }
    notes.truncate(FINDINGS_SHOWN);
    page.table(&["Pass", "Status"], rows);
    page.add(Block::List(notes));
}

/// Starts the page with its title, plus the conclusion's reasons if it is stale or has no findings.
fn start_page(report: &AuditReport) -> Page {
    let mut page = Page::new(title(report));
    if report.findings.is_empty() || report.stale {
        page.list(report.conclusion.reasons.clone());
    }
    page
}

pub fn audit_status(report: &AuditReport) -> Page {
    let mut page = start_page(report);
    add_passes(&mut page, report);
    page
}

pub fn audit_findings(report: &AuditReport) -> Page {
    let mut page = start_page(report);
    add_findings(&mut page, &report.findings);
    add_unused_risks(&mut page, report);
    page
}

pub fn audit(report: &AuditReport) -> Page {
    let mut page = start_page(report);
    add_passes(page.section("Passes"), report);
    add_findings(page.section("Findings"), &report.findings);
    add_findings(page.section("Accepted risks"), &report.accepted);
    add_unused_risks(&mut page, report);
    let discarded = |DiscardedClaim { claim, reason, opinions }: &DiscardedClaim| {
        let analysts = opinions.iter().filter(|said| said.breaks).map(|said| &said.analyst).join(", ");
        if analysts.is_empty() {
            format!("{claim}: {reason}.")
        } else {
            format!("{claim} ({analysts}): {reason}.")
        }
    };
    page.section("Discarded, for want of a failing trial").list(report.discarded.iter().map(discarded));
    page
}
