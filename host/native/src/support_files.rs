//! A temporary folder for a run's agents: the CA certificate, proxy hooks for Python and Node, and `bulwark`.

use std::fs;
#[cfg(not(unix))]
use std::fs::copy as link;
#[cfg(unix)]
use std::os::unix::fs::symlink as link;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use bulwark_common::temp::TempFolder;
use bulwark_http::CertificateAuthority;

pub const CA_FILE: &str = "ca.pem";
pub const BIN_FOLDER: &str = "bin";
pub const PYTHON_HOOKS: &str = "python";
pub const NODE_HOOK: &str = "proxy.cjs";

pub struct SupportFiles {
    pub authority: Arc<CertificateAuthority>,
    folder: TempFolder,
}

impl SupportFiles {
    /// Creates the folder. `with_system_roots` is for an agent that also uses the network, as for a database.
    pub fn new(program: &Path, with_system_roots: bool) -> Result<Self> {
        let make = || {
            let (authority, folder) = (Arc::new(CertificateAuthority::new()?), TempFolder::new("run")?);
            let path = |name| folder.path().join(name);
            let roots = if with_system_roots { authority.pem_with_system_roots() } else { authority.pem() };
            fs::write(path(CA_FILE), roots)?;
            fs::create_dir(path(PYTHON_HOOKS))?;
            fs::write(
                path(PYTHON_HOOKS).join("sitecustomize.py"),
                include_str!("../hooks/sitecustomize.py"),
            )?;
            fs::write(path(NODE_HOOK), include_str!("../hooks/proxy.cjs"))?;
            fs::create_dir(path(BIN_FOLDER))?;
            link(program, path(BIN_FOLDER).join("bulwark"))?;
            anyhow::Ok(Self { authority, folder })
        };
        make().context("cannot make a temporary folder for the agent")
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }
}
