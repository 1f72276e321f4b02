//! Hashes all that an audit's passes read, so that no result outlives a change to it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use bulwark_common::seed::{Digest, Hasher};
use walkdir::WalkDir;

use crate::limits::MAX_FILES;
use crate::project::{FOUNDRY_CONFIG, MANIFEST, Project, is_installed, is_left_out, too_many_files};

/// The files besides Solidity that change what the tools do.
const CONFIGS: [&str; 5] = [FOUNDRY_CONFIG, MANIFEST, "remappings.txt", "halmos.toml", "slither.config.json"];

/// Lists the files below a folder, each with whether it is part of an installed package.
fn files_below(folder: &Path) -> Result<Vec<(PathBuf, bool)>> {
    let mut entries = WalkDir::new(folder).follow_links(true).sort_by_file_name().into_iter();
    let (mut files, mut seen, mut installed) = (Vec::new(), BTreeSet::new(), None::<PathBuf>);
    while let Some(entry) = entries.next() {
        let Ok(entry) = entry else { continue };
        installed = installed.filter(|package| entry.path().starts_with(package));
        if installed.is_none() && is_installed(&entry) {
            installed = Some(entry.path().into());
        }
        // A package manager links to one package from many places.
        if entry.file_type().is_dir() && (is_left_out(&entry) || !seen.insert(entry.path().canonicalize()?)) {
            entries.skip_current_dir();
        } else if entry.file_type().is_file() && !is_left_out(&entry) {
            files.push((entry.into_path(), installed.is_some()));
        }
        if seen.len() > MAX_FILES {
            return Err(too_many_files(folder).into());
        }
    }
    Ok(files)
}

impl Project {
    /// Lists the paths whose files a test may read, in any profile.
    fn readable_paths(&self, config: &toml::Table) -> Vec<PathBuf> {
        let mut paths = Vec::new();
        for profile in
            config.get("profile").and_then(toml::Value::as_table).into_iter().flat_map(|all| all.values())
        {
            let granted = profile.get("fs_permissions").and_then(toml::Value::as_array).into_iter().flatten();
            paths.extend(
                granted.filter_map(|permission| Some(self.root.join(permission.get("path")?.as_str()?))),
            );
            if profile.get("ffi").and_then(toml::Value::as_bool) == Some(true) {
                paths.push(self.root.clone());
            }
        }
        paths
    }

    /// Hashes the Solidity of the project and its libraries, the settings, the documents, and the data that tests may read.
    pub fn digest(&self) -> Result<Digest> {
        let mut hasher = Hasher::default();
        self.documents.iter().for_each(|(label, text)| _ = hasher.bytes(label).bytes(text));
        let config = self.files.read_source(FOUNDRY_CONFIG)?;
        let readable = self.readable_paths(&config.parse()?);
        for folder in [String::new()].into_iter().chain(self.outside_paths()).map(|path| self.root.join(path))
        {
            let files = files_below(&folder)?;
            let is_code = |path: &Path| path.extension().is_some_and(|end| end == "sol" || end == "vy");
            let own_code = files
                .iter()
                .filter(|(path, is_installed)| is_code(path) && !is_installed && !readable.is_empty());
            let code: String = own_code.filter_map(|(path, _)| std::fs::read_to_string(path).ok()).collect();
            for (path, is_installed) in &files {
                let name = path.file_name().unwrap_or_default().to_string_lossy();
                // Reports are often saved at the top, so a file there counts only if a test names it.
                let is_data = !is_installed
                    && readable.iter().any(|granted| path.starts_with(granted))
                    && (path.parent() != Some(&self.root) || code.contains(&*name));
                let is_config =
                    CONFIGS.contains(&&*name) || (name.ends_with(".toml") && config.text.contains(&*name));
                if is_code(path) || is_config || is_data {
                    hasher.bytes(path.strip_prefix(&folder)?.as_os_str().as_encoded_bytes());
                    hasher.bytes(std::fs::read(path)?);
                }
            }
        }
        Ok(hasher.digest())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::project::tests::write;

    #[test]
    fn the_digest_follows_what_the_passes_read_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().join("app");
        let config = "[profile.default]\nlibs = ['../shared']\nextends = 'base.toml'\nfs_permissions = [{ path = './' }]";
        write(
            &root,
            &[(FOUNDRY_CONFIG, config), ("../shared/A.sol", ""), ("test/A.sol", "readFile('cap.json')")],
        );
        let changes = |file: &&str| {
            let before = Project::open(&root).unwrap().digest().unwrap();
            write(&root, &[(file, "- edited")]);
            Project::open(&root).unwrap().digest().unwrap() != before
        };
        let read = [
            "src/A.sol",
            "node_modules/x/A.sol",
            "../shared/A.sol",
            "remappings.txt",
            "PROPERTIES.md",
            "base.toml",
            "cap.json",
            "data/any.txt",
        ];
        let unread = [
            "audit.sarif",
            "audit.toml",
            "README.md",
            ".bulwark/audits/x/A.t.sol",
            "cache/A.sol",
            "../other/A.sol",
            "node_modules/x/log.txt",
        ];
        assert_eq!(Vec::from_iter(read.into_iter().chain(unread).filter(changes)), read);
    }
}
