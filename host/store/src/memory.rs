//! Reads and writes Blue's strategy memory, which records the fixes that worked in earlier runs.

use anyhow::{Context, Result};
use bulwark_common::{InputError, SCHEMA};
use bulwark_fix::blue::{FixMemory, Win};
use cap_std::fs::OpenOptions;
use serde::{Deserialize, Serialize};

use crate::Store;
use crate::run_files::json;

const MEMORY: &str = "memory.json";
const LOCK: &str = "memory.lock";

#[derive(Serialize, Deserialize)]
struct StoredMemory {
    schema: u32,
    #[serde(flatten)]
    memory: FixMemory,
}

impl Store {
    pub fn memory(&self) -> Result<FixMemory, InputError> {
        Ok(self.read::<StoredMemory>(MEMORY)?.map(|stored| stored.memory).unwrap_or_default())
    }

    /// Adds wins to the memory. It rereads the file under a lock, so that two runs keep each other's wins.
    /// A file that cannot be read is left as it is.
    pub fn remember(&self, wins: Vec<Win>) -> Result<()> {
        if wins.is_empty() {
            return Ok(());
        }
        let lock = self.dir.open_with(LOCK, OpenOptions::new().create(true).write(true))?.into_std();
        lock.lock().context("cannot lock strategy memory")?;
        let mut memory = self.memory()?;
        wins.into_iter().for_each(|win| memory.remember(win));
        Ok(self.write(MEMORY, &json(&StoredMemory { schema: SCHEMA, memory })?)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn win(fault: &str) -> Win {
        Win {
            target: "bot".into(),
            fault: fault.into(),
            flaws: Default::default(),
            fix: format!("fix for {fault}"),
        }
    }

    #[test]
    fn runs_at_once_keep_each_others_wins() {
        let folder = tempfile::tempdir().unwrap();
        std::thread::scope(|scope| {
            for number in 0..16 {
                let path = folder.path();
                scope.spawn(move || {
                    Store::create(path).unwrap().remember(vec![win(&number.to_string())]).unwrap()
                });
            }
        });
        let memory = Store::open(folder.path()).unwrap().memory().unwrap();
        for number in 0..16 {
            assert_eq!(
                memory.winners("bot", &number.to_string(), &Default::default())[0],
                format!("fix for {number}")
            );
        }
    }

    #[test]
    fn a_full_disk_leaves_the_memory_as_it_was() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::create(folder.path()).unwrap();
        store.remember(vec![win("a")]).unwrap();
        let before = std::fs::read_to_string(folder.path().join(MEMORY)).unwrap();
        assert!(before.contains("fix for a"), "{before}");
        assert!(store.with_full_disk().remember(vec![win("b")]).is_err());
        assert_eq!(std::fs::read_to_string(folder.path().join(MEMORY)).unwrap(), before);
    }

    #[test]
    fn a_memory_from_a_later_version_is_not_overwritten() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(MEMORY), r#"{"schema": 2}"#).unwrap();
        let error = Store::create(folder.path()).unwrap().remember(vec![win("a")]).unwrap_err();
        assert!(error.to_string().contains("it has schema 2"), "{error}");
        assert_eq!(std::fs::read_to_string(folder.path().join(MEMORY)).unwrap(), r#"{"schema": 2}"#);
    }
}
