//! What code that a model wrote may read: the system, and of the user's own files only the toolchains.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// Folders that confined code cannot see, since they hold keys and sockets.
const HIDDEN: [&str; 5] = ["/tmp", "/var/tmp", "/run", "/home", "/root"];
const TOOLCHAIN_VARIABLES: [&str; 5] =
    ["PYTHONPATH", "NODE_PATH", "CARGO_HOME", "RUSTUP_HOME", "VIRTUAL_ENV"];

/// Folders that a program cannot read, apart from some paths inside them.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PrivateFolders {
    pub(crate) hidden: Vec<PathBuf>,
    pub(crate) shown: Vec<PathBuf>,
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

impl PrivateFolders {
    /// Hides the user's own folders from `program`, apart from its toolchains and the `readable` paths.
    pub fn hiding_all_but(program: &str, readable: &[&Path]) -> Self {
        let resolve = |path: PathBuf| path.canonicalize().ok();
        let hidden = HIDDEN.iter().map(PathBuf::from).chain(std::env::home_dir()).filter_map(resolve);
        let mut hidden = Vec::from_iter(hidden.filter(|path| path.parent().is_some()));
        let shown = toolchain_folders(program).into_iter().chain(readable.iter().map(PathBuf::from));
        let mut shown = Vec::from_iter(shown.filter_map(resolve));
        // Show only what is inside a hidden folder, and holds no hidden folder itself.
        shown.retain(|path| hidden.iter().any(|folder| path.starts_with(folder)));
        shown.retain(|path| !hidden.iter().any(|folder| folder.starts_with(path)));
        for paths in [&mut hidden, &mut shown] {
            paths.sort();
            paths.dedup_by(|inner, outer| inner.starts_with(outer));
        }
        Self { hidden, shown }
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_hidden_folder_shows_only_what_is_needed_inside_it() {
        let kit = tempfile::tempdir_in("/tmp").unwrap();
        let [inner, venv] = ["inner", "venv"].map(|name| kit.path().join(name));
        [&inner.join("deep"), &venv.join("bin")]
            .iter()
            .for_each(|path| std::fs::create_dir_all(path).unwrap());
        let readable = [Path::new("/tmp"), Path::new("/"), Path::new("/etc"), &inner, &inner.join("deep")];
        let folders = PrivateFolders::hiding_all_but(venv.join("bin/agent").to_str().unwrap(), &readable);
        assert!(folders.hidden.contains(&"/tmp".into()));
        let of_interest =
            |path: &&PathBuf| path.starts_with(kit.path()) || readable.contains(&path.as_path());
        assert_eq!(Vec::from_iter(folders.shown.iter().filter(of_interest)), [&inner, &venv]);
    }
}
