//! An audit as SARIF 2.1.0, for code scanning.

use std::collections::BTreeMap;
use std::path::Path;

use bulwark_audit::{AuditReport, AuditSeverity, PassReport, PassStatus, ReportedFinding};
use bulwark_common::seed::Digest;
use bulwark_common::text::one_line;
use bulwark_core::target::MANIFEST;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

const URI_ESCAPES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

/// Builds a SARIF message, escaping square brackets (links) and curly ones (placeholders).
fn message(raw: &str) -> Value {
    let plain = one_line(raw).replace('\\', "\\\\").replace('[', "\\[").replace(']', "\\]");
    json!({"text": plain.replace('{', "{{").replace('}', "}}")})
}

fn rule_id(says: &str) -> String {
    format!("rule-{}", Digest::of(says).prefix(8))
}

fn result(folder: &Path, ReportedFinding { finding, replay, .. }: &ReportedFinding) -> Value {
    let place = finding.location.as_deref().and_then(|place| place.rsplit_once(':'));
    let (file, line) =
        place.and_then(|(file, line)| Some((file, line.parse().ok()?))).unwrap_or((MANIFEST, 1u64));
    let path = folder.join(file).to_string_lossy().replace('\\', "/");
    let links: String = finding.weak_links.iter().map(|link| format!(" Weak link: {link}.")).collect();
    let uri = utf8_percent_encode(path.trim_start_matches("./"), URI_ESCAPES).to_string();
    let level = match finding.severity {
        AuditSeverity::High => "error",
        AuditSeverity::Medium => "warning",
        AuditSeverity::Low => "note",
    };
    json!({
        "ruleId": rule_id(&finding.rules[0]),
        "level": level,
        "message": message(&format!("{}{links} Replay: {replay}", finding.title)),
        "locations": [{"physicalLocation": {"artifactLocation": {"uri": uri}, "region": {"startLine": line}}}],
        "partialFingerprints": {"bulwarkFinding/v1": finding.id},
    })
}

fn accepted(ReportedFinding { finding, accepted_because, .. }: &ReportedFinding) -> Value {
    json!({"id": finding.id, "title": one_line(&finding.title), "justification": accepted_because})
}

fn notification(pass: &PassReport) -> Value {
    let said = format!("Pass {}, {}, is not done. {}", pass.number, pass.name, pass.notes.join(" "));
    let level = if pass.status == PassStatus::Incomplete { "error" } else { "note" };
    json!({"level": level, "message": message(&said)})
}

/// Renders an audit as SARIF. The findings' locations are relative to `folder`.
/// Accepted risks are not listed as results: GitHub ignores `suppressions`, and would open alerts for them.
pub fn audit(report: &AuditReport, folder: &Path) -> Value {
    let all = || report.findings.iter();
    let rules: BTreeMap<_, _> =
        all().map(|listed| (rule_id(&listed.finding.rules[0]), &listed.finding.rules[0])).collect();
    let rules: Vec<_> =
        rules.into_iter().map(|(id, says)| json!({"id": id, "shortDescription": message(says)})).collect();
    let has_ended = |pass: &PassReport| matches!(pass.status, PassStatus::Done | PassStatus::Skipped);
    json!({
        "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
        "version": "2.1.0",
        "runs": [{
            "tool": {"driver": {"name": "Bulwark", "version": env!("CARGO_PKG_VERSION"), "rules": rules}},
            "invocations": [{
                "executionSuccessful": !report.stale && report.passes.iter().all(has_ended),
                "toolExecutionNotifications": report.unfinished().map(notification).collect::<Vec<_>>(),
            }],
            "properties": {"acceptedRisks": report.accepted.iter().map(accepted).collect::<Vec<_>>()},
            "results": all().map(|listed| result(folder, listed)).collect::<Vec<_>>(),
        }],
    })
}
