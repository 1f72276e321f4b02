//! What `record` and `init` share: the manifest to start from, and writing the target.

use std::collections::BTreeMap;
use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::Result;
use bulwark_common::InputError;
use bulwark_common::dotenv::Dotenv;
use bulwark_common::files::{Files, is_code};
use bulwark_common::limits::{MAX_NAME_CHARS, MAX_TEXT_FILE_BYTES};
use bulwark_common::text::one_line;
use bulwark_core::Target;
use bulwark_core::target::MANIFEST;
use bulwark_import::{DraftManifest, DraftTarget, ImportContext};
use bulwark_report::command::SuggestedCommands;
use bulwark_report::imported::ImportReport;
use bulwark_report::terminal;
use serde_json::json;

use crate::args::Drafting;
use crate::{disk, session};

const MAX_SOURCE_FILE_BYTES: u64 = 1 << 20;

/// Makes the target's folder, and finds out now whether it can be written.
/// Until the lock is dropped, another `record` or `init` there waits, so that neither overwrites what the other adds.
pub fn open(args: &Drafting) -> Result<(Files, Option<File>), InputError> {
    let folder = &args.target;
    let probe = std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
    probe.map_err(|error| {
        InputError::new(format!("cannot write a target in {}: {error}", folder.display()))
    })?;
    let lock = File::open(folder).ok();
    if let Some(lock) = lock.as_ref().filter(|lock| matches!(lock.try_lock(), Err(TryLockError::WouldBlock)))
    {
        terminal::note(&format!("waiting for another `record` or `init` in {}", folder.display()));
        lock.lock().map_err(|error| InputError::new(format!("cannot lock {}: {error}", folder.display())))?;
    }
    Ok((Files::open(folder)?, lock))
}

/// The way from the target's folder to this one, unless they are the same.
fn way_back(folder: &Path) -> Result<Option<String>> {
    let (from, to) = (folder.canonicalize()?, std::env::current_dir()?.canonicalize()?);
    let shared = from.components().zip(to.components()).take_while(|(a, b)| a == b).count();
    let way: PathBuf =
        from.iter().skip(shared).map(|_| "..".as_ref()).chain(to.iter().skip(shared)).collect();
    Ok((from != to).then(|| if shared > 1 { way } else { to }.to_string_lossy().into()))
}

/// The target's manifest or a new one, with the agent that the command line names.
pub fn manifest(args: &Drafting, files: &Files) -> Result<DraftManifest> {
    let mut manifest = match args.target.join(MANIFEST).symlink_metadata() {
        Ok(_) => DraftManifest::read(&files.read_source(MANIFEST)?)?,
        Err(_) => {
            let folder = args.target.canonicalize()?;
            let name = one_line(&folder.file_name().unwrap_or_default().to_string_lossy());
            let name: String = name.trim_start_matches(['-', ' ']).chars().take(MAX_NAME_CHARS).collect();
            DraftManifest::new(if name.is_empty() { "agent" } else { name.trim_end() })
        }
    };
    if !args.command.is_empty() {
        if !manifest.get(&["agent", "component"]).is_null() {
            let error = InputError::new(format!("the agent in {} is a component", files.display(MANIFEST)));
            return Err(error.hint("name another folder with `--target`").into());
        }
        let old = manifest.get(&["agent", "command"]);
        if old
            .as_array()
            .is_some_and(|old| old.iter().zip(&args.command).take(2).any(|(old, new)| old != new))
        {
            terminal::warn(&format!("this command replaces the target's, which is {old}"));
        }
        manifest.set(&["agent", "command"], json!(args.command));
        let had_one = !manifest.get(&["agent", "workdir"]).is_null();
        manifest.set(&["agent", "workdir"], json!(way_back(&args.target)?.or(had_one.then(|| ".".into()))));
    }
    Ok(manifest)
}

/// The code in the folder where the agent runs, and in the files that its command names.
fn source(folder: &Path, manifest: &DraftManifest) -> String {
    let named = manifest.command();
    let listed = Files::open(folder).map(|files| files.list("")).unwrap_or_default();
    let mut text = json!(named).to_string();
    for file in named.into_iter().chain(listed).filter(|file| is_code(file)) {
        if text.len() as u64 > MAX_TEXT_FILE_BYTES {
            break;
        }
        text.extend(
            disk::read(&folder.join(file), MAX_SOURCE_FILE_BYTES)
                .map(|code| format!("\n{}", String::from_utf8_lossy(&code))),
        );
    }
    text
}

fn workdir(args: &Drafting, manifest: &DraftManifest) -> PathBuf {
    args.target.join(manifest.get(&["agent", "workdir"]).as_str().unwrap_or("."))
}

/// The variables that the agent has here, with those of the `.env` files that it may load itself.
/// From now on every scrubber knows the secrets among them.
pub fn variables(args: &Drafting, manifest: &DraftManifest) -> Result<BTreeMap<String, String>, InputError> {
    let dotenv = Dotenv::find(&workdir(args, manifest), &manifest.command())?;
    // Of two variables with one name, the later wins here.
    let variables =
        Vec::from_iter(dotenv.standard.into_iter().rev().chain(bulwark_redact::process_environment()));
    bulwark_redact::remember_variables(variables.iter().chain(&dotenv.others));
    Ok(variables.into_iter().collect())
}

pub fn setting<'a>(
    args: &'a Drafting,
    files: &'a Files,
    mut manifest: DraftManifest,
    environment: BTreeMap<String, String>,
) -> ImportContext<'a> {
    if !manifest.get(&["agent", "command"]).is_null() {
        manifest.set_if_absent(&["agent", "network"], json!("isolated"));
    }
    ImportContext {
        files,
        source: source(&workdir(args, &manifest), &manifest),
        manifest,
        environment,
        keep: &args.keep,
        scrub: &args.scrub,
    }
}

pub fn load(files: &Files) -> Result<Target> {
    Ok(bulwark_runner::packs::load_target(&*session::simulator()?, Some(files.clone()), &[])?)
}

/// The cassettes go first, so that the manifest never names one that is missing. Returns the target, loaded again.
pub fn write(args: &Drafting, files: &Files, draft: &DraftTarget) -> Result<(Target, ImportReport)> {
    let mut written = Vec::new();
    for (file, text) in
        draft.cassettes.iter().map(|(file, text)| (file.as_str(), text)).chain([(MANIFEST, &draft.manifest)])
    {
        let inside = bulwark_common::files::normalise(file);
        let inside =
            inside.ok_or_else(|| InputError::new(format!("`{file}` leads outside the target's folder")))?;
        disk::write(&args.target.join(inside), text.as_bytes())?;
        written.push(files.display(file));
    }
    let target = load(files)?;
    let commands =
        SuggestedCommands { target: args.target.to_string_lossy().into(), ..SuggestedCommands::default() };
    let drafted = ImportReport {
        kept: draft.leftovers.clone(),
        ..ImportReport::new(&target, written, draft.notes.clone(), &commands)
    };
    Ok((target, drafted))
}
