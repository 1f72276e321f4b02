//! HTTP messages, as trials record them.

use bytes::Bytes;
use futures::stream::BoxStream;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::encoding::{decompress, is_known_encoding};
use crate::limits::{MAX_HEADER_BYTES, MAX_HEADERS};
use crate::seed::{Digest, Hasher};

/// Headers that are dropped from messages. The host does the framing, and its port must not show in a trace.
const TRANSPORT_HEADERS: [&str; 5] =
    ["connection", "content-length", "host", "keep-alive", "transfer-encoding"];

/// Carries a HEAD response's `content-length` past the layers, since there it is data and not framing.
pub const HEAD_LENGTH: &str = "bulwark-content-length";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Effect {
    Read,
    Write,
    Model,
}

impl Effect {
    pub fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::Model => "model",
        }
    }
}

/// Valid header fields, with names in lower case.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Headers(Vec<(String, String)>);

impl Headers {
    pub fn new(mut fields: Vec<(String, String)>) -> Result<Self, String> {
        let bytes: usize = fields.iter().map(|(name, value)| name.len() + value.len()).sum();
        if fields.len() > MAX_HEADERS || bytes > MAX_HEADER_BYTES {
            return Err(format!(
                "more than {MAX_HEADERS} headers, or more than {MAX_HEADER_BYTES} bytes of them"
            ));
        }
        for (name, value) in &mut fields {
            name.make_ascii_lowercase();
            if http::HeaderName::from_bytes(name.as_bytes()).is_err()
                || http::HeaderValue::from_bytes(value.as_bytes()).is_err()
            {
                return Err(format!("an invalid header, {name:?}"));
            }
        }
        fields.retain(|(name, _)| !TRANSPORT_HEADERS.contains(&name.as_str()));
        Ok(Self(fields))
    }

    pub fn from_map(map: &http::HeaderMap) -> Result<Self, String> {
        Self::new(
            map.iter()
                .map(|(name, value)| (name.to_string(), String::from_utf8_lossy(value.as_bytes()).into()))
                .collect(),
        )
    }

    pub fn to_map(&self) -> http::HeaderMap {
        let field = |(name, value): &(String, String)| {
            Some((name.parse().ok()?, http::HeaderValue::from_bytes(value.as_bytes()).ok()?))
        };
        self.0.iter().filter_map(field).collect()
    }

    pub fn content_type(value: &str) -> Self {
        Self(vec![("content-type".into(), value.into())])
    }

