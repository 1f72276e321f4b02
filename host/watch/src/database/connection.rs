//! Creates, opens and locks the database, and keeps how far each source has been read.

use std::fs::{DirBuilder, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use bulwark_common::{InputError, SCHEMA};
use rusqlite::{Connection, Params, TransactionBehavior};
use serde::Serialize;
use serde::de::DeserializeOwned;

const DATABASE: &str = "cases.sqlite";
const TABLES: &str = "
    CREATE TABLE traces (key INTEGER PRIMARY KEY AUTOINCREMENT, agent TEXT NOT NULL, id TEXT NOT NULL, run TEXT,
        spans INTEGER NOT NULL DEFAULT 0, bytes INTEGER NOT NULL DEFAULT 0, seen_ms INTEGER NOT NULL, waiting_ms INTEGER,
        logged INTEGER NOT NULL DEFAULT 0, is_clean INTEGER NOT NULL DEFAULT 0, UNIQUE (agent, id));
    CREATE INDEX waiting ON traces (key) WHERE waiting_ms IS NOT NULL;
    CREATE INDEX by_age ON traces (seen_ms);
    CREATE TABLE spans (trace INTEGER NOT NULL REFERENCES traces ON DELETE CASCADE, id TEXT NOT NULL, body TEXT NOT NULL,
        UNIQUE (trace, id));
    CREATE TABLE cases (id INTEGER PRIMARY KEY, agent TEXT NOT NULL, trace TEXT NOT NULL, run TEXT, state INTEGER NOT NULL,
        due_ms INTEGER NOT NULL DEFAULT 0, is_to_release INTEGER NOT NULL DEFAULT 0,
        is_false_alarm INTEGER NOT NULL DEFAULT 0, heading TEXT NOT NULL, patch TEXT NOT NULL, body TEXT NOT NULL);
    CREATE INDEX by_trace ON cases (agent, trace);
    CREATE INDEX by_run ON cases (agent, run);
    CREATE INDEX by_state ON cases (state);
    CREATE TABLE places (source TEXT PRIMARY KEY, place TEXT NOT NULL);";

pub struct WatchDatabase(pub(super) Connection);

/// Returns the watchdog's folder within `--out`.
pub(crate) fn watch_folder(out: &Path) -> PathBuf {
    out.join("watch")
}

/// Returns the temporary folder for replays. The next watchdog removes what a killed one left there.
pub fn scratch_folder(out: &Path) -> PathBuf {
    watch_folder(out).join("tmp")
}

impl WatchDatabase {
    fn connect(path: &Path) -> Result<Self> {
        let open = || {
            let mut connection = Connection::open(path)?;
            connection.busy_timeout(Duration::from_secs(60))?;
            connection.set_transaction_behavior(TransactionBehavior::Immediate);
            let version: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
            connection.execute_batch("PRAGMA foreign_keys = ON; PRAGMA synchronous = FULL;")?;
            Ok::<_, rusqlite::Error>((connection, version))
        };
        let refuse = |cause: String| InputError::new(format!("cannot open {}: {cause}", path.display()));
        match open().map_err(|error| refuse(error.to_string()))? {
            (_, version) if version > SCHEMA => {
                Err(refuse(format!("its schema is {version}, and this Bulwark reads {SCHEMA}"))
                    .hint("upgrade Bulwark, or choose another folder with `--out`")
                    .into())
            }
            (connection, _) => Ok(Self(connection)),
        }
    }

    fn has_tables(&self) -> Result<bool> {
        Ok(self.0.pragma_query_value(None, "user_version", |row| row.get::<_, u32>(0))? > 0)
    }

    fn with_tables(self) -> Result<Self> {
        if !self.has_tables()? {
            let create = format!("BEGIN; {TABLES} PRAGMA user_version = {SCHEMA}; COMMIT;");
            self.0.execute_batch(&format!("PRAGMA journal_mode = WAL; {create}"))?;
        }
        Ok(self)
    }

    /// Opens the database. Returns `None` if no watchdog has used this `--out`.
    pub fn open(out: &Path) -> Result<Option<Self>> {
        let path = watch_folder(out).join(DATABASE);
        if !path.exists() {
            return Ok(None);
        }
        let database = Self::connect(&path)?;
        Ok(database.has_tables()?.then_some(database))
    }

    /// Opens a temporary database, which is deleted when it is dropped.
    pub(crate) fn temporary() -> Result<Self> {
        Self::connect(Path::new(""))?.with_tables()
    }

    /// Creates the database if needed, and locks out other watchdogs while the returned file is open.
    pub(crate) fn create_and_lock(out: &Path) -> Result<File> {
        let (folder, mut private) = (watch_folder(out), DirBuilder::new());
        // Only the owner may open the folder, since it holds production data.
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut private, 0o700);
        let lock = private.recursive(true).create(&folder).and_then(|()| File::create(folder.join("lock")));
        let shown = folder.display();
        let lock = lock.map_err(|error| {
            InputError::new(format!("cannot write in {shown}: {error}"))
                .hint("choose another folder with `--out`")
        })?;
        let in_use = InputError::new(format!("another watchdog is using {shown}"));
        lock.try_lock().map_err(|_| in_use.hint("give each its own `--out`"))?;
        Self::connect(&folder.join(DATABASE))?.with_tables()?;
        let _ = std::fs::remove_dir_all(scratch_folder(out));
        Ok(lock)
    }

    pub(crate) fn read_position<T: DeserializeOwned + Default>(&self, source: &str) -> Result<T> {
        Ok(self.query_json("SELECT place FROM places WHERE source = ?", [source])?.pop().unwrap_or_default())
    }

    pub(crate) fn save_position(&self, source: &str, position: &impl Serialize) -> Result<()> {
        self.0.execute("REPLACE INTO places VALUES (?, ?)", [source, &serde_json::to_string(position)?])?;
        Ok(())
    }

    /// Runs a query, and parses the first column of each row as JSON.
    pub(super) fn query_json<T: DeserializeOwned>(&self, sql: &str, values: impl Params) -> Result<Vec<T>> {
        let mut query = self.0.prepare(sql)?;
        let rows = query.query_map(values, |row| row.get::<_, String>(0))?;
        rows.map(|text| serde_json::from_str(&text?).context("the watchdog's database is damaged")).collect()
    }
}
