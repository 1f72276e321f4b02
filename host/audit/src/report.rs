//! Builds an audit's report from the passes that are done.

use std::collections::BTreeSet;

use bulwark_common::SCHEMA;
use bulwark_common::text::count;
use bulwark_core::conclusion::Conclusion;
use serde::Serialize;
use serde_json::Value;

use crate::checkpoint::AuditProgress;
use crate::context::AuditContext;
use crate::evidence::{PropertyResult, UnconfirmedResult};
use crate::finding::{AuditFinding, AuditSeverity, DiscardedClaim};
use crate::pass::{AuditPass, PassNames, PassStatus};

/// What `audit --json` prints.
#[derive(Serialize)]
pub struct AuditReport {
    pub schema: u32,
    pub target: String,
    pub conclusion: Conclusion,
    /// Whether the target has changed since the audit, which then no longer applies.
    pub stale: bool,
    pub passes: Vec<PassReport>,
    /// The confirmed findings that no accepted risk covers, worst first.
    pub findings: Vec<ReportedFinding>,
    pub accepted: Vec<ReportedFinding>,
    pub discarded: Vec<DiscardedClaim>,
    /// The reasons of accepted risks that cover no finding.
    pub unused_risks: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub properties: Vec<PropertyResult>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unconfirmed: Vec<UnconfirmedResult>,
    #[serde(skip_serializing_if = "Value::is_null")]
    pub reconnaissance: Value,
    #[serde(skip)]
    doubts: Vec<String>,
    /// The failures from pass 1 that pass 3 has not examined yet.
    #[serde(skip)]
    unexamined: Vec<String>,
}

#[derive(Serialize)]
pub struct PassReport {
    pub number: u8,
    pub name: &'static str,
    pub status: PassStatus,
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct ReportedFinding {
    #[serde(flatten)]
    pub finding: AuditFinding,
    pub accepted_because: Option<String>,
    /// The command that replays the finding. The caller sets it once it has saved the finding's pack.
    pub replay: String,
}

/// Collects the findings of all passes, worst first. Of duplicates, the earliest is kept.
pub(super) fn findings(progress: &AuditProgress) -> Vec<AuditFinding> {
    let mut findings: Vec<AuditFinding> = Vec::new();
    for finding in progress.results().flat_map(|work| &work.findings) {
        if findings.iter().all(|earlier| !finding.duplicates(earlier)) {
            findings.push(finding.clone());
        }
    }
    findings.sort_by_key(|finding| finding.severity);
    findings
}

fn doubts(progress: &AuditProgress, names: &PassNames, is_stale: bool) -> Vec<String> {
    let mut doubts = Vec::new();
    if is_stale {
        let stale = "This audit is stale: it is not of the target's files as they are today.";
        doubts.push(format!("{stale} Run `bulwark audit`."));
    }
    for pass in AuditPass::ALL {
        let name = format!("Pass {} ({})", pass.number(), pass.name(names));
        match progress.result(pass) {
            None => doubts.push(format!("{name} is pending.")),
            // A review only comments on findings, so one that is incomplete hides none.
            Some(work) if work.status == PassStatus::Incomplete && pass != AuditPass::Review => {
                doubts.push(format!("{name} is incomplete."));
            }
            Some(work) => doubts.extend(work.doubts.iter().cloned()),
        }
    }
    if let (Some(fourth), Some(fifth)) =
        (progress.result(AuditPass::Swarm), progress.result(AuditPass::Exhaustive))
    {
        let untested = fourth.untested.iter().filter(|says| fifth.untested.contains(says));
        doubts.extend(untested.map(|says| format!("Neither pass 4 nor pass 5 has a test of \"{says}\"")));
    }
    let is_skipped = |pass| progress.result(pass).is_some_and(|work| work.status == PassStatus::Skipped);
    if is_skipped(AuditPass::Swarm) && is_skipped(AuditPass::Exhaustive) {
        doubts.push("Passes 4 and 5 had no test to run, so nothing is known to hold.".into());
    }
    doubts
}

fn unexamined(progress: &AuditProgress) -> Vec<String> {
    let first =
        progress.result(AuditPass::Reconnaissance).filter(|_| progress.result(AuditPass::Gate).is_none());
    let broken: BTreeSet<_> = first.iter().flat_map(|work| &work.leads).flat_map(|lead| &lead.rule).collect();
    broken.into_iter().map(|rule| format!("A trial of pass 1 breaks \"{rule}\"")).collect()
}

impl AuditReport {
    /// Keeps only the findings that are at least this severe, and updates the conclusion.
    pub fn filter_by_severity(&mut self, least: AuditSeverity) {
        self.findings.retain(|listed| listed.finding.severity <= least);
        let mut failures = self.unexamined.clone();
        if !self.findings.is_empty() {
            failures.push(format!("The audit has {}.", count(self.findings.len() as u64, "finding")));
        }
        if self.stale {
            failures.clear();
        }
        self.conclusion = Conclusion::of(failures, self.doubts.clone());
    }

    pub fn pass(&self, pass: AuditPass) -> &PassReport {
        &self.passes[usize::from(pass.number()) - 1]
    }

    pub fn has_begun(&self) -> bool {
        self.passes.iter().any(|pass| pass.status != PassStatus::Pending)
    }

    pub fn unfinished(&self) -> impl Iterator<Item = &PassReport> {
        self.passes.iter().filter(|pass| pass.status != PassStatus::Done)
    }

    pub fn new(
        target: &str,
        names: &PassNames,
        progress: &AuditProgress,
        context: &AuditContext,
        stale: bool,
    ) -> Self {
        let all = findings(progress);
        let unused = context.accepted.iter().filter(|risk| !all.iter().any(|finding| risk.covers(finding)));
        let unused_risks = unused.map(|risk| risk.reason.clone()).collect();
        let reviews = progress.result(AuditPass::Review).map(|work| &work.reviews);
        let list = |mut finding: AuditFinding| {
            finding.review = reviews.and_then(|reviews| reviews.get(&finding.id)).cloned();
            let risk = context.accepted.iter().find(|risk| risk.covers(&finding));
            let accepted_because = risk.map(|risk| risk.reason.clone());
            ReportedFinding { finding, accepted_because, replay: String::new() }
        };
        let (accepted, findings) =
            all.into_iter().map(list).partition(|listed| listed.accepted_because.is_some());
        let passes = AuditPass::ALL.map(|pass| {
            let work = progress.result(pass);
            let (status, notes) =
                work.map_or((PassStatus::Pending, vec![]), |work| (work.status, work.notes.clone()));
            PassReport { number: pass.number(), name: pass.name(names), status, notes }
        });

        let mut report = Self {
            schema: SCHEMA,
            target: target.into(),
            conclusion: Conclusion::of(Vec::new(), Vec::new()),
            stale,
            doubts: doubts(progress, names, stale),
            unexamined: unexamined(progress),
            passes: passes.into(),
            findings,
            accepted,
            discarded: progress.results().flat_map(|work| work.discarded.clone()).collect(),
            unused_risks,
            properties: progress.results().flat_map(|work| work.properties.clone()).collect(),
            unconfirmed: progress.results().flat_map(|work| work.unconfirmed.clone()).collect(),
            reconnaissance: progress
                .result(AuditPass::Reconnaissance)
                .map_or(Value::Null, |work| work.details.clone()),
        };
        report.filter_by_severity(AuditSeverity::Low);
        report
    }
}
