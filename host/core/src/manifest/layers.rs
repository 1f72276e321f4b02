//! Faults, fixes and candidates. Each layer checks its own configuration later, when it is loaded.

use std::collections::BTreeMap;

use super::{Checked, check_name, each, inside_path, schema};
use crate::files::Files;
use crate::limits::MAX_FIXES;
use crate::source::{Origin, Source, to_json};
use crate::target::{Candidate, Endpoint, Fault, Layer, LayerOrigin};

/// What `on` may hold besides the names of endpoints.
pub const SELECTORS: [&str; 5] = ["read", "write", "model", "any", "task"];

/// The name of the layer that plays fault specs.
const INTERPRETER: &str = "spec";
const STANDARD_PACK: &str = include_str!("../../../../faults/packs/standard.toml");

pub fn is_standard_fault(name: &str) -> bool {
    let pack = toml::from_str::<schema::Pack>(STANDARD_PACK);
    pack.is_ok_and(|pack| pack.faults.iter().any(|fault| fault.name.as_deref() == Some(name)))
}

fn selectors(on: schema::Names, endpoints: &[Endpoint], origin: &Origin) -> Checked<Vec<String>> {
    let on = Vec::from(on);
    let known = || endpoints.iter().map(|endpoint| endpoint.name.as_str()).chain(SELECTORS);
    match on.iter().find(|name| known().all(|known| known != *name)) {
        Some(unknown) => {
            Err(origin.error(format!("there is no endpoint called `{unknown}`")).suggest(unknown, known()))
        }
        None if on.is_empty() => Err(origin.error("`on` is empty")),
        None => Ok(on),
    }
}

fn fix(table: schema::Fix, endpoints: &[Endpoint], origin: Origin) -> Checked<Layer> {
    table.name.iter().try_for_each(|name| check_name(name, &origin.key("name")))?;
    Ok(Layer {
        name: table.name,
        uses: table.uses,
        component: table.component.map(|path| inside_path(&path, &origin.key("component"))).transpose()?,
        on: selectors(table.on.unwrap_or(schema::Names::One("any".into())), endpoints, &origin.key("on"))?,
        with: to_json(table.with.into()),
        origin: Some(LayerOrigin { config: origin.key("with"), table: origin }),
    })
}

pub fn fixes(tables: Vec<schema::Fix>, endpoints: &[Endpoint], origin: &Origin) -> Checked<Vec<Layer>> {
    if tables.len() > MAX_FIXES {
        return Err(origin.key(MAX_FIXES).error(format!("a target has at most {MAX_FIXES} fixes")));
    }
    each(tables, origin, |table, origin| fix(table, endpoints, origin))
}

pub fn hand_off(table: toml::Table, origin: Origin) -> Layer {
    let origin = Some(LayerOrigin { table: origin.clone(), config: origin });
    Layer { origin, ..Layer::new("hand-off", vec!["task".into()], to_json(table.into())) }
}

pub fn candidates(
    tables: Vec<schema::Candidate>,
    faults: &[Fault],
    endpoints: &[Endpoint],
    files: &Files,
    origin: &Origin,
) -> Checked<Vec<Candidate>> {
    each(tables, origin, |table, origin| {
        let schema::Candidate { name, faults: wanted, uses, component, on, with, replace } = table;
        let wanted = wanted.map(Vec::from).unwrap_or_default();
        if let Some(unknown) = wanted.iter().find(|name| faults.iter().all(|fault| fault.name != **name)) {
            let error = origin.key("for").error(format!("there is no fault called `{unknown}`"));
            return Err(error.suggest(unknown, faults.iter().map(|fault| &fault.name)));
        }
        let mut edits = BTreeMap::new();
        for (path, replacement) in replace {
            let origin = origin.key("replace").key(&path);
            let source = files
                .source(&inside_path(&replacement, &origin)?)
                .map_err(|error| origin.error(error.message))?;
            edits.insert(inside_path(&path, &origin)?, source.text.clone());
        }
        let label = name.clone().or(uses.clone()).or_else(|| Some(format!("edit {}", edits.keys().next()?)));
        let Some(label) = label.filter(|_| uses.is_some() || !edits.is_empty()) else {
            return Err(origin.error("a candidate needs `use`, `replace`, or both"));
        };
        check_name(&label, &origin.key("name"))?;
        let fix = uses
            .map(|uses| fix(schema::Fix { name, uses, component, on, with }, endpoints, origin))
            .transpose()?;
        Ok(Candidate { name: label, faults: wanted, fix, edits })
    })
}

