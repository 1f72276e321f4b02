//! Comments on a pull or merge request. Each key has one comment, which is edited in place.

use bulwark_common::InputError;
use bulwark_common::limits::MAX_NAME_CHARS;
use bulwark_redact::without_known_secrets;
use serde_json::{Value, json};

use super::{Host, Project};
use crate::below;
use crate::http::Failure;

/// Checks a comment's key. The key goes into an HTML comment, so it must not be able to close one.
pub fn check_key(key: &str) -> Result<String, String> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    match (1..=MAX_NAME_CHARS).contains(&key.len()) && key.bytes().all(is_allowed) {
        true => Ok(key.into()),
        false => Err(format!("a key is 1 to {MAX_NAME_CHARS} letters, digits, `-`, `_` or `.`")),
    }
}

impl Project {
    /// Posts or updates the comment with this key. Without `number`, it goes on the CI job's pull request.
    pub fn keep_comment(&self, number: Option<u64>, key: &str, markdown: &str) -> Result<(), InputError> {
        let number = number.map_or_else(|| self.host.current_request(), Ok)?;
        self.upsert(number, &format!("<!-- bulwark:{key} -->"), &without_known_secrets(markdown))
            .map_err(|failure| self.error(&format!("comment on request {number}"), failure))
    }

    /// Returns the id of the token's account, or `None` for an app's token, which writes as a bot.
    fn own_account(&self) -> Result<Option<Value>, Failure> {
        match self.call("GET", &below(&self.api, "/user"), None) {
            Err(failure)
                if self.host == Host::GitHub && failure.status == Some(403) && !failure.is_rate_limit =>
            {
                Ok(None)
            }
            account => Ok(Some(account?["id"].take())),
        }
    }

    fn upsert(&self, number: u64, marker: &str, markdown: &str) -> Result<(), Failure> {
        let (host, account) = (self.host, self.own_account()?);
        // Check the author too: anybody can write the marker, and a maintainer's token can edit any comment.
        let is_ours = |comment: &Value| {
            let author = &comment[host.pick("user", "author")];
            comment["body"].as_str().is_some_and(|body| body.starts_with(marker))
                && account.as_ref().map_or(author["type"] == "Bot", |id| author["id"] == *id)
        };
        let path = host.pick(format!("/issues/{number}/comments"), format!("/merge_requests/{number}/notes"));
        let (listing, body) = (self.url(&path), json!({"body": host.fit(&format!("{marker}\n{markdown}"))}));
        let look = || self.search(&listing, is_ours);
        match look()?.and_then(|comment| comment["id"].as_u64()) {
            Some(id) => self.call(
                host.pick("PATCH", "PUT"),
                &self.url(&format!("{}/{id}", host.pick("/issues/comments", &path))),
                Some(&body),
            ),
            None => self.create(&listing, &body, look),
        }
        .map(drop)
    }
}
