//! Reads the failures that stored runs recorded, so that they can be run again.

use std::collections::BTreeSet;

use bulwark_common::InputError;
use bulwark_fix::rerun::RecordedFailure;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::runs::{RECORD, RUNS};
use crate::{RunRecord, Store, run_files};

#[derive(Deserialize)]
struct StoredScorecard {
    baseline: StoredScore,
    faults: Vec<StoredScore>,
}

#[derive(Deserialize)]
struct StoredScore {
    name: Option<String>,
    failures: Vec<StoredFailure>,
}

#[derive(Deserialize)]
struct StoredFailure {
    seed: u64,
    #[serde(default)]
    parts: Vec<String>,
    rules: Vec<String>,
}

#[derive(Deserialize)]
struct StoredExploration {
    findings: Vec<StoredFinding>,
}

#[derive(Deserialize)]
struct StoredFinding {
    name: String,
    seed: u64,
    rules: Vec<String>,
    injections: Vec<IgnoredAny>,
}

impl Store {
    /// Returns the target's latest failures, without duplicates. Calls `skip` for each unreadable run.
    pub fn failures(&self, target: &str, limit: usize, skip: impl Fn(InputError)) -> Vec<RecordedFailure> {
        let of_run = |id: String| self.failures_of(&id, target).map_err(&skip).unwrap_or_default();
        let mut seen = BTreeSet::new();
        let all = self.run_ids().into_iter().flat_map(of_run);
        all.filter(|failure| seen.insert((failure.fault.clone(), failure.seed))).take(limit).collect()
    }

    /// Returns a run's failures, taking one from each fault in turn, so that any prefix is a fair sample.
    fn failures_of(&self, id: &str, target: &str) -> Result<Vec<RecordedFailure>, InputError> {
        let file = |name: &str| format!("{RUNS}/{id}/{name}");
        let Some(record) = self.read::<RunRecord>(&file(RECORD))?.filter(|record| record.target == target)
        else {
            return Ok(Vec::new());
        };
        let recorded = |fault, seed, parts, broke| RecordedFailure {
            run: id.into(),
            fault,
            seed,
            parts,
            broke,
            packs: record.packs.clone(),
        };
        if let Some(StoredExploration { findings }) = self.read(&file(run_files::EXPLORATION))? {
            let of_finding = |StoredFinding { name, seed, rules, injections }| {
                let mut failure = recorded((!injections.is_empty()).then_some(name), seed, Vec::new(), rules);
                failure.packs.extend(
                    failure.fault.iter().map(|name| self.run_folder(id).join(run_files::finding_path(name))),
                );
                failure
            };
            return Ok(findings.into_iter().map(of_finding).collect());
        }
        let card = if record.command == "fix" { run_files::BEFORE } else { run_files::SCORECARD };
        let scores = self
            .read::<StoredScorecard>(&file(card))?
            .into_iter()
            .flat_map(|card| std::iter::once(card.baseline).chain(card.faults));
        let mut numbered = Vec::new();
        for StoredScore { name, failures } in scores {
            numbered.extend(
                failures
                    .into_iter()
                    .map(|failure| recorded(name.clone(), failure.seed, failure.parts, failure.rules))
                    .enumerate(),
            );
        }
        numbered.sort_by_key(|(number, _)| *number);
        Ok(numbered.into_iter().map(|(_, failure)| failure).collect())
    }
}
