//! Finds a repository, and runs git commands in it.

use std::ffi::OsStr;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use bulwark_common::InputError;
use bulwark_common::temp::TempFolder;
use bulwark_common::text::excerpt;
use bulwark_redact::without_secrets;

const CAUSE_CHARS: usize = 600;
/// Variables that are removed for git. Inside a hook they are set, and would point commands at its index.
const HOOK_VARIABLES: [&str; 4] = ["GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE", "GIT_PREFIX"];
const SETTINGS: [&str; 3] = ["core.hooksPath=/dev/null", "core.fsmonitor=false", "core.quotePath=false"];

pub struct Repository {
    pub(super) root: PathBuf,
    /// The path from the root to the folder that the repository was found from. It is empty or ends in `/`.
    pub(super) prefix: String,
}

/// A git command that is ready to run.
pub struct GitCommand(Command);

/// Prepares a git command that runs in `folder`.
pub fn git_in(folder: &Path, arguments: &[&str]) -> GitCommand {
    let mut command = Command::new("git");
    command.arg("-C").arg(folder).args(["--no-optional-locks", "--literal-pathspecs"]);
    command.args(SETTINGS.iter().flat_map(|setting| ["-c", setting]));
    for name in HOOK_VARIABLES {
        command.env_remove(name);
    }
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    GitCommand(command)
}

impl GitCommand {
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    /// Runs the command, and returns its stdout without the last newline. `failure` starts the error's text.
    pub fn run(self, failure: &str) -> Result<String, InputError> {
        self.run_with_input("", failure)
    }

    pub fn run_with_input(mut self, input: &str, failure: &str) -> Result<String, InputError> {
        let broken = |error| InputError::new(format!("{failure}: cannot run git: {error}"));
        let mut child = self.0.spawn().map_err(broken)?;
        let mut stdin = child.stdin.take().expect("piped");
        let output = std::thread::scope(|scope| {
            scope.spawn(move || stdin.write_all(input.as_bytes()));
            child.wait_with_output()
        });
        let output = output.map_err(broken)?;
        if !output.status.success() {
            let cause = excerpt(&without_secrets(&String::from_utf8_lossy(&output.stderr)), CAUSE_CHARS);
            let separator = if cause.is_empty() { "" } else { ": " };
            return Err(InputError::new(format!("{failure}{separator}{cause}")));
        }
        let text = String::from_utf8_lossy(&output.stdout);
        Ok(text.strip_suffix('\n').unwrap_or(&text).into())
    }
}

impl Repository {
    pub fn discover(folder: &Path) -> Result<Self, InputError> {
        let failure = format!("cannot find a git repository around {}", folder.display());
        let hint = "this needs git and a repository; to start one, run `git init` and commit your files";
        let ask =
            |flag: &str| git_in(folder, &["rev-parse", flag]).run(&failure).map_err(|error| error.hint(hint));
        Ok(Self { root: ask("--show-toplevel")?.into(), prefix: ask("--show-prefix")? })
    }

    /// Prepares a git command that runs at the repository's root.
    pub(super) fn git(&self, arguments: &[&str]) -> GitCommand {
        git_in(&self.root, arguments)
    }

    /// Runs git at the root, and returns its stdout, or `None` if it fails.
    pub(super) fn try_git(&self, arguments: &[&str]) -> Option<String> {
        self.git(arguments).run("").ok()
    }

    pub(super) fn resolve_commit(&self, name: &str) -> Option<String> {
        self.try_git(&["rev-parse", "--verify", "--quiet", "--end-of-options", &format!("{name}^{{commit}}")])
    }

    /// Whether a commit has this file. Its path is relative to the folder that the repository was found from.
    pub fn has_file(&self, commit: &str, file: &str) -> bool {
        self.try_git(&["cat-file", "-e", &format!("{commit}:{}{file}", self.prefix)]).is_some()
    }

    /// Returns the name of the current branch, or `None` if `HEAD` is detached.
    pub fn current_branch(&self) -> Option<String> {
        Some(self.try_git(&["symbolic-ref", "--quiet", "HEAD"])?.strip_prefix("refs/heads/")?.into())
    }

    pub fn remote_url(&self, remote: &str) -> Option<String> {
        self.try_git(&["remote", "get-url", "--", remote])
    }

    /// Whether the folder that the repository was found from differs from `HEAD`.
    pub fn has_uncommitted_changes(&self) -> bool {
        let folder = if self.prefix.is_empty() { "." } else { &self.prefix };
        self.try_git(&["status", "--porcelain", "--", folder]).is_some_and(|changes| !changes.is_empty())
    }
}

pub fn temp_folder(purpose: &str) -> Result<TempFolder, InputError> {
    TempFolder::new(purpose)
        .map_err(|error| InputError::new(format!("cannot make a temporary folder: {error}")))
}
