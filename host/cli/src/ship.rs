//! `fix --apply` and `--pr`.

use bulwark_common::InputError;
use bulwark_common::text::slug;
use bulwark_core::Target;
use bulwark_core::target::MANIFEST;
use bulwark_fix::FixResult;
use bulwark_publish::git::{Branch, CommitContents, Repository};
use bulwark_publish::project::{HostedProject, PullRequest};
use bulwark_report::{patch, terminal};
use bulwark_store::run_files;
use serde::Serialize;

use crate::args;
use crate::session::Session;

pub struct Shipper {
    repository: Repository,
    proposal: Option<Proposal>,
}

/// Where a pull request is to go.
struct Proposal {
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

impl Proposal {
    fn new(args: &args::Shipping, repository: &Repository) -> Result<Self, InputError> {
        let url = repository.remote_url(&args.remote).ok_or_else(|| {
            InputError::new(format!("the repository has no remote `{}`", args.remote))
                .hint("name one with `--remote`")
        })?;
        let into = args.pr_base.clone().or_else(|| repository.current_branch()).ok_or_else(|| {
            InputError::new("no branch is checked out, for the request to go into")
                .hint("name one with `--pr-base`")
        })?;
        Ok(Self { project: HostedProject::find(Some(&url))?, remote: args.remote.clone(), into })
    }
}

impl Shipper {
    /// Finds out what is missing now, rather than after the trials. `None` unless shipping was asked for.
    pub fn new(args: &args::Shipping, target: &Target) -> Result<Option<Self>, InputError> {
        if !args.apply && !args.pr {
            return Ok(None);
        }
        let folder = target
            .files
            .folder()
            .ok_or_else(|| InputError::new("a built-in target has no repository to commit to"))?;
        let repository = Repository::discover(folder)?;
        if !repository.has_file("HEAD", MANIFEST) {
            let error = InputError::new(format!(
                "{} is not committed, so a branch could not change it",
                target.files.display(MANIFEST)
            ));
            return Err(error.hint("commit the target first"));
        }
        let proposal = args.pr.then(|| Proposal::new(args, &repository)).transpose()?;
        if repository.has_uncommitted_changes() {
            terminal::warn(
                "the target has uncommitted changes, which the proof will see and the branch will lack",
            );
        }
        Ok(Some(Self { repository, proposal }))
    }

    /// One that the remote has holds the same fixes, and perhaps a reviewer's commits too, so it is left as it is.
    fn branch(&self, name: String, change: &CommitContents) -> Result<Branch, InputError> {
        let Some(Proposal { remote, .. }) = &self.proposal else {
            return self.repository.commit_to_branch(name, change);
        };
        if let Some(pushed) = self.repository.remote_branch(remote, &name)? {
            return Ok(pushed);
        }
        let branch = self.repository.commit_to_branch(name, change)?;
        self.repository.push(remote, &branch).map(|()| branch)
    }

    /// `files` are those of the run's folder.
    pub fn ship(
        self,
        session: &Session,
        result: &FixResult,
        files: &run_files::Files,
    ) -> Result<Option<Shipped>, InputError> {
        let Some(patch) = files.get(run_files::PATCH).filter(|_| result.proven) else {
            terminal::note(if result.proven {
                "nothing was committed, since nothing needs to change"
            } else {
                "nothing was committed, since the fixes are not proven"
            });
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
        let branch = self.branch(
            self.repository.branch_name(&format!("bulwark/fix-{name}"), result.stack.digest())?,
            &change,
        )?;
        session.mention(&format!("  The fixes are on the branch {}\n", branch.name));
        let open = |Proposal { project, into, .. }: &Proposal| {
            project.open_pull_request(PullRequest { from: &branch.name, into, title: &title, body })
        };
        let pull_request = self.proposal.as_ref().map(open).transpose()?;
        pull_request.iter().for_each(|link| {
            session.mention(&format!("  Review them at {}\n", bulwark_common::text::one_line(link)))
        });
        Ok(Some(Shipped { branch: branch.name, commit: branch.commit, pull_request }))
    }
}
