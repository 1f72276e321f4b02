//! Files that are kept for a target across runs: an audit's checkpoints, and generated faults.

use std::io;
use std::path::{Path, PathBuf};

use bulwark_audit::CheckpointStore;
use bulwark_common::seed::Digest;
use bulwark_common::text::slug;

use crate::Store;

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
        let name = format!("{}-{}", slug(target), Digest::of(target).prefix(6));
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
        let path = self.folder.join(file);
        self.store.dir.create_dir_all(path.parent().unwrap_or(&self.folder))?;
        self.store.write(path, text)
    }
}
