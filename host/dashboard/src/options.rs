//! What the dashboard is started with.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use bulwark_core::Target;

pub const TOKEN_VARIABLE: &str = "BULWARK_SERVE_TOKEN";

/// Loads a target as it is now, with these packs as well as its own.
pub type TargetLoader = Box<dyn Fn(&[PathBuf]) -> Result<Arc<Target>> + Send + Sync>;

pub struct ServedTarget {
    pub name: String,
    /// The value to pass as `--target`.
    pub path: PathBuf,
    pub load: TargetLoader,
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
                model: None,
                out: "out".into(),
                program: "bulwark".into(),
            }
        }
    }
}
