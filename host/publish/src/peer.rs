//! A client for the watchdog's calls to shield and to its webhook. It never retries, since the watchdog does.

use std::time::Duration;

use bulwark_common::InputError;
use serde_json::Value;
use url::Url;

use crate::http::Client;

const ANSWER_LIMIT: Duration = Duration::from_secs(10);

pub struct Peer {
    url: Url,
    client: Client,
}

impl Peer {
    fn with(url: Url, token: Option<String>, others: &[&str]) -> Self {
        let headers =
            Vec::from_iter(token.map(|token| ("authorization".to_owned(), format!("Bearer {token}"))));
        Self { url, client: Client::new(headers, others).each_within(ANSWER_LIMIT) }
    }

    /// Creates a client for shield. It uses no proxy, which would see the token and may be shield itself.
    pub fn shield(url: Url, token: String) -> Self {
        let Self { url, client } = Self::with(url, Some(token), &[]);
        Self { url, client: client.past_any_proxy() }
    }

    pub fn webhook() -> Result<Option<Self>, InputError> {
        Ok(crate::url_in("BULWARK_WATCH_WEBHOOK_URL")?.map(|url| {
            let secret = url.path().rsplit('/').next().unwrap_or_default().to_owned();
            Self::with(url, crate::variable("BULWARK_WATCH_WEBHOOK_TOKEN"), &[&secret])
        }))
    }

    /// Whether a GET of this path is answered with a 401.
    pub fn refuses_the_token(&self, path: &str) -> bool {
        let heard = self.client.exchange("GET", &crate::below(&self.url, path), &[], Vec::new());
        heard.is_ok_and(|heard| heard.head.status == 401)
    }

    /// Sends one request, with `key` as its idempotency key. An error's text completes "shield …".
    pub fn call(
        &self,
        method: &str,
        path: &str,
        key: Option<&str>,
        body: Option<&Value>,
    ) -> Result<Value, String> {
        let mut url = self.url.clone();
        if !path.is_empty() {
            let (path, query) =
                path.split_once('?').map_or((path, None), |(path, query)| (path, Some(query)));
            url = crate::below(&url, path);
            url.set_query(query);
        }
        let headers: Vec<_> = key
            .map(|key| ("idempotency-key", key))
            .into_iter()
            .chain([("content-type", "application/json")])
            .collect();
        let heard = self.client.exchange(
            method,
            &url,
            &headers,
            body.map(Value::to_string).unwrap_or_default().into(),
        );
        let heard = heard.and_then(|heard| self.client.success(heard)).map_err(|failure| failure.says)?;
        Ok(serde_json::from_slice(&heard.body).unwrap_or_default())
    }
}
