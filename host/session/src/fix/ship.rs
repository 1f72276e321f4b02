//! Commits proven fixes to a branch, and opens a pull request.

use bulwark_common::InputError;
use bulwark_common::text::{one_line, slug};
use bulwark_core::Target;
use bulwark_core::target::MANIFEST;
use bulwark_fix::FixResult;
use bulwark_publish::git::{Branch, CommitContents, Repository};
use bulwark_publish::project::{HostedProject, PullRequest};
use bulwark_report::{patch, terminal};
use bulwark_store::run_files;
use serde::Serialize;

use crate::session::Session;

pub struct Shipper {
    repository: Repository,
    destination: Option<Destination>,
}

/// Where a pull request is to go.
struct Destination {
    project: HostedProject,
    remote: String,
    into: String,
}

#[derive(Serialize)]
pub struct Shipped {
    branch: String,
    commit: String,
    pub pull_request: Option<String>,
}

impl Destination {
    fn new(repository: &Repository, remote: String, into: Option<String>) -> Result<Self, InputError> {
        let no_remote = InputError::new(format!("the repository has no remote `{remote}`"));
        let url = repository.remote_url(&remote).ok_or(no_remote.hint("name one with `--remote`"))?;
        let no_branch = InputError::new("no branch is checked out, so the pull request has no base branch");
        let into = into.or_else(|| repository.current_branch());
        let into = into.ok_or(no_branch.hint("name one with `--pr-base`"))?;
        Ok(Self { project: HostedProject::find(Some(&url))?, remote, into })
    }
}

impl Shipper {
    /// Checks the repository now, rather than after the trials. With a `remote`, it will open a pull request.
    pub fn new(target: &Target, remote: Option<String>, into: Option<String>) -> Result<Self, InputError> {
        let built_in = InputError::new("a built-in target has no repository to commit to")
            .hint("leave out `--apply` and `--pr`, or use a copy of its folder from Bulwark's `targets/`");
        let repository = Repository::discover(target.files.folder().ok_or(built_in)?)?;
        if !repository.has_file("HEAD", MANIFEST) {
            let manifest = target.files.display(MANIFEST);
            let error =
                InputError::new(format!("{manifest} is not committed, so a branch could not change it"));
            return Err(error.hint("commit the target first"));
        }
        let destination = remote.map(|remote| Destination::new(&repository, remote, into)).transpose()?;
        if repository.has_uncommitted_changes() {
            terminal::warn(
                "the target has uncommitted changes, which the proof will see and the branch will lack; commit them first to have them in both",
            );
        }
        Ok(Self { repository, destination })
    }

    /// Makes the branch and pushes it. If the remote has it already it stays, since a reviewer may have added to it.
    fn branch(&self, name: String, change: &CommitContents) -> Result<Branch, InputError> {
        let Some(Destination { remote, .. }) = &self.destination else {
            return self.repository.commit_to_branch(name, change);
        };
        if let Some(pushed) = self.repository.remote_branch(remote, &name)? {
            return Ok(pushed);
        }
        let branch = self.repository.commit_to_branch(name, change)?;
        self.repository.push(remote, &branch).map(|()| branch)
    }

    /// Ships the patch among a run's `files`. Returns `None` if there is nothing to commit.
    pub(super) fn ship(
        self,
        session: &Session,
        result: &FixResult,
        files: &run_files::Files,
    ) -> Result<Option<Shipped>, InputError> {
        let Some(patch) = files.get(run_files::PATCH).filter(|_| result.proven) else {
            let why = if result.proven { "nothing needs to change" } else { "the fixes are not proven" };
            terminal::note(&format!("nothing was committed, since {why}"));
            return Ok(None);
        };
        let target = &session.runner.target;
        // A slug, since a host would act on a mention or a reference in a title.
        let (name, body) = (slug(&target.name), &files[run_files::PULL_REQUEST]);
        let title = format!("Harden {name} with the fixes that Bulwark proved");
        let components = patch::external_packs(target, result).filter(|pack| pack.is_component());
        let change = CommitContents {
            message: &format!("{title}\n\n`bulwark check` runs their regression tests.\n"),
            patch,
            binaries: components.map(|pack| (pack.file.as_str(), &*pack.bytes)).collect(),
        };
        let branch_name =
            self.repository.branch_name(&format!("bulwark/fix-{name}"), result.stack.digest())?;
        let branch = self.branch(branch_name, &change)?;
        session.mention(&format!("  The fixes are on the branch {}\n", branch.name));
        let open = |Destination { project, into, .. }: &Destination| {
            project.open_pull_request(PullRequest { from: &branch.name, into, title: &title, body })
        };
        let pull_request = self.destination.as_ref().map(open).transpose()?;
        if let Some(link) = &pull_request {
            session.mention(&format!("  Review them at {}\n", one_line(link)));
        }
        Ok(Some(Shipped { branch: branch.name, commit: branch.commit, pull_request }))
    }
}
