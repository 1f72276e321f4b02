//! Opens the store's folder, and reads and writes the files in it.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use bulwark_common::atomic::WriteOptions;
use bulwark_common::{InputError, SCHEMA};
use cap_std::ambient_authority;
use cap_std::fs::Dir;
use serde::Deserialize;
use serde::de::DeserializeOwned;

/// The store's folder, unless `--out` names another.
pub const DEFAULT_OUT: &str = ".bulwark";
pub const RUNS: &str = "runs";
pub const TEMP_FOLDER: &str = "tmp";

pub struct Store {
    pub(crate) path: PathBuf,
    pub(crate) dir: Dir,
    full_disk: bool,
}

#[derive(Deserialize)]
struct Versioned {
    schema: u32,
}

impl Store {
    /// Creates the store's folders, so that an unwritable path fails now and not after the trials.
    pub fn create(path: &Path) -> Result<Self, InputError> {
        let prepare = || {
            let is_new = !path.exists();
            Dir::create_ambient_dir_all(path, ambient_authority())?;
            let dir = Dir::open_ambient_dir(path, ambient_authority())?;
            dir.create_dir_all(TEMP_FOLDER)?;
            dir.create_dir_all(RUNS)?;
            if is_new {
                dir.write(".gitignore", "*\n")?;
            }
            Ok(Self { path: path.into(), dir, full_disk: false })
        };
        prepare().map_err(|error: io::Error| {
            InputError::new(format!("cannot write runs to {}: {error}", path.display()))
                .hint("choose another folder with `--out`")
        })
    }

    /// Opens the store for reading. Returns `None` if no run has created it yet.
    pub fn open(path: &Path) -> Option<Self> {
        let dir = Dir::open_ambient_dir(path, ambient_authority()).ok()?;
        Some(Self { path: path.into(), dir, full_disk: false })
    }

    /// Simulates a full disk, for self-chaos: files can be created, but writing to them fails.
    pub fn with_full_disk(self) -> Self {
        Self { full_disk: true, ..self }
    }

    /// Returns a run's folder, whether or not the run has been saved yet.
    pub fn run_folder(&self, id: &str) -> PathBuf {
        self.path.join(RUNS).join(id)
    }

    /// Returns the ids of all runs, newest first.
    pub(crate) fn run_ids(&self) -> Vec<String> {
        self.names_in(RUNS)
    }

    /// Returns the names in a folder whose entries are named by run ids, newest first.
    pub(crate) fn names_in(&self, folder: &str) -> Vec<String> {
        let entries = self.dir.read_dir(folder).into_iter().flatten().flatten();
        let mut ids: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        ids.sort_by(|a, b| b.cmp(a));
        ids
    }

    /// Writes a file whole or not at all.
    pub(crate) fn write(&self, file: impl AsRef<Path>, text: &str) -> io::Result<()> {
        WriteOptions { staging: Some(TEMP_FOLDER), full_disk: self.full_disk, ..Default::default() }
            .write(&self.dir, file, text)
    }

    /// Reads a JSON file and checks its schema version. Returns `None` if it does not exist.
    pub(crate) fn read<T: DeserializeOwned>(&self, file: &str) -> Result<Option<T>, InputError> {
        let unreadable = |cause: &dyn Display| {
            InputError::new(format!("cannot read {}: {cause}", self.path.join(file).display()))
        };
        let bytes = match self.dir.read(file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            bytes => bytes.map_err(|error| unreadable(&error))?,
        };
        let Versioned { schema } = serde_json::from_slice(&bytes).map_err(|error| unreadable(&error))?;
        if schema != SCHEMA {
            return Err(unreadable(&format!(
                "it has schema {schema}, and this Bulwark reads schema {SCHEMA}"
            )));
        }
        serde_json::from_slice(&bytes).map_err(|error| unreadable(&error))
    }

    /// Reads a JSON file in a run's folder.
    pub(crate) fn read_in<T: DeserializeOwned>(&self, id: &str, file: &str) -> Result<Option<T>, InputError> {
        self.read(&format!("{RUNS}/{id}/{file}"))
    }
}
