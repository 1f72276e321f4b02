//! The parts of Bulwark's repository that are built into the binary. `build.rs` lists them.

use std::path::Path;
use std::{fs, io};

use bulwark_common::seed::Hasher;

const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/embedded.rs"));

/// Returns the text of a built-in file. Panics if there is no such file.
pub fn file(path: &str) -> &'static str {
    FILES.iter().find(|(name, _)| *name == path).unwrap_or_else(|| panic!("{path} is not built in")).1
}

/// Lists the built-in files under `folder`, each as its relative path and its text.
pub fn files_under(folder: &str) -> impl Iterator<Item = (&'static str, &'static str)> {
    FILES.iter().filter_map(move |(name, text)| Some((name.strip_prefix(folder)?.strip_prefix('/')?, *text)))
}

pub(crate) fn unpack(folder: &str, to: &Path) -> io::Result<()> {
    files_under(folder).try_for_each(|(name, text)| {
        let path = to.join(name);
        path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(path, text))
    })
}

/// Returns a short hash of the texts, for use in a folder's name.
pub(crate) fn short_hash<'a>(texts: impl IntoIterator<Item = &'a str>) -> String {
    let mut hasher = Hasher::default();
    for text in texts {
        hasher.bytes(text);
    }
    hasher.digest().prefix(12)
}
