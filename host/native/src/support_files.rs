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
use bulwark_http::authority::CertificateAuthority;

pub const CA_FILE: &str = "ca.pem";
pub const BIN_FOLDER: &str = "bin";
pub const PYTHON_HOOKS: &str = "python";
pub const NODE_HOOK: &str = "proxy.cjs";

pub struct SupportFiles {
    pub authority: Arc<CertificateAuthority>,
    folder: TempFolder,
}

pub fn system_roots() -> String {
    let pem = |certificate: &[u8]| {
        let lines: String = certificate.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
        format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
    };
    bulwark_http::client::trusted_roots().iter().map(|certificate| pem(certificate)).collect()
}

impl SupportFiles {
    /// Creates the folder. `with_system_roots` is for an agent that also uses the network, as for a database.
    pub fn new(program: &Path, with_system_roots: bool) -> Result<Self> {
        let make = || {
            let files =
                Self { authority: Arc::new(CertificateAuthority::new()?), folder: TempFolder::new("run")? };
            let roots = with_system_roots.then(system_roots).unwrap_or_default();
            fs::write(files.path(CA_FILE), files.authority.pem() + &roots)?;
            [BIN_FOLDER, PYTHON_HOOKS].iter().try_for_each(|folder| fs::create_dir(files.path(folder)))?;
            fs::write(
                files.path(PYTHON_HOOKS).join("sitecustomize.py"),
                include_str!("../hooks/sitecustomize.py"),
            )?;
            fs::write(files.path(NODE_HOOK), include_str!("../hooks/proxy.cjs"))?;
            link(program, files.path(BIN_FOLDER).join("bulwark"))?;
            anyhow::Ok(files)
        };
        make().context("cannot make a temporary folder for the agent")
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }
}
