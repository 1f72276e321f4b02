//! Reads a target's files, from a folder that no path can escape or from those built into the binary.

use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use cap_std::ambient_authority;
use cap_std::fs::Dir;
use itertools::Itertools;

use crate::InputError;
use crate::limits::{MAX_FILES_LISTED, MAX_FOLDER_DEPTH, MAX_TEXT_FILE_BYTES};
use crate::source::SourceFile;

/// Folders of dependencies and build output, which hold none of the user's own source.
const GENERATED_FOLDERS: [&str; 5] = ["node_modules", "target", "venv", "__pycache__", "site-packages"];

pub type EmbeddedFiles = &'static [(&'static str, &'static [u8])];

#[derive(Clone)]
pub enum Files {
    Folder { path: PathBuf, dir: Arc<Dir> },
    BuiltIn { name: &'static str, files: EmbeddedFiles },
}

impl Files {
    pub fn open(path: &Path) -> Result<Self, InputError> {
        let refuse = |error| InputError::new(format!("cannot open the folder {}: {error}", path.display()));
        let dir = Dir::open_ambient_dir(path, ambient_authority()).map_err(refuse)?;
        Ok(Self::Folder { path: path.into(), dir: Arc::new(dir) })
    }

    /// The folder on disk, unless the files are built in.
    pub fn folder(&self) -> Option<&Path> {
        match self {
            Self::Folder { path, .. } => Some(path),
            Self::BuiltIn { .. } => None,
        }
    }

    /// Returns a file's name as messages show it.
    pub fn display(&self, file: &str) -> String {
        match self {
            Self::Folder { path, .. } if path == Path::new(".") => file.into(),
            Self::Folder { path, .. } => path.join(file).display().to_string(),
            Self::BuiltIn { name, .. } => format!("{name}/{file}"),
        }
    }

    /// Whether anything has this name, even a link that leads nowhere.
    pub fn has(&self, file: &str) -> bool {
        match self {
            Self::Folder { dir, .. } => dir.symlink_metadata(file).is_ok(),
            Self::BuiltIn { files, .. } => files.iter().any(|(name, _)| *name == file),
        }
    }