/// The target's own faults or, if it lists none, each standard fault that has an endpoint to strike.
pub fn faults(tables: Vec<schema::Fault>, endpoints: &[Endpoint], origin: &Origin) -> Checked<Vec<Fault>> {
    let pack_source = Source::new("the standard pack", STANDARD_PACK);
    let pack = pack_source.parse::<schema::Pack>()?.faults;
    if tables.is_empty() {
        let mut faults =
            each(pack, &pack_source.at("/faults"), |table, origin| spec_fault(table, endpoints, origin))?;
        faults.retain(|fault| endpoints.iter().any(|endpoint| fault.layer.is_bound_to(endpoint)));
        if faults.is_empty() {
            return Err(
                origin.error("the target has no endpoints and no faults, so there is nothing to attack")
            );
        }
        return Ok(faults.into_iter().map(|fault| Fault { implied: true, ..fault }).collect());
    }
    let faults = each(tables, origin, |table, origin| match (&table.component, &table.uses) {
        (Some(_), _) => component_fault(table, endpoints, origin),
        (None, Some(_)) => spec_fault(overlay(table, &pack, &origin)?, endpoints, origin),
        (None, None) => spec_fault(table, endpoints, origin),
    })?;
    match (0..faults.len())
        .find(|index| faults[..*index].iter().any(|earlier| earlier.name == faults[*index].name))
    {
        Some(index) => Err(origin
            .key(index)
            .key("name")
            .error(format!("two faults are called `{}`", faults[index].name))),
        None => Ok(faults),
    }
}

/// A pack's fault, with whatever the manifest overrides.
fn overlay(table: schema::Fault, pack: &[schema::Fault], origin: &Origin) -> Checked<schema::Fault> {
    let base = pack.iter().find(|fault| fault.name == table.uses).cloned().ok_or_else(|| {
        let wanted = table.uses.as_deref().unwrap_or_default();
        let error = origin.key("use").error(format!("no pack has a fault called `{wanted}`"));
        error.suggest(wanted, pack.iter().filter_map(|fault| fault.name.as_ref()))
    })?;
    Ok(schema::Fault {
        name: table.name.or(base.name),
        about: table.about.or(base.about),
        on: table.on.or(base.on),
        when: table.when.or(base.when),
        times: table.times.or(base.times),
        rate: table.rate.or(base.rate),
        per: table.per.or(base.per),
        one_endpoint: table.one_endpoint.or(base.one_endpoint),
        steps: table.steps.or(base.steps),
        ..table
    })
}

fn spec_fields(table: &schema::Fault) -> toml::Table {
    let schema::Fault { when, times, rate, per, one_endpoint, steps, .. } = table;
    let fields = [
        ("when", when),
        ("times", times),
        ("rate", rate),
        ("per", per),
        ("one_endpoint", one_endpoint),
        ("steps", steps),
    ];
    fields.into_iter().filter_map(|(key, value)| Some((key.into(), value.clone()?))).collect()
}

fn spec_fault(table: schema::Fault, endpoints: &[Endpoint], origin: Origin) -> Checked<Fault> {
    if table.with.is_some() {
        return Err(origin
            .key("with")
            .error("`with` configures a `component`; write a spec's fields in the fault itself"));
    }
    let with = spec_fields(&table);
    let name = table.name.ok_or_else(|| origin.error("the fault needs a `name`"))?;
    let on = table
        .on
        .ok_or_else(|| origin.error("the fault needs `on`: an endpoint, an effect, \"any\" or \"task\""))?;
    let table_as_fix = schema::Fix {
        name: Some(name.clone()),
        uses: INTERPRETER.into(),
        component: None,
        on: Some(on),
        with,
    };
    let layer = fix(table_as_fix, endpoints, origin.clone())?;
    let layer = Layer { origin: Some(LayerOrigin { table: origin.clone(), config: origin }), ..layer };
    Ok(Fault { name, about: table.about, implied: false, layer })
}

fn component_fault(table: schema::Fault, endpoints: &[Endpoint], origin: Origin) -> Checked<Fault> {
    if let Some(key) = spec_fields(&table).keys().next() {
        return Err(origin
            .key(key)
            .error(format!("`{key}` belongs to a fault spec; a `component` is configured by `with`")));
    }
    let uses = table
        .uses
        .ok_or_else(|| origin.error("say with `use` which of the component's layers is the fault"))?;
    let name = table.name.unwrap_or_else(|| uses.clone());
    let (component, on, with) = (table.component, table.on, table.with.unwrap_or_default());
    let layer = fix(schema::Fix { name: Some(name.clone()), uses, component, on, with }, endpoints, origin)?;
    Ok(Fault { name, about: table.about, implied: false, layer })
}
