//! The few trials that a run keeps whole, so that its report can show them with no engine.

use std::collections::BTreeMap;

use anyhow::Result;
use bulwark_campaign::red::Stage;
use bulwark_core::Target;
use bulwark_core::limits::{MAX_KEPT_BYTES, MAX_KEPT_PER_FAULT, MAX_KEPT_TRIAL_BYTES};
use bulwark_core::trace::Trace;
use bulwark_core::verdict::Verdict;
use serde_json::Value;

use crate::command::Commands;
use crate::timeline::{Played, Replay};
use crate::view;

/// The batches, other than rows, whose failures are what a run reports.
const REPORTED: [&str; 4] = ["finding", "confirm", "gate", "replay"];
const KEPT_TEXT_CHARS: usize = 4_000;

struct Exhibit {
    seed: u64,
    /// Its place in its row, if it is in one.
    index: Option<u64>,
    view: Value,
    bytes: usize,
}

#[derive(Default)]
pub struct Exhibits {
    /// By stage and fault, and then by the trial's number.
    kept: BTreeMap<(usize, Option<String>), BTreeMap<u64, Exhibit>>,
    bytes: usize,
    fault: Option<String>,
    /// `None` while nothing is wanted of the batch.
    stage: Option<Stage>,
    first: Option<u64>,
}

impl Exhibits {
    pub fn begin(&mut self, purpose: &str, fault: Option<&str>) {
        (self.fault, self.first) = (fault.map(Into::into), None);
        self.stage = REPORTED.contains(&purpose).then_some(Stage::Before);
    }

    /// A later row of the same stage is of a later stack, and replaces the earlier.
    pub fn begin_row(&mut self, stage: Stage, first: u64) {
        (self.stage, self.first) = (Some(stage), Some(first));
        let outdated = self.kept.remove(&(stage as usize, self.fault.clone())).unwrap_or_default();
        self.bytes -= outdated.values().map(|exhibit| exhibit.bytes).sum::<usize>();
    }

    fn has(&self, stage: Stage, seed: u64) -> bool {
        let kept = self.kept.get(&(stage as usize, self.fault.clone()));
        kept.is_some_and(|kept| kept.values().any(|exhibit| exhibit.seed == seed))
    }

    /// Keeps the first failures of each fault, and the same seeds with the fixes.
    pub fn offer(&mut self, number: u64, seed: u64, target: &Target, trace: &Trace, verdict: &Verdict) {
        let Some(stage) = self.stage else { return };
        let is_wanted = if stage == Stage::After { self.has(Stage::Before, seed) } else { verdict.failed() };
        if !is_wanted || self.has(stage, seed) || self.bytes >= MAX_KEPT_BYTES {
            return;
        }
        let kept = self.kept.entry((stage as usize, self.fault.clone())).or_default();
        if kept.range(..number).count() >= MAX_KEPT_PER_FAULT {
            return;
        }
        let played = Played {
            fault: self.fault.as_deref(),
            seed,
            fixes: Vec::new(),
            trace: trace.clone(),
            verdict: verdict.clone(),
        };
        let view = view::trial(serde_json::json!(Replay::new(target, played)), KEPT_TEXT_CHARS);
        // One that is too large still takes its place, so that not every later failure is tried.
        let (view, bytes) = Some(view.to_string().len())
            .filter(|bytes| *bytes <= MAX_KEPT_TRIAL_BYTES)
            .map_or((Value::Null, 0), |bytes| (view, bytes));
        self.bytes += bytes;
        kept.insert(number, Exhibit { seed, index: self.first.map(|first| number - first), view, bytes });
        if kept.len() > MAX_KEPT_PER_FAULT {
            self.bytes -= kept.pop_last().map_or(0, |(_, last)| last.bytes);
        }
    }

    /// `commands` gives those for the trials of one fault.
    pub fn views(&self, commands: &dyn Fn(Option<&str>) -> Commands, run: &str) -> Result<Vec<Value>> {
        let mut views = Vec::new();
        for ((stage, fault), kept) in &self.kept {
            let stage = [Stage::Before, Stage::After, Stage::Proof][*stage];
            for Exhibit { seed, index, view, .. } in kept.values().filter(|exhibit| !exhibit.view.is_null()) {
                let mut view = view.clone();
                (view["stage"], view["index"]) = (serde_json::to_value(stage)?, (*index).into());
                view["replay"] = commands(fault.as_deref())
                    .replay(fault.as_deref(), *seed, (stage != Stage::Before).then_some(run))
                    .into();
                views.push(view);
            }
        }
        Ok(views)
    }
}
