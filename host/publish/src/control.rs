//! A client for the watchdog's calls to shield and to its webhook. It never retries, since the watchdog does.

use std::time::Duration;

use anyhow::Result;
use bulwark_common::InputError;
use serde_json::Value;
use url::Url;

use crate::client::{JSON_TYPE, ServiceClient, append_path, bearer, require_success, webhook_secret};
use crate::env;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

pub struct ControlClient {
    url: Url,
    client: ServiceClient,
}

impl ControlClient {
    /// Creates a client for shield. It uses no proxy, which would see the token and may be shield itself.
    pub fn shield(url: Url, token: String) -> Self {
        let client = ServiceClient::new(vec![bearer(token)], &[]).without_proxy();
        Self { url, client: client.with_request_timeout(REQUEST_TIMEOUT) }
    }

    pub fn webhook() -> Result<Option<Self>, InputError> {
        let Some(url) = env::url("BULWARK_WATCH_WEBHOOK_URL")? else { return Ok(None) };
        let headers = Vec::from_iter(env::var("BULWARK_WATCH_WEBHOOK_TOKEN").map(bearer));
        let client = ServiceClient::new(headers, &[webhook_secret(&url)]);
        Ok(Some(Self { url, client: client.with_request_timeout(REQUEST_TIMEOUT) }))
    }

    /// Whether a GET of this path is answered with a 401.
    pub fn refuses_the_token(&self, path: &str) -> bool {
        let response = self.client.send("GET", &append_path(&self.url, path), &[], Vec::new());
        response.is_ok_and(|response| response.head.status == 401)
    }

    /// Sends one request, with `key` as its idempotency key. An error's text completes "shield …".
    pub fn call(&self, method: &str, path: &str, key: Option<&str>, body: Option<&Value>) -> Result<Value> {
        let mut url = self.url.clone();
        if !path.is_empty() {
            let mut parts = path.splitn(2, '?');
            url = append_path(&url, parts.next().unwrap_or_default());
            url.set_query(parts.next());
        }
        let mut headers = Vec::from_iter(key.map(|key| ("idempotency-key", key)));
        headers.push(JSON_TYPE);
        let body = body.map(Value::to_string).unwrap_or_default();
        let response = require_success(self.client.send(method, &url, &headers, body.into())?)?;
        Ok(serde_json::from_slice(&response.body).unwrap_or_default())
    }
}
