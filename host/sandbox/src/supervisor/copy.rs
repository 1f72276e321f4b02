//! A private copy of a program's folder, for systems that allow no overlay.
//!
//! The copy has the folder's whole path under a new root, with links to all that lies beside it on the way.
//! So a relative path leads where it did. The home folder is such a folder of links, and takes new files.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use bulwark_common::limits::MAX_WORKSPACE_BYTES;
use bulwark_common::seed::{Digest, Hasher};

use super::parts::{Files, copy_file, entries, home, under, walk};
use crate::{Program, Settings};

/// Folders that are linked and not copied, since they are large and hold no state.
const LINKED: [&str; 3] = [".git", ".bulwark", "node_modules"];
/// Files that mark such a folder: a virtual environment, or a cache.
const LINKED_MARKS: [&str; 2] = ["pyvenv.cfg", "CACHEDIR.TAG"];
/// The folders of the home folder in which programs make folders of their own.
const IN_HOME: [&str; 4] = [".cache", ".config", ".local/share", ".local/state"];

pub struct CopiedFiles {
    root: PathBuf,
    copied: Vec<PathBuf>,
    /// Folders that are made anew, with links to what they hold.
    listed: Vec<PathBuf>,
    kept: Vec<PathBuf>,
    /// A hash of the copy as it was made.
    fresh: Digest,
}

impl CopiedFiles {
    pub fn new(settings: &Settings, scratch: &Path) -> Result<Self> {
        let copied = vec![settings.folder.clone(), settings.workdir.clone()];
        let in_home = home().into_iter().flat_map(|home| IN_HOME.map(|name| home.join(name)));
        let listed = copied.iter().cloned().chain(in_home).collect();
        let (root, kept) = (scratch.join("root"), settings.kept.clone());
        let mut files = Self { root, copied, listed, kept, fresh: Digest::default() };
        files.reset()?;
        Ok(files)
    }

    fn temporary(&self) -> PathBuf {
        self.root.join(".tmp")
    }

    fn is_copied(&self, path: &Path) -> bool {
        self.copied.iter().any(|folder| path.starts_with(folder))
    }

    fn add(&self, real: &Path, copied_bytes: &mut u64) -> Result<()> {
        let (place, Ok(metadata)) = (under(&self.root, real), real.symlink_metadata()) else { return Ok(()) };
        let is_on_the_way = self.listed.iter().any(|folder| folder.starts_with(real));
        let is_linked = || {
            LINKED.iter().any(|name| real.ends_with(name))
                || LINKED_MARKS.iter().any(|mark| real.join(mark).exists())
                || self.root.starts_with(real)
        };
        let is_copied = self.is_copied(real);
        if self.kept.iter().any(|kept| kept == real) {
            symlink(real, place)?;
        } else if metadata.is_dir() && (is_on_the_way || (is_copied && !is_linked())) {
            fs::create_dir_all(place)?;
            // The temporary folder is crowded, and a program gets one of its own.
            let is_crowded = !is_copied && real == std::env::temp_dir();
            let is_needed =
                |inner: &PathBuf| !is_crowded || self.listed.iter().any(|one| one.starts_with(inner));
            entries(real)
                .into_iter()
                .filter(is_needed)
                .try_for_each(|inner| self.add(&inner, copied_bytes))?;
        } else if is_copied && metadata.is_file() {
            *copied_bytes += metadata.len();
            let limit_mib = MAX_WORKSPACE_BYTES >> 20;
            ensure!(
                *copied_bytes <= MAX_WORKSPACE_BYTES,
                "its folder is too large to copy: over {limit_mib} MiB"
            );
            copy_file(real, &place).or_else(|_| symlink(real, &place))?;
        } else if is_copied && metadata.is_symlink() {
            symlink(self.moved(&real.read_link()?), place)?;
        } else {
            symlink(real, place)?;
        }
        Ok(())
    }

    /// Returns the path in the copy, for a path of something that is copied, and any other path as it is.
    fn moved(&self, path: &Path) -> PathBuf {
        if self.is_copied(path) { under(&self.root, path) } else { path.into() }
    }

    fn remove(&self) -> std::io::Result<()> {
        // A folder that a program made read-only could not be emptied.
        walk(&self.root, &mut |path, metadata| {
            if metadata.is_dir() && metadata.mode() & 0o700 != 0o700 {
                let _ = fs::set_permissions(path, fs::Permissions::from_mode(0o700));
            }
        });
        if self.root.exists() { fs::remove_dir_all(&self.root) } else { Ok(()) }
    }

    /// Hashes the names, sizes and times of all in the copy. A copied file has its old time, so any write shows.
    fn digest(&self) -> Digest {
        let mut hasher = Hasher::default();
        walk(&self.root, &mut |path, metadata| {
            hasher.bytes(path.as_os_str().as_encoded_bytes()).number(metadata.ino()).number(metadata.len());
            hasher
                .number(metadata.mode().into())
                .number(metadata.mtime() as u64)
                .number(metadata.mtime_nsec() as u64);
        });
        hasher.digest()
    }
}

impl Drop for CopiedFiles {
    fn drop(&mut self) {
        let _ = self.remove();
    }
}

impl Files for CopiedFiles {
    fn reset(&mut self) -> Result<()> {
        if self.digest() != self.fresh {
            self.remove()?;
            self.add(Path::new("/"), &mut 0)?;
            fs::create_dir_all(self.temporary())?;
            self.fresh = self.digest();
        }
        Ok(())
    }

    fn written(&self) -> Vec<(PathBuf, PathBuf)> {
        let mut all = Vec::new();
        walk(&self.root, &mut |path, metadata| {
            let real = Path::new("/").join(path.strip_prefix(&self.root).unwrap_or(path));
            if metadata.is_file()
                && real.metadata().and_then(|real| real.modified()).ok() != metadata.modified().ok()
            {
                all.push((real, path.into()));
            }
        });
        all
    }

    fn relocate(&self, program: &mut Program, workdir: &Path) -> PathBuf {
        for word in &mut program.command {
            if self.is_copied(Path::new(word)) {
                *word = self.moved(Path::new(word)).to_string_lossy().into();
            }
        }
        for (_, value) in &mut program.environment {
            let moved = std::env::join_paths(std::env::split_paths(value).map(|path| self.moved(&path)));
            *value = moved.unwrap_or(value.clone());
        }
        program.environment.extend(home().map(|home| ("HOME".into(), under(&self.root, &home).into())));
        program.environment.push(("TMPDIR".into(), self.temporary().into()));
        self.moved(workdir)
    }
}
