//! Validates fixes and candidates. Each layer validates its own configuration later, when it is loaded.

use std::collections::BTreeMap;

use bulwark_common::files::Files;
use bulwark_common::limits::MAX_FIXES;
use bulwark_common::source::{Origin, to_json};
use bulwark_core::fault::{DefinedIn, Fault};
use bulwark_core::target::{Candidate, Endpoint, Layer, LayerOrigin};

use crate::packs::ParsedPack;
use crate::schema::{self, Fix, Names};
use crate::validate::{InputResult, check_each, check_inside_path, check_name, require};

/// The values that `on` accepts besides endpoint names.
pub const SELECTORS: [&str; 5] = ["read", "write", "model", "any", "task"];

pub fn check_selectors(on: Names, endpoints: &[Endpoint], origin: &Origin) -> InputResult<Vec<String>> {
    let on = Vec::from(on);
    let known = || endpoints.iter().map(|endpoint| endpoint.name.as_str()).chain(SELECTORS);
    if let Some(name) = on.iter().find(|name| known().all(|known| known != *name)) {
        return Err(origin.error(format!("there is no endpoint called `{name}`")).suggest(name, known()));
    }
    require(!on.is_empty(), origin, "`on` is empty")?;
    Ok(on)
}

pub fn load_fix(table: Fix, endpoints: &[Endpoint], origin: Origin) -> InputResult<Layer> {
    if let Some(name) = &table.name {
        check_name(name, &origin.key("name"))?;
    }
    let component = table.component.map(|path| check_inside_path(&path, &origin.key("component")));
    Ok(Layer {
        name: table.name,
        uses: table.uses,
        component: component.transpose()?,
        on: check_selectors(table.on.unwrap_or(Names::One("any".into())), endpoints, &origin.key("on"))?,
        with: to_json(table.with.into()),
        origin: Some(LayerOrigin { config: origin.key("with"), table: origin }),
    })
}

pub fn load_fixes(tables: Vec<Fix>, endpoints: &[Endpoint], origin: &Origin) -> InputResult<Vec<Layer>> {
    let message = format!("a target has at most {MAX_FIXES} fixes");
    require(tables.len() <= MAX_FIXES, &origin.key(MAX_FIXES), message)?;
    check_each(tables, origin, |table, origin| load_fix(table, endpoints, origin))
}

pub fn hand_off_layer(table: toml::Table, origin: Origin) -> Layer {
    let origin = Some(LayerOrigin { table: origin.clone(), config: origin });
    Layer { origin, ..Layer::new("hand-off", vec!["task".into()], to_json(table.into())) }
}

pub fn load_candidates(
    ParsedPack { candidates, provenance, root, .. }: ParsedPack,
    faults: &[Fault],
    endpoints: &[Endpoint],
    files: &Files,
) -> InputResult<Vec<Candidate>> {
    check_each(candidates, &root.key("candidates"), |table, origin| {
        let schema::Candidate { name, faults: wanted, first, uses, component, on, with, replace } = table;
        let wanted = wanted.map(Vec::from).unwrap_or_default();
        // A playbook is written for any target, and may name faults that this one lacks.
        let unknown = wanted.iter().find(|name| faults.iter().all(|fault| fault.name != **name));
        if let Some(unknown) = unknown.filter(|_| provenance == DefinedIn::Manifest) {
            let error = origin.key("for").error(format!("there is no fault called `{unknown}`"));
            return Err(error.suggest(unknown, faults.iter().map(|fault| &fault.name)));
        }
        let mut edits = BTreeMap::new();
        for (path, replacement) in replace {
            let origin = origin.key("replace").key(&path);
            let source = files.read_source(&check_inside_path(&replacement, &origin)?);
            let source = source.map_err(|error| origin.error(error.message))?;
            edits.insert(check_inside_path(&path, &origin)?, source.text.clone());
        }
        let label = name.clone().or(uses.clone()).or_else(|| Some(format!("edit {}", edits.keys().next()?)));
        let Some(label) = label.filter(|_| uses.is_some() || !edits.is_empty()) else {
            return Err(origin.error("a candidate needs `use`, `replace`, or both"));
        };
        check_name(&label, &origin.key("name"))?;
        let fix = uses.map(|uses| Fix { name, uses, component, on, with });
        let fix = fix.map(|fix| load_fix(fix, endpoints, origin)).transpose()?;
        Ok(Candidate { name: label, provenance: provenance.clone(), first, faults: wanted, fix, edits })
    })
}
