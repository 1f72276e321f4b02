//! Turns a `[[faults]]` table into its parts. The interpreter validates a spec's trigger and steps later.

use bulwark_common::limits::MAX_FAULTS_AT_ONCE;
use bulwark_common::source::to_json;
use bulwark_core::choice::Site;
use bulwark_core::fault::{FaultPart, INTERPRETER, PartAction, StateOverride};
use bulwark_core::target::{Api, Endpoint, LayerOrigin};
use toml::Table;

use crate::catalogue::{FaultCatalogue, FaultIndex};
use crate::layers::{check_selectors, load_fix};
use crate::raw_fault::RawFault;
use crate::schema::{Fix, Names};
use crate::validate::{InputResult, require};

pub const NEEDS_ON: &str = "the fault needs `on`: an endpoint, an effect, \"any\" or \"task\"";

impl FaultCatalogue<'_> {
    pub fn parts(&self, raw: &RawFault, name: &str, own: FaultIndex) -> InputResult<Vec<FaultPart>> {
        let Some(members) = raw.get::<Vec<toml::Value>>("together")? else {
            return match raw.has("pick") {
                true => raw.allow_only(&["pick"], "`pick`").map(|()| Vec::new()),
                false => Ok(vec![self.part(raw, name)?]),
            };
        };
        raw.allow_only(&["together", "pick"], "`together`; give it to one of the parts")?;
        let list = raw.origin.key("together");
        let message = format!("`together` lists from 1 to {MAX_FAULTS_AT_ONCE} faults");
        require((1..=MAX_FAULTS_AT_ONCE).contains(&members.len()), &list, message)?;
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
            let message = "a part of `together` cannot have parts of its own; list those here";
            require(!member.has("together") && !member.has("pick"), &origin, message)?;
            let name = member.name()?.unwrap_or_else(|| format!("{name} {}", index + 1));
            let is_first = parts.iter().all(|part| part.name != name);
            require(is_first, &origin, format!("two parts are called `{name}`"))?;
            parts.push(self.part(&member, &name)?);
        }
        Ok(parts)
    }

    fn part(&self, raw: &RawFault, name: &str) -> InputResult<FaultPart> {
        let at: Option<Vec<Site>> = raw.get("at")?;
        for (index, site) in at.iter().flatten().enumerate() {
            let origin = raw.origin.key("at").key(index);
            require(site.chance > 0, &origin.key("chance"), "`chance` counts from 1")?;
            if let Some(name) = &site.endpoint {
                check_selectors(Names::One(name.clone()), self.endpoints, &origin.key("endpoint"))?;
            }
        }
        let action =
            if raw.has("state") { self.state_action(raw, name)? } else { self.layer_action(raw, name)? };
        Ok(FaultPart { name: name.into(), action, at, permanent: raw.get("permanent")?.unwrap_or_default() })
    }

    fn state_action(&self, raw: &RawFault, name: &str) -> InputResult<PartAction> {
        raw.allow_only(&["state", "rate", "on", "at", "permanent"], "`state`")?;
        let (origin, rate) = (raw.origin.key("state"), raw.get("rate")?.unwrap_or(1.0));
        require((0.0..=1.0).contains(&rate), &raw.origin.key("rate"), "`rate` is a chance, from 0 to 1")?;
        let backed = || self.services.iter().enumerate().filter(|(_, service)| service.backend.is_some());
        let service = match raw.get::<String>("on")? {
            None if self.has_backend => None,
            None => {
                let error =
                    origin.error("`state` changes the `with` of the target's [backend], and it has none");
                return Err(error.hint("for a service's own backend, name the service in `on`"));
            }
            Some(on) => {
                let Some((index, _)) = backed().find(|(_, service)| service.name == on) else {
                    let message = format!("no service called `{on}` has a backend of its own");
                    let names = backed().map(|(_, service)| &service.name);
                    return Err(raw.origin.key("on").error(message).suggest(&on, names));
                };
                Some(index)
            }
        };
        let with = raw.get::<Table>("state")?.unwrap_or_default();
        let with = with.into_iter().map(|(key, value)| (key, to_json(value))).collect();
        Ok(PartAction::State(StateOverride { name: name.into(), rate, service, with, origin }))
    }

    fn layer_action(&self, raw: &RawFault, name: &str) -> InputResult<PartAction> {
        let (origin, component) = (&raw.origin, raw.get::<String>("component")?);
        let (with, on) = (raw.get::<Table>("with")?, raw.get::<Names>("on")?);
        let config = if with.is_some() { origin.key("with") } else { origin.clone() };
        let uses = if component.is_some() {
            raw.get("use")?
                .ok_or_else(|| origin.error("say with `use` which of the component's layers is the fault"))?
        } else {
            let message = "`with` configures a `component`; write a spec's fields in the fault itself";
            require(with.is_none(), &config, message)?;
            require(on.is_some(), origin, NEEDS_ON)?;
            INTERPRETER.into()
        };
        // A compiled fault accepts the same spec fields as its source.
        let with = with.into_iter().flatten().chain(raw.spec()).collect();
        let table = Fix { name: Some(name.into()), uses, component, on, with };
        let mut layer = load_fix(table, self.endpoints, origin.clone())?;
        layer.origin = Some(LayerOrigin { table: origin.clone(), config });
        if let Some(apis) = raw.list::<Api>("api")? {
            let has_api = |endpoint: &&Endpoint| endpoint.api.is_some_and(|api| apis.contains(&api));
            let bound = self.endpoints.iter().filter(has_api).filter(|endpoint| layer.is_bound_to(endpoint));
            layer.on = bound.map(|endpoint| endpoint.name.clone()).collect();
        }
        Ok(PartAction::Layer(layer))
    }
}
