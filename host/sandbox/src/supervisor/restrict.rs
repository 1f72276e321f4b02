//! Takes rights away from the calling thread and the processes that it starts: root's, and those to files.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use landlock::{
    ABI, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetStatus, Scope,
    path_beneath_rules,
};

use super::parts::entries;
use crate::Settings;

/// The capabilities that a program run by root keeps, by number: those over files, users, signals and low ports.
const KEPT_CAPABILITIES: [u64; 8] = [0, 1, 3, 4, 5, 6, 7, 10];
const WRITABLE_DEVICES: [&str; 6] =
    ["/dev/null", "/dev/zero", "/dev/full", "/dev/ptmx", "/dev/pts", "/dev/shm"];

/// Keeps the programs that this thread starts from gaining any right that could undo their isolation.
#[expect(unsafe_code, reason = "the standard library has no `prctl`")]
pub fn drop_privileges() -> Result<()> {
    // SAFETY: These calls take no pointers.
    unsafe {
        // This fails for an ordinary user, whose programs get no capabilities anyway.
        for capability in (0..64).filter(|number| !KEPT_CAPABILITIES.contains(number)) {
            libc::prctl(libc::PR_CAPBSET_DROP, capability, 0u64, 0u64, 0u64);
        }
        ensure!(
            libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1u64, 0u64, 0u64, 0u64) == 0,
            "cannot drop privileges"
        );
    }
    Ok(())
}

/// Lists paths that together hold all of `folder` but the hidden folders.
fn all_but(folder: &Path, hidden: &[PathBuf]) -> Vec<PathBuf> {
    if hidden.iter().any(|one| one == folder) || folder.is_symlink() {
        Vec::new()
    } else if hidden.iter().any(|one| one.starts_with(folder)) {
        entries(folder).iter().flat_map(|inner| all_but(inner, hidden)).collect()
    } else {
        vec![folder.into()]
    }
}

/// Allows writes only in the scratch folder and the kept ones, and no reads of what is private.
pub fn restrict_files(settings: &Settings, scratch: &Path) -> Result<()> {
    // Before version 3, Landlock could not keep a file from being truncated.
    let access = AccessFs::from_write(ABI::V3) | AccessFs::ReadFile;
    let writable =
        settings.kept.iter().map(PathBuf::as_path).chain([scratch]).chain(WRITABLE_DEVICES.map(Path::new));
    let readable =
        [all_but(Path::new("/"), &settings.private.hidden), settings.private.shown.clone()].concat();
    let status = Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(access)?
        .set_compatibility(CompatLevel::BestEffort)
        .scope(Scope::Signal)?
        .create()?
        .add_rules(path_beneath_rules(writable, access))?
        .add_rules(path_beneath_rules(readable, AccessFs::ReadFile))?
        .restrict_self()?;
    ensure!(status.ruleset != RulesetStatus::NotEnforced, "it is turned off");
    Ok(())
}
