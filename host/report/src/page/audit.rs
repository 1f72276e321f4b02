//! The reports of an audit: its status, its findings, and the full report.

use bulwark_audit::{
    AnalystOpinion, AuditReport, AuditSeverity, DiscardedClaim, PassReport, PassStatus, PropertyResult,
    PropertyStatus, ReportedFinding, UnconfirmedResult,
};
use bulwark_common::text::{count, excerpt};
use bulwark_core::conclusion::ConclusionStatus;
use itertools::Itertools;

use super::{Block, Page};

const FINDINGS_SHOWN: usize = 100;
const UNCONFIRMED_SHOWN: usize = 20;
const DESCRIPTION_CHARS: usize = 160;

fn opinion(AnalystOpinion { analyst, breaks, severity, reason }: &AnalystOpinion) -> String {
    let weight = severity.map_or(String::new(), |severity| format!(" ({})", severity.name()));
    format!("The {analyst} says that it {}{weight}: {reason}", if *breaks { "breaks" } else { "holds" })
}

fn add_finding(page: &mut Page, report: &AuditReport, listed: &ReportedFinding) {
    let ReportedFinding { finding, accepted_because, replay } = listed;
    let mut facts: Vec<_> =
        finding.rules[1..].iter().map(|rule| format!("It also breaks \"{rule}\"")).collect();
    facts.extend(finding.about.clone());
    let weak_link = |link: &String| match link.split_once(": ") {
        Some((endpoint, says)) => format!("Weak link: `{endpoint}`: {says}"),
        None => format!("Weak link: {link}"),
    };
    facts.extend(finding.weak_links.iter().map(weak_link));
    facts.extend(finding.location.iter().map(|place| format!("In the source: `{place}`")));
    if let Some(test) = &finding.test {
        facts.extend(test.steps.iter().zip(1..).map(|(step, number)| format!("Call {number}: `{step}`")));
        facts.push(test.result.clone());
    }
    let PassReport { number, name, .. } = report.pass(finding.found_by);
    facts.push(format!("Found by pass {number}, {name}."));
    let similar = if finding.test.is_some() { "in similar code" } else { "on a similar endpoint" };
    facts.extend(finding.variant_of.iter().map(|id| format!("It is finding {id}, {similar}.")));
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

fn add_findings(page: &mut Page, report: &AuditReport, findings: &[ReportedFinding]) {
    findings.iter().take(FINDINGS_SHOWN).for_each(|finding| add_finding(page, report, finding));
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

fn add_properties(page: &mut Page, properties: &[PropertyResult]) {
    // A long list is cut, so the tests that passed come last.
    let has_passed =
        |result: &&PropertyResult| [PropertyStatus::Held, PropertyStatus::Verified].contains(&result.status);
    page.list(properties.iter().sorted_by_key(has_passed).map(
        |PropertyResult { test, property, status, detail, .. }| {
            let of =
                property.as_ref().map_or(String::new(), |says| format!(", a model's test of \"{says}\""));
            format!("{} `{test}`{of}: {detail}", status.name().to_uppercase())
        },
    ));
}

fn add_unconfirmed(page: &mut Page, results: &[UnconfirmedResult]) {
    page.list(results.iter().take(UNCONFIRMED_SHOWN).map(|result| {
        let place = result.location.as_ref().map_or(String::new(), |place| format!(" at `{place}`"));
        format!(
            "{} `{}`{place}: {}",
            result.impact,
            result.check,
            excerpt(&result.description, DESCRIPTION_CHARS)
        )
    }));
    if results.len() > UNCONFIRMED_SHOWN {
        page.text(format!("And {} more, which the JSON lists.", results.len() - UNCONFIRMED_SHOWN));
    }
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
    add_findings(&mut page, report, &report.findings);
    add_unused_risks(&mut page, report);
    page
}

pub fn audit(report: &AuditReport) -> Page {
    let mut page = start_page(report);
    add_passes(page.section("Passes"), report);
    add_findings(page.section("Findings"), report, &report.findings);
    add_findings(page.section("Accepted risks"), report, &report.accepted);
    add_unused_risks(&mut page, report);
    let discarded = |DiscardedClaim { claim, reason, opinions }: &DiscardedClaim| {
        let analysts = opinions.iter().filter(|said| said.breaks).map(|said| &said.analyst).join(", ");
        if analysts.is_empty() {
            format!("{claim}: {reason}.")
        } else {
            format!("{claim} ({analysts}): {reason}.")
        }
    };
    page.section("Discarded, since nothing confirmed them").list(report.discarded.iter().map(discarded));
    add_properties(page.section("Properties"), &report.properties);
    add_unconfirmed(page.section("Unconfirmed results of static analysis"), &report.unconfirmed);
    page
}
