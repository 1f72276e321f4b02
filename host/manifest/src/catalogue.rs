//! Collects every fault that a target can name, and decides which of them run.

use bulwark_common::InputError;
use bulwark_common::error::is_similar;
use bulwark_common::limits::MAX_FAULTS_AT_ONCE;
use bulwark_core::fault::{DefinedIn, Fault, Group, Selected};
use bulwark_core::target::{Endpoint, Service};

use crate::InputResult;
use crate::faults::RawFault;
use crate::packs::ParsedPack;

/// Identifies a fault as (index of its pack, index within that pack).
pub type FaultIndex = (usize, usize);

pub struct FaultCatalogue<'a> {
    /// The files that define faults: the manifest, then the target's packs, then the built-in packs.
    pub packs: &'a [ParsedPack],
    pub services: &'a [Service],
    pub endpoints: &'a [Endpoint],
    pub has_backend: bool,
}

impl FaultCatalogue<'_> {
    fn fault_indexes(&self) -> impl Iterator<Item = FaultIndex> {
        self.packs
            .iter()
            .enumerate()
            .flat_map(|(pack, ParsedPack { faults, .. })| (0..faults.len()).map(move |index| (pack, index)))
    }

    fn written_name(&self, (pack, index): FaultIndex) -> &str {
        let table = &self.packs[pack].faults[index];
        table.get("name").or(table.get("use")).and_then(toml::Value::as_str).unwrap_or_default()
    }

    pub(super) fn raw_fault(&self, (pack, index): FaultIndex) -> InputResult<RawFault> {
        RawFault::new(
            self.packs[pack].faults[index].clone(),
            self.packs[pack].root.key("faults").key(index),
            pack,
        )
    }

    /// Finds a fault by `name` or `pack/name`. With `beside`, prefers that pack and searches the manifest.
    pub(super) fn find(
        &self,
        wanted: &str,
        own: FaultIndex,
        beside: Option<usize>,
    ) -> InputResult<FaultIndex> {
        let is_built_in = |pack: usize| matches!(self.packs[pack].provenance, DefinedIn::BuiltIn(_));
        let in_reach = |(pack, _): &FaultIndex| match is_built_in(own.0) {
            // A built-in fault must not change because another pack uses the same name.
            true => is_built_in(*pack),
            false => beside.is_some() || self.packs[*pack].provenance != DefinedIn::Manifest,
        };
        let others = || self.fault_indexes().filter(|fault_index| *fault_index != own).filter(in_reach);
        let is_wanted = |fault_index: &FaultIndex| {
            let bare =
                wanted.strip_prefix(&self.packs[fault_index.0].name).and_then(|rest| rest.strip_prefix('/'));
            [Some(wanted), bare].contains(&Some(self.written_name(*fault_index)))
        };
        others().filter(is_wanted).min_by_key(|(pack, _)| Some(*pack) != beside).ok_or_else(|| {
            let error = InputError::new(format!("no pack has a fault called `{wanted}`"))
                .hint("`bulwark faults --all` lists them");
            let alike: Vec<_> = others()
                .map(|fault_index| self.written_name(fault_index))
                .filter(|name| is_similar(wanted, name))
                .collect();
            if alike.is_empty() { error } else { error.suggest(wanted, alike) }
        })
    }

    /// Whether the manifest refers to this fault with `use`, and so decides how it runs.
    fn is_used_by_manifest(&self, fault_index: FaultIndex, name: &str) -> bool {
        let names = [name.to_owned(), format!("{}/{name}", self.packs[fault_index.0].name)];
        let adopts = |table: &toml::Table| {
            table
                .get("use")
                .and_then(toml::Value::as_str)
                .is_some_and(|used| names.iter().any(|name| name == used))
        };
        fault_index.0 > 0
            && self.packs[0].provenance == DefinedIn::Manifest
            && self.packs[0].faults.iter().any(adopts)
    }

    pub fn faults(&self) -> InputResult<Vec<Fault>> {
        let mut faults: Vec<Fault> = Vec::new();
        for fault_index in self.fault_indexes() {
            let raw = self.resolve_use(self.raw_fault(fault_index)?, fault_index, false, 0)?;
            let pack = &self.packs[fault_index.0];
            let written = raw.name()?.ok_or_else(|| raw.origin.error("the fault needs a `name`"))?;
            let is_used_by_manifest = self.is_used_by_manifest(fault_index, &written);
            let mut name = written.clone();
            while let Some(existing) = faults.iter().find(|fault| fault.name == name) {
                if existing.defined_in == pack.provenance {
                    return Err(raw.origin.key("name").error(format!("two faults are called `{written}`")));
                }
                name = format!("{}/{name}", pack.name);
            }
            let mut fault = self.fault(&raw, name, fault_index)?;
            fault.selected = match raw.get::<Group>("group")? {
                _ if is_used_by_manifest
                    || (fault.implicit && fault.hits(self.endpoints).is_empty() && fault.pick.is_none()) =>
                {
                    Selected::ByName
                }
                // A built-in fault runs with its group only if the target has none of its own in it.
                Some(group)
                    if !pack.is_enabled && faults.iter().any(|own| is_user_fault_in_group(own, group)) =>
                {
                    Selected::ByName
                }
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

    fn fault(&self, raw: &RawFault, name: String, fault_index: FaultIndex) -> InputResult<Fault> {
        let provenance = self.packs[fault_index.0].provenance.clone();
        let implied = !self.is_target_specific(&raw.table, &provenance);
        let (mut parts, mut pick) = (self.parts(raw, &name, fault_index)?, raw.get::<usize>("pick")?);
        let most = if parts.is_empty() { MAX_FAULTS_AT_ONCE } else { parts.len() };
        if pick.is_some_and(|pick| !(1..=most).contains(&pick)) {
            return Err(raw.origin.key("pick").error(format!("`pick` is from 1 to {most}")));
        }
        // A component's fault with no `on` does nothing until the manifest gives it one.
        if implied && raw.table.contains_key("component") && !raw.table.contains_key("on") {
            parts.clear();
        }
        // Do not pick from parts that match no endpoint of this target.
        if pick.is_some() && raw.table.contains_key("together") {
            parts.retain(|part| !part.hits(self.endpoints).is_empty());
            pick = pick.filter(|pick| *pick < parts.len());
        }
        Ok(Fault {
            name,
            about: raw.get("about")?,
            defined_in: provenance,
            selected: Selected::ByName,
            implicit: implied,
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
