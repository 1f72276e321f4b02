//! Builds a target's components from their sources, and knows when they are stale.
//!
//! A build runs the target's own code outside any sandbox, so nothing here starts unless the user asks.

mod command;
pub mod embedded;
mod job;
mod python;
mod requirements;
mod rust;
mod stamp;
mod typescript;
pub mod vendor;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bulwark_common::InputError;
use bulwark_core::build_spec::{BuildMethod, BuildSpec, Kind, Language};
use cap_std::ambient_authority;
use cap_std::fs::Dir;

use crate::job::BuildJob;
pub use crate::requirements::BuildRequirement;
pub use crate::stamp::stale_reason;

pub struct ComponentBuilder {
    /// Where toolchains are installed. Its programs get run, so it is never a folder that came with a target.
    pub tools: PathBuf,
    /// Shows the user a line when a slow step starts.
    pub log: fn(&str),
}

impl ComponentBuilder {
    /// Builds one component of the target in `folder`, and returns warnings. On an error the old file stays.
    pub fn build(&self, folder: &Path, blueprint: &BuildSpec, kind: Kind) -> Result<Vec<String>> {
        check_sources(folder, blueprint)?;
        let job = BuildJob::new(self, folder, kind)?;
        let place = |key: &str, error: anyhow::Error| match error.downcast::<InputError>() {
            Ok(error) => blueprint.origin.key(key).locate(error).into(),
            Err(error) => error,
        };
        let built = match &blueprint.method {
            BuildMethod::Sdk { language, from } => {
                job.build_with_sdk(*language, from).map_err(|error| place("from", error))
            }
            BuildMethod::Command { command, env, sources } => {
                command::build(&job, command, env, sources).map_err(|error| place("command", error))
            }
        }?;
        let stamped = stamp::append_stamp(&job, blueprint, built.bytes, &built.inputs)?;
        write_atomically(folder, &blueprint.component, &stamped).map_err(|error| {
            InputError::new(format!("cannot write {}: {error}", folder.join(&blueprint.component).display()))
        })?;
        Ok(built.warnings)
    }

    /// Lists what a build in this language requires, and whether this machine has each.
    pub fn requirements(&self, language: Language, folder: &Path) -> Vec<BuildRequirement> {
        match language {
            Language::Rust => vec![rust::requirement(self, folder)],
            Language::TypeScript => typescript::requirements().into(),
            Language::Python => vec![python::requirement()],
        }
    }

    /// Returns the toolchain folder `name`. It runs `install` first, unless an earlier installation finished.
    fn ensure_installed(
        &self,
        name: &str,
        what: &str,
        install: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let folder = self.tools.join(name);
        let unwritable = |error| {
            InputError::new(format!("cannot install {what} in {}: {error}", self.tools.display()))
                .hint("set BULWARK_CACHE_DIR to a folder of your own")
        };
        std::fs::create_dir_all(&self.tools).map_err(unwritable)?;
        let lock = std::fs::File::create(self.tools.join(format!("{name}.lock"))).map_err(unwritable)?;
        lock.lock().context("cannot wait for another build")?;
        if !self.is_installed(name) {
            (self.log)(&format!("installing {what} in {}, this once", folder.display()));
            let _ = std::fs::remove_dir_all(&folder);
            install(&folder)?;
            std::fs::write(folder.join(INSTALLED_MARKER), "").map_err(unwritable)?;
        }
        Ok(folder)
    }

    fn is_installed(&self, name: &str) -> bool {
        self.tools.join(name).join(INSTALLED_MARKER).exists()
    }
}

/// Returns an error if the blueprint names a source that does not exist.
pub fn check_sources(folder: &Path, blueprint: &BuildSpec) -> Result<(), InputError> {
    let (key, sources) = match &blueprint.method {
        BuildMethod::Sdk { from, .. } => ("from", std::slice::from_ref(from)),
        BuildMethod::Command { sources, .. } => ("sources", &sources[..]),
    };
    let missing = sources.iter().find(|source| !folder.join(source).exists());
    missing.map_or(Ok(()), |source| Err(blueprint.origin.key(key).error(format!("{source} does not exist"))))
}

const INSTALLED_MARKER: &str = ".installed";

/// Writes a file atomically. It follows no symbolic link out of `folder`.
fn write_atomically(folder: &Path, file: &str, bytes: &[u8]) -> std::io::Result<()> {
    let (dir, file) = (Dir::open_ambient_dir(folder, ambient_authority())?, Path::new(file));
    file.parent().map_or(Ok(()), |parent| dir.create_dir_all(parent))?;
    let staged = file.with_file_name(format!(".{}.partial", std::process::id()));
    let written = dir.write(&staged, bytes).and_then(|()| dir.rename(&staged, &dir, file));
    written.inspect_err(|_| drop(dir.remove_file(&staged)))
}
