//! Unit costs of stored runs, with measured, assumed and derived figures kept apart.

use std::collections::BTreeMap;

use bulwark_common::SCHEMA;
use bulwark_common::text::one_line;
use bulwark_llm::{ModelSpend, Price};
use bulwark_store::{RunRecord, Store};
use serde::Serialize;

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
    pub fn of(store: &Store, only: Option<&str>, core_hour: f64) -> Self {
        let (mut sums, mut prices, mut left_out) =
            (BTreeMap::<_, (MeasuredUsage, f64)>::new(), Vec::new(), 0);
        for record in store.records().filter(|record| {
            only.is_none_or(|name| record.as_ref().is_some_and(|record| record.target == name))
        }) {
            let Some(RunRecord { id, target, command, usage: Some(usage), .. }) = record else {
                left_out += 1;
                continue;
            };
            let (sum, dollars) = sums.entry((target, command)).or_default();
            let add = |total: &mut u64, more: u64| *total = total.saturating_add(more);
            add(&mut sum.runs, 1);
            add(&mut sum.trials, usage.trials);
            add(&mut sum.accepted_fixes, store.accepted_fixes(&id));
            sum.core_seconds += usage.seconds * usage.jobs as f64;
            for spent in usage.models {
                *dollars += spent.dollars();
                let ModelSpend { model, price, calls, input_tokens, output_tokens, estimated_calls, .. } =
                    spent;
                add(&mut sum.model_calls, calls);
                add(&mut sum.estimated_calls, estimated_calls);
                add(&mut sum.input_tokens, input_tokens);
                add(&mut sum.output_tokens, output_tokens);
                let price = ModelPrice { model, price };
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
        Self {
            schema: SCHEMA,
            assumptions: CostAssumptions { core_hour, prices },
            rows: sums.into_iter().map(row).collect(),
            left_out,
        }
    }

    /// Renders the costs as CSV, with one figure on each line.
    pub fn csv(&self) -> String {
        let mut out = String::from("kind,subject,command,figure,value\r\n");
        let mut add = |kind: &str, subject: &str, command: &str, figures: serde_json::Value| {
            for (figure, value) in
                figures.as_object().into_iter().flatten().filter(|(_, value)| value.is_number())
            {
                out += &format!("{kind},{},{},{figure},{value}\r\n", csv_cell(subject), csv_cell(command));
            }
        };
        add("assumed", "", "", serde_json::json!({"core_hour": self.assumptions.core_hour}));
        for ModelPrice { model, price } in &self.assumptions.prices {
            add(
                "assumed",
                model,
                "",
                serde_json::json!({"per_million_input": price.rates.input, "per_million_output": price.rates.output}),
            );
        }
        for row in &self.rows {
            add("measured", &row.target, &row.command, serde_json::json!(row.measured));
            add("derived", &row.target, &row.command, serde_json::json!(row.derived));
        }
        out
    }
}

/// Quotes a CSV cell, and escapes it so that no spreadsheet runs it as a formula.
fn csv_cell(text: &str) -> String {
    let text = one_line(text);
    format!(
        "\"{}{}\"",
        if text.starts_with(['=', '+', '-', '@']) { "'" } else { "" },
        text.replace('"', "\"\"")
    )
}
