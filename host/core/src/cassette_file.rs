//! The file format of cassettes and of a live model's samples.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bulwark_common::files::Files;
use bulwark_common::http::{Effect, HEAD_LENGTH, Headers, Reply, Request, TimedResponse, as_form};
use bulwark_common::json::{entries, one_or_many};
use bulwark_common::limits::MAX_CASSETTE_BYTES;
use bulwark_common::source::SourceFile;
use bulwark_common::{InputError, SCHEMA};
use bulwark_protocols::{jsonrpc, sse};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::ending::Ending;
use crate::reply::Written;

/// Headers that are not stored: no agent acts on them, or they name an account. A final `-` marks a prefix.
const UNSTORED_HEADERS: &str = "date server via vary age alt-svc nel report-to reporting-endpoints server-timing \
    referrer-policy strict-transport-security content-security-policy content-security-policy-report-only \
    x-content-type-options x-frame-options x-xss-protection x-powered-by x-amz-id-2 openai-organization \
    openai-project anthropic-organization-id access-control- cross-origin- cf- x-amz-cf- x-envoy- x-stripe-";
/// Checksum headers, which are not stored. An SDK would refuse a scrubbed or altered body that had them.
const CHECKSUM_HEADERS: &str =
    "content-md5 digest content-digest repr-digest x-amz-crc32 x-goog-hash x-amz-checksum-";

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CassetteFile {
    schema: Option<u32>,
    about: Option<String>,
    pub calls: Vec<CassetteCall>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CassetteCall {
    request: CassetteRequest,
    response: CassetteResponse,
    latency_ms: Option<u64>,
}

#[derive(Serialize, Deserialize, Default)]
#[serde(deny_unknown_fields)]
struct CassetteRequest {
    method: String,
    /// The path, with any query.
    path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    json: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    form: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    base64: Option<String>,
}

#[derive(Serialize, Deserialize, Default)]
#[serde(deny_unknown_fields)]
struct CassetteResponse {
    status: Option<Value>,
    headers: Option<BTreeMap<String, Value>>,
    /// A JSON body, byte for byte, since an agent may quote it to its model.
    #[serde(skip_serializing_if = "Option::is_none")]
    json: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    base64: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sse: Option<Vec<Value>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    event_gap_ms: Option<u64>,
}

/// A real call, not yet scrubbed.
#[derive(Clone)]
pub struct CapturedCall {
    /// The scheme and host, such as `https://api.example.com`.
    pub origin: String,
    pub request: Request,
    pub response: TimedResponse,
    pub at_ms: u64,
    /// The call's effect, if the tool declared one.
    pub effect: Option<Effect>,
}

/// One run of a real agent.
pub struct RecordedRun {
    pub turns: Vec<String>,
    pub exchanges: Vec<CapturedCall>,
    pub ending: Ending,
    pub elapsed_ms: u64,
    /// What could not be recorded, in words.
    pub problems: Vec<String>,
}

/// One recorded response. Without a latency of its own it takes its endpoint's.
#[derive(Clone)]
pub struct RecordedReply {
    pub reply: Reply,
    pub latency_ms: Option<u64>,
}

impl CassetteFile {
    pub fn read(files: &Files, file: &str) -> Result<Self, InputError> {
        let bytes = files.read_input(file, MAX_CASSETTE_BYTES)?;
        let source = SourceFile::decode(files.display(file), bytes, MAX_CASSETTE_BYTES)?;
        // A response's JSON is served as it is spelled, and a checkout's line ends must not change it.
        SourceFile::new(&source.name, source.text.replace("\r\n", "\n").replace('\r', "\n")).parse_json()
    }

    pub fn serialise(about: &str, calls: Vec<CassetteCall>) -> String {
        let file = Self { schema: Some(SCHEMA), about: Some(about.into()), calls };
        serde_json::to_string_pretty(&file).expect("plain data") + "\n"
    }
}

/// Parses a stream of server-sent events. Returns `None` if a frame has more than a name and data.
fn parse_events(stream: &str) -> Option<Vec<Value>> {
    let event = |(name, data): (Option<String>, String)| {
        name.map_or(json!(data), |name| json!({"event": name, "data": data}))
    };
    Some(sse::decode(stream)?.into_iter().map(event).collect())
}

/// Returns a response's headers in the form that a cassette stores.
fn stored_headers(response: &TimedResponse) -> BTreeMap<String, Value> {
    let is_listed = |list: &str, name: &str| {
        list.split(' ').any(|listed| name == listed || (listed.ends_with('-') && name.starts_with(listed)))
    };
    let mut headers = response.head.headers.clone();
    headers.retain(|name| {
        !is_listed(UNSTORED_HEADERS, name) && (response.body.is_empty() || !is_listed(CHECKSUM_HEADERS, name))
    });
    let mut stored: BTreeMap<String, Value> = serde_json::from_value(headers.to_json()).unwrap_or_default();
    let cookies = headers.fields().iter().filter(|(name, _)| name == "set-cookie");
    if cookies.clone().count() > 1 {
        stored.insert("set-cookie".into(), cookies.map(|(_, cookie)| cookie.as_str()).collect());
    }
    if let Some(length) = stored.remove(HEAD_LENGTH) {
        stored.insert("content-length".into(), length);
    }
    stored
}

fn decode_base64(base64: &str) -> Result<Vec<u8>, InputError> {
    BASE64_STANDARD.decode(base64).map_err(|error| InputError::new(format!("`base64` is not valid: {error}")))
}

impl CassetteCall {
    /// Converts a real call for storage. The request and the response must have been scrubbed.
    pub fn new(request: &Request, response: &TimedResponse) -> Self {
        let Request { method, path, .. } = request.clone();
        let mut stored_request = CassetteRequest { method, path, ..Default::default() };
        match (request.json().filter(|json| !json.is_null()), request.form(), str::from_utf8(&request.body)) {
            _ if request.body.is_empty() => {}
            (json @ Some(_), ..) => stored_request.json = json,
            (_, form @ Some(_), _) => stored_request.form = form,
            (.., Ok(text)) => stored_request.body = Some(text.into()),
            _ => stored_request.base64 = Some(BASE64_STANDARD.encode(&request.body)),
        }
        let (status, headers) = (Some(response.head.status.into()), Some(stored_headers(response)));
        let mut stored_response = CassetteResponse { status, headers, ..Default::default() };
        let text = str::from_utf8(&response.body).ok();
        let json = text.filter(|text| *text == text.trim() && *text != "null" && !text.contains('\r'));
        let is_stream = response.head.headers.has_content_type(sse::CONTENT_TYPE);
        let stream = text.filter(|_| is_stream).and_then(parse_events);
        let mut latency_ms = response.latency_ms + response.body_ms;
        match (json.and_then(|text| RawValue::from_string(text.into()).ok()), stream, text) {
            (json @ Some(_), ..) => stored_response.json = json,
            (_, Some(events), _) => {
                stored_response.event_gap_ms = Some(response.body_ms / events.len().max(1) as u64);
                (stored_response.sse, latency_ms) = (Some(events), response.latency_ms);
            }
            (.., Some(text)) => stored_response.body = Some(text.into()),
            _ => stored_response.base64 = Some(BASE64_STANDARD.encode(&response.body)),
        }
        Self { request: stored_request, response: stored_response, latency_ms: Some(latency_ms) }
    }

    pub fn request(&self) -> Result<Request, InputError> {
        let CassetteRequest { method, path, json, form, body, base64 } = &self.request;
        if !method.bytes().all(|byte| byte.is_ascii_alphabetic()) {
            return Err(InputError::new(format!("{method:?} is not an HTTP method")));
        }
        let mut headers = Headers::default();
        let body: Vec<u8> = match (json, form, body, base64) {
            (Some(json), None, None, None) => json.to_string().into(),
            (None, Some(form), None, None) => {
                headers = Headers::content_type("application/x-www-form-urlencoded");
                let mut pairs = form_urlencoded::Serializer::new(String::new());
                for (name, field) in entries(&as_form(form)) {
                    let values = one_or_many(field).iter().filter_map(Value::as_str);
                    pairs.extend_pairs(values.map(|value| (name, value)));
                }
                pairs.finish().into()
            }
            (None, None, text, None) => text.clone().unwrap_or_default().into(),
            (None, None, None, Some(base64)) => decode_base64(base64)?,
            _ => {
                return Err(InputError::new("a request has only one of `json`, `form`, `body` and `base64`"));
            }
        };
        // A whole URL is accepted in place of a path.
        let path = url::Url::parse(path).map_or(path.clone(), |url| url[url::Position::BeforePath..].into());
        Ok(Request { method: method.to_ascii_uppercase(), path, headers, body: body.into() })
    }

    pub fn recorded_reply(&self) -> Result<RecordedReply, InputError> {
        let CassetteResponse { status, headers, json, body, base64, sse, event_gap_ms } = &self.response;
        if base64.is_some() && (json.is_some() || body.is_some() || sse.is_some()) {
            return Err(InputError::new("a response has only one of `json`, `body`, `base64` and `sse`"));
        }
        let written = Written {
            status: status.clone(),
            headers: headers.clone(),
            json: json.as_ref().map(|_| Value::Null),
            body: body.clone(),
            sse: sse.clone(),
            event_gap_ms: *event_gap_ms,
        };
        let mut reply = written.reply(self.latency_ms.unwrap_or_default())?;
        if let Some(base64) = base64 {
            let plain = reply.head.headers.decompress_body(decode_base64(base64)?, MAX_CASSETTE_BYTES);
            let plain = plain.map_err(|flaw| InputError::new(format!("the response has a body {flaw}")))?;
            reply.chunks = vec![(0, plain.into())];
        } else if let Some(json) = json {
            reply.chunks = vec![(0, json.get().to_owned().into())];
        }
        let length = headers.iter().flatten().find(|(name, _)| name.eq_ignore_ascii_case("content-length"));
        if let Some((_, length)) = length.filter(|_| self.request.method.eq_ignore_ascii_case("HEAD")) {
            reply.head.headers.set_head_length(length.to_string().trim_matches('"'));
        }
        // Other recorders keep this header beside a body that they have unpacked.
        reply.head.headers.retain(|name| name != "content-encoding");
        Ok(RecordedReply { reply, latency_ms: self.latency_ms })
    }
}

impl RecordedReply {
    /// Returns the reply to this request. A JSON-RPC reply gets the request's id, or clients would ignore it.
    pub fn reply_to(&self, request: &Request, usual_latency_ms: u64) -> Reply {
        let mut reply = Reply { delay_ms: self.latency_ms.unwrap_or(usual_latency_ms), ..self.reply.clone() };
        let Some(call) = request.json().filter(jsonrpc::is_message) else { return reply };
        for (_, chunk) in &mut reply.chunks {
            if let Ok(text) = str::from_utf8(chunk) {
                *chunk = jsonrpc::with_id(text, &call["id"]).into();
            }
        }
        reply
    }
}

#[cfg(test)]
mod tests {
    use bulwark_common::http::Head;

    use super::*;

    #[test]
    fn a_stream_is_stored_as_events_and_replayed_with_the_callers_id() {
        let ask = |body: &'static str| Request {
            method: "POST".into(),
            path: "/mcp".into(),
            headers: Headers::default(),
            body: body.into(),
        };
        let head = Head { status: 200, headers: Headers::content_type(sse::CONTENT_TYPE) };
        let body = "event: message\ndata: {\"id\":1}\n\n".into();
        let call = CassetteCall::new(&ask("{}"), &TimedResponse { head, body, latency_ms: 5, body_ms: 8 });
        assert_eq!(call.response.sse, Some(vec![json!({"event": "message", "data": "{\"id\":1}"})]));
        assert_eq!(call.request().unwrap(), ask("{}"));
        let reply = call.recorded_reply().unwrap().reply_to(&ask(r#"{"jsonrpc": "2.0", "id": 7}"#), 50);
        assert_eq!(
            (reply.delay_ms, reply.chunks),
            (5, vec![(8, "event: message\ndata: {\"id\":7}\n\n".into())])
        );
    }
}
