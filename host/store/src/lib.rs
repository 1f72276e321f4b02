//! The run store: `.bulwark`, or the folder that `--out` names.
//!
//! Whatever is written is first completed under `tmp/` and then renamed into place, so a killed
//! run leaves nothing half-written where a reader looks.

mod failures;
pub mod headline;
mod history;
mod listing;
mod memory;
pub mod run_files;
mod runs;
mod target_folder;

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use bulwark_common::{InputError, SCHEMA};
use cap_std::ambient_authority;
use cap_std::fs::Dir;
use serde::Deserialize;
use serde::de::DeserializeOwned;

pub use self::listing::{ListedRun, is_run_id};
pub use self::runs::{RunId, RunRecord, RunUsage, StoredFix, seconds_since};
pub use self::target_folder::{AUDITS, GENERATED, TargetFolder};

const TEMP_FOLDER: &str = "tmp";

pub struct Store {
    path: PathBuf,
    dir: Dir,
    is_full: bool,
}

impl Store {
    /// Creates the store's folders, so that an unwritable path fails now and not after the trials.
    pub fn create(path: &Path) -> Result<Self, InputError> {
        let prepare = || {
            let is_new = !path.exists();
            Dir::create_ambient_dir_all(path, ambient_authority())?;
            let store = Self {
                is_full: false,
                path: path.into(),
                dir: Dir::open_ambient_dir(path, ambient_authority())?,
            };
            [TEMP_FOLDER, runs::RUNS].iter().try_for_each(|folder| store.dir.create_dir_all(folder))?;
            if is_new {
                store.dir.write(".gitignore", "*\n")?;
            }
            io::Result::Ok(store)
        };
        prepare().map_err(|error| {
            InputError::new(format!("cannot write runs to {}: {error}", path.display()))
                .hint("choose another folder with `--out`")
        })
    }

    /// Opens the store for reading. Returns `None` if no run has created it yet.
    pub fn open(path: &Path) -> Option<Self> {
        Some(Self {
            is_full: false,
            path: path.into(),
            dir: Dir::open_ambient_dir(path, ambient_authority()).ok()?,
        })
    }

    /// Simulates a full disk, for self-chaos: files can be created, but writing to them fails.
    pub fn with_full_disk(self) -> Self {
        Self { is_full: true, ..self }
    }

    fn write_durably(&self, path: impl AsRef<Path>, contents: &str) -> io::Result<()> {
        let mut file = self.dir.create(path)?;
        if self.is_full {
            return Err(io::ErrorKind::StorageFull.into());
        }
        file.write_all(contents.as_bytes())?;
        file.sync_all()
    }

    /// Reads a JSON file and checks its schema version. Returns `None` if it does not exist.
    fn read<T: DeserializeOwned>(&self, file: &str) -> Result<Option<T>, InputError> {
        #[derive(Deserialize)]
        struct Versioned {
            schema: u32,
        }
        let read_error = |cause: &dyn std::fmt::Display| {
            InputError::new(format!("cannot read {}: {cause}", self.path.join(file).display()))
        };
        let bytes = match self.dir.read(file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            bytes => bytes.map_err(|error| read_error(&error))?,
        };
        match serde_json::from_slice::<Versioned>(&bytes).map_err(|error| read_error(&error))?.schema {
            SCHEMA => serde_json::from_slice(&bytes).map_err(|error| read_error(&error)),
            other => {
                Err(read_error(&format!("it has schema {other}, and this Bulwark reads schema {SCHEMA}")))
            }
        }
    }
}
