//! The `.env` files that an agent may load by itself, read so that their secrets are known.
//!
//! Loaders differ on `$`, on spaces and on lines that they do not understand. This reads a value as it is
//! written, and takes every line that any of them would.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use itertools::Itertools;
use regex::{Captures, Regex};

use crate::InputError;
use crate::limits::{MAX_FILES_LISTED, MAX_TEXT_FILE_BYTES};
use crate::text::regex;

/// The files of python-dotenv, Node's dotenv, Next.js, Vite, Bun, Flask and Wrangler. An earlier one wins.
const STANDARD_FILES: &str = ".env.development.local .env.production.local .env.test.local .env.local \
    .env.development .env .env.production .env.staging .env.test .flaskenv .dev.vars";
const TEMPLATE_ENDINGS: [&str; 4] = [".example", ".sample", ".template", ".dist"];

/// Matches `[export] NAME=VALUE`. The value is in one of three kinds of quote, or runs to the line's end.
static ASSIGNMENT: LazyLock<Regex> = LazyLock::new(|| {
    let value = r#""((?:[^"\\]|\\(?s:.))*)"|'([^']*)'|`([^`]*)`|([^\n]*)"#;
    let name = r"(?m)^[ \t]*(?:[a-z-]+ +)*'?([A-Za-z_][A-Za-z0-9_.-]*)'?[ \t]*(?:=|: )[ \t]*";
    regex(&format!("{name}(?:{value})"))
});

#[derive(Default)]
pub struct Dotenv {
    /// The variables in files that loaders find by themselves. Of two with one name, the earlier wins.
    pub standard: Vec<(String, String)>,
    /// The variables in other files nearby, such as `config/prod.env`, which the agent may load by name.
    pub others: Vec<(String, String)>,
}

/// What is wrong with a `.env` file. It reads after the file's name, and never shows a value.
#[derive(Debug, thiserror::Error)]
enum DotenvError {
    #[error("cannot be read ({0})")]
    Unreadable(#[from] std::io::Error),
    #[error("is over the limit of {} MiB", MAX_TEXT_FILE_BYTES >> 20)]
    TooLarge,
    #[error("is not text")]
    NotText,
    #[error("never closes the quote of `{0}`")]
    OpenQuote(String),
    #[error("has a value for `{0}` that is not UTF-8")]
    NotUtf8(String),
}

/// Parses a `.env` file into names and values.
fn parse(bytes: &[u8]) -> Result<Vec<(String, String)>, DotenvError> {
    // Unlike `decode_text`, this lets a comment be in a Windows code page, as loaders do.
    let text = encoding_rs::UTF_8.decode(bytes).0.replace("\r\n", "\n").replace('\r', "\n");
    if text.contains('\0') {
        return Err(DotenvError::NotText);
    }
    let variable = |groups: Captures| {
        let name = groups[1].to_owned();
        let value = match (groups.get(2), groups.get(3).or(groups.get(4)), groups.get(5)) {
            (Some(escaped), ..) => {
                escaped.as_str().replace("\\n", "\n").replace("\\\"", "\"").replace("\\\\", "\\")
            }
            (_, Some(quoted), _) => quoted.as_str().into(),
            (.., bare) => match bare.map_or("", |bare| bare.as_str()) {
                open if open.starts_with(['"', '\'']) => return Err(DotenvError::OpenQuote(name)),
                bare => bare.split(" #").next().unwrap_or_default().trim().into(),
            },
        };
        if value.contains('\u{fffd}') { Err(DotenvError::NotUtf8(name)) } else { Ok((name, value)) }
    };
    ASSIGNMENT.captures_iter(&text).map(variable).collect()
}

/// Reads a `.env` file. A missing file has no variables, nor has a folder (a Python virtual environment).
fn read(path: &Path) -> Result<Vec<(String, String)>, DotenvError> {
    let mut bytes = Vec::new();
    match path.metadata() {
        Ok(found) if found.len() > MAX_TEXT_FILE_BYTES => return Err(DotenvError::TooLarge),
        Ok(found) if !found.is_dir() => {
            File::open(path)?.take(MAX_TEXT_FILE_BYTES).read_to_end(&mut bytes)?
        }
        _ => return Ok(Vec::new()),
    };
    parse(&bytes)
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    folder.read_dir().into_iter().flatten().flatten().take(MAX_FILES_LISTED).map(|entry| entry.path())
}

fn has_dotenv_name(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    (name.starts_with(".env") || name.ends_with(".env"))
        && !TEMPLATE_ENDINGS.iter().any(|end| name.ends_with(end))
}

impl Dotenv {
    /// Reads the `.env` files in `workdir`, beside each file that `command` names, and in all their parents.
    pub fn find(workdir: &Path, command: &[String]) -> Result<Self, InputError> {
        let words = command.iter().skip(1).map(|word| word.rsplit('=').next().unwrap_or_default());
        let paths = words.filter_map(|word| workdir.join(word).canonicalize().ok());
        let named: Vec<_> = paths.filter(|path| path.is_file()).collect();
        let workdir = workdir.canonicalize().unwrap_or(workdir.into());
        let folders = workdir.ancestors().chain(named.iter().flat_map(|file| file.ancestors().skip(1)));
        let found = folders.flat_map(|folder| STANDARD_FILES.split(' ').map(move |name| folder.join(name)));
        let named_files = named.iter().filter(|file| has_dotenv_name(file)).cloned();
        let seen: Vec<_> = named_files.chain(found).unique().collect();
        let mut dotenv = Self::default();
        for file in &seen {
            dotenv.standard.extend(read(file).map_err(|flaw| {
                let risk = "so its secrets cannot be kept out of what Bulwark writes";
                InputError::new(format!("{} {flaw}, {risk}", file.display()))
                    .hint("save it as UTF-8, with NAME=VALUE on each line")
            })?);
        }
        let nearby = entries(&workdir).flat_map(|path| entries(&path).chain([path]));
        let others = nearby.filter(|path| has_dotenv_name(path) && path.is_file() && !seen.contains(path));
        // These may be anything, such as an encrypted copy, so one that cannot be read is passed over.
        dotenv.others.extend(others.flat_map(|file| read(&file).unwrap_or_default()));
        Ok(dotenv)
    }

    pub fn all(&self) -> impl Iterator<Item = &(String, String)> {
        self.standard.iter().chain(&self.others)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_read_as_they_are_written() {
        let text = "# cl\u{e9}\r\nexport A='x y'\r\nB=pa$$ w0rd # mine\r\nif true\r\n  C = \"1\\n\\\"2\"\r\nD=it's\r\nE=\"a\r\nb\"\r\n";
        let expected = [("A", "x y"), ("B", "pa$$ w0rd"), ("C", "1\n\"2"), ("D", "it's"), ("E", "a\nb")];
        let wide = "\u{feff}".encode_utf16().chain(text.encode_utf16()).flat_map(u16::to_le_bytes).collect();
        for bytes in [text.as_bytes().to_vec(), wide, encoding_rs::WINDOWS_1252.encode(text).0.into()] {
            assert_eq!(parse(&bytes).unwrap(), expected.map(|(name, value)| (name.into(), value.into())));
        }
    }

    #[test]
    fn a_value_that_cannot_be_known_is_an_error() {
        for (bytes, cause) in
            [(&b"A=\"open"[..], "quote of `A`"), (b"A=caf\xe9", "not UTF-8"), (b"A\0=\0", "not text")]
        {
            assert!(parse(bytes).unwrap_err().to_string().contains(cause), "{cause}");
        }
    }
}
