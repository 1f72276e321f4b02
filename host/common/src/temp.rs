//! Temporary folders that are cleaned up even if their run is killed.
//!
//! A folder is locked while its process lives. Each process removes unlocked ones before it makes its first.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Once;

const PREFIX: &str = "bulwark-tmp-";

/// A locked temporary folder, which is removed when it is dropped.
pub struct TempFolder {
    folder: tempfile::TempDir,
    _lock: Option<File>,
}

/// Removes each folder in `parent` that no living process holds.
fn sweep(parent: &Path) {
    for entry in parent.read_dir().into_iter().flatten().flatten() {
        let is_ours = entry.file_name().to_string_lossy().starts_with(PREFIX)
            && entry.file_type().is_ok_and(|kind| kind.is_dir());
        if is_ours
            && let Ok(folder) = File::open(entry.path())
            && folder.try_lock().is_ok()
        {
            let _ = std::fs::remove_dir_all(entry.path());
        }
    }
}

impl TempFolder {
    /// Creates a folder, with `purpose` in its name.
    pub fn new(purpose: &str) -> io::Result<Self> {
        static SWEPT: Once = Once::new();
        SWEPT.call_once(|| sweep(&std::env::temp_dir()));
        Self::inside(&std::env::temp_dir(), purpose)
    }

    fn inside(parent: &Path, purpose: &str) -> io::Result<Self> {
        loop {
            let folder = tempfile::TempDir::with_prefix_in(format!("{PREFIX}{purpose}-"), parent)?;
            // Where a folder cannot be locked, no sweep can lock it either, and so none removes it.
            let lock = File::open(folder.path()).ok().filter(|opened| opened.lock().is_ok());
            // Another process may have swept it before it was locked.
            if folder.path().exists() {
                return Ok(Self { folder, _lock: lock });
            }
        }
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn a_sweep_takes_only_the_folders_that_nobody_holds() {
        let parent = tempfile::tempdir().unwrap();
        let held = TempFolder::inside(parent.path(), "run").unwrap();
        let [left, other] =
            ["bulwark-tmp-run-left", "bulwark-rescued-run"].map(|name| parent.path().join(name));
        [&left, &other].iter().for_each(|folder| std::fs::create_dir_all(folder.join("inner")).unwrap());
        sweep(parent.path());
        assert_eq!([held.path(), &left, &other].map(Path::exists), [true, false, true]);
    }
}
