//! A `[[faults]]` table as it was written, and the keys that it may have.

use bulwark_common::source::Origin;
use serde::de::DeserializeOwned;
use toml::Table;

use crate::schema::Names;
use crate::validate::{InputResult, check_keys, check_name};

pub const HOST_KEYS: &str =
    "name about use component with on api group state together pick at permanent ignored_by_model";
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
    pub home_pack: usize,
}

impl RawFault {
    pub fn new(table: Table, origin: Origin, home_pack: usize) -> InputResult<Self> {
        check_keys(table.keys(), &Vec::from_iter(HOST_KEYS.split(' ').chain(SPEC_KEYS)), &origin)?;
        Ok(Self { table, origin, home_pack })
    }

    pub fn has(&self, key: &str) -> bool {
        self.table.contains_key(key)
    }

    /// Returns the trigger and the steps, which are for the interpreter.
    pub fn spec(&self) -> Table {
        self.table.clone().into_iter().filter(|(key, _)| SPEC_KEYS.contains(&key.as_str())).collect()
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> InputResult<Option<T>> {
        let parsed = self.table.get(key).cloned().map(T::deserialize).transpose();
        parsed.map_err(|error| self.origin.key(key).error(error.message()))
    }

    pub fn name(&self) -> InputResult<Option<String>> {
        let name: Option<String> = self.get("name")?.or(self.get("use")?);
        name.map(|name| check_name(&name, &self.origin.key("name")).map(|()| name)).transpose()
    }

    /// Reads a key that holds one name or a list of names.
    pub fn list<T: DeserializeOwned>(&self, key: &str) -> InputResult<Option<Vec<T>>> {
        let names = self.get::<Names>(key)?.map(Vec::from);
        let parsed = names
            .map(|names| names.into_iter().map(|name| T::deserialize(toml::Value::from(name))).collect());
        parsed.transpose().map_err(|error: toml::de::Error| self.origin.key(key).error(error.message()))
    }

    pub fn allow_only(&self, keys: &[&str], kind: &str) -> InputResult<()> {
        let is_allowed = |key: &str| matches!(key, "name" | "about" | "group") || keys.contains(&key);
        let Some(key) = self.table.keys().find(|key| !is_allowed(key)) else { return Ok(()) };
        Err(self.origin.key(key).error(format!("`{key}` does not go with {kind}")))
    }
}
