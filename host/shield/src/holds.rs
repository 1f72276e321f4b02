//! The watchdog's pauses, quarantines and guards on disk, so that a shield has them before it takes a request.
//! Each is a file of its own, so shields that share the folder do not overwrite each other's.

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use bulwark_common::source::SourceFile;
use bulwark_common::{InputError, SCHEMA};
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GuardSpec {
    pub on: Vec<String>,
    pub protect: Vec<String>,
    pub allow: String,
}

#[derive(Serialize, Deserialize)]
pub struct Hold {
    pub schema: u32,
    /// `pauses`, `quarantine` or `guards`, as in the control API's routes.
    pub kind: String,
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub guard: Option<GuardSpec>,
}

pub struct HoldFiles(PathBuf);

impl HoldFiles {
    /// Creates the folder and checks that it is writable. If it were not, a restart would lift every hold.
    pub fn open(folder: &Path) -> Result<Self, InputError> {
        std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder)).map_err(|error| {
            InputError::new(format!(
                "cannot keep pauses, quarantines and guards in {}: {error}",
                folder.display()
            ))
            .hint("give `--holds` a folder that can be written, and that outlasts a restart")
        })?;
        Ok(Self(folder.into()))
    }

    /// Returns a hold's file. The name is hashed, since some file systems ignore case.
    fn path(&self, kind: &str, name: &str) -> PathBuf {
        self.0.join(format!("{kind}-{:014x}.json", bulwark_common::seed::Digest::of(name).short()))
    }

    /// Reads all stored holds. An unreadable one is an error, since skipping it would lift it.
    pub fn read(&self) -> Result<Vec<Hold>, InputError> {
        let unreadable =
            |path: &Path, error| InputError::new(format!("cannot read {}: {error}", path.display()));
        let mut holds = Vec::new();
        for entry in std::fs::read_dir(&self.0).map_err(|error| unreadable(&self.0, error))? {
            let path = entry.map_err(|error| unreadable(&self.0, error))?.path();
            if path.extension().is_some_and(|extension| extension == "json") {
                let text = std::fs::read_to_string(&path).map_err(|error| unreadable(&path, error))?;
                holds.push(SourceFile::new(path.display().to_string(), text).parse_json()?);
            }
        }
        Ok(holds)
    }

    pub fn put(&self, kind: &str, name: &str, guard: Option<GuardSpec>) -> std::io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(&self.0)?;
        let hold = Hold { schema: SCHEMA, kind: kind.into(), name: name.into(), guard };
        file.write_all(&serde_json::to_vec(&hold)?)?;
        file.as_file().sync_all()?;
        file.persist(self.path(kind, name)).map(drop).map_err(|error| error.error)
    }

    pub fn remove(&self, kind: &str, name: &str) -> std::io::Result<()> {
        match std::fs::remove_file(self.path(kind, name)) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }
}
