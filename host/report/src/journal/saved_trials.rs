//! The few trials that a run saves in full, so that its report can show them without replaying them.

use std::collections::BTreeMap;

use bulwark_core::Target;
use bulwark_core::trace::Trace;
use bulwark_fix::baseline;
use bulwark_rules::verdict::Verdict;
use bulwark_runner::{AttackStage, LocatedWeakLink};
use serde_json::{Value, json};

use super::trial_view;
use crate::command::SuggestedCommands;
use crate::limits::{MAX_KEPT_BYTES, MAX_KEPT_PER_FAULT, MAX_KEPT_TRIAL_BYTES};
use crate::timeline::{FinishedTrial, ReplayReport};

/// The purposes of the batches whose failures are saved, in addition to those of the grid's rows.
const SAVED_PURPOSES: [&str; 5] = ["finding", "confirm", "gate", "replay", baseline::PURPOSE];
const KEPT_TEXT_CHARS: usize = 4_000;

struct SavedTrial {
    seed: u64,
    /// The trial's position in its row, if it is in one.
    index: Option<u64>,
    /// Failures and trials that gave up are counted apart, since a report links to the first of each.
    failed: bool,
    view: Value,
    bytes: usize,
}

impl SavedTrial {
    fn new(seed: u64, index: Option<u64>, failed: bool, report: Value) -> Self {
        let view = trial_view(report, KEPT_TEXT_CHARS);
        let bytes = view.to_string().len();
        // An oversized trial leaves an empty entry, so that later failures are not all rendered in turn.
        let (view, bytes) = if bytes <= MAX_KEPT_TRIAL_BYTES { (view, bytes) } else { (Value::Null, 0) };
        Self { seed, index, failed, view, bytes }
    }
}

#[derive(Default)]
pub struct SavedTrials {
    /// The saved trials, by stage and fault, and then by trial number.
    kept: BTreeMap<(AttackStage, Option<String>), BTreeMap<u64, SavedTrial>>,
    bytes: usize,
    fault: Option<String>,
    /// The stage of the current batch. `None` if none of its trials should be saved.
    stage: Option<AttackStage>,
    first: Option<u64>,
}

impl SavedTrials {
    pub fn begin(&mut self, purpose: &str, fault: Option<&str>) {
        (self.fault, self.first) = (fault.map(Into::into), None);
        self.stage = SAVED_PURPOSES.contains(&purpose).then_some(AttackStage::Before);
    }

    /// Starts a row, dropping the trials saved for the same stage and fault, which used an older stack.
    pub fn begin_row(&mut self, stage: AttackStage, first: u64) {
        (self.stage, self.first) = (Some(stage), Some(first));
        let outdated = self.kept.remove(&(stage, self.fault.clone())).unwrap_or_default();
        self.bytes -= outdated.values().map(|saved| saved.bytes).sum::<usize>();
    }

    pub fn has(&self, stage: AttackStage, fault: Option<&str>, seed: u64) -> bool {
        let kept = self.kept.get(&(stage, fault.map(Into::into)));
        kept.is_some_and(|kept| kept.values().any(|saved| saved.seed == seed))
    }

    /// Saves the trial if it is among its fault's first to fail or give up, or reruns such a seed with the fixes.
    pub fn offer(&mut self, number: u64, seed: u64, target: &Target, trace: &Trace, verdict: &Verdict) {
        let Some(stage) = self.stage else { return };
        let fault = self.fault.as_deref();
        let is_wanted = match stage {
            AttackStage::After => self.has(AttackStage::Before, fault, seed),
            _ => verdict.gap.is_none() && !verdict.user_served(),
        };
        if !is_wanted || self.has(stage, fault, seed) || self.bytes >= MAX_KEPT_BYTES {
            return;
        }
        let kept = self.kept.entry((stage, self.fault.clone())).or_default();
        let failed = verdict.failed();
        // Every rerun is kept, since the trials before the fixes bound their number.
        let is_alike = |saved: &SavedTrial| stage != AttackStage::After && saved.failed == failed;
        if kept.range(..number).filter(|(_, saved)| is_alike(saved)).count() >= MAX_KEPT_PER_FAULT {
            return;
        }
        let trial =
            FinishedTrial { fault, seed, fixes: Vec::new(), trace: trace.clone(), verdict: verdict.clone() };
        let index = self.first.map(|first| number - first);
        let saved = SavedTrial::new(seed, index, failed, json!(ReplayReport::new(target, trial)));
        self.bytes += saved.bytes;
        kept.insert(number, saved);
        let surplus = kept.iter().filter(|(_, saved)| is_alike(saved)).nth(MAX_KEPT_PER_FAULT);
        if let Some((&number, _)) = surplus {
            self.bytes -= kept.remove(&number).map_or(0, |last| last.bytes);
        }
    }

    /// Saves a trial that was run again once all batches had ended, however many its fault has already.
    pub fn keep(&mut self, target: &Target, trial: FinishedTrial, weak_links: &[LocatedWeakLink]) {
        if self.bytes >= MAX_KEPT_BYTES {
            return;
        }
        let kept = self.kept.entry((AttackStage::Before, trial.fault.map(Into::into))).or_default();
        let (seed, failed) = (trial.seed, trial.verdict.failed());
        let mut report = json!(ReplayReport::new(target, trial));
        report["weak_links"] = json!(weak_links);
        report["replayed"] = true.into();
        let saved = SavedTrial::new(seed, None, failed, report);
        self.bytes += saved.bytes;
        kept.insert(kept.last_key_value().map_or(0, |(last, _)| last + 1), saved);
    }

    /// Returns the saved trials with their replay commands. `commands` builds those for a given fault.
    pub fn views(&self, commands: &dyn Fn(Option<&str>) -> SuggestedCommands, run: &str) -> Vec<Value> {
        let mut views = Vec::new();
        for ((stage, fault), kept) in &self.kept {
            let (fault, run) = (fault.as_deref(), (*stage != AttackStage::Before).then_some(run));
            for saved in kept.values().filter(|saved| !saved.view.is_null()) {
                let mut view = saved.view.clone();
                view["stage"] = json!(stage);
                view["index"] = saved.index.into();
                view["replay"] = commands(fault).replay(fault, saved.seed, run).into();
                views.push(view);
            }
        }
        views
    }
}
