//! What recording and importing share: the manifest to start from, and writing the target.

use std::collections::BTreeMap;
use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use bulwark_common::InputError;
use bulwark_common::dotenv::Dotenv;
use bulwark_common::files::{Files, is_code, normalise};
use bulwark_common::json::items;
use bulwark_common::limits::{MAX_NAME_CHARS, MAX_TEXT_FILE_BYTES};
use bulwark_common::text::one_line;
use bulwark_core::Target;
use bulwark_core::target::MANIFEST;
use bulwark_import::{ChosenAttack, DraftManifest, DraftTarget, ImportContext};
use bulwark_redact::{process_environment, remember_variables};
use bulwark_report::imported::{ImportReport, ListedAttack};
use bulwark_report::terminal;
use serde_json::json;

use crate::{disk, targets};

const MAX_SOURCE_FILE_BYTES: u64 = 1 << 20;

pub struct DraftOptions {
    pub folder: PathBuf,
    /// The agent's command. If it is empty, the target keeps its own.
    pub command: Vec<String>,
    /// Values to leave as they are, and values to scrub, whatever they look like.
    pub keep: Vec<String>,
    pub scrub: Vec<String>,
}

/// Creates the target's folder, checks that it can be written, and locks it.
/// Another `record` or `init` waits for the lock, so that neither overwrites what the other adds.
pub fn lock_folder(folder: &Path) -> Result<(Files, Option<File>), InputError> {
    let name = folder.display();
    let probe = std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
    probe.map_err(|error| {
        InputError::new(format!("cannot write a target in {name}: {error}"))
            .hint("name another folder with `--target`")
    })?;
    let lock = File::open(folder).ok();
    if let Some(lock) = &lock
        && let Err(TryLockError::WouldBlock) = lock.try_lock()
    {
        terminal::note(&format!("waiting for another `record` or `init` in {name}"));
        lock.lock().map_err(|error| InputError::new(format!("cannot lock {name}: {error}")))?;
    }
    Ok((Files::open(folder)?, lock))
}

/// Returns the path from the target's folder to the working folder, unless they are the same.
fn path_to_here(folder: &Path) -> Result<Option<String>> {
    let (from, to) = (folder.canonicalize()?, std::env::current_dir()?.canonicalize()?);
    let shared = from.components().zip(to.components()).take_while(|(a, b)| a == b).count();
    let relative: PathBuf =
        from.iter().skip(shared).map(|_| "..".as_ref()).chain(to.iter().skip(shared)).collect();
    Ok((from != to).then(|| if shared > 1 { relative } else { to }.to_string_lossy().into()))
}

/// Reads the code in the folder where the agent runs, and in the files that its command names.
fn read_code(folder: &Path, manifest: &DraftManifest) -> String {
    let named = manifest.command();
    let listed = Files::open(folder).map(|files| files.list("")).unwrap_or_default();
    let mut text = json!(named).to_string();
    for file in named.into_iter().chain(listed).filter(|file| is_code(file)) {
        if text.len() as u64 > MAX_TEXT_FILE_BYTES {
            break;
        }
        if let Ok(code) = disk::read(&folder.join(file), MAX_SOURCE_FILE_BYTES) {
            text += &format!("\n{}", String::from_utf8_lossy(&code));
        }
    }
    text
}

impl DraftOptions {
    /// Reads the target's manifest or starts a new one, and gives it the agent's command.
    pub(super) fn manifest(&self, files: &Files) -> Result<DraftManifest> {
        let mut manifest = if self.folder.join(MANIFEST).symlink_metadata().is_ok() {
            DraftManifest::read(&files.read_source(MANIFEST)?)?
        } else {
            let name =
                one_line(&self.folder.canonicalize()?.file_name().unwrap_or_default().to_string_lossy());
            let name: String = name.trim_start_matches(['-', ' ']).chars().take(MAX_NAME_CHARS).collect();
            DraftManifest::new(if name.is_empty() { "agent" } else { name.trim_end() })
        };
        if self.command.is_empty() {
            return Ok(manifest);
        }
        if !manifest.get(&["agent", "component"]).is_null() {
            let error = InputError::new(format!("the agent in {} is a component", files.display(MANIFEST)));
            bail!(error.hint("name another folder with `--target`"));
        }
        let old = manifest.get(&["agent", "command"]);
        if items(&old).zip(&self.command).take(2).any(|(old, new)| old != new) {
            terminal::warn(&format!("this command replaces the target's, which is {old}"));
        }
        manifest.set(&["agent", "command"], json!(self.command));
        let had_one = !manifest.get(&["agent", "workdir"]).is_null();
        manifest
            .set(&["agent", "workdir"], json!(path_to_here(&self.folder)?.or(had_one.then(|| ".".into()))));
        Ok(manifest)
    }

    fn workdir(&self, manifest: &DraftManifest) -> PathBuf {
        self.folder.join(manifest.get(&["agent", "workdir"]).as_str().unwrap_or("."))
    }

    /// Returns the agent's variables, with those of the `.env` files that it may load itself.
    /// From now on every scrubber knows the secrets among them.
    pub(super) fn variables(&self, manifest: &DraftManifest) -> Result<BTreeMap<String, String>, InputError> {
        let dotenv = Dotenv::find(&self.workdir(manifest), &manifest.command())?;
        // Of two variables with one name, the later wins here.
        let variables = Vec::from_iter(dotenv.standard.into_iter().rev().chain(process_environment()));
        remember_variables(variables.iter().chain(&dotenv.others));
        Ok(variables.into_iter().collect())
    }

    pub(super) fn context<'a>(
        &'a self,
        files: &'a Files,
        mut manifest: DraftManifest,
        environment: BTreeMap<String, String>,
    ) -> ImportContext<'a> {
        if !manifest.get(&["agent", "command"]).is_null() {
            manifest.set_if_absent(&["agent", "network"], json!("isolated"));
        }
        let source = read_code(&self.workdir(&manifest), &manifest);
        ImportContext { files, source, manifest, environment, keep: &self.keep, scrub: &self.scrub }
    }

    /// Writes the target and loads it. The manifest goes last, so that it never names a missing cassette.
    pub(super) fn write(&self, files: &Files, draft: &DraftTarget) -> Result<(Target, ImportReport)> {
        let cassettes = draft.cassettes.iter().map(|(file, text)| (file.as_str(), text));
        let mut written = Vec::new();
        for (file, text) in cassettes.chain([(MANIFEST, &draft.manifest)]) {
            let outside = || InputError::new(format!("`{file}` leads outside the target's folder"));
            disk::write(&self.folder.join(normalise(file).ok_or_else(outside)?), text)?;
            written.push(files.display(file));
        }
        let (target, commands) = (targets::load(files)?, targets::suggested_commands(&self.folder));
        let report = ImportReport::new(&target, written, draft.notes.clone(), &commands);
        let attacks = draft
            .attacks
            .iter()
            .cloned()
            .map(|ChosenAttack { name, why }| ListedAttack { name, why })
            .collect();
        Ok((target, ImportReport { kept: draft.leftovers.clone(), attacks, ..report }))
    }
}
