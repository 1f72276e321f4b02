//! The report of `costs`: tables of measured, assumed and derived figures.

use bulwark_common::text::count;

use super::{Block, Page};
use crate::costs::{CostRow, Costs, ModelPrice};
use crate::format::dollars;

pub fn costs(costs: &Costs) -> Page {
    let mut page = Page::new("Unit costs".into());
    let table = |header, cells: fn(&CostRow) -> Vec<String>| {
        Block::Table(
            header,
            costs
                .rows
                .iter()
                .map(|row| [vec![row.target.clone(), row.command.clone()], cells(row)].concat())
                .collect(),
        )
    };
    let measured = table(
        &[
            "Target",
            "Command",
            "Runs",
            "Trials",
            "Accepted fixes",
            "Core-seconds",
            "Model calls",
            "Tokens in",
            "Tokens out",
        ],
        |CostRow { measured, .. }| {
            let [runs, trials, fixes, calls, input, output] = [
                measured.runs,
                measured.trials,
                measured.accepted_fixes,
                measured.model_calls,
                measured.input_tokens,
                measured.output_tokens,
            ]
            .map(|figure| figure.to_string());
            vec![runs, trials, fixes, format!("{:.1}", measured.core_seconds), calls, input, output]
        },
    );
    let left_out = (costs.left_out > 0)
        .then(|| Block::Text(format!("Left out, for holding no usage: {}.", count(costs.left_out, "run"))));
    page.add(Some("Measured"), [measured].into_iter().chain(left_out));
    let price = |ModelPrice { model, price }: &ModelPrice| {
        let whence = if price.assumed {
            "Bulwark's guess, since no price was set"
        } else {
            "as it was set for the run"
        };
        format!(
            "A million tokens of {model} cost ${} in and ${} out: {whence}.",
            price.rates.input, price.rates.output
        )
    };
    let estimated: u64 =
        costs.rows.iter().fold(0, |sum, row| sum.saturating_add(row.measured.estimated_calls));
    let assumptions = [format!(
        "A core costs ${} an hour, and a run holds one for each of its `--jobs`.",
        costs.assumptions.core_hour
    )]
    .into_iter()
    .chain((estimated > 0).then(|| {
        format!("The tokens of {} are estimates, since no server reported them.", count(estimated, "call"))
    }))
    .chain(costs.assumptions.prices.iter().map(price));
    page.add(Some("Assumed"), [Block::list(assumptions)]);
    let derived = table(
        &["Target", "Command", "Compute", "Models", "A run", "1,000 trials", "An accepted fix"],
        |CostRow { derived, .. }| {
            let figures = [
                Some(derived.compute),
                Some(derived.models),
                Some(derived.per_run),
                derived.per_1000_trials,
                derived.per_accepted_fix,
            ];
            figures.map(|figure| figure.map_or("none".into(), dollars)).into()
        },
    );
    page.add(Some("Derived from both"), [derived]);
    page
}
