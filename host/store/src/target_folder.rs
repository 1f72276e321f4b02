//! Files that are kept for a target across runs: an audit's checkpoints, and generated faults.

use std::io;
use std::path::{Path, PathBuf};

use bulwark_audit::CheckpointStore;
use bulwark_common::seed::Digest;
use bulwark_common::text::slug;

use crate::{Store, TEMP_FOLDER};

pub const AUDITS: &str = "audits";
pub const GENERATED: &str = "generated";

/// The folder that holds one kind of file for one target.
pub struct TargetFolder<'a> {
    store: &'a Store,
    folder: PathBuf,
}

impl Store {
    /// Returns a target's folder of this kind. Its name ends in a hash, since two targets may share a slug.
    pub fn target_folder(&self, kind: &str, target: &str) -> TargetFolder<'_> {
        let name = format!("{}-{}", slug(target), &Digest::of(target).to_string()[..6]);
        TargetFolder { store: self, folder: Path::new(kind).join(name) }
    }
}

impl TargetFolder<'_> {
    pub fn path(&self) -> PathBuf {
        self.store.path.join(&self.folder)
    }
}

impl CheckpointStore for TargetFolder<'_> {
    fn get(&self, file: &str) -> io::Result<Option<String>> {
        match self.store.dir.read_to_string(self.folder.join(file)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            text => text.map(Some),
        }
    }

    fn put(&self, file: &str, text: &str) -> io::Result<()> {
        let (dir, staged) = (&self.store.dir, format!("{TEMP_FOLDER}/{}-{file}", std::process::id()));
        dir.create_dir_all(&self.folder)?;
        let written = self
            .store
            .write_durably(&staged, text)
            .and_then(|()| dir.rename(&staged, dir, self.folder.join(file)));
        written.inspect_err(|_| drop(dir.remove_file(&staged)))
    }
}
