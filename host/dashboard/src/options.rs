//! What the dashboard is started with.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use bulwark_common::seed::Digest;
use bulwark_core::Target;
use parking_lot::Mutex;

pub const TOKEN_VARIABLE: &str = "BULWARK_SERVE_TOKEN";

/// Loads a target as it is now, with these packs as well as its own.
pub type TargetLoader = Box<dyn Fn(&[PathBuf]) -> Result<Arc<Target>> + Send + Sync>;

/// Reads the name that a target has now. Returns `None` if its manifest cannot be read.
pub type NameReader = Box<dyn Fn() -> Option<String> + Send + Sync>;

pub struct ServedTarget {
    /// The value to pass as `--target`.
    pub path: PathBuf,
    pub load: TargetLoader,
    /// The hash of the manifest, if the target is built in.
    pub(crate) built_in: Option<Digest>,
    read_name: NameReader,
    /// Each name that the target has had while it was served, the latest last. Runs are stored by name.
    names: Mutex<Vec<String>>,
}

impl ServedTarget {
    pub fn new(target: &Target, path: PathBuf, load: TargetLoader, read_name: NameReader) -> Self {
        let built_in = target.files.folder().is_none().then(|| target.digest());
        Self { path, load, built_in, read_name, names: Mutex::new(vec![target.name.clone()]) }
    }

    /// Returns the name in the manifest, and remembers it. While that cannot be read, the last name stands.
    pub fn name(&self) -> String {
        let (now, mut names) = ((self.read_name)(), self.names.lock());
        if let Some(now) = now {
            names.retain(|name| *name != now);
            names.push(now);
        }
        names[names.len() - 1].clone()
    }

    pub(crate) fn names(&self) -> Vec<String> {
        self.name();
        self.names.lock().clone()
    }
}

pub struct DashboardOptions {
    pub address: SocketAddr,
    pub token: Option<String>,
    /// The origins at which a reverse proxy serves the dashboard.
    pub origins: Vec<String>,
    /// Other sites whose pages may call the API.
    pub cors: Vec<String>,
    pub is_public: bool,
    pub max_trials: u64,
    pub max_runs: usize,
    pub targets: Vec<ServedTarget>,
    /// Whether the stored runs of other targets are shown too, as they are unless the user chose the targets.
    pub shows_all_runs: bool,
    /// The model that a `fix` run may use as its fixer.
    pub model: Option<String>,
    pub out: PathBuf,
    /// The path of the Bulwark executable.
    pub program: PathBuf,
}

#[cfg(test)]
mod tests {
    use super::*;

    impl DashboardOptions {
        /// Options for a private dashboard on loopback, with no token.
        pub(crate) fn local() -> Self {
            Self {
                address: ([127, 0, 0, 1], 0).into(),
                token: None,
                origins: Vec::new(),
                cors: Vec::new(),
                is_public: false,
                max_trials: 1_000,
                max_runs: 1,
                targets: Vec::new(),
                shows_all_runs: false,
                model: None,
                out: "out".into(),
                program: "bulwark".into(),
            }
        }
    }
}
