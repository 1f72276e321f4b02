//! Builds an audit's report from the passes that are done.

use std::collections::BTreeSet;

use bulwark_common::SCHEMA;
use bulwark_common::text::count;
use bulwark_core::conclusion::Conclusion;
use serde::Serialize;

use crate::checkpoint::{Progress, Status};
use crate::finding::{Discarded, Finding, Severity};
use crate::{Context, Pass};

/// What `audit --json` prints.
#[derive(Serialize)]
pub struct Report {
    pub schema: u32,
    pub target: String,
    pub conclusion: Conclusion,
    /// Whether the target has changed since the audit, which then no longer applies.
    pub stale: bool,
    pub passes: Vec<PassReport>,
    /// The confirmed findings that no accepted risk covers, worst first.
    pub findings: Vec<Listed>,
    pub accepted: Vec<Listed>,
    pub discarded: Vec<Discarded>,
    /// The reasons of accepted risks that cover no finding.
    pub unused_risks: Vec<String>,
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
    pub status: Status,
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct Listed {
    #[serde(flatten)]
    pub finding: Finding,
    pub accepted_because: Option<String>,
    /// The command that replays the finding. The caller sets it once it has saved the finding's pack.
    pub replay: String,
}

/// Collects the findings of all passes, worst first. Of duplicates, the earliest is kept.
pub(super) fn findings(progress: &Progress) -> Vec<Finding> {
    let mut findings: Vec<Finding> = Vec::new();
    for finding in
        Pass::ALL.into_iter().filter_map(|pass| progress.work(pass)).flat_map(|work| &work.findings)
    {
        if findings.iter().all(|earlier| !finding.repeats(earlier)) {
            findings.push(finding.clone());
        }
    }
    findings.sort_by_key(|finding| finding.severity);
    findings
}

fn doubts(progress: &Progress, is_stale: bool) -> Vec<String> {
    let mut doubts = Vec::new();
    if is_stale {
        doubts.push(
            "This audit is stale: it is not of the target's files as they are today. Run `bulwark audit`."
                .into(),
        );
    }
    for pass in Pass::ALL {
        let name = format!("Pass {} ({})", pass.number(), pass.name());
        match progress.work(pass) {
            None => doubts.push(format!("{name} is pending.")),
            // A review only comments on findings, so one that is incomplete hides none.
            Some(work) if work.status == Status::Incomplete && pass != Pass::Review => {
                doubts.push(format!("{name} is incomplete."));
            }
            Some(work) => doubts.extend(work.doubts.iter().cloned()),
        }
    }
    doubts
}

fn unexamined(progress: &Progress) -> Vec<String> {
    let first = progress.work(Pass::Reconnaissance).filter(|_| progress.work(Pass::Gate).is_none());
    let broken: BTreeSet<_> = first.iter().flat_map(|work| &work.leads).flat_map(|lead| &lead.rule).collect();
    broken.into_iter().map(|rule| format!("A trial of pass 1 breaks \"{rule}\"")).collect()
}

impl Report {
    /// Keeps only the findings that are at least this severe, and updates the conclusion.
    pub fn keep(&mut self, least: Severity) {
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

    pub fn status(&self, pass: Pass) -> Status {
        self.passes[usize::from(pass.number()) - 1].status
    }

    pub fn unfinished(&self) -> impl Iterator<Item = &PassReport> {
        self.passes.iter().filter(|pass| pass.status != Status::Done)
    }

    pub fn new(target: &str, progress: &Progress, context: &Context, stale: bool) -> Self {
        let all = findings(progress);
        let unused = context.accepted.iter().filter(|risk| !all.iter().any(|finding| risk.covers(finding)));
        let unused_risks = unused.map(|risk| risk.reason.clone()).collect();
        let list = |finding: Finding| Listed {
            accepted_because: context
                .accepted
                .iter()
                .find(|risk| risk.covers(&finding))
                .map(|risk| risk.reason.clone()),
            finding: Finding {
                review: progress.work(Pass::Review).and_then(|work| work.reviews.get(&finding.id).cloned()),
                ..finding
            },
            replay: String::new(),
        };
        let (accepted, findings) =
            all.into_iter().map(list).partition(|listed| listed.accepted_because.is_some());
        let passes = Pass::ALL.map(|pass| {
            let (status, notes) = progress
                .work(pass)
                .map_or((Status::Pending, Vec::new()), |work| (work.status, work.notes.clone()));
            PassReport { number: pass.number(), name: pass.name(), status, notes }
        });
        let discarded = Pass::ALL
            .into_iter()
            .filter_map(|pass| progress.work(pass))
            .flat_map(|work| work.discarded.clone());
        let mut report = Self {
            schema: SCHEMA,
            target: target.into(),
            conclusion: Conclusion::of(Vec::new(), Vec::new()),
            stale,
            doubts: doubts(progress, stale),
            unexamined: unexamined(progress),
            passes: passes.into(),
            findings,
            accepted,
            discarded: discarded.collect(),
            unused_risks,
        };
        report.keep(Severity::Low);
        report
    }
}
