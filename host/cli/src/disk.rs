//! Files that the command line names.

use std::fmt::Display;
use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;
use std::sync::Arc;

use bulwark_common::files::Files;
use bulwark_common::source::SourceFile;
use bulwark_common::{InputError, encoding};

fn unreadable(path: &Path, cause: impl Display) -> InputError {
    InputError::new(format!("cannot read {}: {cause}", path.display()))
}

pub fn read(path: &Path, max_bytes: u64) -> Result<Vec<u8>, InputError> {
    let refuse = |error| unreadable(path, error);
    let real = path.canonicalize().map_err(refuse)?;
    let folder = Files::open(real.parent().unwrap_or(&real))?;
    folder.read(&real.file_name().unwrap_or_default().to_string_lossy(), max_bytes).map_err(refuse)
}

/// The same for what may be a pipe, whose writer it waits for.
pub fn drain(path: &Path, max_bytes: u64) -> Result<Vec<u8>, InputError> {
    if path.is_dir() {
        return Err(InputError::new(format!("{} is a folder", path.display())).hint("name each file itself"));
    }
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(max_bytes + 1).read_to_end(&mut bytes)) {
        Ok(size) if size as u64 <= max_bytes => Ok(bytes),
        Ok(_) => Err(unreadable(path, format!("it is over the limit of {} MiB", max_bytes >> 20))),
        Err(error) => Err(unreadable(path, error)),
    }
}

/// The text of what may be a pipe, however it was saved.
pub fn text(path: &Path, max_bytes: u64) -> Result<Arc<SourceFile>, InputError> {
    let text = encoding::decode_text_file(drain(path, max_bytes)?, max_bytes);
    let text = text.map_err(|flaw| InputError::new(format!("{} is {flaw}", path.display())))?;
    Ok(SourceFile::new(path.display().to_string(), text))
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
