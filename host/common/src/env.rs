//! Reads environment variables. An empty one counts as unset, since CI leaves secrets empty for forks.

use std::path::PathBuf;

/// Returns a variable's text, without spaces around it.
pub fn var(name: &str) -> Option<String> {
    Some(std::env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
}

/// Returns the path that a variable holds, exactly as it is.
pub fn path(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}
