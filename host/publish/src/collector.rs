//! Exports spans as OTLP over HTTP, as the standard `OTEL_*` variables configure it.

use std::io::Read;
use std::time::Duration;

use opentelemetry_proto::tonic::common::v1::{AnyValue, InstrumentationScope, KeyValue, any_value};
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans, Span, TracesData};
use percent_encoding::percent_decode_str;
use prost::Message;
use url::Url;

use crate::client::ServiceClient;
use crate::{append_path, env_var, neatlogs, url_from_env};

pub(crate) const TRACES_PATH: &str = "/v1/traces";
const DEFAULT_TIMEOUT_MS: u64 = 10_000;
/// The size of a batch as protobuf. Collectors commonly refuse more than 4 MiB, and JSON is larger.
const BATCH_BYTES: usize = 1 << 20;

pub struct Collector {
    pub(crate) url: Url,
    pub(crate) headers: Vec<(String, String)>,
    pub(crate) is_json: bool,
    pub(crate) is_gzip: bool,
    pub(crate) is_neatlogs: bool,
    pub(crate) is_local: bool,
}

fn exporter_setting(name: &str) -> Option<String> {
    env_var(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
        .or_else(|| env_var(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

fn is_set_to(name: &str, wanted: &str) -> bool {
    env_var(name).is_some_and(|value| value.eq_ignore_ascii_case(wanted))
}

/// Parses a list of percent-encoded pairs, such as `a=1,b=x%20y`.
fn parse_pairs(list: Option<String>) -> Vec<(String, String)> {
    let plain = |text: &str| percent_decode_str(text.trim()).decode_utf8_lossy().into_owned();
    let pairs = list.iter().flat_map(|list| list.split(',')).filter_map(|pair| pair.split_once('='));
    pairs.map(|(name, value)| (plain(name), plain(value))).collect()
}

pub(crate) fn attribute(key: &str, value: any_value::Value) -> KeyValue {
    KeyValue { key: key.into(), value: Some(AnyValue { value: Some(value) }), ..Default::default() }
}

fn resource() -> Resource {
    let mut named = std::collections::BTreeMap::from([("service.name".to_owned(), "bulwark".to_owned())]);
    named.extend(parse_pairs(env_var("OTEL_RESOURCE_ATTRIBUTES")));
    named.extend(env_var("OTEL_SERVICE_NAME").map(|name| ("service.name".into(), name)));
    let attributes =
        named.into_iter().map(|(key, value)| attribute(&key, any_value::Value::StringValue(value)));
    Resource { attributes: attributes.collect(), ..Default::default() }
}

pub fn captures_content() -> bool {
    is_set_to("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true")
}

pub fn traceparent() -> Option<String> {
    env_var("TRACEPARENT")
}

impl Collector {
    /// Returns each collector that the environment names, or why it cannot be used.
    pub fn from_env() -> Vec<Result<Self, String>> {
        if is_set_to("OTEL_SDK_DISABLED", "true") || is_set_to("OTEL_TRACES_EXPORTER", "none") {
            return Vec::new();
        }
        [Self::from_otel_env(), neatlogs::collector()].into_iter().filter_map(Result::transpose).collect()
    }

    /// Creates a collector on this machine, which uses no proxy and no headers from the environment.
    pub fn local(url: Url) -> Self {
        Self { url, headers: Vec::new(), is_json: false, is_gzip: false, is_neatlogs: false, is_local: true }
    }

    fn from_otel_env() -> Result<Option<Self>, String> {
        let named = |name| url_from_env(name).map_err(|error| error.message);
        let url = match named("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")? {
            None => named("OTEL_EXPORTER_OTLP_ENDPOINT")?.map(|base| append_path(&base, TRACES_PATH)),
            exact => exact,
        };
        let Some(url) = url else { return Ok(None) };
        let is_json = match exporter_setting("PROTOCOL").as_deref() {
            None | Some("http/protobuf") => false,
            Some("http/json") => true,
            Some(other) => {
                return Err(format!(
                    "the protocol is `{other}`, and Bulwark speaks http/protobuf and http/json"
                ));
            }
        };
        let is_gzip =
            exporter_setting("COMPRESSION").is_some_and(|coding| coding.eq_ignore_ascii_case("gzip"));
        Ok(Some(Self {
            url,
            headers: parse_pairs(exporter_setting("HEADERS")),
            is_json,
            is_gzip,
            is_neatlogs: false,
            is_local: false,
        }))
    }

    /// Returns the collector's origin, for messages. It holds no credentials.
    pub fn name(&self) -> String {
        self.url.origin().ascii_serialization()
    }

    fn encode(&self, spans: Vec<Span>) -> Vec<u8> {
        let scope = InstrumentationScope {
            name: "bulwark".into(),
            version: env!("CARGO_PKG_VERSION").into(),
            ..Default::default()
        };
        let scope_spans = vec![ScopeSpans { scope: Some(scope), spans, ..Default::default() }];
        let batch = TracesData {
            resource_spans: vec![ResourceSpans {
                resource: Some(resource()),
                scope_spans,
                ..Default::default()
            }],
        };
        let plain = if self.is_json {
            serde_json::to_vec(&batch).expect("plain data")
        } else {
            batch.encode_to_vec()
        };
        if !self.is_gzip {
            return plain;
        }
        let mut packed = Vec::new();
        flate2::read::GzEncoder::new(&plain[..], flate2::Compression::fast())
            .read_to_end(&mut packed)
            .expect("memory can be read");
        packed
    }

    /// Sends a trace's spans in batches. The first span must be the root.
    pub fn export(&self, spans: &[Span]) -> Result<(), String> {
        let timeout_ms = exporter_setting("TIMEOUT")
            .and_then(|ms| ms.parse().ok())
            .filter(|ms| *ms > 0)
            .unwrap_or(DEFAULT_TIMEOUT_MS);
        let client = ServiceClient::new(self.headers.clone(), &[self.url.password().unwrap_or_default()])
            .with_total_timeout(Duration::from_millis(timeout_ms));
        let client = if self.is_local { client.without_proxy() } else { client };
        let kind = ("content-type", if self.is_json { "application/json" } else { "application/x-protobuf" });
        let headers: Vec<_> =
            [kind].into_iter().chain(self.is_gzip.then_some(("content-encoding", "gzip"))).collect();
        let marker = spans.first().filter(|_| self.is_neatlogs).map(neatlogs::completion_marker);
        let mut waiting = spans.iter().cloned().chain(marker).peekable();
        while waiting.peek().is_some() {
            let mut bytes = 0;
            let has_room = |bytes: &mut usize, span: &Span| {
                std::mem::replace(bytes, *bytes + span.encoded_len()) < BATCH_BYTES
            };
            let body = self
                .encode(std::iter::from_fn(|| waiting.next_if(|span| has_room(&mut bytes, span))).collect());
            let sent = client.send_with_retries(|| {
                client.require_success(client.send("POST", &self.url, &headers, body.clone())?)
            });
            sent.map_err(|failure| format!("{} {}", self.name(), failure.message))?;
        }
        Ok(())
    }
}
