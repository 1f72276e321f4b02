//! A Foundry project as it is on disk: its settings, its documents and its files.

use std::path::{Path, PathBuf};

use anyhow::Result;
use bulwark_audit::AuditPass;
use bulwark_common::InputError;
use bulwark_common::files::Files;
use bulwark_common::text::regex;
use itertools::Itertools;
use walkdir::DirEntry;

use crate::limits::{MAX_DOCUMENT_BYTES, MAX_FILES, MAX_PROPERTIES};
use crate::properties;
use crate::settings::{Manifest, Settings};

pub const FOUNDRY_CONFIG: &str = "foundry.toml";
pub const MANIFEST: &str = "bulwark.toml";
const DEFAULT_PROPERTIES: &str = "PROPERTIES.md";
/// What Forge and Bulwark write at the top of a project.
const OUTPUTS: [&str; 4] = ["out", "cache", "broadcast", ".bulwark"];

pub struct Project {
    pub name: String,
    pub files: Files,
    /// The folder's absolute path, with no link in it.
    pub(crate) root: PathBuf,
    pub(crate) settings: Settings,
    pub(crate) properties: Vec<String>,
    /// The label and the text of each file of background for the models.
    pub(crate) documents: Vec<(String, String)>,
}

/// Whether a folder is a Foundry project. One whose manifest has an agent is that agent's target.
pub fn is_project(folder: &Path) -> bool {
    let manifest = Files::open(folder).and_then(|files| files.read_source(MANIFEST)?.parse::<toml::Table>());
    folder.join(FOUNDRY_CONFIG).is_file() && !manifest.is_ok_and(|table| table.contains_key("agent"))
}

/// Whether a folder holds installed packages or tools. A copy of the project only links to such a folder.
pub(crate) fn is_installed(entry: &DirEntry) -> bool {
    let name = entry.file_name().to_string_lossy();
    entry.depth() > 0
        && entry.file_type().is_dir()
        && (name == "node_modules" || name.starts_with('.') || entry.path().join("pyvenv.cfg").exists())
}

/// Whether the audit leaves this out of its copy: history, earlier output, and the files that hold keys.
pub(crate) fn is_left_out(entry: &DirEntry) -> bool {
    let name = entry.file_name().to_string_lossy();
    entry.depth() > 0
        && (name == ".git" || name.starts_with(".env") || (entry.depth() == 1 && OUTPUTS.contains(&&*name)))
}

pub(crate) fn too_many_files(folder: &Path) -> InputError {
    InputError::new(format!("{} is over the limit of {MAX_FILES} files", folder.display()))
}

fn read_documents(files: &Files, settings: &Settings) -> Result<Vec<(String, String)>, InputError> {
    let mut documents = Vec::new();
    for (kind, names) in [
        ("context", &settings.context),
        ("known issues", &settings.known_issues),
        ("attack patterns", &settings.attack_patterns),
    ] {
        for name in names {
            documents.push((format!("{kind} {name}"), files.read_source(name)?.text.clone()));
        }
    }
    Ok(documents)
}

impl Project {
    pub fn open(folder: &Path) -> Result<Self> {
        let (files, root) = (Files::open(folder)?, folder.canonicalize()?);
        files.read_source(FOUNDRY_CONFIG)?.parse::<toml::Table>()?;
        let Manifest { name, contracts: settings, .. } =
            if files.has(MANIFEST) { files.read_source(MANIFEST)?.parse()? } else { Manifest::default() };
        let named =
            settings.properties.as_deref().or(files.has(DEFAULT_PROPERTIES).then_some(DEFAULT_PROPERTIES));
        let text = named
            .map(|file| files.read_source(file))
            .transpose()?
            .map_or(String::new(), |file| file.text.clone());
        let mut documents = read_documents(&files, &settings)?;
        let properties = properties::parse(&text);
        documents.push(("the owners' file of properties".into(), text));
        if documents.iter().map(|(_, text)| text.len()).sum::<usize>() > MAX_DOCUMENT_BYTES {
            let limit = format!("the limit of {MAX_DOCUMENT_BYTES} bytes");
            return Err(InputError::new(format!(
                "the properties and the files of background are over {limit}"
            ))
            .into());
        }
        if properties.len() > MAX_PROPERTIES {
            let file = files.display(named.unwrap_or_default());
            return Err(
                InputError::new(format!("{file} is over the limit of {MAX_PROPERTIES} properties")).into()
            );
        }
        let name = name
            .filter(|name| !name.trim().is_empty())
            .unwrap_or_else(|| root.file_name().unwrap_or_default().to_string_lossy().into());
        Ok(Self { name, files, root, settings, properties, documents })
    }

    /// Returns the model that the settings name for a pass.
    pub fn model_for(&self, pass: AuditPass) -> Option<&str> {
        self.settings.model_of(pass).0
    }

    /// Lists the paths outside the project that its configuration names, as a monorepo's remappings do.
    pub(crate) fn outside_paths(&self) -> Vec<String> {
        let pattern = regex(r#"(?:\.\./)+[^/"'\s,.][^/"'\s,]*"#);
        let texts = [FOUNDRY_CONFIG, "remappings.txt"]
            .into_iter()
            .filter_map(|file| self.files.read_source(file).ok());
        let named = texts.flat_map(|file| {
            pattern.find_iter(&file.text).map(|path| path.as_str().to_owned()).collect_vec()
        });
        let is_beside = |path: &String| {
            self.root.join(path).canonicalize().is_ok_and(|real| !self.root.starts_with(real))
        };
        named.filter(is_beside).sorted().dedup().collect()
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub fn write(folder: &Path, files: &[(&str, &str)]) {
        for (name, text) in files {
            std::fs::create_dir_all(folder.join(name).parent().unwrap()).unwrap();
            std::fs::write(folder.join(name), text).unwrap();
        }
    }

    #[test]
    fn a_foundry_project_that_has_an_agent_stays_that_agent_s_target() {
        let folder = tempfile::tempdir().unwrap();
        assert!(!is_project(folder.path()));
        write(folder.path(), &[(FOUNDRY_CONFIG, "")]);
        assert!(is_project(folder.path()));
        write(folder.path(), &[(MANIFEST, "[agent]")]);
        assert!(!is_project(folder.path()));
    }
}
