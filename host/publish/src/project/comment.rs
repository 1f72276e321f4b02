//! Comments on a pull or merge request. Each key has one comment, which is edited in place.

use bulwark_common::InputError;
use bulwark_common::limits::MAX_NAME_CHARS;
use bulwark_redact::without_known_secrets;
use serde_json::{Value, json};

use super::{CodeHost, HostedProject};
use crate::append_path;
use crate::client::RequestError;

/// Checks a comment's key. The key goes into an HTML comment, so it must not be able to close one.
pub fn check_key(key: &str) -> Result<String, String> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    match (1..=MAX_NAME_CHARS).contains(&key.len()) && key.bytes().all(is_allowed) {
        true => Ok(key.into()),
        false => Err(format!("a key is 1 to {MAX_NAME_CHARS} letters, digits, `-`, `_` or `.`")),
    }
}

impl HostedProject {
    /// Posts or updates the comment with this key. Without `number`, it goes on the CI job's pull request.
    pub fn upsert_comment(&self, number: Option<u64>, key: &str, markdown: &str) -> Result<(), InputError> {
        let number = number.map_or_else(|| self.host.current_pull_request(), Ok)?;
        self.upsert(number, &format!("<!-- bulwark:{key} -->"), &without_known_secrets(markdown))
            .map_err(|failure| self.error(&format!("comment on request {number}"), failure))
    }

    /// Returns the id of the token's account, or `None` for an app's token, which writes as a bot.
    fn own_account(&self) -> Result<Option<Value>, RequestError> {
        match self.call("GET", &append_path(&self.api, "/user"), None) {
            Err(failure)
                if self.host == CodeHost::GitHub && failure.status == Some(403) && !failure.is_rate_limit =>
            {
                Ok(None)
            }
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
        let (listing, body) =
            (self.url(&path), json!({"body": host.truncate_to_limit(&format!("{marker}\n{markdown}"))}));
        let find_existing = || self.find_in_listing(&listing, is_ours);
        match find_existing()?.and_then(|comment| comment["id"].as_u64()) {
            Some(id) => self.call(
                host.pick("PATCH", "PUT"),
                &self.url(&format!("{}/{id}", host.pick("/issues/comments", &path))),
                Some(&body),
            ),
            None => self.create_once(&listing, &body, find_existing),
        }
        .map(drop)
    }
}
