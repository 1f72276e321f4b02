//! Reads and writes the files that a user names, with errors that name them.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use bulwark_common::files::Files;
use bulwark_common::source::SourceFile;
use bulwark_common::{InputError, atomic};

fn unreadable(path: &Path, cause: impl Display) -> InputError {
    InputError::new(format!("cannot read {}: {cause}", path.display()))
}

/// Reads a regular file.
pub fn read(path: &Path, max_bytes: u64) -> Result<Vec<u8>, InputError> {
    let refuse = |error| unreadable(path, error);
    let real = path.canonicalize().map_err(refuse)?;
    let folder = Files::open(real.parent().unwrap_or(&real))?;
    folder.read(&real.file_name().unwrap_or_default().to_string_lossy(), max_bytes).map_err(refuse)
}

/// Reads a file or a pipe, and waits for the pipe's writer.
pub(crate) fn read_stream(path: &Path, max_bytes: u64) -> Result<Vec<u8>, InputError> {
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

/// Reads the text of a file or a pipe, which may be gzipped or in UTF-16.
pub fn read_text(path: &Path, max_bytes: u64) -> Result<Arc<SourceFile>, InputError> {
    SourceFile::decode(path.display().to_string(), read_stream(path, max_bytes)?, max_bytes)
}

/// Writes a file whole or not at all, since a target may be reading its folder.
pub fn write(path: &Path, bytes: impl AsRef<[u8]>) -> Result<(), InputError> {
    atomic::write(path, bytes)
        .map_err(|error| InputError::new(format!("cannot write {}: {error}", path.display())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_read_up_to_its_limit() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("new/tasks.txt");
        write(&file, "four").unwrap();
        assert_eq!(read_text(&file, 4).unwrap().text, "four");
        assert!(read_stream(&file, 3).unwrap_err().message.ends_with("it is over the limit of 0 MiB"));
        assert!(read_stream(folder.path(), 4).unwrap_err().message.ends_with(" is a folder"));
    }
}