    /// Returns the first value of a header. `name` must be in lower case.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    pub fn has_content_type(&self, wanted: &str) -> bool {
        self.get("content-type").is_some_and(|kind| kind.to_ascii_lowercase().starts_with(wanted))
    }

    pub fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        self.0.retain(|(name, _)| keep(name));
    }

    /// Returns a copy with each value replaced. A header whose new value is not valid is left out.
    pub fn map(&self, value: impl Fn(&str, &str) -> String) -> Self {
        let fields = self.0.iter().map(|(name, old)| (name.clone(), value(name, old)));
        Self(fields.filter(|(_, value)| http::HeaderValue::from_bytes(value.as_bytes()).is_ok()).collect())
    }

    /// Notes the `content-length` of a response to HEAD.
    pub fn set_head_length(&mut self, length: &str) {
        self.0
            .extend(length.trim().parse::<u64>().ok().map(|length| (HEAD_LENGTH.into(), length.to_string())));
    }

    /// Decompresses the body and drops `content-encoding`, if that is known. The error completes "a body …".
    pub fn decompress_body(&mut self, body: Vec<u8>, max_bytes: u64) -> Result<Vec<u8>, String> {
        let Some(encoding) = self.get("content-encoding").filter(|encoding| is_known_encoding(encoding))
        else {
            return Ok(body);
        };
        let plain = decompress(encoding, &body, max_bytes)?;
        self.retain(|name| name != "content-encoding");
        Ok(plain)
    }

    pub fn fields(&self) -> &[(String, String)] {
        &self.0
    }

    /// Returns the headers as a JSON object. A repeated header's values are joined with commas.
    pub fn to_json(&self) -> Value {
        let mut map = Map::new();
        for (name, value) in &self.0 {
            let joined = map
                .get(name)
                .and_then(Value::as_str)
                .map_or(value.clone(), |first| format!("{first}, {value}"));
            map.insert(name.clone(), joined.into());
        }
        map.into()
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Request {
    /// An index into the target's services.
    pub service: usize,
    pub method: String,
    /// The path, with the query.
    pub path: String,
    pub headers: Headers,
    pub body: Bytes,
}

impl Request {
    pub fn path_and_query(&self) -> (&str, &str) {
        self.path.split_once('?').unwrap_or((&self.path, ""))
    }

    /// Whether the two are the same request, whatever their headers.
    pub fn eq_ignoring_headers(&self, other: &Self) -> bool {
        (self.service, &self.method, &self.path, &self.body)
            == (other.service, &other.method, &other.path, &other.body)
    }

    pub fn json(&self) -> Option<Value> {
        serde_json::from_slice(&self.body).ok()
    }

    /// Parses the body as a form. A JSON body never counts, although urllib labels it as a form.
    pub fn form(&self) -> Option<Value> {
        let labelled = self.headers.has_content_type("application/x-www-form-urlencoded");
        (labelled && self.json().is_none()).then(|| fields_to_json(&self.body))
    }

    /// Parses the body as JSON or as a form.
    pub fn fields(&self) -> Option<Value> {
        self.json().or_else(|| self.form())
    }

    /// Parses the body, without a JSON-RPC call's `id` and `_meta`, which differ on every retry.
    pub fn stable_fields(&self) -> Option<Value> {
        let mut fields = self.fields()?;
        if let Some(call) = fields.as_object_mut().filter(|call| call.contains_key("jsonrpc")) {
            call.remove("id");
            call.get_mut("params").and_then(Value::as_object_mut).map(|params| params.remove("_meta"));
        }
        Some(fields)
    }

    /// Returns the body in canonical form, so that spacing and the order of fields do not count.
    pub fn canonical_body(&self) -> Bytes {
        self.stable_fields().map_or_else(|| self.body.clone(), |fields| fields.to_string().into())
    }

    /// Hashes what the request asks for, ignoring its headers and the order of its fields.
    pub fn content_digest(&self) -> Digest {
        Hasher::default()
            .number(self.service as u64)
            .bytes(&self.method)
            .bytes(&self.path)
            .bytes(self.canonical_body())
            .digest()
    }
}

/// Flattens JSON into the fields that a form would have: `{"a": {"b": 1}}` becomes `{"a[b]": "1"}`.
pub fn as_form(fields: &Value) -> Value {
    fn flatten(name: String, value: &Value, form: &mut Map<String, Value>) {
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
        match value {
            Value::Object(fields) => {
                fields.iter().for_each(|(key, field)| flatten(format!("{name}[{key}]"), field, form))
            }
            Value::Array(items) if items.len() != 1 => {
                drop(form.insert(name, items.iter().map(text).collect()))
            }
            _ => drop(form.insert(name, text(value.get(0).unwrap_or(value)).into())),
        }
    }
    let mut form = Map::new();
    fields
        .as_object()
        .into_iter()
        .flatten()
        .for_each(|(name, field)| flatten(name.clone(), field, &mut form));
    form.into()
}

/// Parses a query or a form into a map of strings. A repeated name gives a list.
pub fn fields_to_json(encoded: &[u8]) -> Value {
    let mut map = Map::new();
    for (name, value) in form_urlencoded::parse(encoded) {
        match map.get_mut(name.as_ref()) {
            None => drop(map.insert(name.into(), value.into())),
            Some(Value::Array(values)) => values.push(value.into()),
            Some(first) => *first = Value::Array(vec![first.take(), value.into()]),
        }
    }
    map.into()
}

#[derive(Debug, Clone, PartialEq)]
pub struct Head {
    pub status: u16,
    pub headers: Headers,
}

impl Head {
    pub fn new(status: u16, fields: Vec<(String, String)>) -> Result<Self, String> {
        if !(200..1000).contains(&status) {
            return Err(format!("the status {status}, which is not from 200 to 999"));
        }
        Ok(Self { status, headers: Headers::new(fields)? })
    }

    pub fn is_success(&self) -> bool {
        self.status < 300
    }

    /// Whether the response reports success: a 2xx whose body holds no error, or a 302 or 303.
    pub fn is_carried_out(&self, body: &[u8]) -> bool {
        bulwark_protocols::outcome::is_carried_out(self.status, body)
    }
}

/// What a backend answers, and when.
#[derive(Debug, Clone)]
pub struct Reply {
    pub delay_ms: u64,
    pub head: Head,
    /// The chunks of the body, each with the milliseconds to wait before it.
    pub chunks: Vec<(u64, Bytes)>,
    /// The backend knew the request by its idempotency key, and did nothing.
    pub repeat: bool,
}

/// A response from a real service, decompressed, with its timing.
#[derive(Clone)]
pub struct TimedResponse {
    pub head: Head,
    pub body: Bytes,
    /// The time until the head arrived. `body_ms` is the time from there to the end of the body.
    pub latency_ms: u64,
    pub body_ms: u64,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Disconnected;

impl std::fmt::Display for Disconnected {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the connection broke")
    }
}

impl std::error::Error for Disconnected {}

pub type Chunks = BoxStream<'static, Result<Bytes, Disconnected>>;
