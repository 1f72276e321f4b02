//! A client of neatlogs that follows its Python SDK: it sends OTLP, and reads finished traces back.

use std::time::Duration;

use bulwark_common::InputError;
use opentelemetry_proto::tonic::common::v1::any_value::Value as Attribute;
use opentelemetry_proto::tonic::trace::v1::Span;
use serde_json::Value;
use url::Url;

use crate::client::ServiceClient;
use crate::collector::{Collector, TRACES_PATH, attribute};
use crate::{append_path, env_var, url_from_env};

const KEY_VARIABLE: &str = "NEATLOGS_API_KEY";
const DEFAULT_INGEST_URL: &str = "https://ingest.neatlogs.com";
const DEFAULT_APP_URL: &str = "https://app.neatlogs.com";
const COMPLETION_SPAN: &str = "neatlogs.trace.complete";
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// The shortest timeout, so that even a wait of 0 gets one try.
const MIN_TIMEOUT: Duration = Duration::from_secs(1);

/// Returns neatlogs' base URL. If `NEATLOGS_ENDPOINT` ends in the path for traces, that is removed.
fn base_url() -> Result<Url, InputError> {
    let mut url = url_from_env("NEATLOGS_ENDPOINT")?
        .unwrap_or_else(|| Url::parse(DEFAULT_INGEST_URL).expect("a valid URL"));
    let path = url.path().trim_end_matches('/').trim_end_matches(TRACES_PATH).to_owned();
    url.set_path(&path);
    Ok(url)
}

fn credentials() -> Option<Vec<(String, String)>> {
    env_var(KEY_VARIABLE).map(|key| vec![("x-api-key".into(), key)])
}

pub(crate) fn collector() -> Result<Option<Collector>, String> {
    let Some(headers) = credentials() else { return Ok(None) };
    let url = append_path(&base_url().map_err(|error| error.message)?, TRACES_PATH);
    Ok(Some(Collector { url, headers, is_json: false, is_gzip: true, is_neatlogs: true, is_local: false }))
}

/// Builds the span that tells neatlogs that the root's trace is complete.
pub(crate) fn completion_marker(root: &Span) -> Span {
    Span {
        trace_id: root.trace_id.clone(),
        span_id: root.span_id.iter().map(|byte| !byte).collect(),
        parent_span_id: root.span_id.clone(),
        name: COMPLETION_SPAN.into(),
        kind: root.kind,
        start_time_unix_nano: root.end_time_unix_nano,
        end_time_unix_nano: root.end_time_unix_nano,
        attributes: [COMPLETION_SPAN, "neatlogs.internal"]
            .map(|key| attribute(key, Attribute::BoolValue(true)))
            .into(),
        ..Default::default()
    }
}

/// A client that lists a project's traces. Listing takes other credentials than reading a trace does.
pub struct TraceLister {
    client: ServiceClient,
    url: Url,
}

impl TraceLister {
    pub fn new() -> Result<Self, InputError> {
        let need = |name: &str| {
            env_var(name).ok_or_else(|| InputError::new(format!("polling neatlogs needs {name}")))
        };
        let (token, project, _) =
            (need("NEATLOGS_TOKEN")?, need("NEATLOGS_PROJECT_ID")?, need(KEY_VARIABLE)?);
        let host = url_from_env("NEATLOGS_HOST")?;
        // A custom host needs a custom endpoint too, or its key would be sent to the public service.
        host.iter().try_for_each(|_| need("NEATLOGS_ENDPOINT").map(drop))?;
        let host = host.unwrap_or_else(|| Url::parse(DEFAULT_APP_URL).expect("a valid URL"));
        let mut url = append_path(&host, "/api/v1/public/traces");
        url.set_query(Some("limit=50"));
        let headers =
            vec![("authorization".into(), format!("Bearer {token}")), ("x-project-id".into(), project)];
        Ok(Self { client: ServiceClient::new(headers, &[]), url })
    }

    /// Returns the id and the workflow's name of each of the latest traces.
    pub fn latest(&self) -> Result<Vec<(String, String)>, String> {
        let page = self.client.send_with_retries(|| self.client.send_json("GET", &self.url, None));
        let page = page.map_err(|failure| format!("neatlogs {}", failure.message))?;
        let traces =
            page["data"]["traces"].as_array().ok_or("neatlogs gave an answer with no list of `traces`")?;
        let named =
            |trace: &Value| Some((trace["traceId"].as_str()?.into(), trace["workflowName"].as_str()?.into()));
        Ok(traces.iter().filter_map(named).collect())
    }
}

/// Waits up to `wait` for neatlogs to finish a trace, and returns the attributes of each span.
pub fn fetch_span_attributes(trace_id: &str, wait: Duration) -> Result<Vec<Value>, InputError> {
    Ok(fetch_spans(trace_id, wait)?.iter().map(|span| span["span_metadata"].clone()).collect())
}

/// Waits up to `wait` for neatlogs to finish a trace, and returns its spans in full.
pub fn fetch_spans(trace_id: &str, wait: Duration) -> Result<Vec<Value>, InputError> {
    if trace_id.len() != 32 || !trace_id.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return Err(InputError::new(format!("`{trace_id}` is no trace's id, which is 32 hex digits")));
    }
    let headers = credentials()
        .ok_or_else(|| InputError::new(format!("reading from neatlogs needs {KEY_VARIABLE}")))?;
    let url = append_path(&base_url()?, &format!("/api/traces/v3/{}", trace_id.to_lowercase()));
    let client = ServiceClient::new(headers, &[]).with_total_timeout(wait.max(MIN_TIMEOUT));
    let refuse =
        |message: &str| InputError::new(format!("cannot read the trace {trace_id}: neatlogs {message}"));
    loop {
        let message = match client.send("GET", &url, &[], Vec::new()) {
            Err(failure) if failure.is_retryable() => failure.message,
            Err(failure) => return Err(refuse(&failure.message)),
            Ok(response) => {
                let document: Value = serde_json::from_slice(&response.body).unwrap_or_default();
                let is_pending = matches!(response.head.status, 202 | 404 | 409)
                    && document["finalizationStatus"] != "dlq";
                match client.require_success(response) {
                    _ if is_pending => "has not finished it, or never got it".into(),
                    Err(failure) if failure.is_retryable() => failure.message,
                    Err(failure) if matches!(failure.status, Some(401 | 403)) => {
                        return Err(refuse(&failure.message).hint(format!("check {KEY_VARIABLE}")));
                    }
                    Err(failure) => return Err(refuse(&failure.message)),
                    Ok(_) => {
                        let spans = document["spans"]
                            .as_array()
                            .ok_or_else(|| refuse("gave an answer with no list of `spans`"))?;
                        return Ok(spans.clone());
                    }
                }
            }
        };
        if wait.is_zero() || client.time_left().is_some_and(|left| left < POLL_INTERVAL) {
            return Err(refuse(&message).hint("try again, or raise `--neatlogs-wait`"));
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}
