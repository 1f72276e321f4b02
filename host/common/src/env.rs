//! Reads environment variables. An empty one counts as unset, since CI leaves secrets empty for forks.

use std::path::PathBuf;

use crate::InputError;

/// Returns a variable's text, without spaces around it.
pub fn var(name: &str) -> Option<String> {
    Some(std::env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
}

/// Returns the token that a server is to demand of its callers, if the variable is set.
///
/// An empty one is refused and not taken as unset, since that would open the server to all. So is one that no
/// HTTP header can carry, since that would lock everyone out.
pub fn server_token(name: &str) -> Result<Option<String>, InputError> {
    let Some(value) = std::env::var_os(name) else { return Ok(None) };
    let token = value.to_string_lossy().trim().to_owned();
    if token.is_empty() {
        let error = InputError::new(format!("{name} is set but empty, so it would keep nobody out"));
        return Err(error.hint("set it to a secret, or unset it to do without a token"));
    }
    if !token.bytes().all(|byte| (b' '..=b'~').contains(&byte)) {
        let error = InputError::new(format!("{name} has a character that an HTTP header cannot carry"));
        return Err(error.hint("use ASCII letters, digits and punctuation, as `openssl rand -hex 24` prints"));
    }
    Ok(Some(token))
}

/// Returns the path that a variable holds, exactly as it is.
pub fn path(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}
