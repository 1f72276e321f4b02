//! The reports of an audit: its status, its findings, and the full report.

use bulwark_audit::{
    AnalystOpinion, AuditReport, AuditSeverity, DiscardedClaim, PassStatus, ReportedFinding,
};
use bulwark_common::text::count;
use bulwark_core::conclusion::ConclusionStatus;

use super::{Block, Page};

const FINDINGS_SHOWN: usize = 100;

fn opinion(AnalystOpinion { analyst, breaks, severity, reason }: &AnalystOpinion) -> String {
    let weight = severity.map_or(String::new(), |severity| format!(" ({})", severity.name()));
    format!("The {analyst} says that it {}{weight}: {reason}", if *breaks { "breaks" } else { "holds" })
}

fn finding(ReportedFinding { finding, accepted_because, replay }: &ReportedFinding) -> [Block; 3] {
    let others = finding.rules[1..].iter().map(|rule| format!("It also breaks \"{rule}\""));
    let facts = others
        .chain(finding.about.clone())
        .chain(finding.weak_links.iter().map(|link| format!("Weak link: {link}")))
        .chain(finding.location.iter().map(|place| format!("In the source: `{place}`")))
        .chain([format!("Found by pass {}, {}.", finding.found_by.number(), finding.found_by.name())])
        .chain(finding.variant_of.iter().map(|id| format!("It is finding {id}, on a similar endpoint.")))
        .chain(finding.disputed.then(|| "The analysts disagree.".into()))
        .chain(finding.opinions.iter().map(opinion))
        .chain(finding.review.iter().map(|review| {
            format!(
                "The reviewer {} it: {}",
                if review.upheld { "upholds" } else { "challenges" },
                review.reason
            )
        }))
        .chain(accepted_because.iter().map(|why| format!("Accepted: {why}")));
    [
        Block::Text(format!("{} `{}` {}", finding.severity.name().to_uppercase(), finding.id, finding.title)),
        Block::list(facts),
        Block::Commands(vec![replay.clone()]),
    ]
}

fn findings(listed: &[ReportedFinding]) -> impl Iterator<Item = Block> {
    let more = listed.len().saturating_sub(FINDINGS_SHOWN);
    listed
        .iter()
        .take(FINDINGS_SHOWN)
        .flat_map(finding)
        .chain((more > 0).then(|| Block::Text(format!("And {more} more, which the JSON lists."))))
}

fn unused_risks(report: &AuditReport) -> Block {
    Block::list(
        report.unused_risks.iter().map(|reason| format!("No finding fits this accepted risk: {reason}")),
    )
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
    format!(
        "Bulwark audit of {}: {doubt}{} ({high} high, {medium} medium, {low} low){progress}",
        report.target,
        count(report.findings.len() as u64, "finding")
    )
}

fn passes(report: &AuditReport) -> [Block; 2] {
    let row = |number: u8, name: &str, status| {
        let status = match status {
            PassStatus::Done => "done",
            PassStatus::Skipped => "skipped",
            PassStatus::Incomplete => "INCOMPLETE",
            PassStatus::Pending => "pending",
        };
        vec![format!("{number} {name}"), status.into()]
    };
    let notes = report
        .passes
        .iter()
        .flat_map(|pass| pass.notes.iter().map(|note| format!("Pass {}: {note}", pass.number)));
    [
        Block::Table(
            &["Pass", "Status"],
            report.passes.iter().map(|pass| row(pass.number, pass.name, pass.status)).collect(),
        ),
        Block::List(notes.take(FINDINGS_SHOWN).collect()),
    ]
}

/// Starts the page with its title, plus the conclusion's reasons if it is stale or has no findings.
fn start_page(report: &AuditReport) -> Page {
    let mut page = Page::new(title(report));
    if report.findings.is_empty() || report.stale {
        page.add(None, [Block::list(report.conclusion.reasons.clone())]);
    }
    page
}

pub fn audit_status(report: &AuditReport) -> Page {
    let mut page = start_page(report);
    page.add(None, passes(report));
    page
}

pub fn audit_findings(report: &AuditReport) -> Page {
    let mut page = start_page(report);
    page.add(None, findings(&report.findings).chain([unused_risks(report)]));
    page
}

pub fn audit(report: &AuditReport) -> Page {
    let mut page = start_page(report);
    page.add(Some("Passes"), passes(report));
    page.add(Some("Findings"), findings(&report.findings));
    page.add(Some("Accepted risks"), findings(&report.accepted).chain([unused_risks(report)]));
    let discarded = |DiscardedClaim { claim, reason, opinions }: &DiscardedClaim| {
        let analysts: Vec<_> = opinions
            .iter()
            .filter(|opinion| opinion.breaks)
            .map(|opinion| opinion.analyst.as_str())
            .collect();
        format!(
            "{claim}{}: {reason}.",
            if analysts.is_empty() { String::new() } else { format!(" ({})", analysts.join(", ")) }
        )
    };
    page.add(
        Some("Discarded, for want of a failing trial"),
        [Block::list(report.discarded.iter().map(discarded))],
    );
    page
}
