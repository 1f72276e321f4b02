//! Collects every fault that a target can name, and decides which of them run.

use bulwark_common::InputError;
use bulwark_common::error::is_like;
use bulwark_common::limits::MAX_FAULTS_AT_ONCE;
use bulwark_core::fault::{Enlisted, Fault, Group, Provenance};
use bulwark_core::target::{Endpoint, Service};

use crate::Checked;
use crate::faults::Draft;
use crate::packs::Book;

/// Identifies a fault as (index of its pack, index within that pack).
pub type Spot = (usize, usize);

pub struct Catalogue<'a> {
    /// The files that define faults: the manifest, then the target's packs, then the built-in packs.
    pub books: &'a [Book],
    pub services: &'a [Service],
    pub endpoints: &'a [Endpoint],
    pub has_backend: bool,
}

impl Catalogue<'_> {
    fn spots(&self) -> impl Iterator<Item = Spot> {
        self.books
            .iter()
            .enumerate()
            .flat_map(|(book, Book { faults, .. })| (0..faults.len()).map(move |index| (book, index)))
    }

    fn written_name(&self, (book, index): Spot) -> &str {
        let table = &self.books[book].faults[index];
        table.get("name").or(table.get("use")).and_then(toml::Value::as_str).unwrap_or_default()
    }

    pub(super) fn draft(&self, (book, index): Spot) -> Checked<Draft> {
        Draft::new(
            self.books[book].faults[index].clone(),
            self.books[book].root.key("faults").key(index),
            book,
        )
    }

    /// Finds a fault by `name` or `pack/name`. With `beside`, prefers that pack and searches the manifest.
    pub(super) fn find(&self, wanted: &str, own: Spot, beside: Option<usize>) -> Checked<Spot> {
        let is_built_in = |book: usize| matches!(self.books[book].provenance, Provenance::BuiltIn(_));
        let in_reach = |(book, _): &Spot| match is_built_in(own.0) {
            // A built-in fault must not change because another pack uses the same name.
            true => is_built_in(*book),
            false => beside.is_some() || self.books[*book].provenance != Provenance::Manifest,
        };
        let others = || self.spots().filter(|spot| *spot != own).filter(in_reach);
        let is_wanted = |spot: &Spot| {
            let bare = wanted.strip_prefix(&self.books[spot.0].name).and_then(|rest| rest.strip_prefix('/'));
            [Some(wanted), bare].contains(&Some(self.written_name(*spot)))
        };
        others().filter(is_wanted).min_by_key(|(book, _)| Some(*book) != beside).ok_or_else(|| {
            let error = InputError::new(format!("no pack has a fault called `{wanted}`"))
                .hint("`bulwark faults --all` lists them");
            let alike: Vec<_> =
                others().map(|spot| self.written_name(spot)).filter(|name| is_like(wanted, name)).collect();
            if alike.is_empty() { error } else { error.suggest(wanted, alike) }
        })
    }

    /// Whether the manifest refers to this fault with `use`, and so decides how it runs.
    fn is_adopted(&self, spot: Spot, name: &str) -> bool {
        let names = [name.to_owned(), format!("{}/{name}", self.books[spot.0].name)];
        let adopts = |table: &toml::Table| {
            table
                .get("use")
                .and_then(toml::Value::as_str)
                .is_some_and(|used| names.iter().any(|name| name == used))
        };
        spot.0 > 0
            && self.books[0].provenance == Provenance::Manifest
            && self.books[0].faults.iter().any(adopts)
    }

    pub fn faults(&self) -> Checked<Vec<Fault>> {
        let mut faults: Vec<Fault> = Vec::new();
        for spot in self.spots() {
            let draft = self.overlay(self.draft(spot)?, spot, false, 0)?;
            let book = &self.books[spot.0];
            let written = draft.name()?.ok_or_else(|| draft.origin.error("the fault needs a `name`"))?;
            let is_adopted = self.is_adopted(spot, &written);
            let mut name = written.clone();
            while let Some(rival) = faults.iter().find(|fault| fault.name == name) {
                if rival.provenance == book.provenance {
                    return Err(draft.origin.key("name").error(format!("two faults are called `{written}`")));
                }
                name = format!("{}/{name}", book.name);
            }
            let mut fault = self.fault(&draft, name, spot)?;
            fault.enlisted = match draft.get::<Group>("group")? {
                _ if is_adopted
                    || (fault.implied && fault.hits(self.endpoints).is_empty() && fault.pick.is_none()) =>
                {
                    Enlisted::ByName
                }
                // A built-in fault runs with its group only if the target has none of its own in it.
                Some(group) if !book.is_open && faults.iter().any(|own| is_own_in(own, group)) => {
                    Enlisted::ByName
                }
                Some(group) => Enlisted::With(group),
                None if book.is_open => Enlisted::Always,
                None => Enlisted::ByName,
            };
            if !is_adopted || fault.name == written {
                faults.push(fault);
            }
        }
        fill_open_picks(&mut faults);
        Ok(faults)
    }

    fn fault(&self, draft: &Draft, name: String, spot: Spot) -> Checked<Fault> {
        let provenance = self.books[spot.0].provenance.clone();
        let implied = !self.is_bespoke(&draft.table, &provenance);
        let (mut parts, mut pick) = (self.parts(draft, &name, spot)?, draft.get::<usize>("pick")?);
        let most = if parts.is_empty() { MAX_FAULTS_AT_ONCE } else { parts.len() };
        if pick.is_some_and(|pick| !(1..=most).contains(&pick)) {
            return Err(draft.origin.key("pick").error(format!("`pick` is from 1 to {most}")));
        }
        // A component's fault with no `on` does nothing until the manifest gives it one.
        if implied && draft.table.contains_key("component") && !draft.table.contains_key("on") {
            parts.clear();
        }
        // Do not pick from parts that match no endpoint of this target.
        if pick.is_some() && draft.table.contains_key("together") {
            parts.retain(|part| !part.hits(self.endpoints).is_empty());
            pick = pick.filter(|pick| *pick < parts.len());
        }
        Ok(Fault {
            name,
            about: draft.get("about")?,
            provenance,
            enlisted: Enlisted::ByName,
            implied,
            parts,
            pick,
        })
    }
}

fn is_own_in(fault: &Fault, group: Group) -> bool {
    fault.enlisted == Enlisted::With(group) && !matches!(fault.provenance, Provenance::BuiltIn(_))
}

/// Fills each fault that has `pick` but no `together` with the single faults that always run.
fn fill_open_picks(faults: &mut [Fault]) {
    let singles = faults.iter().filter(|fault| {
        fault.enlisted == Enlisted::Always && fault.parts.len() == 1 && fault.parts[0].name == fault.name
    });
    let parts: Vec<_> = singles.map(|fault| fault.parts[0].clone()).collect();
    for fault in faults.iter_mut().filter(|fault| fault.parts.is_empty()) {
        match fault.pick {
            Some(pick) if pick <= parts.len() => fault.parts.clone_from(&parts),
            _ if fault.implied => fault.enlisted = Enlisted::ByName,
            _ => {}
        }
    }
}
