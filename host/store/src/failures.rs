//! Reads the failures that stored runs recorded, so that they can be run again.

use std::collections::BTreeSet;

use bulwark_common::InputError;
use bulwark_fix::rerun::Recorded;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::runs::{RECORD, RUNS};
use crate::{RunRecord, Store, run_files};

#[derive(Deserialize)]
struct Scorecard {
    baseline: Score,
    faults: Vec<Score>,
}

#[derive(Deserialize)]
struct Score {
    name: Option<String>,
    failures: Vec<Failure>,
}

#[derive(Deserialize)]
struct Failure {
    seed: u64,
    #[serde(default)]
    parts: Vec<String>,
    rules: Vec<String>,
}

#[derive(Deserialize)]
struct Exploration {
    findings: Vec<Finding>,
}

#[derive(Deserialize)]
struct Finding {
    name: String,
    seed: u64,
    rules: Vec<String>,
    injections: Vec<IgnoredAny>,
}

impl Store {
    /// Returns the target's latest failures, without duplicates. Calls `skip` for each unreadable run.
    pub fn failures(&self, target: &str, most: usize, skip: impl Fn(InputError)) -> Vec<Recorded> {
        let of_run = |id: String| self.failures_of(&id, target).map_err(&skip).unwrap_or_default();
        let mut seen = BTreeSet::new();
        let all = self.run_ids().into_iter().flat_map(of_run);
        all.filter(|failure| seen.insert((failure.fault.clone(), failure.seed))).take(most).collect()
    }

    /// Returns a run's failures, taking one from each fault in turn, so that any prefix is a fair sample.
    fn failures_of(&self, id: &str, target: &str) -> Result<Vec<Recorded>, InputError> {
        let file = |name: &str| format!("{RUNS}/{id}/{name}");
        let Some(record) = self.read::<RunRecord>(&file(RECORD))?.filter(|record| record.target == target)
        else {
            return Ok(Vec::new());
        };
        let recorded = |fault, seed, parts, broke| Recorded {
            run: id.into(),
            fault,
            seed,
            parts,
            broke,
            packs: record.packs.clone(),
        };
        if let Some(Exploration { findings }) = self.read(&file(run_files::EXPLORATION))? {
            let of_finding = |Finding { name, seed, rules, injections }| {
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
            .read::<Scorecard>(&file(card))?
            .into_iter()
            .flat_map(|card| std::iter::once(card.baseline).chain(card.faults));
        let mut numbered = Vec::new();
        for Score { name, failures } in scores {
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
