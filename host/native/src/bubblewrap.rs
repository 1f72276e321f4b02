//! Confines code that a model wrote: it sees the system read-only, and of the user's own files only the toolchains.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use bulwark_common::temp::TempFolder;

const PROGRAM: &str = "bwrap";
const FLAGS: &str =
    "--unshare-all --die-with-parent --new-session --cap-drop ALL --ro-bind / / --dev /dev --proc /proc";
/// Folders that confined code cannot see, since they hold keys and sockets.
const HIDDEN: [&str; 5] = ["/tmp", "/var/tmp", "/run", "/home", "/root"];
const TOOLCHAIN_VARIABLES: [&str; 5] =
    ["PYTHONPATH", "NODE_PATH", "CARGO_HOME", "RUSTUP_HOME", "VIRTUAL_ENV"];

/// The path of a `bwrap` program that has been tested on this machine.
#[derive(Clone)]
pub struct Bubblewrap(PathBuf);

/// Whether a patch that a model wrote may run outside Wasm, and how.
#[derive(Clone, Default)]
pub enum ModelCodePolicy {
    #[default]
    Refused,
    Confined(Bubblewrap),
    Unconfined,
}

fn paths_in(variable: &str) -> Vec<PathBuf> {
    std::env::split_paths(&std::env::var_os(variable).unwrap_or_default()).collect()
}

/// Finds a program on `PATH`, and returns its path with links resolved, then its path as found.
fn program_paths(program: &str) -> Vec<PathBuf> {
    let mut candidates = paths_in("PATH").into_iter().map(|folder| folder.join(program));
    let found = candidates.find(|path| path.is_absolute() && path.is_file()).unwrap_or(program.into());
    if found.is_absolute() { found.canonicalize().into_iter().chain([found]).collect() } else { Vec::new() }
}

/// The folders that `program` may need: each on `PATH`, its own, and those that toolchains name.
fn toolchain_folders(program: &str) -> Vec<PathBuf> {
    let mut folders = paths_in("PATH");
    folders.extend(program_paths(program).iter().filter_map(|path| path.parent()).map(PathBuf::from));
    // The parent of a `bin` folder holds the libraries, as in a virtual environment.
    let bins = folders.iter().filter(|folder| folder.ends_with("bin") || folder.ends_with("shims"));
    let parents = Vec::from_iter(bins.filter_map(|bin| bin.parent()).map(PathBuf::from));
    folders.extend(parents);
    folders.extend(TOOLCHAIN_VARIABLES.into_iter().flat_map(paths_in));
    folders.into_iter().chain(std::env::home_dir().map(|home| home.join(".rustup"))).collect()
}

impl Bubblewrap {
    /// Finds bubblewrap and tests that it works.
    pub fn find() -> Result<Self> {
        let found = Self(program_paths(PROGRAM).pop().context("bubblewrap is not installed")?);
        let folder =
            TempFolder::new("probe").map_err(|error| anyhow!("bubblewrap cannot be tried: {error}"))?;
        let mut probe = Command::new(&found.0);
        probe.args(&found.command_line("true", folder.path(), &[], false)[1..]);
        let output = probe.current_dir(folder.path()).stdin(Stdio::null()).output();
        let output = output.map_err(|error| anyhow!("bubblewrap cannot be run ({error})"))?;
        let log = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "bubblewrap does not work here ({})", log.trim());
        Ok(found)
    }

    /// Builds the command line that confines `program`. It can write only to `workspace` and to tmpfs.
    pub fn command_line(
        &self,
        program: &str,
        workspace: &Path,
        readable: &[&Path],
        keeps_network: bool,
    ) -> Vec<OsString> {
        let hidden = HIDDEN.iter().map(PathBuf::from).chain(std::env::home_dir());
        let hidden = Vec::from_iter(hidden.filter(|path| path.is_dir() && path.parent().is_some()));
        let mut shown = toolchain_folders(program);
        shown.extend(readable.iter().map(PathBuf::from));
        // Show only what is inside a hidden folder, and holds no hidden folder itself.
        shown.retain(|path| hidden.iter().any(|folder| path.starts_with(folder)));
        shown.retain(|path| !hidden.iter().any(|folder| folder.starts_with(path)));
        shown.sort();
        shown.dedup_by(|inner, outer| inner.starts_with(outer));

        let mut arguments = vec![self.0.clone().into_os_string()];
        arguments.extend(FLAGS.split(' ').map(OsString::from));
        if keeps_network {
            arguments.push("--share-net".into());
        }
        arguments.extend(hidden.into_iter().flat_map(|folder| ["--tmpfs".into(), folder.into()]));
        for path in shown {
            arguments.extend(["--ro-bind-try".into(), path.clone().into(), path.into()]);
        }
        arguments.extend(["--bind".into(), workspace.into(), workspace.into(), "--".into(), program.into()]);
        arguments
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn command_line(readable: &[&str], keeps_network: bool) -> String {
        let readable = Vec::from_iter(readable.iter().map(Path::new));
        let sandbox = Bubblewrap("/usr/bin/bwrap".into());
        let words = sandbox.command_line(
            "/tmp/venv-of-test/bin/agent",
            Path::new("/tmp/w"),
            &readable,
            keeps_network,
        );
        words.join(" ".as_ref() as &std::ffi::OsStr).into_string().unwrap()
    }

    #[test]
    fn only_the_workspace_is_writable_and_the_network_is_asked_for() {
        let line = command_line(&[], false);
        assert!(
            line.starts_with("/usr/bin/bwrap --unshare-all --die-with-parent --new-session --cap-drop ALL")
        );
        assert!(line.ends_with(" --bind /tmp/w /tmp/w -- /tmp/venv-of-test/bin/agent"), "{line}");
        assert_eq!(line.matches(" --bind ").count(), 1);
        assert!(!line.contains("--share-net") && command_line(&[], true).contains(" /proc --share-net "));
    }

    #[cfg(unix)]
    #[test]
    fn a_hidden_folder_shows_only_what_is_needed_inside_it() {
        let line = command_line(&["/tmp", "/", "/etc", "/tmp/kit", "/tmp/kit/inner"], false);
        let shown_at = |path: &str| line.find(&format!(" --ro-bind-try {path} {path} "));
        assert!(line.find(" --tmpfs /tmp ").unwrap() < shown_at("/tmp/kit").unwrap());
        assert!(shown_at("/tmp/venv-of-test").is_some(), "{line}");
        assert_eq!(["/tmp", "/", "/etc", "/tmp/kit/inner"].map(shown_at), [None; 4]);
    }
}
