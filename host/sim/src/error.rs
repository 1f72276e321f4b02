//! The reasons for which a plugin cannot be loaded, or its instance ends early.

use std::fmt::Display;

use bulwark_common::InputError;
use bulwark_common::files::Files;
use bulwark_common::limits::MAX_NOTE_CHARS;
use bulwark_common::text::clip;

/// Why an instance ended early. It is shown after the party's name, as in "the agent …".
#[derive(Debug, Clone, thiserror::Error)]
pub enum PluginError {
    #[error("{0}")]
    Exceeded(String),
    #[error("{0}")]
    Trapped(String),
    /// The layer rejects its configuration. `pointer` is a JSON Pointer to the bad value.
    #[error("is misconfigured: {reason}")]
    Misconfigured { pointer: String, reason: String },
    /// The machine failed, not the plugin.
    #[error("could not be run: {0}")]
    Host(String),
}

pub fn exceeded<T>(what: String) -> wasmtime::Result<T> {
    Err(PluginError::Exceeded(what).into())
}

/// Makes the error for a plugin that broke the contract by sending `what`.
pub fn malformed(what: impl Display) -> wasmtime::Error {
    PluginError::Trapped(format!("sent {}", clip(&what.to_string(), MAX_NOTE_CHARS))).into()
}

pub fn unreadable(files: &Files, file: &str, error: std::io::Error) -> InputError {
    InputError::new(format!("cannot read {}: {error}", files.display(file)))
}
