//! Another commit of the repository, unpacked beside the working tree.

use std::path::{Path, PathBuf};

use bulwark_core::InputError;
use tempfile::TempDir;

use crate::{Repository, scratch};

/// What an agent needs in order to run, and nobody commits.
const BORROWED: [&str; 4] = ["node_modules", ".venv", "venv", ".env"];

pub struct Base {
    pub commit: String,
    /// The commit's copy of the folder that the repository was found from.
    pub folder: PathBuf,
    _scratch: TempDir,
}

#[cfg(unix)]
fn link(original: &Path, link: &Path) -> std::io::Result<()> {
    std::os::unix::fs::symlink(original, link)
}

/// Only native agents need them, and those do not run on Windows.
#[cfg(not(unix))]
fn link(_: &Path, _: &Path) -> std::io::Result<()> {
    Ok(())
}

impl Repository {
    /// The whole commit, since an agent may use files outside its target's folder.
    pub fn unpack(&self, name: &str) -> Result<Base, InputError> {
        let commit = self.commit(name).ok_or_else(|| {
            InputError::new(format!("the repository has no commit `{name}`"))
                .hint("fetch it first; a CI job's checkout is often shallow, and has only its own branch")
        })?;
        let (scratch, failure) = (scratch("bulwark-base-")?, format!("cannot unpack `{name}`"));
        let (index, tree) = (scratch.path().join("index"), scratch.path().join("base"));
        self.git(["read-tree", &commit]).env("GIT_INDEX_FILE", &index).run(&failure)?;
        let prefix = format!("--prefix={}/", tree.display());
        self.git(["checkout-index", "--all", &prefix]).env("GIT_INDEX_FILE", &index).run(&failure)?;
        let ignored = self
            .git(["ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"])
            .run(&failure)?;
        for path in ignored.split('\0').map(|path| Path::new(path.trim_end_matches('/'))) {
            if BORROWED.iter().any(|name| path.ends_with(name)) {
                // The base may lack the folder that it is in, and then has no use for it.
                let _ = link(&self.root.join(path), &tree.join(path));
            }
        }
        Ok(Base { commit, folder: tree.join(&self.prefix), _scratch: scratch })
    }

    /// The files of the working tree that differ from a commit's, each with its added and removed lines.
    /// Only those in `folders`, which are relative to the one that the repository was found from.
    pub fn changes_since(
        &self,
        commit: &str,
        folders: &[&str],
    ) -> Result<Vec<(String, Vec<String>)>, InputError> {
        const FAILURE: &str = "cannot compare the working tree with the base";
        let here = self.root.join(&self.prefix);
        let ask =
            |question: &[&str]| crate::Git::at(&here, [question, &["--"], folders].concat()).run(FAILURE);
        let diff = ask(&["diff-index", "--patch", "--unified=0", "--no-prefix", "--no-color", commit])?;
        let (mut files, mut is_in_header) = (Vec::<(String, Vec<String>)>::new(), false);
        for line in diff.lines() {
            if let Some(names) = line.strip_prefix("diff --git ") {
                // With no renames, it is one name twice.
                files.push((
                    names[..names.floor_char_boundary(names.len() / 2)].trim_matches('"').into(),
                    Vec::new(),
                ));
                is_in_header = true;
            } else if line.starts_with("@@") {
                is_in_header = false;
            } else if let Some(((_, lines), line)) =
                files.last_mut().zip(line.strip_prefix(['+', '-'])).filter(|_| !is_in_header)
            {
                lines.push(line.into());
            }
        }
        let untracked = ask(&["ls-files", "-z", "--full-name", "--others", "--exclude-standard"])?;
        files.extend(untracked.split_terminator('\0').map(|file| (file.into(), Vec::new())));
        Ok(files)
    }
}