    pub fn read(&self, file: &str, max_bytes: u64) -> io::Result<Vec<u8>> {
        let dir = match self {
            Self::Folder { dir, .. } => dir,
            Self::BuiltIn { files, .. } => {
                let found = files.iter().find(|(name, _)| *name == file);
                return Ok(found.ok_or(io::ErrorKind::NotFound)?.1.to_vec());
            }
        };
        // Checked before opening, since opening a pipe would wait for a writer.
        let metadata = dir.metadata(file)?;
        if !metadata.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        if metadata.len() > max_bytes {
            return Err(io::Error::other(format!("it is over the limit of {} MiB", max_bytes >> 20)));
        }
        let mut bytes = Vec::new();
        dir.open(file)?.take(max_bytes).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// Reads a file, and blames any failure on the user's input.
    pub fn read_input(&self, file: &str, max_bytes: u64) -> Result<Vec<u8>, InputError> {
        let refuse = |error| InputError::new(format!("cannot read {}: {error}", self.display(file)));
        self.read(file, max_bytes).map_err(refuse)
    }

    pub fn read_source(&self, file: &str) -> Result<Arc<SourceFile>, InputError> {
        SourceFile::from_bytes(self.display(file), self.read_input(file, MAX_TEXT_FILE_BYTES)?)
    }

    /// Lists every file below `folder`, sorted, with hidden ones. Links are followed, and must stay inside.
    pub fn list_all(&self, folder: &str) -> io::Result<Vec<String>> {
        let Self::Folder { dir, .. } = self else { return Ok(self.list(folder)) };
        let (mut found, mut seen, mut pending) = (Vec::new(), 0, vec![(folder.to_owned(), 0)]);
        while let Some((folder, depth)) = pending.pop() {
            for entry in dir.read_dir(&folder)? {
                let path = format!("{folder}/{}", entry?.file_name().to_string_lossy());
                seen += 1;
                if seen > MAX_FILES_LISTED || depth > MAX_FOLDER_DEPTH {
                    return Err(io::Error::other(format!(
                        "it is over the limit of {MAX_FILES_LISTED} files, or {MAX_FOLDER_DEPTH} folders deep"
                    )));
                }
                match dir.metadata(&path) {
                    Ok(metadata) if metadata.is_dir() => pending.push((path, depth + 1)),
                    Ok(_) => found.push(path),
                    Err(error) => return Err(io::Error::other(format!("{path}: {error}"))),
                }
            }
        }
        found.sort();
        Ok(found)
    }

    /// Lists one folder, sorted. Unlike [`Files::list`] it keeps links, so that a bad one can be reported.
    pub fn list_with_links(&self, folder: &str) -> Vec<String> {
        let Self::Folder { dir, .. } = self else { return self.list(folder) };
        let entries = dir.read_dir(folder).into_iter().flatten().flatten();
        let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
        names.filter(|name| !name.starts_with('.')).map(|name| format!("{folder}/{name}")).sorted().collect()
    }

    /// Lists the files at or below `start` (`""` for all), sorted, without hidden and generated folders.
    pub fn list(&self, start: &str) -> Vec<String> {
        let mut found = Vec::new();
        match self {
            Self::Folder { dir, .. } if dir.is_file(start) => found.push(start.into()),
            Self::Folder { dir, .. } => walk(dir, start, 0, &mut found),
            Self::BuiltIn { files, .. } => {
                let names = files.iter().map(|(name, _)| name.to_string());
                found.extend(names.filter(|name| Path::new(name).starts_with(start)));
            }
        }
        found.sort();
        found
    }
}

fn walk(root: &Dir, folder: &str, depth: usize, found: &mut Vec<String>) {
    let Ok(entries) = root.read_dir(if folder.is_empty() { "." } else { folder }) else { return };
    for entry in entries.flatten() {
        let (Ok(name), Ok(kind)) = (entry.file_name().into_string(), entry.file_type()) else { continue };
        if name.starts_with('.') || found.len() >= MAX_FILES_LISTED {
            continue;
        }
        let path = if folder.is_empty() { name.clone() } else { format!("{folder}/{name}") };
        if kind.is_file() {
            found.push(path);
        } else if kind.is_dir() && depth < MAX_FOLDER_DEPTH && !GENERATED_FOLDERS.contains(&name.as_str()) {
            walk(root, &path, depth + 1, found);
        }
    }
}

/// Normalises a relative path. Returns `None` if it could lead outside its folder.
pub fn normalise(path: &str) -> Option<String> {
    let parts = Path::new(path).components().filter(|part| *part != Component::CurDir);
    let names = parts.map(|part| if let Component::Normal(name) = part { name.to_str() } else { None });
    Some(names.collect::<Option<Vec<_>>>()?.join("/"))
}

/// Whether a file's name says that it holds a program's source.
pub fn is_code(file: &str) -> bool {
    const EXTENSIONS: &str = "c cc cjs cpp cs go java js jsx kt mjs php py rb rs sh ts tsx";
    Path::new(file).extension().is_some_and(|found| EXTENSIONS.split(' ').any(|known| found == known))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_stays_inside_its_folder() {
        assert_eq!(["./a/./b/", "a/../b", "/a"].map(normalise), [Some("a/b".into()), None, None]);
    }

    #[test]
    fn a_listing_leaves_out_hidden_and_generated_files() {
        let folder = tempfile::tempdir().unwrap();
        for file in ["a/z.py", "a/.env", "a/node_modules/x.js", "a/b/c.py"] {
            crate::atomic::write(&folder.path().join(file), "four").unwrap();
        }
        let files = Files::open(folder.path()).unwrap();
        assert_eq!(files.list(""), ["a/b/c.py", "a/z.py"]);
        assert_eq!(files.list_all("a").unwrap(), ["a/.env", "a/b/c.py", "a/node_modules/x.js", "a/z.py"]);
        assert_eq!(files.read("a/z.py", 4).unwrap(), b"four");
        assert!(files.read("a/z.py", 3).is_err());
    }
}
