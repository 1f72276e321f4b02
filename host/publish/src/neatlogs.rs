//! A client of neatlogs that follows its Python SDK: it sends OTLP, and reads finished traces back.

use std::time::Duration;

use bulwark_common::InputError;
use bulwark_http::retry;
use serde_json::Value;
use url::Url;

use crate::client::{RequestError, ServiceClient, append_path, bearer, require_success};
use crate::env;

pub(crate) const TRACES_PATH: &str = "/v1/traces";
const KEY_VARIABLE: &str = "NEATLOGS_API_KEY";
const DEFAULT_INGEST_URL: &str = "https://ingest.neatlogs.com";
const DEFAULT_APP_URL: &str = "https://app.neatlogs.com";
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// The shortest timeout, so that even a wait of 0 gets one try.
const MIN_TIMEOUT: Duration = Duration::from_secs(1);

/// Returns neatlogs' base URL. If `NEATLOGS_ENDPOINT` ends in the path for traces, that is removed.
pub(crate) fn base_url() -> Result<Url, InputError> {
    let mut url = env::url_or("NEATLOGS_ENDPOINT", DEFAULT_INGEST_URL)?;
    let path = url.path().trim_end_matches('/').trim_end_matches(TRACES_PATH).to_owned();
    url.set_path(&path);
    Ok(url)
}

pub(crate) fn credentials() -> Option<Vec<(String, String)>> {
    env::var(KEY_VARIABLE).map(|key| vec![("x-api-key".into(), key)])
}

/// A client that lists a project's traces. Listing takes other credentials than reading a trace does.
pub struct TraceLister {
    client: ServiceClient,
    url: Url,
}

impl TraceLister {
    pub fn new() -> Result<Self, InputError> {
        let need =
            |name| env::var(name).ok_or_else(|| InputError::new(format!("polling neatlogs needs {name}")));
        let headers =
            vec![bearer(need("NEATLOGS_TOKEN")?), ("x-project-id".into(), need("NEATLOGS_PROJECT_ID")?)];
        need(KEY_VARIABLE)?;
        let mut url = append_path(&env::url_or("NEATLOGS_HOST", DEFAULT_APP_URL)?, "/api/v1/public/traces");
        // A custom host needs a custom endpoint too, or its key would be sent to the public service.
        if env::var("NEATLOGS_HOST").is_some() {
            need("NEATLOGS_ENDPOINT")?;
        }
        url.set_query(Some("limit=50"));
        Ok(Self { client: ServiceClient::new(headers, &[]), url })
    }

    /// Returns the id and the workflow's name of each of the latest traces.
    pub fn latest(&self) -> Result<Vec<(String, String)>, InputError> {
        let page = self.client.call("GET", &self.url, None);
        let page = page.map_err(|error| InputError::new(format!("neatlogs {error}")))?;
        let Some(traces) = page["data"]["traces"].as_array() else {
            return Err(InputError::new("neatlogs gave an answer with no list of `traces`"));
        };
        let named =
            |trace: &Value| Some((trace["traceId"].as_str()?.into(), trace["workflowName"].as_str()?.into()));
        Ok(traces.iter().filter_map(named).collect())
    }
}

/// Why a trace was not read. The text completes "neatlogs …".
#[derive(Debug, thiserror::Error)]
enum ReadError {
    #[error("has not finished it, or never got it")]
    Pending,
    #[error("gave an answer with no list of `spans`")]
    NoSpans,
    #[error(transparent)]
    Request(#[from] RequestError),
}

impl ReadError {
    fn is_retryable(&self) -> bool {
        matches!(self, Self::Pending) || matches!(self, Self::Request(error) if error.is_retryable())
    }
}

fn read_trace(client: &ServiceClient, url: &Url) -> Result<Vec<Value>, ReadError> {
    let response = client.send("GET", url, &[], Vec::new())?;
    let document: Value = serde_json::from_slice(&response.body).unwrap_or_default();
    if matches!(response.head.status, 202 | 404 | 409) && document["finalizationStatus"] != "dlq" {
        return Err(ReadError::Pending);
    }
    require_success(response)?;
    document["spans"].as_array().cloned().ok_or(ReadError::NoSpans)
}

/// Waits up to `wait` for neatlogs to finish a trace, and returns the attributes of each span.
pub fn fetch_span_attributes(trace_id: &str, wait: Duration) -> Result<Vec<Value>, InputError> {
    Ok(fetch_spans(trace_id, wait)?.iter().map(|span| span["span_metadata"].clone()).collect())
}

/// Waits up to `wait` for neatlogs to finish a trace, and returns its spans in full.
pub fn fetch_spans(trace_id: &str, wait: Duration) -> Result<Vec<Value>, InputError> {
    if trace_id.len() != 32 || !trace_id.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return Err(InputError::new(format!("`{trace_id}` is not a trace id, which is 32 hex digits")));
    }
    let headers = credentials()
        .ok_or_else(|| InputError::new(format!("reading from neatlogs needs {KEY_VARIABLE}")))?;
    let url = append_path(&base_url()?, &format!("/api/traces/v3/{}", trace_id.to_lowercase()));
    let client = ServiceClient::new(headers, &[]).with_total_timeout(wait.max(MIN_TIMEOUT));
    let has_time = || !wait.is_zero() && client.time_left().is_none_or(|left| left >= POLL_INTERVAL);
    let delay = |error: &ReadError, _| (error.is_retryable() && has_time()).then_some(POLL_INTERVAL);
    retry(u32::MAX, |_| read_trace(&client, &url), delay).map_err(|cause| {
        let error = InputError::new(format!("cannot read the trace {trace_id}: neatlogs {cause}"));
        match cause {
            _ if cause.is_retryable() => error.hint("try again, or raise `--neatlogs-wait`"),
            ReadError::Request(cause) if cause.has_status(&[401, 403]) => {
                error.hint(format!("check {KEY_VARIABLE}"))
            }
            _ => error,
        }
    })
}
