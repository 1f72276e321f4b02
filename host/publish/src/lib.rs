//! Sends results to other services: GitHub, GitLab, Slack, Discord, trace collectors and neatlogs.
//!
//! The environment configures each. No error holds a token or a webhook's URL, and no redirect is followed.

pub mod chat;
mod client;
pub mod collector;
pub mod control;
pub mod git;
pub mod neatlogs;
pub mod project;

use bulwark_common::InputError;
use url::Url;

/// Reads an environment variable. Empty counts as unset, since CI gives a fork's job empty secrets.
fn env_var(name: &str) -> Option<String> {
    Some(std::env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
}

/// Reads an HTTP URL from an environment variable. The error does not show the value, which may be a secret.
fn url_from_env(name: &str) -> Result<Option<Url>, InputError> {
    let parse = |text: String| Url::parse(&text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    env_var(name)
        .map(|text| parse(text).ok_or_else(|| InputError::new(format!("{name} is not an http or https URL"))))
        .transpose()
}

/// Returns the URL with `path` appended to its own path.
fn append_path(url: &Url, path: &str) -> Url {
    let mut joined = url.clone();
    joined.set_path(&format!("{}{path}", url.path().trim_end_matches('/')));
    joined
}
