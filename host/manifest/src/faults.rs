//! Turns `[[faults]]` tables into faults. The interpreter validates a spec's trigger and steps later.

use bulwark_common::limits::{MAX_FAULTS_AT_ONCE, MAX_USE_DEPTH};
use bulwark_common::source::{Origin, to_json};
use bulwark_core::choice::Site;
use bulwark_core::fault::{DefinedIn, FaultPart, INTERPRETER, PartAction, StateOverride};
use bulwark_core::target::{Api, LayerOrigin};
use serde::de::DeserializeOwned;
use toml::Table;

use crate::catalogue::{FaultCatalogue, FaultIndex};
use crate::{InputResult, check_name, layers, schema};

pub(super) const HOST_KEYS: [&str; 13] = [
    "name",
    "about",
    "use",
    "component",
    "with",
    "on",
    "api",
    "group",
    "state",
    "together",
    "pick",
    "at",
    "permanent",
];
pub const SPEC_KEYS: [&str; 11] = [
    "when",
    "nth",
    "window_ms",
    "times",
    "rate",
    "per",
    "one_endpoint",
    "sticky",
    "lasts_ms",
    "spreads",
    "steps",
];

/// A fault's TOML table with known keys only, before or after merging with the fault that it uses.
pub struct RawFault {
    pub table: Table,
    pub origin: Origin,
    /// The index of the pack in which `together` was written. Its parts may name that pack's faults.
    home_pack: usize,
}

impl RawFault {
    pub fn new(table: Table, origin: Origin, home: usize) -> InputResult<Self> {
        let known = || HOST_KEYS.iter().chain(&SPEC_KEYS);
        match table.keys().find(|key| known().all(|known| known != key)) {
            Some(key) => Err(origin.key(key).error(format!("unknown field `{key}`")).suggest(key, known())),
            None => Ok(Self { table, origin, home_pack: home }),
        }
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> InputResult<Option<T>> {
        let parsed = self.table.get(key).cloned().map(T::deserialize).transpose();
        parsed.map_err(|error| self.origin.key(key).error(error.message()))
    }

    pub fn name(&self) -> InputResult<Option<String>> {
        let name: Option<String> = self.get("name")?.or(self.get("use")?);
        name.iter().try_for_each(|name| check_name(name, &self.origin.key("name"))).map(|()| name)
    }

    /// Reads a key that holds one name or a list of names.
    pub fn list<T: DeserializeOwned>(&self, key: &str) -> InputResult<Option<Vec<T>>> {
        let names = self.get::<schema::Names>(key)?.map(Vec::from);
        let parsed = names
            .map(|names| names.into_iter().map(|name| T::deserialize(toml::Value::from(name))).collect());
        parsed.transpose().map_err(|error: toml::de::Error| self.origin.key(key).error(error.message()))
    }

    fn allow_only(&self, keys: &[&str], kind: &str) -> InputResult<()> {
        match self
            .table
            .keys()
            .find(|key| !["name", "about", "group"].contains(&key.as_str()) && !keys.contains(&key.as_str()))
        {
            Some(key) => Err(self.origin.key(key).error(format!("`{key}` does not go with {kind}"))),
            None => Ok(()),
        }
    }
}

impl FaultCatalogue<'_> {
    /// Merges a table over the fault that it `use`s, never itself (`own`). A part prefers its own pack.
    pub(super) fn resolve_use(
        &self,
        mut raw: RawFault,
        own: FaultIndex,
        is_part: bool,
        depth: usize,
    ) -> InputResult<RawFault> {
        let Some(wanted) = raw.get::<String>("use")?.filter(|_| !raw.table.contains_key("component")) else {
            return Ok(raw);
        };
        let origin = raw.origin.key("use");
        if depth == MAX_USE_DEPTH {
            return Err(origin.error(format!(
                "`use` goes round in a circle, or through more than {MAX_USE_DEPTH} faults"
            )));
        }
        let fault_index = self
            .find(&wanted, own, is_part.then_some(raw.home_pack))
            .map_err(|error| origin.locate(error))?;
        let mut base = self.resolve_use(self.raw_fault(fault_index)?, fault_index, false, depth + 1)?;
        // A fault that is named with `use` runs whatever its group, and its own `on` overrides `api`.
        base.table.remove("group");
        if raw.table.contains_key("on") {
            base.table.remove("api");
        }
        // Changing the trigger or the steps may let an agent outlast the fault.
        if ["times", "nth", "rate", "when", "lasts_ms", "window_ms", "steps"]
            .iter()
            .any(|key| raw.table.contains_key(*key))
        {
            base.table.remove("permanent");
        }
        raw.table.remove("use");
        let home = if raw.table.contains_key("together") { raw.home_pack } else { base.home_pack };
        base.table.extend(raw.table);
        Ok(RawFault { table: base.table, origin: raw.origin, home_pack: home })
    }

