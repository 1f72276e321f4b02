//! What each kind of isolation gives the supervisor.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::Program;

/// The files that a sandbox's programs see.
pub trait Files {
    /// Throws away all that was written.
    fn reset(&mut self) -> Result<()>;

    /// Lists each file that was written: its real path, and where the sandbox keeps it.
    fn written(&self) -> Vec<(PathBuf, PathBuf)>;

    /// Changes a program's paths to those that lead to these files, and returns where `workdir` is.
    fn relocate(&self, _program: &mut Program, workdir: &Path) -> PathBuf {
        workdir.into()
    }
}

/// Confines the calling thread, and so every process that it starts.
pub type Confine = Box<dyn FnOnce() -> Result<()> + Send>;

/// Lists a folder's entries in the order of their names. One that cannot be read has none.
pub fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut all =
        Vec::from_iter(fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()));
    all.sort();
    all
}

/// Calls `visit` with everything under a folder. It follows no link.
pub fn walk(folder: &Path, visit: &mut impl FnMut(&Path, &fs::Metadata)) {
    for path in entries(folder) {
        let Ok(metadata) = path.symlink_metadata() else { continue };
        visit(&path, &metadata);
        if metadata.is_dir() {
            walk(&path, visit);
        }
    }
}

/// Returns the place of an absolute path in a tree that starts at `root`.
pub fn under(root: &Path, path: &Path) -> PathBuf {
    root.join(path.strip_prefix("/").unwrap_or(path))
}

/// Copies a file with its time of change, by which Python and build tools judge their caches.
pub fn copy_file(from: &Path, to: &Path) -> std::io::Result<()> {
    fs::copy(from, to)?;
    fs::File::open(to)?.set_modified(from.metadata()?.modified()?)
}

pub fn home() -> Option<PathBuf> {
    std::env::home_dir()?.canonicalize().ok().filter(|home| home.parent().is_some())
}
