//! Writes faults as a pack's TOML, which `replay`, `fix` and `check` read like any other pack.

use bulwark_common::SCHEMA;
use bulwark_common::json::entries;
use bulwark_common::source::to_toml;
use bulwark_core::Target;
use bulwark_core::fault::{Fault, FaultPart, PartAction};
use serde_json::{Value, json};
use toml_edit::{DocumentMut, Item, Table};

fn table<'a>(fields: impl IntoIterator<Item = (&'a str, Value)>) -> Table {
    let mut table: Table =
        fields.into_iter().filter_map(|(key, value)| Some((key, to_toml(&value)?))).collect();
    table.decor_mut().set_prefix("\n");
    table
}

/// Returns a part's whole definition, so that later edits to the fault it came from do not change it.
fn definition<'a>(target: &Target, part: &'a FaultPart) -> Vec<(&'a str, Value)> {
    let mut fields = match &part.action {
        PartAction::State(state) => vec![
            ("on", json!(state.service.map(|index| &target.services[index].name))),
            ("rate", state.rate.into()),
            ("state", state.with.clone().into()),
        ],
        PartAction::Layer(layer) if part.is_code() => vec![
            ("on", json!(layer.on)),
            ("use", json!(layer.uses)),
            ("component", json!(layer.component)),
            ("with", layer.with.clone()),
        ],
        PartAction::Layer(layer) => {
            let spec = entries(&layer.with).map(|(key, value)| (key.as_str(), value.clone()));
            std::iter::once(("on", json!(layer.on))).chain(spec).collect()
        }
    };
    fields.push(("at", json!(part.at)));
    fields.push(("permanent", json!(part.permanent.then_some(true))));
    fields.push(("ignored_by_model", json!(part.ignored_by_model.then_some(true))));
    fields
}

fn fault_table(target: &Target, fault: &Fault) -> Table {
    let own = [("name", json!(fault.name)), ("about", json!(fault.about))];
    if let [only] = &fault.parts[..]
        && only.name == fault.name
    {
        return table(own.into_iter().chain(definition(target, only)));
    }
    let part =
        |part: &FaultPart| table(std::iter::once(("name", json!(part.name))).chain(definition(target, part)));
    let mut whole = table(own);
    whole.insert("together", Item::ArrayOfTables(fault.parts.iter().map(part).collect()));
    whole
}

pub fn render(target: &Target, faults: &[&Fault]) -> String {
    let mut document = DocumentMut::new();
    document.insert("schema", i64::from(SCHEMA).into());
    let tables = faults.iter().map(|fault| fault_table(target, fault));
    document.insert("faults", Item::ArrayOfTables(tables.collect()));
    document.to_string()
}
