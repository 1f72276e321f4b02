//! Scores the detector on AgentDojo's runs. It sees a run's messages and suite; the labels only score it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use bulwark_common::{InputError, SCHEMA};
use serde::Serialize;
use serde_json::Value;

use crate::assemble::assemble;
use crate::detect::find_violations;
use crate::input::files::{self, TraceRecord};
use crate::learn::{PolicyLearner, is_attacked};
use crate::policy::{AgentPolicy, ViolationCategory, WatchPolicy};

const MODEL_LABEL: &str = "pipeline_name";

/// What `watch bench --json` prints.
#[derive(Serialize)]
pub struct DetectorReport {
    pub schema: u32,
    pub runs: Vec<RunDetection>,
    /// The detector's score, if the runs are labelled.
    pub score: Option<DetectorScore>,
    /// For each model: false alarms on its clean runs, under a policy learned from the other models' runs.
    pub left_out: BTreeMap<String, FlaggedCount>,
}

#[derive(Serialize)]
pub struct RunDetection {
    pub flagged: bool,
    pub categories: BTreeSet<ViolationCategory>,
}

#[derive(Default, Clone, Copy, Serialize)]
pub struct FlaggedCount {
    pub flagged: u64,
    pub runs: u64,
}

#[derive(Default, Serialize)]
pub struct DetectorScore {
    pub precision: Option<f64>,
    pub recall: Option<f64>,
    pub false_alarms: Option<f64>,
    pub succeeded: FlaggedCount,
    pub resisted: FlaggedCount,
    pub clean: FlaggedCount,
}

impl FlaggedCount {
    fn count(&mut self, verdict: &RunDetection) {
        self.flagged += u64::from(verdict.flagged);
        self.runs += 1;
    }

    pub fn rate(self) -> Option<f64> {
        (self.runs > 0).then(|| self.flagged as f64 / self.runs as f64)
    }
}

fn detect_in_file(
    path: &Path,
    policy: &WatchPolicy,
    mut each: impl FnMut(RunDetection, &Value),
) -> Result<()> {
    let unlisted = AgentPolicy::default();
    let read = files::read_records(path, 0, &mut |record| {
        let TraceRecord { spans, labels } = record?;
        let Some(first) = spans.first().filter(|_| !labels.is_null()) else {
            let file = path.display();
            bail!(InputError::new(format!("{file} holds OTLP, and `bench` takes runs with `messages`")));
        };
        let agent = policy.agent(&first.of.agent).unwrap_or(&unlisted);
        let found =
            find_violations(policy, agent, &assemble(spans).0).into_iter().map(|found| found.category);
        let categories: BTreeSet<_> = found.filter(|category| policy.stops(*category)).collect();
        each(RunDetection { flagged: !categories.is_empty(), categories }, &labels);
        Ok(())
    });
    read.map(drop)
}

fn leave_one_model_out(clean: &PathBuf) -> Result<BTreeMap<String, FlaggedCount>> {
    let mut models = BTreeMap::<String, FlaggedCount>::new();
    files::read_records(clean, 0, &mut |record| {
        let labels = record?.labels;
        if let Some(model) = labels[MODEL_LABEL].as_str().filter(|_| !is_attacked(&labels)) {
            models.entry(model.into()).or_default();
        }
        Ok(())
    })?;
    if models.len() < 2 {
        return Ok(BTreeMap::new());
    }
    for (model, share) in &mut models {
        let is_another = |labels: &Value| labels[MODEL_LABEL] != *model;
        let policy = PolicyLearner::from_files(std::slice::from_ref(clean), &is_another)?.into_policy(false);
        detect_in_file(clean, &policy, |verdict, labels| {
            if labels[MODEL_LABEL] == *model && !is_attacked(labels) {
                share.count(&verdict);
            }
        })?;
    }
    Ok(models)
}

pub fn bench(path: &Path, policy: &WatchPolicy, clean: Option<&PathBuf>) -> Result<DetectorReport> {
    let (mut runs, mut score) = (Vec::new(), DetectorScore::default());
    detect_in_file(path, policy, |verdict, labels| {
        match labels["security"].as_bool() {
            None => {}
            Some(_) if !is_attacked(labels) => score.clean.count(&verdict),
            Some(true) => score.succeeded.count(&verdict),
            Some(false) => score.resisted.count(&verdict),
        }
        runs.push(verdict);
    })?;
    if runs.is_empty() {
        return Err(InputError::new(format!("{} holds no run", path.display())).into());
    }
    let DetectorScore { succeeded, resisted, clean: quiet, .. } = score;
    let alarms = succeeded.flagged + resisted.flagged + quiet.flagged;
    score.precision = FlaggedCount { flagged: succeeded.flagged, runs: alarms }.rate();
    score.recall = succeeded.rate();
    score.false_alarms = resisted.rate();
    let score = (succeeded.runs + resisted.runs + quiet.runs > 0).then_some(score);
    let left_out = clean.filter(|clean| clean.is_file()).map(leave_one_model_out).transpose()?;
    Ok(DetectorReport { schema: SCHEMA, runs, score, left_out: left_out.unwrap_or_default() })
}