    pub(super) fn parts(&self, raw: &RawFault, name: &str, own: FaultIndex) -> InputResult<Vec<FaultPart>> {
        let Some(members) = raw.get::<Vec<toml::Value>>("together")? else {
            return match raw.table.contains_key("pick") {
                true => raw.allow_only(&["pick"], "`pick`").map(|()| Vec::new()),
                false => Ok(vec![self.part(raw, name)?]),
            };
        };
        raw.allow_only(&["together", "pick"], "`together`; give it to one of the parts")?;
        let list = raw.origin.key("together");
        if !(1..=MAX_FAULTS_AT_ONCE).contains(&members.len()) {
            return Err(list.error(format!("`together` lists from 1 to {MAX_FAULTS_AT_ONCE} faults")));
        }
        let mut parts: Vec<FaultPart> = Vec::new();
        for (index, member) in members.into_iter().enumerate() {
            let origin = list.key(index);
            let table = match member {
                toml::Value::Table(table) => table,
                name @ toml::Value::String(_) => Table::from_iter([("use".into(), name)]),
                _ => return Err(origin.error("expected the name of a fault, or its table")),
            };
            let member =
                self.resolve_use(RawFault::new(table, origin.clone(), raw.home_pack)?, own, true, 0)?;
            if member.table.contains_key("together") || member.table.contains_key("pick") {
                return Err(
                    origin.error("a part of `together` cannot have parts of its own; list those here")
                );
            }
            let name = member.name()?.unwrap_or_else(|| format!("{name} {}", index + 1));
            if parts.iter().any(|part| part.name == name) {
                return Err(origin.error(format!("two parts are called `{name}`")));
            }
            parts.push(self.part(&member, &name)?);
        }
        Ok(parts)
    }

    fn part(&self, raw: &RawFault, name: &str) -> InputResult<FaultPart> {
        let at: Option<Vec<Site>> = raw.get("at")?;
        for (index, site) in at.iter().flatten().enumerate() {
            let origin = raw.origin.key("at").key(index);
            if site.chance == 0 {
                return Err(origin.key("chance").error("`chance` counts from 1"));
            }
            let endpoint = site.endpoint.clone().map(schema::Names::One);
            endpoint
                .map(|name| layers::check_selectors(name, self.endpoints, &origin.key("endpoint")))
                .transpose()?;
        }
        let act = if raw.table.contains_key("state") {
            self.state_action(raw, name)?
        } else {
            self.layer_action(raw, name)?
        };
        Ok(FaultPart {
            name: name.into(),
            action: act,
            at,
            permanent: raw.get("permanent")?.unwrap_or_default(),
        })
    }

    fn state_action(&self, raw: &RawFault, name: &str) -> InputResult<PartAction> {
        raw.allow_only(&["state", "rate", "on", "at", "permanent"], "`state`")?;
        let (origin, rate) = (raw.origin.key("state"), raw.get("rate")?.unwrap_or(1.0));
        if !(0.0..=1.0).contains(&rate) {
            return Err(raw.origin.key("rate").error("`rate` is a chance, from 0 to 1"));
        }
        let backed = || self.services.iter().enumerate().filter(|(_, service)| service.backend.is_some());
        let service = match raw.get::<String>("on")? {
            None if self.has_backend => None,
            None => {
                let error =
                    origin.error("`state` changes the `with` of the target's [backend], and it has none");
                return Err(error.hint("for a service's own backend, name the service in `on`"));
            }
            Some(on) => {
                Some(backed().find(|(_, service)| service.name == on).map(|(index, _)| index).ok_or_else(
                    || {
                        let error = raw
                            .origin
                            .key("on")
                            .error(format!("no service called `{on}` has a backend of its own"));
                        error.suggest(&on, backed().map(|(_, service)| &service.name))
                    },
                )?)
            }
        };
        let with = raw
            .get::<Table>("state")?
            .into_iter()
            .flatten()
            .map(|(key, value)| (key, to_json(value)))
            .collect();
        Ok(PartAction::State(StateOverride { name: name.into(), rate, service, with, origin }))
    }

    fn layer_action(&self, raw: &RawFault, name: &str) -> InputResult<PartAction> {
        let (origin, component) = (&raw.origin, raw.get::<String>("component")?);
        let (mut with, on) = (raw.get::<Table>("with")?, raw.get::<schema::Names>("on")?);
        let config = if with.is_some() { origin.key("with") } else { origin.clone() };
        let uses = match component {
            Some(_) => raw
                .get("use")?
                .ok_or_else(|| origin.error("say with `use` which of the component's layers is the fault"))?,
            None if with.is_some() => {
                return Err(config
                    .error("`with` configures a `component`; write a spec's fields in the fault itself"));
            }
            None if on.is_none() => {
                return Err(origin.error("the fault needs `on`: an endpoint, an effect, \"any\" or \"task\""));
            }
            None => INTERPRETER.into(),
        };
        // A compiled fault accepts the same spec fields as its source.
        let spec = raw.table.clone().into_iter().filter(|(key, _)| SPEC_KEYS.contains(&key.as_str()));
        with.get_or_insert_default().extend(spec);
        let table =
            schema::Fix { name: Some(name.into()), uses, component, on, with: with.unwrap_or_default() };
        let mut layer = layers::load_fix(table, self.endpoints, origin.clone())?;
        layer.origin = Some(LayerOrigin { table: origin.clone(), config });
        if let Some(apis) = raw.list::<Api>("api")? {
            let with_api =
                self.endpoints.iter().filter(|endpoint| endpoint.api.is_some_and(|api| apis.contains(&api)));
            layer.on = with_api
                .filter(|endpoint| layer.is_bound_to(endpoint))
                .map(|endpoint| endpoint.name.clone())
                .collect();
        }
        Ok(PartAction::Layer(layer))
    }

    /// Whether the table was written for this target: it is in the manifest, or names one of its endpoints.
    pub(super) fn is_target_specific(&self, table: &Table, provenance: &DefinedIn) -> bool {
        let listed = |key: &str| {
            table
                .get(key)
                .map(|value| value.as_array().cloned().unwrap_or_else(|| vec![value.clone()]))
                .unwrap_or_default()
        };
        *provenance == DefinedIn::Manifest
            || table.contains_key("at")
            || listed("on").iter().filter_map(toml::Value::as_str).any(|on| !layers::SELECTORS.contains(&on))
            || listed("together")
                .iter()
                .filter_map(toml::Value::as_table)
                .any(|part| self.is_target_specific(part, provenance))
    }
}
