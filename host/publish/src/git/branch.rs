//! Commits a change to a branch of its own, through a temporary worktree.

use std::path::Path;

use bulwark_common::seed::Digest;
use bulwark_common::{InputError, atomic};

use super::repository::{Repository, git_in, temp_folder};

const FAILURE: &str = "cannot commit the fixes";
const HASH_CHARS: usize = 8;

/// A change to commit. Its paths are relative to the folder that the repository was found from.
pub struct CommitContents<'a> {
    pub message: &'a str,
    pub patch: &'a str,
    /// New files that a patch cannot hold.
    pub binaries: Vec<(&'a str, &'a [u8])>,
}

pub struct Branch {
    pub name: String,
    pub commit: String,
}

/// Applies and stages the change in a worktree's folder, and returns the id of the resulting tree.
fn stage_change(folder: &Path, change: &CommitContents) -> Result<String, InputError> {
    let hint = "the patch is against your files, and `HEAD` differs from them; commit those, and run again";
    let apply = git_in(folder, &["apply", "--index", "--whitespace=nowarn"]);
    apply.run_with_input(change.patch, FAILURE).map_err(|error| error.hint(hint))?;
    for (file, bytes) in &change.binaries {
        atomic::write(&folder.join(file), bytes)
            .map_err(|error| InputError::new(format!("{FAILURE}: {file}: {error}")))?;
        git_in(folder, &["add", "--force", "--", file]).run(FAILURE)?;
    }
    git_in(folder, &["write-tree"]).run(FAILURE)
}

impl Repository {
    fn head(&self) -> Result<String, InputError> {
        self.resolve_commit("HEAD")
            .ok_or_else(|| InputError::new(format!("{FAILURE}: the repository has no commit")))
    }

    /// Names a branch by `fixes` and `HEAD`, so that a job that is run again opens no second pull request.
    pub fn branch_name(&self, stem: &str, fixes: Digest) -> Result<String, InputError> {
        let hash = Digest::of(format!("{} {} {fixes}", self.head()?, self.prefix));
        Ok(format!("{stem}-{}", &hash.to_string()[..HASH_CHARS]))
    }

    /// Commits the change to a new branch on top of `HEAD`. A branch that exists is left as it is.
    pub fn commit_to_branch(&self, name: String, change: &CommitContents) -> Result<Branch, InputError> {
        let (parent, reference) = (self.head()?, format!("refs/heads/{name}"));
        if let Some(commit) = self.resolve_commit(&reference) {
            return Ok(Branch { name, commit });
        }
        let scratch = temp_folder("worktree")?;
        let worktree = scratch.path().join("bulwark-fix");
        let path = worktree.to_string_lossy();
        self.git(&["worktree", "add", "--quiet", "--detach", &path, &parent]).run(FAILURE)?;
        let tree = stage_change(&worktree.join(&self.prefix), change);
        self.git(&["worktree", "remove", "--force", &path]).run(FAILURE)?;
        let mut commit = self.git(&["commit-tree", "-p", &parent, &tree?]);
        for role in ["AUTHOR", "COMMITTER"] {
            if self.try_git(&["var", &format!("GIT_{role}_IDENT")]).is_none() {
                commit = commit.env(&format!("GIT_{role}_NAME"), "Bulwark");
                commit = commit.env(&format!("GIT_{role}_EMAIL"), "bulwark@localhost");
            }
        }
        let commit = commit.run_with_input(change.message, FAILURE)?;
        self.git(&["update-ref", &reference, &commit, ""]).run(FAILURE)?;
        Ok(Branch { name, commit })
    }

    pub fn remote_branch(&self, remote: &str, name: &str) -> Result<Option<Branch>, InputError> {
        let list = self.git(&["ls-remote", "--", remote, &format!("refs/heads/{name}")]);
        let listed = list.run(&format!("cannot reach `{remote}`"))?;
        Ok(listed.split_whitespace().next().map(|commit| Branch { name: name.into(), commit: commit.into() }))
    }

    pub fn push(&self, remote: &str, Branch { name, .. }: &Branch) -> Result<(), InputError> {
        let refspec = format!("refs/heads/{name}:refs/heads/{name}");
        let push = self.git(&["push", "--quiet", "--no-follow-tags", "--", remote, &refspec]);
        push.run(&format!("cannot push {name} to `{remote}`")).map(drop)
    }
}
