//! The SQLite file in which fixes keep values across runs, and across restarts of shield.
//! Expired values are deleted when shield starts, and while it serves.

use std::fs::OpenOptions;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bulwark_common::InputError;
use bulwark_sim::FixStore;
use parking_lot::Mutex;
use rusqlite::{Connection, OptionalExtension, TransactionBehavior, params};

const FORMAT_VERSION: u32 = 1;
/// How long to wait for another shield that is writing to the same file.
const LOCK_WAIT: Duration = Duration::from_secs(10);
const TABLES: &str = "
    CREATE TABLE IF NOT EXISTS kept (key TEXT PRIMARY KEY, value BLOB NOT NULL, until_ms INTEGER NOT NULL);
    CREATE INDEX IF NOT EXISTS kept_by_time ON kept (until_ms);";
const READ: &str = "SELECT value FROM kept WHERE key = ?1 AND until_ms > ?2";
const ANY_EXPIRED: &str = "SELECT EXISTS (SELECT 1 FROM kept WHERE until_ms <= unixepoch() * 1000)";
const DELETE_EXPIRED: &str = "DELETE FROM kept WHERE until_ms <= unixepoch() * 1000";

pub struct StateFile(Mutex<Connection>);

/// The part of the file that one run may use.
pub struct RunStore {
    /// It is `None` if no fix said at the start that it keeps values.
    pub file: Option<Arc<StateFile>>,
    /// Keeps apart the values of different targets, and of a server's different conversations.
    pub prefix: String,
}

fn connect(path: &Path) -> Result<Connection> {
    path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
    let mut options = OpenOptions::new();
    // The file holds the bodies of writes and of their replies.
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.create(true).append(true).open(path)?;
    let mut connection = Connection::open(path)?;
    connection.busy_timeout(LOCK_WAIT)?;
    let setup = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    let version: u32 = setup.pragma_query_value(None, "user_version", |row| row.get(0))?;
    ensure!(version <= FORMAT_VERSION, "it is of version {version}, and this Bulwark knows {FORMAT_VERSION}");
    setup.execute_batch(TABLES)?;
    setup.pragma_update(None, "user_version", FORMAT_VERSION)?;
    setup.commit()?;
    // This only makes changes faster. It fails if another shield has the file open, which has then set it.
    let _ = connection.pragma_update(None, "journal_mode", "WAL");
    connection.pragma_update(None, "synchronous", "FULL")?;
    connection.pragma_update(None, "secure_delete", true)?;
    Ok(connection)
}

impl StateFile {
    pub fn open(path: &Path) -> Result<Self, InputError> {
        connect(path).map(|connection| Self(connection.into())).map_err(|error| {
            InputError::new(format!("cannot keep what the fixes have sent in {}: {error:#}", path.display()))
                .hint("name a file on a disk that outlasts a restart, with `--state`")
        })
    }

    pub fn delete_expired(&self) -> Result<()> {
        let connection = self.0.lock();
        // Looking first takes no lock from the other shields.
        if connection.query_row(ANY_EXPIRED, [], |row| row.get(0))? {
            connection.execute(DELETE_EXPIRED, [])?;
        }
        Ok(())
    }
}

fn read(connection: &Connection, key: &str, now_ms: u64) -> Result<Option<Vec<u8>>> {
    Ok(connection.query_row(READ, params![key, now_ms as i64], |row| row.get(0)).optional()?)
}

impl RunStore {
    fn file(&self) -> Result<&StateFile> {
        self.file.as_deref().context("shield has opened no file for it")
    }
}

impl FixStore for RunStore {
    fn get(&self, key: &str, now_ms: u64) -> Result<Option<Vec<u8>>> {
        read(&self.file()?.0.lock(), &format!("{}{key}", self.prefix), now_ms)
    }

    fn compare_and_set(
        &self,
        key: &str,
        expected: Option<&[u8]>,
        value: &[u8],
        now_ms: u64,
        until_ms: u64,
    ) -> Result<bool> {
        let (mut connection, key) = (self.file()?.0.lock(), format!("{}{key}", self.prefix));
        let change = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        if read(&change, &key, now_ms)?.as_deref() != expected {
            return Ok(false);
        }
        change.execute("REPLACE INTO kept VALUES (?1, ?2, ?3)", params![key, value, until_ms as i64])?;
        Ok(change.commit().map(|()| true)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn store(path: &Path, prefix: &str) -> RunStore {
        RunStore { file: Some(StateFile::open(path).unwrap().into()), prefix: prefix.into() }
    }

    #[test]
    fn a_value_outlasts_its_shield_until_it_expires() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/state.sqlite");
        assert!(store(&path, "a").compare_and_set("k", None, b"1", 0, 100).unwrap());
        let (one, other) = (store(&path, "a"), store(&path, "a"));
        assert!(!one.compare_and_set("k", None, b"2", 0, 100).unwrap());
        assert!(other.compare_and_set("k", Some(b"1"), b"3", 0, 100).unwrap());
        assert!(!one.compare_and_set("k", Some(b"1"), b"4", 0, 100).unwrap());
        assert_eq!([one.get("k", 99).unwrap(), one.get("k", 100).unwrap()], [Some(b"3".into()), None]);
        assert_eq!(store(&path, "b").get("k", 0).unwrap(), None);

        assert!(one.compare_and_set("new", None, b"5", 100, u64::MAX >> 1).unwrap());
        one.file().unwrap().delete_expired().unwrap();
        assert_eq!([one.get("k", 0).unwrap(), one.get("new", 0).unwrap()], [None, Some(b"5".into())]);
    }

    #[test]
    fn a_file_of_another_kind_or_version_is_refused_and_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        let (newer, text) = (folder.path().join("newer"), folder.path().join("text"));
        Connection::open(&newer).unwrap().pragma_update(None, "user_version", 2).unwrap();
        assert!(
            StateFile::open(&newer)
                .err()
                .unwrap()
                .message
                .ends_with("it is of version 2, and this Bulwark knows 1")
        );
        std::fs::write(&text, "some notes of mine, which are no database").unwrap();
        assert!(StateFile::open(&text).err().unwrap().message.contains("not a database"));
        assert_eq!(std::fs::read_to_string(text).unwrap(), "some notes of mine, which are no database");
    }
}
