//! Confines code that a model wrote: it sees the system read-only, and of the user's own files only the toolchains.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

const PROGRAM: &str = "bwrap";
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
    let found = paths_in("PATH")
        .iter()
        .map(|folder| folder.join(program))
        .find(|path| path.is_absolute() && path.is_file());
    found
        .or_else(|| Some(PathBuf::from(program)).filter(|path| path.is_absolute()))
        .into_iter()
        .flat_map(|path| path.canonicalize().into_iter().chain([path]))
        .collect()
}

impl Bubblewrap {
    /// Finds bubblewrap and tests that it works. The error completes "bubblewrap …".
    pub fn find() -> Result<Self, String> {
        let found = Self(program_paths(PROGRAM).pop().ok_or("is not installed")?);
        let folder = bulwark_common::temp::TempFolder::new("probe")
            .map_err(|error| format!("cannot be tried: {error}"))?;
        let arguments = found.command_line("true", folder.path(), &[], false);
        match Command::new(&arguments[0])
            .args(&arguments[1..])
            .current_dir(folder.path())
            .stdin(Stdio::null())
            .output()
        {
            Ok(output) if output.status.success() => Ok(found),
            Ok(output) => {
                Err(format!("does not work here ({})", String::from_utf8_lossy(&output.stderr).trim()))
            }
            Err(error) => Err(format!("cannot be run ({error})")),
        }
    }

    /// Builds the command line that confines `program`. It can write only to `workspace` and to tmpfs.
    pub fn command_line(
        &self,
        program: &str,
        workspace: &Path,
        readable: &[&Path],
        keeps_network: bool,
    ) -> Vec<OsString> {
        let home = std::env::home_dir();
        let hidden: Vec<_> = HIDDEN
            .iter()
            .map(PathBuf::from)
            .chain(home.clone())
            .filter(|path| path.is_dir() && path.parent().is_some())
            .collect();
        // Also expose the parent of a `bin` folder, which holds the libraries, as in a virtual environment.
        let folders = paths_in("PATH").into_iter().chain(
            program_paths(program).iter().filter_map(|path| Some(path.parent()?.into())).collect::<Vec<_>>(),
        );
        let installed = folders.flat_map(|folder| {
            let is_toolchain_bin = ["bin", "shims"].iter().any(|name| folder.ends_with(name));
            folder.parent().filter(|_| is_toolchain_bin).map(PathBuf::from).into_iter().chain([folder])
        });
        let shown = installed
            .chain(TOOLCHAIN_VARIABLES.iter().flat_map(|name| paths_in(name)))
            .chain(home.map(|home| home.join(".rustup")))
            .chain(readable.iter().map(PathBuf::from))
            .filter(|path| {
                hidden.iter().any(|folder| path.starts_with(folder))
                    && hidden.iter().all(|folder| !folder.starts_with(path))
            });
        let mut shown: Vec<_> = shown.collect();
        shown.sort();
        shown.dedup_by(|inner, outer| inner.starts_with(outer));

        let mut arguments = vec![self.0.clone().into_os_string()];
        let flags = "--unshare-all --die-with-parent --new-session --cap-drop ALL --ro-bind / / --dev /dev --proc /proc";
        arguments.extend(flags.split(' ').chain(keeps_network.then_some("--share-net")).map(OsString::from));
        arguments.extend(hidden.into_iter().flat_map(|folder| ["--tmpfs".into(), folder.into()]));
        arguments.extend(
            shown.into_iter().flat_map(|path| ["--ro-bind-try".into(), path.clone().into(), path.into()]),
        );
        arguments.extend(["--bind".into(), workspace.into(), workspace.into(), "--".into(), program.into()]);
        arguments
    }
}
