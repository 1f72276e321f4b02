//! A private copy of a target, with a proposal's edits. Only the agent is taken from it.

use std::path::Path;

use anyhow::{Context, Result};
use bulwark_core::files::normalise;
use bulwark_core::limits::{MAX_FOLDER_DEPTH, MAX_WORKSPACE_BYTES};
use bulwark_core::target::MANIFEST;
use bulwark_core::{InputError, Target};
use cap_std::ambient_authority;
use cap_std::fs::Dir;
use tempfile::TempDir;

use crate::guard::REGRESSIONS_FOLDER;
use crate::stack::Edits;

const NOT_COPIED: [&str; 2] = [".git", ".bulwark"];

/// Refuses an edit to anything that decides a verdict, or that the manifest does not mark editable.
pub fn admit(target: &Target, edits: &Edits) -> Result<(), InputError> {
    for path in edits.keys() {
        let inside = normalise(path).filter(|inside| inside == path);
        let lower_case = path.to_lowercase();
        let why = if inside.is_none() {
            "that is not a plain path inside the target's folder"
        } else if lower_case == MANIFEST || Path::new(&lower_case).starts_with(REGRESSIONS_FOLDER) {
            "rules, faults, limits and tests always come from the original target"
        } else if !target.agent.editable.iter().any(|editable| Path::new(path).starts_with(editable)) {
            "`editable` under [agent] does not list it"
        } else {
            continue;
        };
        return Err(InputError::new(format!("it edits {path}, and {why}")));
    }
    Ok(())
}

pub fn create(target: &Target, edits: &Edits) -> Result<TempDir> {
    admit(target, edits)?;
    let folder =
        target.files.folder().ok_or_else(|| InputError::new("a built-in target cannot be edited"))?;
    let workspace =
        tempfile::Builder::new().prefix("bulwark-workspace-").tempdir().context("cannot make a workspace")?;
    let copy = Dir::open_ambient_dir(workspace.path(), ambient_authority())?;
    copy_tree(&Dir::open_ambient_dir(folder, ambient_authority())?, &copy, 0, &mut 0)?;
    for (path, contents) in edits {
        let mut parts = Path::new(path).ancestors();
        if parts.any(|part| copy.symlink_metadata(part).is_ok_and(|metadata| metadata.is_symlink())) {
            return Err(InputError::new(format!("it edits {path}, which lies behind a link")).into());
        }
        let written = Path::new(path)
            .parent()
            .map_or(Ok(()), |parent| copy.create_dir_all(parent))
            .and_then(|()| copy.write(path, contents));
        written.map_err(|error| InputError::new(format!("{path} cannot be written: {error}")))?;
    }
    Ok(workspace)
}

fn copy_tree(from: &Dir, to: &Dir, depth: usize, copied_bytes: &mut u64) -> Result<()> {
    for entry in from.entries()? {
        let (entry, too_large) =
            (entry?, *copied_bytes > MAX_WORKSPACE_BYTES || depth > 4 * MAX_FOLDER_DEPTH);
        let (name, kind) = (entry.file_name(), entry.file_type()?);
        if too_large {
            let limit =
                format!("{} MiB, or {} folders deep", MAX_WORKSPACE_BYTES >> 20, 4 * MAX_FOLDER_DEPTH);
            return Err(
                InputError::new(format!("the target's folder is too large to copy: over {limit}")).into()
            );
        } else if kind.is_symlink() {
            #[cfg(unix)]
            to.symlink_contents(from.read_link_contents(&name)?, &name)?;
            // Windows lets few users make links.
            #[cfg(not(unix))]
            return Err(
                InputError::new(format!("the target's folder holds a link, {}", name.display())).into()
            );
        } else if kind.is_file() {
            *copied_bytes += from.copy(&name, to, &name)?;
        } else if kind.is_dir() && NOT_COPIED.iter().all(|skipped| name != *skipped) {
            to.create_dir(&name)?;
            copy_tree(&entry.open_dir()?, &to.open_dir(&name)?, depth + 1, copied_bytes)?;
        }
    }
    Ok(())
}
