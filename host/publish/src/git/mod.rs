//! Runs git in the user's repository. It runs no hook, and never touches their files, index or branch.

mod base;
mod branch;
mod provenance;

use std::ffi::OsStr;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use bulwark_common::InputError;
use bulwark_common::temp::TempFolder;
use bulwark_common::text::{clip, one_line};
use bulwark_redact::without_secrets;

pub use self::base::UnpackedCommit;
pub use self::branch::{Branch, CommitContents};
pub use self::provenance::{Commit, EntireCheckpoint, LineProvenance};

const CAUSE_CHARS: usize = 600;
/// Variables that are removed for git. Inside a hook they are set, and would point commands at its index.
const HOOK_VARIABLES: [&str; 4] = ["GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE", "GIT_PREFIX"];

pub struct Repository {
    root: PathBuf,
    /// The path from the root to the folder that the repository was found from. It is empty or ends in `/`.
    prefix: String,
}

/// A git command that is ready to run.
struct GitCommand(Command);

impl GitCommand {
    fn in_folder<S: AsRef<OsStr>>(folder: &Path, arguments: impl IntoIterator<Item = S>) -> Self {
        let mut command = Command::new("git");
        command.arg("-C").arg(folder).args(["--no-optional-locks", "--literal-pathspecs"]);
        command.args([
            "-c",
            "core.hooksPath=/dev/null",
            "-c",
            "core.fsmonitor=false",
            "-c",
            "core.quotePath=false",
        ]);
        HOOK_VARIABLES.iter().for_each(|name| _ = command.env_remove(name));
        command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Self(command)
    }

    fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    /// Runs the command, and returns its stdout without the last newline. `failure` starts the error's text.
    fn run(self, failure: &str) -> Result<String, InputError> {
        self.run_with_input("", failure)
    }

    fn run_with_input(mut self, input: &str, failure: &str) -> Result<String, InputError> {
        let broken = |error| InputError::new(format!("{failure}: cannot run git: {error}"));
        let mut child = self.0.spawn().map_err(broken)?;
        let mut stdin = child.stdin.take().expect("piped");
        let output = std::thread::scope(|scope| {
            scope.spawn(move || stdin.write_all(input.as_bytes()));
            child.wait_with_output()
        });
        let output = output.map_err(broken)?;
        if !output.status.success() {
            let cause =
                clip(&one_line(&without_secrets(&String::from_utf8_lossy(&output.stderr))), CAUSE_CHARS);
            return Err(InputError::new(if cause.is_empty() {
                failure.into()
            } else {
                format!("{failure}: {cause}")
            }));
        }
        let text = String::from_utf8_lossy(&output.stdout);
        Ok(text.strip_suffix('\n').unwrap_or(&text).into())
    }
}

impl Repository {
    pub fn discover(folder: &Path) -> Result<Self, InputError> {
        let failure = format!("cannot find a git repository around {}", folder.display());
        let ask = |flag| GitCommand::in_folder(folder, ["rev-parse", flag]).run(&failure);
        Ok(Self { root: ask("--show-toplevel")?.into(), prefix: ask("--show-prefix")? })
    }

    /// Prepares a git command that runs at the repository's root.
    fn git<'a>(&self, arguments: impl IntoIterator<Item = &'a str>) -> GitCommand {
        GitCommand::in_folder(&self.root, arguments)
    }

    /// Runs git at the root, and returns its stdout, or `None` if it fails.
    fn try_git<'a>(&self, arguments: impl IntoIterator<Item = &'a str>) -> Option<String> {
        self.git(arguments).run("").ok()
    }

    /// Returns the folder that the repository was found from, as a pathspec.
    fn pathspec(&self) -> &str {
        if self.prefix.is_empty() { "." } else { &self.prefix }
    }

    fn resolve_commit(&self, name: &str) -> Option<String> {
        self.try_git(["rev-parse", "--verify", "--quiet", "--end-of-options", &format!("{name}^{{commit}}")])
    }

    /// Whether a commit has this file. Its path is relative to the folder that the repository was found from.
    pub fn has_file(&self, commit: &str, file: &str) -> bool {
        self.try_git(["cat-file", "-e", &format!("{commit}:{}{file}", self.prefix)]).is_some()
    }

    /// Returns the name of the current branch, or `None` if `HEAD` is detached.
    pub fn current_branch(&self) -> Option<String> {
        Some(self.try_git(["symbolic-ref", "--quiet", "HEAD"])?.strip_prefix("refs/heads/")?.into())
    }

    pub fn remote_url(&self, remote: &str) -> Option<String> {
        self.try_git(["remote", "get-url", "--", remote])
    }

    /// Whether the folder that the repository was found from differs from `HEAD`.
    pub fn has_uncommitted_changes(&self) -> bool {
        self.try_git(["status", "--porcelain", "--", self.pathspec()])
            .is_some_and(|changes| !changes.is_empty())
    }
}

fn temp_folder(purpose: &str) -> Result<TempFolder, InputError> {
    TempFolder::new(purpose)
        .map_err(|error| InputError::new(format!("cannot make a temporary folder: {error}")))
}
