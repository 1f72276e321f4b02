//! Finds the target that a path names: a folder, or a built-in target.

use std::path::{Path, PathBuf};

use anyhow::Result;
use bulwark_common::InputError;
use bulwark_common::error::is_similar;
use bulwark_common::files::{EmbeddedFiles, Files};
use bulwark_core::Target;
use bulwark_core::target::MANIFEST;
use bulwark_report::command::SuggestedCommands;
use bulwark_runner::packs;

use crate::machine::simulator;
use crate::stores::similar_folder;

pub(crate) const BUILT_IN: &[(&str, EmbeddedFiles)] = include!(concat!(env!("OUT_DIR"), "/built_in.rs"));

/// Returns a target's files. A folder wins over a built-in target of the same name.
pub fn find(target: &Path) -> Result<Files, InputError> {
    if target.join(MANIFEST).exists() {
        return Files::open(target);
    }
    if let Some((name, files)) = BUILT_IN.iter().find(|(name, _)| target == Path::new(name)) {
        return Ok(Files::BuiltIn { name, files });
    }
    if let Some(folder) = target.parent().filter(|_| target.is_file() && target.ends_with(MANIFEST)) {
        return Files::open(if folder == Path::new("") { Path::new(".") } else { folder });
    }
    let names: Vec<_> = BUILT_IN.iter().map(|(name, _)| *name).collect();
    let place: String =
        if target == Path::new(".") { "this folder".into() } else { target.display().to_string() };
    let built_in = || names.iter().find(|name| is_similar(name, &place)).map(PathBuf::from);
    let hint = match similar_folder(target, |folder| folder.join(MANIFEST).exists()).or_else(built_in) {
        Some(meant) => format!("did you mean `--target {}`?", meant.display()),
        None => format!(
            "`--target` takes a folder with a {MANIFEST}, or a built-in target: {}; `bulwark init` or `bulwark record` writes one",
            names.join(", ")
        ),
    };
    Err(InputError::new(format!("there is no {MANIFEST} in {place}")).hint(hint))
}

/// Like [`find`], but returns `None` if the path is the working folder and that holds no target.
pub fn find_optional(target: &Path) -> Result<Option<Files>, InputError> {
    match find(target) {
        Err(_) if target == Path::new(".") => Ok(None),
        files => files.map(Some),
    }
}

/// Reads a target's name without loading the rest.
pub fn name_of(target: &Path) -> Result<String, InputError> {
    #[derive(serde::Deserialize)]
    struct Named {
        name: String,
    }
    Ok(find(target)?.read_source(MANIFEST)?.parse::<Named>()?.name)
}

/// Loads a target with no added pack, and no check for stale components.
pub(crate) fn load(files: &Files) -> Result<Target> {
    Ok(packs::load_target(&*simulator()?, Some(files.clone()), &[])?)
}

/// Returns the commands to suggest for a target, with no other flag.
pub fn suggested_commands(target: &Path) -> SuggestedCommands {
    SuggestedCommands { target: target.to_string_lossy().into(), ..SuggestedCommands::default() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_is_named_by_its_folder_its_manifest_or_a_built_in_name() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(MANIFEST), "name = 'shop'").unwrap();
        assert_eq!(name_of(folder.path()).unwrap(), "shop");
        assert_eq!(name_of(&folder.path().join(MANIFEST)).unwrap(), "shop");
        assert_eq!(name_of(Path::new("refundbot")).unwrap(), "refundbot");
    }

    #[test]
    fn only_the_working_folder_may_hold_no_target() {
        assert!(find_optional(Path::new(".")).unwrap().is_none());
        let error = find_optional(Path::new("nowhere")).err().unwrap();
        assert_eq!(error.message, "there is no bulwark.toml in nowhere");
    }
}
