//! Writes a file whole or not at all: it is staged under a hidden name, synced, and renamed.

use std::io::{self, Write};
use std::path::Path;

use cap_std::ambient_authority;
use cap_std::fs::{Dir, OpenOptions};

#[derive(Default, Clone, Copy)]
pub struct WriteOptions<'a> {
    /// The folder to stage in. By default, the file's own.
    pub staging: Option<&'a str>,
    /// Leaves a file that already exists as it is.
    pub keep_existing: bool,
    /// Lets only the owner read the file, on Unix.
    pub private: bool,
    /// Fails as a full disk would, for self-chaos.
    pub full_disk: bool,
}

impl WriteOptions<'_> {
    /// Writes `file` inside `dir`. Its folder must exist. A failure leaves nothing behind.
    pub fn write(self, dir: &Dir, file: impl AsRef<Path>, bytes: impl AsRef<[u8]>) -> io::Result<()> {
        let (file, name) = (file.as_ref(), format!(".{}.partial", uuid::Uuid::new_v4().simple()));
        let staged = self.staging.map_or(file.with_file_name(&name), |folder| Path::new(folder).join(&name));
        let mut options = OpenOptions::new();
        #[cfg(unix)]
        cap_std::fs::OpenOptionsExt::mode(&mut options, if self.private { 0o600 } else { 0o666 });
        let mut write = || {
            let mut opened = dir.open_with(&staged, options.write(true).create_new(true))?;
            if self.full_disk {
                return Err(io::ErrorKind::StorageFull.into());
            }
            opened.write_all(bytes.as_ref())?;
            opened.sync_all()?;
            if self.keep_existing && dir.exists(file) {
                return dir.remove_file(&staged);
            }
            dir.rename(&staged, dir, file)
        };
        write().inspect_err(|_| drop(dir.remove_file(&staged)))
    }

    /// Writes `file` inside `folder`, and makes the folders between. It follows no link out of `folder`.
    pub fn write_below(self, folder: &Path, file: &str, bytes: impl AsRef<[u8]>) -> io::Result<()> {
        let dir = Dir::open_ambient_dir(folder, ambient_authority())?;
        dir.create_dir_all(Path::new(file).parent().unwrap_or(Path::new("")))?;
        self.write(&dir, file, bytes)
    }
}

/// Writes the file at `path`, and makes its folders.
pub fn write(path: &Path, bytes: impl AsRef<[u8]>) -> io::Result<()> {
    let folder = Path::new(".").join(path.parent().unwrap_or(path));
    std::fs::create_dir_all(&folder)?;
    let dir = Dir::open_ambient_dir(folder, ambient_authority())?;
    WriteOptions::default().write(&dir, path.file_name().unwrap_or_default(), bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_replaced_whole_or_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        let (path, usual) = (folder.path().join("a/b.txt"), WriteOptions::default());
        let state =
            || (std::fs::read_to_string(&path).unwrap(), path.parent().unwrap().read_dir().unwrap().count());
        write(&path, "one").unwrap();
        usual.write_below(folder.path(), "a/b.txt", "two").unwrap();
        assert_eq!(state(), ("two".into(), 1));
        WriteOptions { keep_existing: true, ..usual }.write_below(folder.path(), "a/b.txt", "three").unwrap();
        let full = WriteOptions { full_disk: true, ..usual }.write_below(folder.path(), "a/b.txt", "four");
        assert_eq!(full.unwrap_err().kind(), io::ErrorKind::StorageFull);
        assert_eq!(state(), ("two".into(), 1));
        assert!(usual.write_below(&folder.path().join("a"), "../c.txt", "five").is_err());
    }

    #[cfg(unix)]
    #[test]
    fn a_private_file_is_for_its_owner() {
        use std::os::unix::fs::PermissionsExt;
        let folder = tempfile::tempdir().unwrap();
        WriteOptions { private: true, ..Default::default() }.write_below(folder.path(), "key", "x").unwrap();
        assert_eq!(folder.path().join("key").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
}
