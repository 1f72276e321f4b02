//! Commits a change to a branch of its own, through a temporary worktree.

use std::path::Path;

use bulwark_core::InputError;
use bulwark_core::seed::Digest;

use crate::{Git, Repository, scratch};

const FAILURE: &str = "cannot commit the fixes";
const HASH_CHARS: usize = 8;

/// Paths are relative to the folder that the repository was found from.
pub struct Change<'a> {
    /// The branch's name, up to its hash.
    pub stem: &'a str,
    pub message: &'a str,
    pub patch: &'a str,
    /// New files that a patch cannot hold.
    pub binaries: Vec<(&'a str, &'a [u8])>,
}

pub struct Branch {
    pub name: String,
    pub commit: String,
}

/// The tree that the change makes of a worktree's folder.
fn stage(folder: &Path, change: &Change) -> Result<String, InputError> {
    Git::at(folder, ["apply", "--index", "--whitespace=nowarn"]).feed(change.patch, FAILURE).map_err(
        |error| {
            error.hint(
                "the patch is against your files, and `HEAD` differs from them; commit those, and run again",
            )
        },
    )?;
    for (file, bytes) in &change.binaries {
        let path = folder.join(file);
        let written =
            path.parent().map_or(Ok(()), std::fs::create_dir_all).and_then(|()| std::fs::write(&path, bytes));
        written.map_err(|error| InputError::new(format!("{FAILURE}: {file}: {error}")))?;
        Git::at(folder, ["add", "--force", "--", file]).run(FAILURE)?;
    }
    Git::at(folder, ["write-tree"]).run(FAILURE)
}

impl Repository {
    /// On top of `HEAD`. The same change on the same commit gives the same branch, and one that exists is left as it is.
    pub fn commit_to_branch(&self, change: &Change) -> Result<Branch, InputError> {
        let parent = self
            .commit("HEAD")
            .ok_or_else(|| InputError::new(format!("{FAILURE}: the repository has no commit")))?;
        let scratch = scratch("bulwark-worktree-")?;
        let worktree = scratch.path().join("bulwark-fix");
        let path = worktree.to_string_lossy();
        self.git(["worktree", "add", "--quiet", "--detach", &path, &parent]).run(FAILURE)?;
        let tree = stage(&worktree.join(&self.prefix), change);
        self.git(["worktree", "remove", "--force", &path]).run(FAILURE)?;
        let tree = tree?;

        let name =
            format!("{}-{}", change.stem, &Digest::of(format!("{parent} {tree}")).to_string()[..HASH_CHARS]);
        let reference = format!("refs/heads/{name}");
        if let Some(commit) = self.commit(&reference) {
            return Ok(Branch { name, commit });
        }
        // With its parent's date, a job that is run again makes the very same commit.
        let date = format!(
            "@{} +0000",
            self.git(["show", "--no-patch", "--no-show-signature", "--format=%ct", &parent]).run(FAILURE)?
        );
        let mut commit = self
            .git(["commit-tree", "-p", &parent, &tree])
            .env("GIT_AUTHOR_DATE", &date)
            .env("GIT_COMMITTER_DATE", &date);
        for role in ["AUTHOR", "COMMITTER"] {
            if self.ask(["var", &format!("GIT_{role}_IDENT")]).is_none() {
                commit = commit
                    .env(&format!("GIT_{role}_NAME"), "Bulwark")
                    .env(&format!("GIT_{role}_EMAIL"), "bulwark@localhost");
            }
        }
        let commit = commit.feed(change.message, FAILURE)?;
        self.git(["update-ref", &reference, &commit, ""]).run(FAILURE)?;
        Ok(Branch { name, commit })
    }

    /// A branch of this name that the remote has already holds the same change, and perhaps a reviewer's too. It is left as it is.
    pub fn push(&self, remote: &str, branch: &Branch) -> Result<(), InputError> {
        let (reference, failure) =
            (format!("refs/heads/{}", branch.name), format!("cannot push {} to `{remote}`", branch.name));
        if self.git(["ls-remote", "--", remote, &reference]).run(&failure)?.is_empty() {
            self.git([
                "push",
                "--quiet",
                "--no-follow-tags",
                "--",
                remote,
                &format!("{reference}:{reference}"),
            ])
            .run(&failure)?;
        }
        Ok(())
    }
}
