//! Checks for the programs that a build runs, and says how to install one that is missing.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use bulwark_common::InputError;
use itertools::Itertools;
use serde::Serialize;

/// The result of checking one requirement, with the remedy if it is not met.
#[derive(Serialize)]
pub struct BuildRequirement {
    pub name: String,
    pub ok: bool,
    pub found: String,
    /// The remedy: a command to run if there is one, and otherwise an instruction.
    pub mend: Option<String>,
}

impl BuildRequirement {
    pub fn met(name: impl Into<String>, found: impl Into<String>) -> Self {
        Self { name: name.into(), ok: true, found: found.into(), mend: None }
    }

    pub fn unmet(name: impl Into<String>, found: impl Into<String>, mend: impl Into<String>) -> Self {
        Self { name: name.into(), ok: false, found: found.into(), mend: Some(mend.into()) }
    }

    /// Checks that a program can be found from `folder`. It is not run, since the manifest may be untrusted.
    pub fn program(program: &str, folder: &Path) -> Self {
        match find_program(program, folder) {
            Some(path) => Self::met(program, path.display().to_string()),
            None if Path::new(program).components().count() > 1 => {
                Self::unmet(program, "there is no such file", "correct `command` in the manifest")
            }
            None => Self::unmet(program, NOT_ON_PATH, install_hint(program)),
        }
    }

    /// Checks that a program's `--version` is at least `least`.
    pub(crate) fn program_with_version(program: &str, least: &[u32]) -> Self {
        let wanted = least.iter().join(".");
        let Some(version_text) = stdout_of(command(program).arg("--version")) else {
            let found = format!("{NOT_ON_PATH}, and {wanted} or later is needed");
            return Self::unmet(program, found, install_hint(program));
        };
        if parse_version(&version_text)[..] >= *least {
            return Self::met(program, version_text);
        }
        Self::unmet(program, format!("{version_text} is older than {wanted}"), install_hint(program))
    }

    pub(crate) fn require(self) -> Result<(), InputError> {
        let Some(mend) = self.mend else { return Ok(()) };
        Err(InputError::new(format!("this build needs {}: {}", self.name, self.found)).hint(mend))
    }
}

const NOT_ON_PATH: &str = "it is not on PATH";

/// Reads the first version number in a program's `--version`.
fn parse_version(text: &str) -> Vec<u32> {
    let parts = text.split(|found: char| !found.is_ascii_digit()).skip_while(|part| part.is_empty());
    parts.map_while(|part| part.parse().ok()).collect()
}

fn install_hint(program: &str) -> String {
    let (conda, system, brew, winget) = match program {
        "cargo" | "rustc" => return "rustup default stable, with rustup from https://rustup.rs".into(),
        "node" | "npm" => ("nodejs", "nodejs npm", "node", "OpenJS.NodeJS.LTS"),
        "python" | "python3" => ("python", "python3-venv", "python", "Python.Python.3.13"),
        "git" => ("git", "git", "git", "Git.Git"),
        "go" => ("go", "golang", "go", "GoLang.Go"),
        "zig" => ("zig", "zig", "zig", "zig.zig"),
        _ => return format!("install `{program}`, or put it on PATH"),
    };
    let has = |manager| find_program(manager, Path::new(".")).is_some();
    match std::env::consts::OS {
        "macos" => format!("brew install {brew}"),
        "windows" => format!("winget install {winget}"),
        // A distribution's packages are often too old, so they come last.
        _ if has("micromamba") => format!("micromamba install --channel conda-forge {conda}"),
        _ if has("conda") => format!("conda install --channel conda-forge {conda}"),
        _ if has("dnf") => format!("sudo dnf install {}", system.trim_end_matches("-venv")),
        _ if has("apt") => format!("sudo apt install {system}"),
        _ => format!("install `{program}`, or put it on PATH"),
    }
}

/// Finds a path from `folder`, or a bare name on `PATH`. Relative entries of `PATH` are skipped, since
/// they could lead into a target's folder.
pub(crate) fn find_program(program: &str, folder: &Path) -> Option<PathBuf> {
    if Path::new(program).components().count() == 1 {
        return which::which_all_global(program).ok()?.find(|path| path.is_absolute());
    }
    // `which` adds the endings that Windows needs. A file that it refuses is tried, for the system's error.
    let path = folder.join(program);
    if path.is_file() && !cfg!(windows) { Some(path) } else { which::which(path).ok() }
}

/// Prepares a command by the program's full path. On Windows `npm` is a script, which a bare name misses.
pub(crate) fn command(program: &str) -> Command {
    Command::new(find_program(program, Path::new(".")).unwrap_or_else(|| program.into()))
}

/// Runs a command, and returns its trimmed stdout if it succeeds.
pub(crate) fn stdout_of(command: &mut Command) -> Option<String> {
    let output = command.stdin(Stdio::null()).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).trim().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_is_the_first_run_of_numbers() {
        assert_eq!(parse_version("cargo 1.96.0 (30a34c682 2026-05-25)"), [1, 96, 0]);
        assert_eq!(parse_version("v20.11.1"), [20, 11, 1]);
        assert_eq!(parse_version("Python 3.9.2"), [3, 9, 2]);
        assert!(parse_version("unknown").is_empty());
    }

    #[test]
    fn a_missing_program_comes_with_its_remedy() {
        let error = BuildRequirement::program("no-such-compiler", Path::new(".")).require().unwrap_err();
        assert_eq!(error.message, "this build needs no-such-compiler: it is not on PATH");
        assert_eq!(error.hint.unwrap(), "install `no-such-compiler`, or put it on PATH");
        assert_eq!(BuildRequirement::program("bin/none", Path::new(".")).found, "there is no such file");
        let old = BuildRequirement::program_with_version("no-such-compiler", &[3, 10]);
        assert_eq!(old.found, "it is not on PATH, and 3.10 or later is needed");
    }
}
