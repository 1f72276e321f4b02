//! Files that the command line names.

use std::io::Write;
use std::path::Path;

use bulwark_core::InputError;
use bulwark_core::files::Files;

pub fn read(path: &Path, max_bytes: u64) -> Result<Vec<u8>, InputError> {
    let refuse = |error| InputError::new(format!("cannot read {}: {error}", path.display()));
    let real = path.canonicalize().map_err(refuse)?;
    let folder = Files::open(real.parent().unwrap_or(&real))?;
    folder.read(&real.file_name().unwrap_or_default().to_string_lossy(), max_bytes).map_err(refuse)
}

/// The file appears whole or not at all, since a target may be reading its folder.
pub fn write(path: &Path, bytes: &[u8]) -> Result<(), InputError> {
    let write = || {
        let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
        std::fs::create_dir_all(folder)?;
        let mut staged = tempfile::Builder::new().make_in(folder, |path| std::fs::File::create_new(path))?;
        staged.write_all(bytes)?;
        staged.persist(path).map(drop).map_err(|failure| failure.error)
    };
    write().map_err(|error| InputError::new(format!("cannot write {}: {error}", path.display())))
}
