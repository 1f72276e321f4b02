//! The watchdog's pauses, quarantines and guards on disk, so that a shield has them before it takes a request.
//! Each is a file of its own, so shields that share the folder do not overwrite each other's.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use bulwark_common::atomic::WriteOptions;
use bulwark_common::seed::Digest;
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

/// The kinds of hold, by their names in the control API's routes.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, strum::Display, strum::EnumString)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum HoldKind {
    Pauses,
    Guards,
    #[serde(other)]
    Quarantine,
}

#[derive(Serialize, Deserialize)]
pub struct Hold {
    pub schema: u32,
    pub kind: HoldKind,
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub guard: Option<GuardSpec>,
}

pub struct HoldFiles(PathBuf);

/// Names a hold's file. The hold's own name is hashed, since some file systems ignore case.
fn file_name(kind: HoldKind, name: &str) -> String {
    format!("{kind}-{:014x}.json", Digest::of(name).short())
}

impl HoldFiles {
    /// Creates the folder and checks that it is writable. If it were not, a restart would lift every hold.
    pub fn open(folder: &Path) -> Result<Self, InputError> {
        std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder)).map_err(|error| {
            let folder = folder.display();
            InputError::new(format!("cannot keep pauses, quarantines and guards in {folder}: {error}"))
                .hint("give `--holds` a folder that can be written, and that outlasts a restart")
        })?;
        Ok(Self(folder.into()))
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

    pub fn put(&self, kind: HoldKind, name: &str, guard: Option<GuardSpec>) -> std::io::Result<()> {
        let hold = serde_json::to_vec(&Hold { schema: SCHEMA, kind, name: name.into(), guard })?;
        let options = WriteOptions { private: true, ..WriteOptions::default() };
        options.write_below(&self.0, &file_name(kind, name), hold)
    }

    pub fn remove(&self, kind: HoldKind, name: &str) -> std::io::Result<()> {
        match std::fs::remove_file(self.0.join(file_name(kind, name))) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stored(files: &HoldFiles) -> Vec<String> {
        let mut holds =
            Vec::from_iter(files.read().unwrap().iter().map(|hold| format!("{} {}", hold.kind, hold.name)));
        holds.sort();
        holds
    }

    #[test]
    fn each_hold_has_a_file_of_its_own() {
        let folder = tempfile::tempdir().unwrap();
        let files = HoldFiles::open(&folder.path().join("holds")).unwrap();
        for (kind, name) in [("pauses", "a"), ("pauses", "a"), ("pauses", "A"), ("quarantine", "a")] {
            files.put(kind.parse().unwrap(), name, None).unwrap();
        }
        assert_eq!(stored(&files), ["pauses A", "pauses a", "quarantine a"]);
        files.remove(HoldKind::Pauses, "a").unwrap();
        files.remove(HoldKind::Guards, "A").unwrap();
        assert_eq!(stored(&files), ["pauses A", "quarantine a"]);
    }

    #[test]
    fn a_guard_is_stored_with_its_settings() {
        let folder = tempfile::tempdir().unwrap();
        let guard = GuardSpec { on: vec!["a".into()], protect: vec!["b".into()], allow: "true".into() };
        HoldFiles::open(folder.path()).unwrap().put(HoldKind::Guards, "g", Some(guard)).unwrap();
        let file = folder.path().join(format!("guards-{:014x}.json", Digest::of("g").short()));
        let guard = r#"{"on":["a"],"protect":["b"],"allow":"true"}"#;
        let expected = format!(r#"{{"schema":{SCHEMA},"kind":"guards","name":"g","guard":{guard}}}"#);
        assert_eq!(std::fs::read_to_string(file).unwrap(), expected);
    }

    #[test]
    fn a_hold_that_cannot_be_understood_is_not_lifted() {
        let folder = tempfile::tempdir().unwrap();
        let files = HoldFiles::open(folder.path()).unwrap();
        let write = |name: &str, text: &str| std::fs::write(folder.path().join(name), text).unwrap();
        write(".staged.partial", "{");
        write("newer.json", &format!(r#"{{"schema":{SCHEMA},"kind":"newer","name":"a"}}"#));
        assert_eq!(stored(&files), ["quarantine a"]);
        write("broken.json", "{");
        assert!(files.read().is_err());
        assert!(HoldFiles::open(&folder.path().join("broken.json")).is_err());
    }
}
