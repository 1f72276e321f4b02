//! Exports spans as OTLP over HTTP, as the standard `OTEL_*` variables configure it.

use std::collections::BTreeMap;
use std::io::Read;
use std::time::Duration;

use anyhow::anyhow;
use bulwark_common::InputError;
use flate2::Compression;
use flate2::read::GzEncoder;
use opentelemetry_proto::tonic::common::v1::{AnyValue, InstrumentationScope, KeyValue, any_value};
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans, Span, TracesData};
use percent_encoding::percent_decode_str;
use prost::Message;
use url::Url;

use crate::client::{JSON_TYPE, ServiceClient, append_path, require_success};
use crate::env;
use crate::neatlogs::{self, TRACES_PATH};

const COMPLETION_SPAN: &str = "neatlogs.trace.complete";
const DEFAULT_TIMEOUT_MS: u64 = 10_000;
/// The size of a batch as protobuf. Collectors commonly refuse more than 4 MiB, and JSON is larger.
const BATCH_BYTES: usize = 1 << 20;

pub struct Collector {
    url: Url,
    headers: Vec<(String, String)>,
    is_json: bool,
    is_gzip: bool,
    is_neatlogs: bool,
    is_local: bool,
}

fn exporter_setting(name: &str) -> Option<String> {
    env::var(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
        .or_else(|| env::var(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

fn is_set_to(name: &str, wanted: &str) -> bool {
    env::var(name).is_some_and(|value| value.eq_ignore_ascii_case(wanted))
}

/// Parses a list of percent-encoded pairs, such as `a=1,b=x%20y`.
fn parse_pairs(list: Option<String>) -> Vec<(String, String)> {
    let plain = |text: &str| percent_decode_str(text.trim()).decode_utf8_lossy().into_owned();
    let pairs = list.iter().flat_map(|list| list.split(',')).filter_map(|pair| pair.split_once('='));
    pairs.map(|(name, value)| (plain(name), plain(value))).collect()
}

fn attribute(key: &str, value: any_value::Value) -> KeyValue {
    KeyValue { key: key.into(), value: Some(AnyValue { value: Some(value) }), ..Default::default() }
}

fn resource() -> Resource {
    let mut named = BTreeMap::from([("service.name".to_owned(), "bulwark".to_owned())]);
    named.extend(parse_pairs(env::var("OTEL_RESOURCE_ATTRIBUTES")));
    named.extend(env::var("OTEL_SERVICE_NAME").map(|name| ("service.name".into(), name)));
    let attributes =
        named.into_iter().map(|(key, value)| attribute(&key, any_value::Value::StringValue(value)));
    Resource { attributes: attributes.collect(), ..Default::default() }
}

/// Builds the span that tells neatlogs that the root's trace is complete.
fn completion_marker(root: &Span) -> Span {
    let flag = |key| attribute(key, any_value::Value::BoolValue(true));
    Span {
        trace_id: root.trace_id.clone(),
        span_id: root.span_id.iter().map(|byte| !byte).collect(),
        parent_span_id: root.span_id.clone(),
        name: COMPLETION_SPAN.into(),
        kind: root.kind,
        start_time_unix_nano: root.end_time_unix_nano,
        end_time_unix_nano: root.end_time_unix_nano,
        attributes: vec![flag(COMPLETION_SPAN), flag("neatlogs.internal")],
        ..Default::default()
    }
}

pub fn captures_content() -> bool {
    is_set_to("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true")
}

pub fn traceparent() -> Option<String> {
    env::var("TRACEPARENT")
}

impl Collector {
    /// Returns each collector that the environment names, or why it cannot be used.
    pub fn from_env() -> Vec<Result<Self, InputError>> {
        if is_set_to("OTEL_SDK_DISABLED", "true") || is_set_to("OTEL_TRACES_EXPORTER", "none") {
            return Vec::new();
        }
        [Self::from_otel_env(), Self::neatlogs()].into_iter().filter_map(Result::transpose).collect()
    }

    /// Creates a collector on this machine, which uses no proxy and no headers from the environment.
    pub fn local(url: Url) -> Self {
        Self { url, headers: Vec::new(), is_json: false, is_gzip: false, is_neatlogs: false, is_local: true }
    }

    fn neatlogs() -> Result<Option<Self>, InputError> {
        let Some(headers) = neatlogs::credentials() else { return Ok(None) };
        let url = append_path(&neatlogs::base_url()?, TRACES_PATH);
        Ok(Some(Self { url, headers, is_json: false, is_gzip: true, is_neatlogs: true, is_local: false }))
    }

    fn from_otel_env() -> Result<Option<Self>, InputError> {
        let url = match env::url("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")? {
            None => env::url("OTEL_EXPORTER_OTLP_ENDPOINT")?.map(|base| append_path(&base, TRACES_PATH)),
            exact => exact,
        };
        let Some(url) = url else { return Ok(None) };
        let protocol = exporter_setting("PROTOCOL").unwrap_or("http/protobuf".into());
        let is_json = protocol == "http/json";
        if !is_json && protocol != "http/protobuf" {
            let message =
                format!("the protocol is `{protocol}`, and Bulwark speaks http/protobuf and http/json");
            return Err(InputError::new(message).hint(
                "set OTEL_EXPORTER_OTLP_TRACES_PROTOCOL to one of those, and use the collector's HTTP port",
            ));
        }
        let is_gzip = exporter_setting("COMPRESSION").is_some_and(|name| name.eq_ignore_ascii_case("gzip"));
        let headers = parse_pairs(exporter_setting("HEADERS"));
        Ok(Some(Self { url, headers, is_json, is_gzip, is_neatlogs: false, is_local: false }))
    }

    /// Returns the collector's origin, for messages. It holds no credentials.
    pub fn name(&self) -> String {
        self.url.origin().ascii_serialization()
    }

    fn encode(&self, spans: Vec<Span>) -> Vec<u8> {
        let version = env!("CARGO_PKG_VERSION").into();
        let scope = InstrumentationScope { name: "bulwark".into(), version, ..Default::default() };
        let scope_spans = vec![ScopeSpans { scope: Some(scope), spans, ..Default::default() }];
        let group = ResourceSpans { resource: Some(resource()), scope_spans, ..Default::default() };
        let batch = TracesData { resource_spans: vec![group] };
        let plain = if self.is_json {
            serde_json::to_vec(&batch).expect("plain data")
        } else {
            batch.encode_to_vec()
        };
        if !self.is_gzip {
            return plain;
        }
        let mut packed = Vec::new();
        GzEncoder::new(&plain[..], Compression::fast()).read_to_end(&mut packed).expect("memory can be read");
        packed
    }

    /// Sends a trace's spans in batches. The first span must be the root.
    pub fn export(&self, spans: &[Span]) -> anyhow::Result<()> {
        let timeout_ms = exporter_setting("TIMEOUT").and_then(|ms| ms.parse().ok()).filter(|ms| *ms > 0);
        let client = ServiceClient::new(self.headers.clone(), &[self.url.password().unwrap_or_default()])
            .with_total_timeout(Duration::from_millis(timeout_ms.unwrap_or(DEFAULT_TIMEOUT_MS)));
        let client = if self.is_local { client.without_proxy() } else { client };
        let mut headers =
            vec![if self.is_json { JSON_TYPE } else { ("content-type", "application/x-protobuf") }];
        if self.is_gzip {
            headers.push(("content-encoding", "gzip"));
        }
        let marker = spans.first().filter(|_| self.is_neatlogs).map(completion_marker);
        let mut waiting = spans.iter().cloned().chain(marker).peekable();
        while waiting.peek().is_some() {
            let (mut batch, mut bytes) = (Vec::new(), 0);
            while let Some(span) = waiting.next_if(|_| bytes < BATCH_BYTES) {
                bytes += span.encoded_len();
                batch.push(span);
            }
            let body = self.encode(batch);
            let send = || require_success(client.send("POST", &self.url, &headers, body.clone())?);
            client.with_retries(send).map_err(|error| anyhow!("{} {error}", self.name()))?;
        }
        Ok(())
    }
}
