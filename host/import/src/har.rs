//! Imports calls from an HTTP Archive (HAR), as browsers and proxies export it.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bulwark_common::InputError;
use bulwark_common::encoding::DecompressError;
use bulwark_common::http::{Head, HeadError, Headers, Request, TimedResponse};
use bulwark_common::json::items;
use bulwark_common::limits::{DEFAULT_LATENCY_MS, MAX_IMPORT_BYTES, MAX_LATENCY_MS};
use bulwark_common::source::SourceFile;
use bulwark_common::text::count;
use bulwark_core::cassette_file::CapturedCall;
use bulwark_redact::Scrubber;
use serde_json::Value;
use url::form_urlencoded::Serializer;
use url::{Position, Url};

use crate::context::{DraftTarget, ImportContext, ReadRelativeFile, is_wanted};
use crate::left_out::LeftOut;
use crate::traffic;

/// The content types of web pages and their assets, which are not API calls.
const ASSET_TYPES: [&str; 8] =
    ["image/", "font", "text/css", "javascript", "text/html", "video/", "audio/", "wasm"];

const NOT_MODIFIED: u16 = 304;
const BOUNDARY: &str = "bulwark-boundary";

/// What is wrong with an entry. The text completes "FILE has …".
#[derive(Debug, thiserror::Error)]
enum EntryError {
    #[error("no `request.{0}`")]
    Missing(&'static str),
    #[error("a URL that is not valid ({0})")]
    Url(#[from] url::ParseError),
    #[error(transparent)]
    Headers(#[from] HeadError),
    #[error("a body in another file ({})", .0.message)]
    BodyFile(#[from] InputError),
    #[error("a body that is not valid {0}")]
    Encoding(&'static str),
    #[error("a body {0}")]
    Compression(#[from] DecompressError),
}

pub fn from_har(
    context: ImportContext,
    file: &Arc<SourceFile>,
    beside: ReadRelativeFile,
    only: &[String],
) -> Result<DraftTarget, InputError> {
    // The error must not show the file's lines, which are not scrubbed.
    let refuse = |flaw: String| InputError::new(format!("{} {flaw}", file.name));
    let har: Value =
        serde_json::from_str(&file.text).map_err(|error| refuse(format!("is not valid JSON: {error}")))?;
    let entries = har["log"]["entries"].as_array();
    let entries = entries.ok_or_else(|| refuse("is not a HAR file: it has no `log.entries`".into()))?;
    let (mut calls, mut left_out, mut bodiless) = (Vec::new(), LeftOut::default(), 0);
    for (number, entry) in (1..).zip(entries) {
        let flawed = |error: EntryError| refuse(format!("has {error}, in entry {number}"));
        let (method, url) = method_and_url(&entry["request"]).map_err(flawed)?;
        let mut leave_out = |reason: &str| left_out.add(reason, &format!("{method} {}", display_url(&url)));
        if let Some(reason) = reason_to_skip(entry, &method, &url, only) {
            leave_out(reason);
        } else if let Some(call) =
            with_cached_body(read_call(entry, &method, &url, beside).map_err(flawed)?, &calls)
        {
            let has_size = entry["response"]["content"]["size"].as_f64() > Some(0.0) && method != "HEAD";
            bodiless += u64::from(call.response.body.is_empty() && has_size);
            calls.push(call);
        } else {
            leave_out("with a 304, whose cached body is not in the file");
        }
    }
    if calls.is_empty() {
        let error = refuse(format!("has no API call among its {} entries", entries.len()));
        return Err(error.hint("pages, images, scripts, preflights and calls with no response are left out, as is what `--only` does not name"));
    }
    let mut draft = traffic::draft_target(context, &[], &[], &[&calls])?;
    draft.notes.extend(left_out.notes("call"));
    if bodiless > 0 {
        let responses = count(bodiless, "response");
        draft.notes.push(format!("the file lacks the bodies of {responses}; export it again with content"));
    }
    Ok(draft)
}

/// Formats a URL for a note: only its host and path, scrubbed.
fn display_url(url: &Url) -> String {
    let Some(host) = url.host_str() else { return format!("{}:", url.scheme()) };
    Scrubber::default().text(&format!("{host}{}", url.path()))
}

fn method_and_url(request: &Value) -> Result<(String, Url), EntryError> {
    let field = |name: &'static str| request[name].as_str().ok_or(EntryError::Missing(name));
    Ok((field("method")?.trim().to_ascii_uppercase(), Url::parse(field("url")?)?))
}

/// Returns the reason to leave an entry out, or `None` if it is a wanted API call.
fn reason_to_skip(entry: &Value, method: &str, url: &Url, only: &[String]) -> Option<&'static str> {
    let response = &entry["response"];
    let received = headers(response, &response["content"]).unwrap_or_default();
    let kind = received.get("content-type").unwrap_or_default().to_lowercase();
    let is_asset = ASSET_TYPES.iter().any(|asset| kind.contains(asset));
    let reasons = [
        (!is_wanted(only, method, url.as_str()), "that `--only` does not name"),
        (!url.scheme().starts_with("http"), "with a scheme other than HTTP"),
        (!matches!(number(&response["status"]), Some(200..1000)), "that got no response"),
        (!method.bytes().all(|byte| byte.is_ascii_alphabetic()), "with a method that is none of HTTP"),
        (method == "OPTIONS", "made as a preflight"),
        (method == "GET" && only.is_empty() && is_asset, "for a page or its assets, which `--only` can keep"),
    ];
    reasons.into_iter().find_map(|(applies, reason)| applies.then_some(reason))
}

/// Replaces a 304 with the response that the client had cached, since an agent in a trial has no cache.
/// Returns `None` if no earlier call has that response.
fn with_cached_body(mut call: CapturedCall, earlier: &[CapturedCall]) -> Option<CapturedCall> {
    if call.response.head.status != NOT_MODIFIED || call.request.method != "GET" {
        return Some(call);
    }
    call.response.head.status = 200;
    if call.response.body.is_empty() {
        let same = earlier
            .iter()
            .filter(|other| other.origin == call.origin && other.request.eq_ignoring_headers(&call.request));
        let cached = same.map(|other| &other.response).rfind(|response| response.head.is_success())?;
        (call.response.head, call.response.body) = (cached.head.clone(), cached.body.clone());
    }
    Some(call)
}

/// Reads a number. Returns `None` for -1, which means "unknown" in a HAR.
fn number(value: &Value) -> Option<u64> {
    let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())?;
    (number >= 0.0).then_some(number.round() as u64)
}

/// Reads a value as strings, since Polly.JS may give a list or a number where the format has one string.
fn as_strings(value: &Value) -> Vec<String> {
    match value {
        Value::Array(values) => values.iter().flat_map(as_strings).collect(),
        Value::String(text) => vec![text.clone()],
        Value::Number(number) => vec![number.to_string()],
        _ => Vec::new(),
    }
}

fn pairs(list: &Value) -> impl Iterator<Item = (String, String)> {
    let named = items(list).filter_map(|pair| Some((pair["name"].as_str()?, as_strings(&pair["value"]))));
    named.flat_map(|(name, values)| values.into_iter().map(move |value| (name.to_owned(), value)))
}

/// Reads a message's headers without HTTP/2 pseudo-headers. `mimeType` supplies a missing content type.
fn headers(message: &Value, content: &Value) -> Result<Headers, HeadError> {
    let lines = pairs(&message["headers"])
        .flat_map(|(name, value)| Vec::from_iter(value.lines().map(|line| (name.clone(), line.to_owned()))));
    let mut fields: Vec<_> = lines.filter(|field| Headers::new(vec![field.clone()]).is_ok()).collect();
    if !fields.iter().any(|(name, _)| name.eq_ignore_ascii_case("content-type")) {
        let kinds = as_strings(&content["mimeType"]).into_iter().filter(|kind| kind.contains('/'));
        fields.extend(kinds.take(1).map(|kind| ("content-type".into(), kind)));
    }
    Headers::new(fields)
}

/// Builds a URL-encoded or multipart body from a request's `params`.
fn body_from_params(params: &Value, headers: &Headers) -> Vec<u8> {
    let kind = headers.get("content-type").unwrap_or_default();
    if !kind.starts_with("multipart/") || items(params).next().is_none() {
        return Serializer::new(String::new()).extend_pairs(pairs(params)).finish().into();
    }
    let boundary = kind.split_once("boundary=").map_or(BOUNDARY, |(_, rest)| rest.trim_matches('"'));
    let part = |param: &Value| {
        let [name, value] = ["name", "value"].map(|field| as_strings(&param[field]).concat());
        let optional =
            |field: &str, spell: fn(&str) -> String| param[field].as_str().map(spell).unwrap_or_default();
        let file = optional("fileName", |file| format!("; filename=\"{file}\""));
        let kind = optional("contentType", |kind| format!("\r\nContent-Type: {kind}"));
        let head = format!("Content-Disposition: form-data; name=\"{name}\"{file}{kind}");
        format!("--{boundary}\r\n{head}\r\n\r\n{value}\r\n")
    };
    format!("{}--{boundary}--\r\n", String::from_iter(items(params).map(part))).into()
}

/// Decodes a body. Polly.JS stores one as a JSON list of chunks, each encoded separately.
fn decode_chunks<E>(text: &str, decode: impl Fn(&str) -> Result<Vec<u8>, E>) -> Option<Vec<u8>> {
    let chunks = serde_json::from_str::<Vec<String>>(text).unwrap_or_else(|_| vec![text.into()]);
    let chunks = chunks.iter().map(|chunk| decode(&chunk.replace(char::is_whitespace, "")).ok());
    Some(chunks.collect::<Option<Vec<_>>>()?.concat())
}

fn body(content: &Value, headers: &mut Headers, beside: ReadRelativeFile) -> Result<Vec<u8>, EntryError> {
    let text = content["text"].as_str().unwrap_or_default();
    // Before version 6, Polly.JS wrote hex, and marked it as such only if the body was not compressed.
    let from_hex = || decode_chunks(text, |chunk| hex::decode(chunk));
    let is_compressed = |bytes: &Vec<u8>| {
        headers.clone().decompress_body(bytes.clone(), MAX_IMPORT_BYTES).is_ok_and(|plain| plain != *bytes)
    };
    let bytes = match (content["encoding"].as_str(), content["_file"].as_str()) {
        // Playwright can keep each body in a file beside the HAR.
        (_, Some(file)) if !file.contains(['/', '\\']) && !file.starts_with('.') => beside(file)?,
        (Some(encoding), _) if encoding.eq_ignore_ascii_case("base64") => {
            // A hook that censors a recording may leave plain JSON under this label.
            let plain = || serde_json::from_str::<Value>(text).ok().map(|_| text.into());
            let decoded = decode_chunks(text, |chunk| BASE64_STANDARD.decode(chunk));
            decoded.or_else(plain).ok_or(EntryError::Encoding("base64"))?
        }
        (encoding, _) if encoding == Some("hex") || content["_isBinary"] == true => {
            from_hex().ok_or(EntryError::Encoding("hex"))?
        }
        _ if text.is_empty() => body_from_params(&content["params"], headers),
        _ => from_hex().filter(is_compressed).unwrap_or_else(|| text.into()),
    };
    // Most exporters decompress a body but keep its `Content-Encoding` header.
    let plain = match headers.decompress_body(bytes.clone(), MAX_IMPORT_BYTES) {
        Err(error) if str::from_utf8(&bytes).is_err() && headers.has_content_type("application/json") => {
            return Err(error.into());
        }
        unpacked => unpacked.unwrap_or(bytes),
    };
    headers.retain(|name| name != "content-encoding");
    Ok(plain)
}

fn read_call(
    entry: &Value,
    method: &str,
    url: &Url,
    beside: ReadRelativeFile,
) -> Result<CapturedCall, EntryError> {
    let (request, response) = (&entry["request"], &entry["response"]);
    let mut sent = headers(request, &request["postData"])?;
    let mut received = headers(response, &response["content"])?;
    let asked = body(&request["postData"], &mut sent, beside)?.into();
    let answered = body(&response["content"], &mut received, beside)?.into();
    let length = pairs(&response["headers"]).find(|(name, _)| name.eq_ignore_ascii_case("content-length"));
    if let Some((_, length)) = length.filter(|_| method == "HEAD") {
        received.set_head_length(&length);
    }
    let time_ms = number(&entry["time"]).unwrap_or(DEFAULT_LATENCY_MS).min(MAX_LATENCY_MS);
    let body_ms = number(&entry["timings"]["receive"]).unwrap_or_default().min(time_ms);
    let path = url[Position::BeforePath..Position::AfterQuery].into();
    let request = Request { method: method.into(), path, headers: sent, body: asked };
    let head = Head { status: number(&response["status"]).unwrap_or_default() as u16, headers: received };
    let response = TimedResponse { head, body: answered, latency_ms: time_ms - body_ms, body_ms };
    Ok(CapturedCall { origin: url.origin().ascii_serialization(), request, response, at_ms: 0, effect: None })
}
