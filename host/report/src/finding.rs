//! A finding as a pack of one fault, which `replay`, `fix` and `check` take like any other.

use std::path::Path;

use anyhow::Result;
use bulwark_campaign::explore::{Exploration, Finding};
use bulwark_core::fault::{Act, Part};
use bulwark_core::{SCHEMA, Target};
use serde_json::{Value, json};
use toml_edit::{ArrayOfTables, DocumentMut, Item, Table};

use crate::command::Commands;
use crate::folder::{self, Files};
use crate::patch::to_toml;

pub const EXPLORATION: &str = "explore.json";

/// The finding's file, in its run's folder.
pub fn path(name: &str) -> String {
    format!("findings/{name}.toml")
}

/// The run's files. It also tells each finding where it will be, once they are saved in `run_folder`.
pub fn files(
    target: &Target,
    exploration: &mut Exploration,
    commands: &Commands,
    run_folder: &Path,
) -> Result<Files> {
    let mut files = Files::new();
    for finding in &mut exploration.findings {
        let is_clean = finding.parts.is_empty();
        let pack = (!is_clean).then(|| run_folder.join(path(&finding.name)));
        let commands = commands.with_packs(pack.as_slice());
        finding.replay = commands.replay((!is_clean).then_some(&finding.name), finding.seed, None);
        finding.fix = commands.fix();
        finding.pack = pack.map(|pack| pack.to_string_lossy().into_owned());
        files.extend((!is_clean).then(|| (path(&finding.name), pack_toml(target, finding))));
    }
    files.insert(EXPLORATION.into(), folder::json(exploration)?);
    Ok(files)
}

fn table<'a>(fields: impl IntoIterator<Item = (&'a str, Value)>) -> Table {
    let mut table: Table =
        fields.into_iter().filter_map(|(key, value)| Some((key, to_toml(&value)?))).collect();
    table.decor_mut().set_prefix("\n");
    table
}

/// In full, so that the finding stays what it was when the faults that it came from are edited.
fn part_table(target: &Target, part: &Part) -> Table {
    let definition = match &part.act {
        Act::State(state) => vec![
            ("on", json!(state.service.map(|index| &target.services[index].name))),
            ("rate", state.rate.into()),
            ("state", state.with.clone().into()),
        ],
        Act::Layer(layer) if part.is_code() => {
            vec![
                ("on", json!(layer.on)),
                ("use", json!(layer.uses)),
                ("component", json!(layer.component)),
                ("with", layer.with.clone()),
            ]
        }
        Act::Layer(layer) => {
            let spec = layer
                .with
                .as_object()
                .into_iter()
                .flatten()
                .map(|(key, value)| (key.as_str(), value.clone()));
            std::iter::once(("on", json!(layer.on))).chain(spec).collect()
        }
    };
    table(std::iter::once(("name", json!(part.name))).chain(definition).chain([("at", json!(part.at))]))
}

fn pack_toml(target: &Target, finding: &Finding) -> String {
    let faults: Vec<_> = finding.injections.iter().map(|placed| placed.fault.as_str()).collect();
    let mut fault = table([
        ("name", json!(finding.name)),
        ("about", json!(format!("Found by a search: {}.", faults.join(", then ")))),
    ]);
    fault.insert(
        "together",
        Item::ArrayOfTables(finding.parts.iter().map(|part| part_table(target, part)).collect()),
    );
    let mut document = DocumentMut::new();
    document.insert("schema", i64::from(SCHEMA).into());
    document.insert("faults", Item::ArrayOfTables(ArrayOfTables::from_iter([fault])));
    format!(
        "# Each part strikes exactly where its `at` says. To keep this fault, copy the file into the target's faults/ folder.\n{document}"
    )
}
