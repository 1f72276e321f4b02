//! Collects every fault that a target can name, and decides which of them run.

use std::slice::from_ref;

use bulwark_common::limits::MAX_FAULTS_AT_ONCE;
use bulwark_core::fault::{DefinedIn, Fault, Group, Selected};
use toml::{Table, Value};

use crate::SELECTORS;
use crate::catalogue::{FaultCatalogue, FaultIndex};
use crate::raw_fault::RawFault;
use crate::validate::{InputResult, require};

impl FaultCatalogue<'_> {
    /// Whether the manifest refers to this fault with `use`, and so decides how it runs.
    fn is_used_by_manifest(&self, index: FaultIndex, name: &str) -> bool {
        let names = [name.to_owned(), format!("{}/{name}", self.packs[index.0].name)];
        let mut used = self.packs[0].faults.iter().filter_map(|table| table.get("use")?.as_str());
        index.0 > 0
            && self.packs[0].provenance == DefinedIn::Manifest
            && used.any(|used| names.iter().any(|name| name == used))
    }

    pub fn faults(&self) -> InputResult<Vec<Fault>> {
        let mut faults: Vec<Fault> = Vec::new();
        for index in self.indexes() {
            let raw = self.resolve_use(self.raw_fault(index)?, index, false, 0)?;
            let pack = &self.packs[index.0];
            let written = raw.name()?.ok_or_else(|| raw.origin.error("the fault needs a `name`"))?;
            let is_used_by_manifest = self.is_used_by_manifest(index, &written);
            let mut name = written.clone();
            while let Some(existing) = faults.iter().find(|fault| fault.name == name) {
                let message = format!("two faults are called `{written}`");
                require(existing.defined_in != pack.provenance, &raw.origin.key("name"), message)?;
                name = format!("{}/{name}", pack.name);
            }
            let mut fault = self.fault(&raw, name, index)?;
            let hits_nothing =
                fault.implicit && fault.hits(self.endpoints).is_empty() && fault.pick.is_none();
            let has_own = |group| faults.iter().any(|own| is_user_fault_in_group(own, group));
            fault.selected = match raw.get::<Group>("group")? {
                _ if is_used_by_manifest || hits_nothing => Selected::ByName,
                // A built-in fault runs with its group only if the target has none of its own in it.
                Some(group) if !pack.is_enabled && has_own(group) => Selected::ByName,
                Some(group) => Selected::With(group),
                None if pack.is_enabled => Selected::Always,
                None => Selected::ByName,
            };
            if !is_used_by_manifest || fault.name == written {
                faults.push(fault);
            }
        }
        fill_picks_without_parts(&mut faults);
        Ok(faults)
    }

    fn fault(&self, raw: &RawFault, name: String, index: FaultIndex) -> InputResult<Fault> {
        let defined_in = self.packs[index.0].provenance.clone();
        let implicit = defined_in != DefinedIn::Manifest && !is_target_specific(&raw.table);
        let (mut parts, mut pick) = (self.parts(raw, &name, index)?, raw.get::<usize>("pick")?);
        let most = if parts.is_empty() { MAX_FAULTS_AT_ONCE } else { parts.len() };
        let is_in_range = pick.is_none_or(|pick| (1..=most).contains(&pick));
        require(is_in_range, &raw.origin.key("pick"), format!("`pick` is from 1 to {most}"))?;
        // A component's fault with no `on` does nothing until the manifest gives it one.
        if implicit && raw.has("component") && !raw.has("on") {
            parts.clear();
        }
        // Do not pick from parts that match no endpoint of this target.
        if pick.is_some() && raw.has("together") {
            parts.retain(|part| !part.hits(self.endpoints).is_empty());
            pick = pick.filter(|pick| *pick < parts.len());
        }
        Ok(Fault {
            name,
            about: raw.get("about")?,
            defined_in,
            selected: Selected::ByName,
            implicit,
            parts,
            pick,
        })
    }
}

fn is_user_fault_in_group(fault: &Fault, group: Group) -> bool {
    fault.selected == Selected::With(group) && !matches!(fault.defined_in, DefinedIn::BuiltIn(_))
}

/// Fills each fault that has `pick` but no `together` with the single faults that always run.
fn fill_picks_without_parts(faults: &mut [Fault]) {
    let singles = faults.iter().filter(|fault| {
        fault.selected == Selected::Always && fault.parts.len() == 1 && fault.parts[0].name == fault.name
    });
    let parts: Vec<_> = singles.map(|fault| fault.parts[0].clone()).collect();
    for fault in faults.iter_mut().filter(|fault| fault.parts.is_empty()) {
        match fault.pick {
            Some(pick) if pick <= parts.len() => fault.parts.clone_from(&parts),
            _ if fault.implicit => fault.selected = Selected::ByName,
            _ => {}
        }
    }
}

/// Whether a pack's table was written for one target, since it names an endpoint or a call.
fn is_target_specific(table: &Table) -> bool {
    let listed =
        |key| table.get(key).map_or(&[][..], |value| value.as_array().map_or(from_ref(value), Vec::as_slice));
    table.contains_key("at")
        || listed("on").iter().filter_map(Value::as_str).any(|on| !SELECTORS.contains(&on))
        || listed("together").iter().filter_map(Value::as_table).any(is_target_specific)
}
