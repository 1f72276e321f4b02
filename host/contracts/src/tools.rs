//! The programs that the audit runs.

use std::path::PathBuf;

use bulwark_audit::{PassResult, PassStatus};

#[derive(Clone, Copy, PartialEq)]
pub enum Tool {
    Forge,
    Slither,
    Halmos,
}

impl Tool {
    pub const ALL: [Self; 3] = [Self::Forge, Self::Slither, Self::Halmos];

    pub fn program(self) -> &'static str {
        ["forge", "slither", "halmos"][self as usize]
    }

    pub fn install_command(self) -> &'static str {
        ["npm install --global @foundry-rs/forge", "pipx install slither-analyzer", "pipx install halmos"]
            [self as usize]
    }

    pub fn find(self) -> Option<PathBuf> {
        which::which(self.program()).ok()
    }

    /// Returns the result of a pass that needs this tool, if the tool is missing.
    pub(crate) fn missing(self) -> Option<PassResult> {
        let why =
            format!("`{}` is not on PATH. Install it with `{}`.", self.program(), self.install_command());
        self.find().is_none().then(|| PassResult::ended(PassStatus::Incomplete, why))
    }
}
