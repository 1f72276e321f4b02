//! A client for the watchdog's calls to shield and to its webhook. It never retries, since the watchdog does.

use std::time::Duration;

use bulwark_common::InputError;
use serde_json::Value;
use url::Url;

use crate::client::ServiceClient;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

pub struct ControlClient {
    url: Url,
    client: ServiceClient,
}

impl ControlClient {
    fn new(url: Url, token: Option<String>, others: &[&str]) -> Self {
        let headers =
            Vec::from_iter(token.map(|token| ("authorization".to_owned(), format!("Bearer {token}"))));
        Self { url, client: ServiceClient::new(headers, others).with_request_timeout(REQUEST_TIMEOUT) }
    }

    /// Creates a client for shield. It uses no proxy, which would see the token and may be shield itself.
    pub fn shield(url: Url, token: String) -> Self {
        let Self { url, client } = Self::new(url, Some(token), &[]);
        Self { url, client: client.without_proxy() }
    }

    pub fn webhook() -> Result<Option<Self>, InputError> {
        Ok(crate::url_from_env("BULWARK_WATCH_WEBHOOK_URL")?.map(|url| {
            let secret = url.path().rsplit('/').next().unwrap_or_default().to_owned();
            Self::new(url, crate::env_var("BULWARK_WATCH_WEBHOOK_TOKEN"), &[&secret])
        }))
    }

    /// Whether a GET of this path is answered with a 401.
    pub fn refuses_the_token(&self, path: &str) -> bool {
        let response = self.client.send("GET", &crate::append_path(&self.url, path), &[], Vec::new());
        response.is_ok_and(|response| response.head.status == 401)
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
            url = crate::append_path(&url, path);
            url.set_query(query);
        }
        let headers: Vec<_> = key
            .map(|key| ("idempotency-key", key))
            .into_iter()
            .chain([("content-type", "application/json")])
            .collect();
        let response =
            self.client.send(method, &url, &headers, body.map(Value::to_string).unwrap_or_default().into());
        let response = response
            .and_then(|response| self.client.require_success(response))
            .map_err(|failure| failure.message)?;
        Ok(serde_json::from_slice(&response.body).unwrap_or_default())
    }
}
