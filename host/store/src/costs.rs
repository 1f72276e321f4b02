//! Unit costs of stored runs, with measured, assumed and derived figures kept apart.

use std::collections::BTreeMap;

use bulwark_common::SCHEMA;
use bulwark_llm::Price;
use serde::Serialize;

use crate::run_files::{RECORD, RESULT};
use crate::stored::StoredFixResult;
use crate::{RunRecord, Store};

/// What `costs --json` prints.
#[derive(Serialize)]
pub struct Costs {
    pub schema: u32,
    pub assumptions: CostAssumptions,
    pub rows: Vec<CostRow>,
    /// How many runs were skipped because they are unreadable or record no usage, as merges do.
    pub left_out: u64,
}

#[derive(Serialize)]
pub struct CostAssumptions {
    /// The price in dollars of one core for an hour. A run uses one core for each of its `--jobs`.
    pub core_hour: f64,
    /// Every distinct model price that the runs were charged.
    pub prices: Vec<ModelPrice>,
}

#[derive(PartialEq, Serialize)]
pub struct ModelPrice {
    pub model: String,
    #[serde(flatten)]
    pub price: Price,
}

#[derive(Serialize)]
pub struct CostRow {
    pub target: String,
    pub command: String,
    pub measured: MeasuredUsage,
    pub derived: DerivedCosts,
}

#[derive(Default, Serialize)]
pub struct MeasuredUsage {
    pub runs: u64,
    pub trials: u64,
    pub accepted_fixes: u64,
    /// The sum of each run's duration multiplied by its `--jobs`.
    pub core_seconds: f64,
    pub model_calls: u64,
    /// How many model calls have estimated token counts, because the server reported none.
    pub estimated_calls: u64,
    pub input_tokens: u64,
    pub output_tokens: u64,
}

/// Costs in dollars, computed from the measurements and the assumptions.
#[derive(Serialize)]
pub struct DerivedCosts {
    pub compute: f64,
    pub models: f64,
    pub per_run: f64,
    pub per_1000_trials: Option<f64>,
    pub per_accepted_fix: Option<f64>,
}

impl Costs {
    /// Adds up the stored runs by target and command. `only` limits them to one target.
    pub fn of(store: &Store, only: Option<&str>, core_hour: f64) -> Self {
        let mut sums = BTreeMap::<_, (MeasuredUsage, f64)>::new();
        let (mut prices, mut left_out) = (Vec::new(), 0);
        for id in store.run_ids() {
            let record: Option<RunRecord> = store.read_in(&id, RECORD).unwrap_or_default();
            if only.is_some_and(|name| record.as_ref().is_none_or(|record| record.target != name)) {
                continue;
            }
            let Some(RunRecord { id, target, command, usage: Some(usage), .. }) = record else {
                left_out += 1;
                continue;
            };
            let (sum, dollars) = sums.entry((target, command)).or_default();
            let add = |total: &mut u64, more: u64| *total = total.saturating_add(more);
            add(&mut sum.runs, 1);
            add(&mut sum.trials, usage.trials);
            if let Ok(Some(StoredFixResult { attempts, .. })) = store.read_in(&id, RESULT) {
                sum.accepted_fixes += attempts.iter().filter(|attempt| attempt.accepted).count() as u64;
            }
            sum.core_seconds += usage.seconds * usage.jobs as f64;
            for spent in usage.models {
                *dollars += spent.dollars();
                add(&mut sum.model_calls, spent.calls);
                add(&mut sum.estimated_calls, spent.estimated_calls);
                add(&mut sum.input_tokens, spent.input_tokens);
                add(&mut sum.output_tokens, spent.output_tokens);
                let price = ModelPrice { model: spent.model, price: spent.price };
                if !prices.contains(&price) {
                    prices.push(price);
                }
            }
        }
        let row = |((target, command), (measured, models)): (_, (MeasuredUsage, f64))| {
            let compute = measured.core_seconds / 3600.0 * core_hour;
            let per = |units: u64| (units > 0).then(|| (compute + models) / units as f64);
            let derived = DerivedCosts {
                compute,
                models,
                per_run: per(measured.runs).unwrap_or_default(),
                per_1000_trials: per(measured.trials).map(|each| each * 1000.0),
                per_accepted_fix: per(measured.accepted_fixes),
            };
            CostRow { target, command, measured, derived }
        };
        let rows = sums.into_iter().map(row).collect();
        Self { schema: SCHEMA, assumptions: CostAssumptions { core_hour, prices }, rows, left_out }
    }
}
