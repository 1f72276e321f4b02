//! Reads settings from the environment. Tests have variables of their own, so they never see a real token.

use bulwark_common::InputError;
#[cfg(not(test))]
pub use bulwark_common::env::var;
use url::Url;

#[cfg(test)]
pub use crate::tests::fixtures::var;

/// Reads an HTTP URL. The error does not show the value, which may be a secret.
pub fn url(name: &str) -> Result<Option<Url>, InputError> {
    let Some(text) = var(name) else { return Ok(None) };
    let url = Url::parse(&text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.map(Some).ok_or_else(|| InputError::new(format!("{name} is not an http or https URL")))
}

pub fn url_or(name: &str, default: &str) -> Result<Url, InputError> {
    Ok(url(name)?.unwrap_or_else(|| Url::parse(default).expect("a valid URL")))
}
