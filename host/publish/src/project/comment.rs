//! Comments on a pull or merge request. Each key has one comment, which is edited in place.

use bulwark_common::InputError;
use bulwark_common::limits::MAX_NAME_CHARS;
use bulwark_redact::without_known_secrets;
use serde_json::{Value, json};

use super::hosted::{CodeHost, HostedProject};
use crate::client::{RequestError, append_path};

/// Checks a comment's key. The key goes into an HTML comment, so it must not be able to close one.
pub fn check_key(key: &str) -> Result<String, InputError> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    if (1..=MAX_NAME_CHARS).contains(&key.len()) && key.bytes().all(is_allowed) {
        return Ok(key.into());
    }
    Err(InputError::new(format!("a key is 1 to {MAX_NAME_CHARS} letters, digits, `-`, `_` or `.`")))
}

impl HostedProject {
    /// Posts or updates the comment with this key. Without `number`, it goes on the CI job's pull request.
    pub fn upsert_comment(&self, number: Option<u64>, key: &str, markdown: &str) -> Result<(), InputError> {
        let number = number.map_or_else(|| self.host.current_pull_request(), Ok)?;
        self.upsert(number, &format!("<!-- bulwark:{key} -->"), &without_known_secrets(markdown))
            .map_err(|error| self.error(&format!("comment on request {number}"), error))
    }

    /// Returns the id of the token's account, or `None` for an app's token, which writes as a bot.
    fn own_account(&self) -> Result<Option<Value>, RequestError> {
        match self.client.call("GET", &append_path(&self.api, "/user"), None) {
            Err(error) if self.host == CodeHost::GitHub && error.has_status(&[403]) => Ok(None),
            account => Ok(Some(account?["id"].take())),
        }
    }

    fn upsert(&self, number: u64, marker: &str, markdown: &str) -> Result<(), RequestError> {
        let (host, account) = (self.host, self.own_account()?);
        // Check the author too: anybody can write the marker, and a maintainer's token can edit any comment.
        let is_ours = |comment: &Value| {
            let author = &comment[host.pick("user", "author")];
            comment["body"].as_str().is_some_and(|body| body.starts_with(marker))
                && account.as_ref().map_or(author["type"] == "Bot", |id| author["id"] == *id)
        };
        let path = host.pick(format!("/issues/{number}/comments"), format!("/merge_requests/{number}/notes"));
        let listing = self.url(&path);
        let body = json!({"body": host.truncate_to_limit(&format!("{marker}\n{markdown}"))});
        let find_existing = || self.find_in_listing(&listing, is_ours);
        let Some(id) = find_existing()?.and_then(|comment| comment["id"].as_u64()) else {
            return self.create_once(&listing, &body, find_existing).map(drop);
        };
        let url = self.url(&format!("{}/{id}", host.pick("/issues/comments", &path)));
        self.client.call(host.pick("PATCH", "PUT"), &url, Some(&body)).map(drop)
    }
}
