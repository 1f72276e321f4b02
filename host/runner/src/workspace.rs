//! A private copy of a target, with a proposal's edits. Only the agent is taken from it.

use std::path::Path;

use anyhow::{Context, Result, bail};
use bulwark_common::InputError;
use bulwark_common::files::normalise;
use bulwark_common::limits::{MAX_FOLDER_DEPTH, MAX_NAME_CHARS, MAX_WORKSPACE_BYTES};
use bulwark_common::temp::TempFolder;
use bulwark_common::text::{excerpt, one_line};
use bulwark_core::Target;
use bulwark_core::target::{AUDIT_CONTEXT_FILE, BASELINE_FILE, PROOF_FILE, REGRESSIONS_FOLDER};
use bulwark_manifest::{PLAYBOOKS_FOLDER, criteria};
use cap_std::ambient_authority;
use cap_std::fs::Dir;

use crate::stack::Edits;

const NOT_COPIED: [&str; 2] = [".git", ".bulwark"];
const MAX_DEPTH: usize = 4 * MAX_FOLDER_DEPTH;

/// Whether a verdict or proof depends on the file. The Judge ignores edits to it, but `fix.patch` does not.
pub fn affects_verdicts(target: &Target, path: &str) -> bool {
    let own = [PROOF_FILE, BASELINE_FILE, AUDIT_CONTEXT_FILE, REGRESSIONS_FOLDER, PLAYBOOKS_FOLDER];
    let path = path.to_lowercase();
    path.ends_with(".wasm")
        || criteria::files(target).chain(own).any(|start| Path::new(&path).starts_with(start.to_lowercase()))
}

/// Refuses an edit to anything that decides a verdict, or that the manifest does not mark editable.
pub fn check_editable(target: &Target, path: &str) -> Result<(), InputError> {
    let is_plain = normalise(path).is_some_and(|inside| inside == path)
        && one_line(path) == path
        && !path.contains(['\\', '"']);
    // A hidden file may be a hook or a workflow, so listing its folder does not make it editable.
    let lists_it = |editable: &String| {
        Path::new(path)
            .strip_prefix(editable)
            .is_ok_and(|rest| rest.iter().all(|part| !part.to_string_lossy().starts_with('.')))
    };
    let why = if !is_plain || path.is_empty() {
        "that is not a plain path inside the target's folder"
    } else if affects_verdicts(target, path) {
        "rules, faults, limits and tests always come from the original target"
    } else if !target.agent.editable.iter().any(lists_it) {
        "`editable` under [agent] does not list it"
    } else {
        return Ok(());
    };
    Err(InputError::new(format!("it edits {}, and {why}", excerpt(path, MAX_NAME_CHARS))))
}

/// Reads a text file of the target as it is after `edits`.
pub fn read_edited(target: &Target, edits: &Edits, path: &str, max_bytes: u64) -> Option<String> {
    edits.get(path).cloned().or_else(|| String::from_utf8(target.files.read(path, max_bytes).ok()?).ok())
}

/// Copies the target's folder to a temporary one, and applies the edits there.
pub fn create(target: &Target, edits: &Edits) -> Result<TempFolder> {
    edits.keys().try_for_each(|path| check_editable(target, path))?;
    let folder =
        target.files.folder().ok_or_else(|| InputError::new("a built-in target cannot be edited"))?;
    let workspace = TempFolder::new("workspace").context("cannot make a workspace")?;
    let copy = Dir::open_ambient_dir(workspace.path(), ambient_authority())?;
    copy_tree(&Dir::open_ambient_dir(folder, ambient_authority())?, &copy, 0, &mut 0)?;
    for (path, contents) in edits {
        let mut parts = Path::new(path).ancestors();
        if parts.any(|part| copy.symlink_metadata(part).is_ok_and(|metadata| metadata.is_symlink())) {
            bail!(InputError::new(format!("it edits {path}, which lies behind a link")));
        }
        let created = Path::new(path).parent().map_or(Ok(()), |parent| copy.create_dir_all(parent));
        let written = created.and_then(|()| copy.write(path, contents));
        written.map_err(|error| InputError::new(format!("{path} cannot be written: {error}")))?;
    }
    Ok(workspace)
}

fn copy_tree(from: &Dir, to: &Dir, depth: usize, copied_bytes: &mut u64) -> Result<()> {
    for entry in from.entries()? {
        let entry = entry?;
        let (name, kind) = (entry.file_name(), entry.file_type()?);
        if *copied_bytes > MAX_WORKSPACE_BYTES || depth > MAX_DEPTH {
            let limit = format!("{} MiB, or {MAX_DEPTH} folders deep", MAX_WORKSPACE_BYTES >> 20);
            bail!(
                InputError::new(format!("the target's folder is too large to copy: over {limit}"))
                    .hint("move what the agent does not need out of that folder")
            );
        } else if kind.is_symlink() {
            #[cfg(unix)]
            to.symlink_contents(from.read_link_contents(&name)?, &name)?;
            // Windows lets few users make links.
            #[cfg(not(unix))]
            bail!(InputError::new(format!("the target's folder holds a link, {}", name.display())));
        } else if kind.is_file() {
            *copied_bytes += from.copy(&name, to, &name)?;
        } else if kind.is_dir() && NOT_COPIED.iter().all(|skipped| name != *skipped) {
            to.create_dir(&name)?;
            copy_tree(&entry.open_dir()?, &to.open_dir(&name)?, depth + 1, copied_bytes)?;
        }
    }
    Ok(())
}
