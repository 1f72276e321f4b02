//! The report of `costs`: measured, assumed and derived figures, as tables or as CSV.

use bulwark_common::json::entries;
use bulwark_common::text::{count, one_line};
use bulwark_store::costs::{CostAssumptions, CostRow, Costs, ModelPrice};
use serde_json::{Value, json};

use super::Page;
use crate::format::dollars;

const MEASURED: [&str; 9] = [
    "Target",
    "Command",
    "Runs",
    "Trials",
    "Accepted fixes",
    "Core-seconds",
    "Model calls",
    "Tokens in",
    "Tokens out",
];
const DERIVED: [&str; 7] =
    ["Target", "Command", "Compute", "Models", "A run", "1,000 trials", "An accepted fix"];

fn measured_row(CostRow { target, command, measured, .. }: &CostRow) -> Vec<String> {
    let mut cells = vec![target.clone(), command.clone()];
    cells.extend([measured.runs, measured.trials, measured.accepted_fixes].map(|sum| sum.to_string()));
    cells.push(format!("{:.1}", measured.core_seconds));
    cells.extend(
        [measured.model_calls, measured.input_tokens, measured.output_tokens].map(|sum| sum.to_string()),
    );
    cells
}

fn derived_row(CostRow { target, command, derived, .. }: &CostRow) -> Vec<String> {
    let mut cells = vec![target.clone(), command.clone()];
    cells.extend([derived.compute, derived.models, derived.per_run].map(dollars));
    let per_unit = [derived.per_1000_trials, derived.per_accepted_fix];
    cells.extend(per_unit.map(|cost| cost.map_or("none".into(), dollars)));
    cells
}

fn price(ModelPrice { model, price }: &ModelPrice) -> String {
    let source =
        if price.assumed { "Bulwark's guess, since no price was set" } else { "as it was set for the run" };
    let (input, output) = (price.rates.input, price.rates.output);
    format!("A million tokens of {model} cost ${input} in and ${output} out: {source}.")
}

pub fn costs(costs: &Costs) -> Page {
    let mut page = Page::new("Unit costs");
    page.section("Measured").table(&MEASURED, costs.rows.iter().map(measured_row));
    if costs.left_out > 0 {
        page.text(format!("Left out, for holding no usage: {}.", count(costs.left_out, "run")));
    }
    let CostAssumptions { core_hour, prices } = &costs.assumptions;
    let mut assumed =
        vec![format!("A core costs ${core_hour} an hour, and a run holds one for each of its `--jobs`.")];
    let estimated = costs.rows.iter().map(|row| row.measured.estimated_calls).fold(0, u64::saturating_add);
    if estimated > 0 {
        let calls = count(estimated, "call");
        assumed.push(format!("The tokens of {calls} are estimates, since no server reported them."));
    }
    assumed.extend(prices.iter().map(price));
    page.section("Assumed").list(assumed);
    page.section("Derived from both").table(&DERIVED, costs.rows.iter().map(derived_row));
    page
}

/// Renders the costs as CSV, with one figure on each line. A figure has the name that it has in the JSON.
pub fn costs_csv(costs: &Costs) -> String {
    let mut out = String::from("kind,subject,command,figure,value\r\n");
    let mut add = |kind: &str, subject: &str, command: &str, figures: Value| {
        for (figure, value) in entries(&figures).filter(|(_, value)| value.is_number()) {
            out += &format!("{kind},{},{},{figure},{value}\r\n", csv_cell(subject), csv_cell(command));
        }
    };
    add("assumed", "", "", json!({"core_hour": costs.assumptions.core_hour}));
    for ModelPrice { model, price } in &costs.assumptions.prices {
        let rates = json!({"per_million_input": price.rates.input, "per_million_output": price.rates.output});
        add("assumed", model, "", rates);
    }
    for row in &costs.rows {
        add("measured", &row.target, &row.command, json!(row.measured));
        add("derived", &row.target, &row.command, json!(row.derived));
    }
    out
}

/// Quotes a CSV cell, and escapes it so that no spreadsheet runs it as a formula.
fn csv_cell(text: &str) -> String {
    let text = one_line(text).replace('"', "\"\"");
    if text.starts_with(['=', '+', '-', '@']) { format!("\"'{text}\"") } else { format!("\"{text}\"") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_is_quoted_and_is_never_a_formula() {
        assert_eq!([r#"a "b", c"#, "=1+1"].map(csv_cell), [r#""a ""b"", c""#, r#""'=1+1""#]);
    }
}
