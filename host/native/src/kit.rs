//! A temporary folder for a run's agents: the CA certificate, proxy hooks for Python and Node, and `bulwark`.

use std::fs;
#[cfg(not(unix))]
use std::fs::copy as link;
#[cfg(unix)]
use std::os::unix::fs::symlink as link;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bulwark_common::temp::TempFolder;
use bulwark_http::authority::Authority;

pub const CA_FILE: &str = "ca.pem";
pub const PROGRAMS: &str = "bin";
pub const PYTHON_HOOKS: &str = "python";
pub const NODE_HOOK: &str = "proxy.cjs";

pub struct Kit {
    pub authority: Arc<Authority>,
    folder: TempFolder,
}

pub fn system_roots() -> String {
    let pem = |certificate: &[u8]| {
        let lines: String = certificate.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
        format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
    };
    bulwark_http::upstream::trusted_roots().iter().map(|certificate| pem(certificate)).collect()
}

impl Kit {
    /// Creates the folder. `with_system_roots` is for an agent that also uses the network, as for a database.
    pub fn new(program: &Path, with_system_roots: bool) -> Result<Self> {
        let make = || {
            let kit = Self { authority: Arc::new(Authority::new()?), folder: TempFolder::new("run")? };
            let roots = with_system_roots.then(system_roots).unwrap_or_default();
            fs::write(kit.path(CA_FILE), kit.authority.pem() + &roots)?;
            [PROGRAMS, PYTHON_HOOKS].iter().try_for_each(|folder| fs::create_dir(kit.path(folder)))?;
            fs::write(
                kit.path(PYTHON_HOOKS).join("sitecustomize.py"),
                include_str!("../hooks/sitecustomize.py"),
            )?;
            fs::write(kit.path(NODE_HOOK), include_str!("../hooks/proxy.cjs"))?;
            link(program, kit.path(PROGRAMS).join("bulwark"))?;
            anyhow::Ok(kit)
        };
        make().context("cannot make a temporary folder for the agent")
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }
}
