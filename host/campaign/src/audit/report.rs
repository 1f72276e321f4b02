//! An audit's result, put together from whatever passes are done.

use bulwark_core::SCHEMA;
use serde::Serialize;

use super::checkpoint::{Progress, Status};
use super::finding::{Discarded, Finding};
use super::{Context, Pass};

/// What `audit --json` prints.
#[derive(Serialize)]
pub struct Report {
    pub schema: u32,
    pub target: String,
    pub passes: Vec<PassReport>,
    /// Confirmed and not accepted, the worst first.
    pub findings: Vec<Listed>,
    pub accepted: Vec<Listed>,
    pub discarded: Vec<Discarded>,
    /// The reasons of accepted risks that cover no finding.
    pub unused_risks: Vec<String>,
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
    /// The command, once its pack has a place.
    pub replay: String,
}

/// Each once, as the earliest pass found it.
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

impl Report {
    pub fn status(&self, pass: Pass) -> Status {
        self.passes[usize::from(pass.number()) - 1].status
    }

    pub fn unfinished(&self) -> impl Iterator<Item = &PassReport> {
        self.passes.iter().filter(|pass| pass.status != Status::Done)
    }

    pub fn new(target: &str, progress: &Progress, context: &Context) -> Self {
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
        Self {
            schema: SCHEMA,
            target: target.into(),
            passes: passes.into(),
            findings,
            accepted,
            discarded: discarded.collect(),
            unused_risks,
        }
    }
}
