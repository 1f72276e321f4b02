//! Installs each language's toolchain once, in a folder of the user's.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bulwark_common::InputError;

const INSTALLED_MARKER: &str = ".installed";

pub struct ComponentBuilder {
    /// Where toolchains are installed. Its programs get run, so it is never a folder that came with a target.
    pub tools: PathBuf,
    /// Shows the user a line when a slow step starts.
    pub log: fn(&str),
}

impl ComponentBuilder {
    /// Returns the toolchain folder `name`. It runs `install` first, unless an earlier installation finished.
    pub(crate) fn ensure_installed(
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
        fs::create_dir_all(&self.tools).map_err(unwritable)?;
        let lock = File::create(self.tools.join(format!("{name}.lock"))).map_err(unwritable)?;
        lock.lock().context("cannot wait for another build")?;
        if !self.is_installed(name) {
            (self.log)(&format!("installing {what} in {}, this once", folder.display()));
            let _ = fs::remove_dir_all(&folder);
            install(&folder)?;
            fs::write(folder.join(INSTALLED_MARKER), "").map_err(unwritable)?;
        }
        Ok(folder)
    }

    pub(crate) fn is_installed(&self, name: &str) -> bool {
        self.tools.join(name).join(INSTALLED_MARKER).exists()
    }
}
