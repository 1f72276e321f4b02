//! Opens the store that `--out` names, for a command that only reads it.

use std::path::{Path, PathBuf};

use bulwark_common::InputError;
use bulwark_common::error::is_similar;
use bulwark_store::{DEFAULT_OUT, Store};

/// Whether a run or the watchdog has used this folder.
fn is_store(folder: &Path) -> bool {
    ["runs", "watch"].iter().any(|name| folder.join(name).is_dir())
}

/// Returns a folder beside `path` that `is_wanted` picks, and whose name `path` may be a misspelling of.
pub(crate) fn similar_folder(path: &Path, is_wanted: impl Fn(&Path) -> bool) -> Option<PathBuf> {
    let (parent, name) = (path.parent()?, path.file_name()?.to_string_lossy());
    let entries = Path::new(".").join(parent).read_dir().ok()?.flatten();
    let similar = entries.filter(|entry| is_similar(&name, &entry.file_name().to_string_lossy()));
    similar.map(|entry| parent.join(entry.file_name())).filter(|folder| is_wanted(folder)).min()
}

/// Opens the store. The default one is `None` until a run creates it, but one that the user named must exist.
pub fn open(out: &Path) -> Result<Option<Store>, InputError> {
    if is_store(out) || out == Path::new(DEFAULT_OUT) {
        return Ok(Store::open(out));
    }
    let meant = [out.join(DEFAULT_OUT)].into_iter().find(|folder| is_store(folder));
    let hint = match meant.or_else(|| similar_folder(out, is_store)) {
        Some(folder) => format!("did you mean `--out {}`?", folder.display()),
        None => {
            format!("give `--out` the folder that the runs were given, or leave it out for {DEFAULT_OUT}")
        }
    };
    Err(InputError::new(format!("nothing is stored in {}", out.display())).hint(hint))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_that_is_no_store_is_refused_with_the_one_that_was_meant() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name: &str| folder.path().join(name);
        for store in ["results", "shop/.bulwark"] {
            Store::create(&at(store)).unwrap();
        }
        let hint = |name| open(&at(name)).err().and_then(|error| error.hint);
        assert_eq!(hint("results"), None);
        for (typed, meant) in [("resluts", "results"), ("shop", "shop/.bulwark")] {
            assert_eq!(hint(typed), Some(format!("did you mean `--out {}`?", at(meant).display())));
        }
        assert!(hint("other").unwrap().starts_with("give `--out` the folder"));
    }
}
