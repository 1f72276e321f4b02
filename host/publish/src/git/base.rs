//! Unpacks another commit into a temporary folder, and lists how the working tree differs from a commit.

use std::path::{Path, PathBuf};

use bulwark_common::InputError;
use bulwark_common::temp::TempFolder;

use super::repository::{Repository, git_in, temp_folder};

/// A file's path, with its added and removed lines.
type ChangedFile = (String, Vec<String>);

pub struct UnpackedCommit {
    pub commit: String,
    /// The commit's copy of the folder that the repository was found from.
    pub folder: PathBuf,
    /// The commit's copy of the whole repository.
    pub tree: PathBuf,
    _scratch: TempFolder,
}

impl Repository {
    /// Unpacks a commit into a temporary folder. It takes all files, since an agent may use any of them.
    pub fn unpack(&self, name: &str) -> Result<UnpackedCommit, InputError> {
        let commit = self.resolve_commit(name).ok_or_else(|| {
            InputError::new(format!("the repository has no commit `{name}`"))
                .hint("check the name, or fetch it first; a CI job's checkout is often shallow, and has only its own branch")
        })?;
        let (scratch, failure) = (temp_folder("base")?, format!("cannot unpack `{name}`"));
        let real = scratch.path().canonicalize().unwrap_or(scratch.path().into());
        let (index, tree) = (real.join("index"), real.join("base"));
        self.git(&["read-tree", &commit]).env("GIT_INDEX_FILE", &index).run(&failure)?;
        let prefix = format!("--prefix={}/", tree.display());
        self.git(&["checkout-index", "--all", &prefix]).env("GIT_INDEX_FILE", &index).run(&failure)?;
        Ok(UnpackedCommit { commit, folder: tree.join(&self.prefix), tree, _scratch: scratch })
    }

    /// Returns the top folder of the working tree.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Lists untracked paths, relative to the root. A wholly untracked folder is listed as one path.
    pub fn untracked(&self) -> Result<Vec<PathBuf>, InputError> {
        self.list_paths(&["ls-files", "-z", "--others", "--directory"])
    }

    /// Lists the untracked paths that git ignores, relative to the root.
    pub fn ignored(&self) -> Result<Vec<PathBuf>, InputError> {
        self.list_paths(&["ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"])
    }

    /// Lists the tracked files that differ from a commit's, relative to the root.
    pub fn changed_files(&self, commit: &str) -> Result<Vec<PathBuf>, InputError> {
        self.list_paths(&["diff", "-z", "--name-only", "--no-renames", commit, "--"])
    }

    fn list_paths(&self, arguments: &[&str]) -> Result<Vec<PathBuf>, InputError> {
        let listed = self.git(arguments).run("cannot list the files of the working tree")?;
        Ok(listed.split_terminator('\0').map(|path| path.trim_end_matches('/').into()).collect())
    }

    /// Lists the working tree's files that differ from a commit's.
    /// It looks only in `folders`, which are relative to the folder that the repository was found from.
    pub fn changed_lines(&self, commit: &str, folders: &[&str]) -> Result<Vec<ChangedFile>, InputError> {
        const FAILURE: &str = "cannot compare the working tree with the base";
        let here = self.root.join(&self.prefix);
        let ask = |arguments: &[&str]| git_in(&here, &[arguments, &["--"], folders].concat()).run(FAILURE);
        let diff = ask(&["diff-index", "--patch", "--unified=0", "--no-prefix", "--no-color", commit])?;
        let (mut files, mut is_in_header) = (Vec::<ChangedFile>::new(), false);
        for line in diff.lines() {
            if let Some(names) = line.strip_prefix("diff --git ") {
                // Renames are not detected, so the header has the same name twice.
                let name = names[..names.floor_char_boundary(names.len() / 2)].trim_matches('"');
                files.push((name.into(), Vec::new()));
                is_in_header = true;
            } else if line.starts_with("@@") {
                is_in_header = false;
            } else if !is_in_header
                && line.starts_with(['+', '-'])
                && let Some((_, lines)) = files.last_mut()
            {
                lines.push(line[1..].into());
            }
        }
        let untracked = ask(&["ls-files", "-z", "--full-name", "--others", "--exclude-standard"])?;
        files.extend(untracked.split_terminator('\0').map(|file| (file.into(), Vec::new())));
        Ok(files)
    }
}
