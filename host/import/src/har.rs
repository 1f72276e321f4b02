//! Imports calls from an HTTP Archive (HAR), as browsers and proxies export it.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bulwark_common::InputError;
use bulwark_common::http::{Head, Headers, Request, TimedResponse};
use bulwark_common::limits::{DEFAULT_LATENCY_MS, MAX_IMPORT_BYTES, MAX_LATENCY_MS};
use bulwark_common::source::SourceFile;
use bulwark_common::text::count;
use bulwark_core::cassette_file::CapturedCall;
use bulwark_redact::Scrubber;
use serde_json::Value;
use url::Url;

use crate::left_out::LeftOut;
use crate::{DraftTarget, ImportContext, ReadRelativeFile, is_wanted, items, traffic};

/// The content types of web pages and their assets, which are not API calls.
const ASSET_TYPES: [&str; 8] =
    ["image/", "font", "text/css", "javascript", "text/html", "video/", "audio/", "wasm"];

const NOT_MODIFIED: u16 = 304;
const BOUNDARY: &str = "bulwark-boundary";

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
    let entries = har["log"]["entries"]
        .as_array()
        .ok_or_else(|| refuse("is not a HAR file: it has no `log.entries`".into()))?;
    let (mut exchanges, mut left_out, mut bodiless) = (Vec::new(), LeftOut::default(), 0);
    for (number, entry) in (1..).zip(entries) {
        let flawed = |flaw| refuse(format!("has {flaw}, in entry {number}"));
        let (method, url) = method_and_url(&entry["request"]).map_err(flawed)?;
        let found = match reason_to_skip(entry, &method, &url, only) {
            Some(reason) => Err(reason),
            None => with_cached_body(exchange(entry, &method, &url, beside).map_err(flawed)?, &exchanges),
        };
        match found {
            Ok(exchange) => {
                let has_size = entry["response"]["content"]["size"].as_f64() > Some(0.0) && method != "HEAD";
                bodiless += u64::from(exchange.response.body.is_empty() && has_size);
                exchanges.push(exchange);
            }
            Err(reason) => left_out.add(reason, &format!("{method} {}", display_url(&url))),
        }
    }
    if exchanges.is_empty() {
        let error = refuse(format!("has no API call among its {} entries", entries.len()));
        return Err(error.hint("pages, images, scripts, preflights and calls with no response are left out, as is what `--only` does not name"));
    }
    let mut draft = traffic::draft_target(context, &[], &[], &[&exchanges])?;
    draft.notes.extend(left_out.notes("call"));
    draft.notes.extend((bodiless > 0).then(|| {
        format!("the file lacks the bodies of {}; export it again with content", count(bodiless, "response"))
    }));
    Ok(draft)
}

/// Formats a URL for a note: only its host and path, scrubbed.
fn display_url(url: &Url) -> String {
    url.host_str().map_or(format!("{}:", url.scheme()), |host| {
        Scrubber::default().text(&format!("{host}{}", url.path()))
    })
}

fn method_and_url(request: &Value) -> Result<(String, Url), String> {
    let method = request["method"].as_str().ok_or("no `request.method`")?.trim().to_ascii_uppercase();
    let url = Url::parse(request["url"].as_str().ok_or("no `request.url`")?)
        .map_err(|error| format!("a URL that is not valid ({error})"))?;
    Ok((method, url))
}

/// Returns the reason to leave an entry out, or `None` if it is a wanted API call.
fn reason_to_skip(entry: &Value, method: &str, url: &Url, only: &[String]) -> Option<&'static str> {
    let response = &entry["response"];
    let received = headers(response, &response["content"]).unwrap_or_default();
    let kind = received.get("content-type").unwrap_or_default().to_lowercase();
    Some(match () {
        () if !is_wanted(only, method, url.as_str()) => "that `--only` does not name",
        () if !url.scheme().starts_with("http") => "with a scheme other than HTTP",
        () if !(200..1000).contains(&number(&response["status"]).unwrap_or_default()) => {
            "that got no response"
        }
        () if !method.bytes().all(|byte| byte.is_ascii_alphabetic()) => "with a method that is none of HTTP",
        () if method == "OPTIONS" => "made as a preflight",
        () if method == "GET" && only.is_empty() && ASSET_TYPES.iter().any(|asset| kind.contains(asset)) => {
            "for a page or its assets, which `--only` can keep"
        }
        () => return None,
    })
}

/// Replaces a 304 with the response that the client had cached, since an agent in a trial has no cache.
fn with_cached_body(
    mut exchange: CapturedCall,
    earlier: &[CapturedCall],
) -> Result<CapturedCall, &'static str> {
    if exchange.response.head.status != NOT_MODIFIED || exchange.request.method != "GET" {
        return Ok(exchange);
    }
    if !exchange.response.body.is_empty() {
        exchange.response.head.status = 200;
        return Ok(exchange);
    }
    let is_same = |other: &&CapturedCall| {
        other.origin == exchange.origin
            && other.request.eq_ignoring_headers(&exchange.request)
            && other.response.head.is_success()
    };
    let cached =
        earlier.iter().rev().find(is_same).ok_or("with a 304, whose cached body is not in the file")?;
    (exchange.response.head, exchange.response.body) =
        (cached.response.head.clone(), cached.response.body.clone());
    Ok(exchange)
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
fn headers(message: &Value, content: &Value) -> Result<Headers, String> {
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
        return url::form_urlencoded::Serializer::new(String::new())
            .extend_pairs(pairs(params))
            .finish()
            .into();
    }
    let boundary = kind.split_once("boundary=").map_or(BOUNDARY, |(_, rest)| rest.trim_matches('"'));
    let part = |param: &Value| {
        let [name, value] = ["name", "value"].map(|field| as_strings(&param[field]).concat());
        let optional =
            |field: &str, spell: fn(&str) -> String| param[field].as_str().map(spell).unwrap_or_default();
        let file = optional("fileName", |file| format!("; filename=\"{file}\""));
        let kind = optional("contentType", |kind| format!("\r\nContent-Type: {kind}"));
        format!(
            "--{boundary}\r\nContent-Disposition: form-data; name=\"{name}\"{file}{kind}\r\n\r\n{value}\r\n"
        )
    };
    format!("{}--{boundary}--\r\n", String::from_iter(items(params).map(part))).into()
}

/// Decodes a body. Polly.JS stores one as a JSON list of chunks, each encoded separately.
fn decode_chunks<E>(text: &str, decode: impl Fn(&str) -> Result<Vec<u8>, E>) -> Option<Vec<u8>> {
    let chunks = serde_json::from_str::<Vec<String>>(text).unwrap_or_else(|_| vec![text.into()]);
    let chunks = chunks.iter().map(|chunk| decode(&chunk.replace(char::is_whitespace, "")).ok());
    Some(chunks.collect::<Option<Vec<_>>>()?.concat())
}

fn body(content: &Value, headers: &mut Headers, beside: ReadRelativeFile) -> Result<Vec<u8>, String> {
    let text = content["text"].as_str().unwrap_or_default();
    // Before version 6, Polly.JS wrote hex, and marked it as such only if the body was not compressed.
    let from_hex = || decode_chunks(text, |chunk| hex::decode(chunk));
    let is_compressed = |bytes: &Vec<u8>| {
        headers.clone().decompress_body(bytes.clone(), MAX_IMPORT_BYTES).is_ok_and(|plain| plain != *bytes)
    };
    let bytes = match (content["encoding"].as_str(), content["_file"].as_str()) {
        // Playwright can keep each body in a file beside the HAR.
        (_, Some(file)) if !file.contains(['/', '\\']) && !file.starts_with('.') => {
            beside(file).map_err(|error| format!("a body in another file ({})", error.message))?
        }
        (Some(encoding), _) if encoding.eq_ignore_ascii_case("base64") => {
            // A hook that censors a recording may leave plain JSON under this label.
            let plain = || serde_json::from_str::<Value>(text).ok().map(|_| text.into());
            decode_chunks(text, |chunk| BASE64_STANDARD.decode(chunk))
                .or_else(plain)
                .ok_or("a body that is not valid base64")?
        }
        (encoding, _) if encoding == Some("hex") || content["_isBinary"] == true => {
            from_hex().ok_or("a body that is not valid hex")?
        }
        _ if text.is_empty() => body_from_params(&content["params"], headers),
        _ => from_hex().filter(is_compressed).unwrap_or_else(|| text.into()),
    };
    // Most exporters decompress a body but keep its `Content-Encoding` header.
    let plain = match headers.decompress_body(bytes.clone(), MAX_IMPORT_BYTES) {
        Err(flaw) if str::from_utf8(&bytes).is_err() && headers.has_content_type("application/json") => {
            return Err(format!("a body {flaw}"));
        }
        unpacked => unpacked.unwrap_or(bytes),
    };
    headers.retain(|name| name != "content-encoding");
    Ok(plain)
}

fn exchange(
    entry: &Value,
    method: &str,
    url: &Url,
    beside: ReadRelativeFile,
) -> Result<CapturedCall, String> {
    let (request, response) = (&entry["request"], &entry["response"]);
    let status = number(&response["status"]).unwrap_or_default();
    let (mut sent, mut received) =
        (headers(request, &request["postData"])?, headers(response, &response["content"])?);
    let (asked, answered) =
        (body(&request["postData"], &mut sent, beside)?, body(&response["content"], &mut received, beside)?);
    let is_length =
        |(name, _): &(String, String)| method == "HEAD" && name.eq_ignore_ascii_case("content-length");
    pairs(&response["headers"])
        .filter(is_length)
        .take(1)
        .for_each(|(_, length)| received.set_head_length(&length));
    let time_ms = number(&entry["time"]).unwrap_or(DEFAULT_LATENCY_MS).min(MAX_LATENCY_MS);
    let body_ms = number(&entry["timings"]["receive"]).unwrap_or_default().min(time_ms);
    Ok(CapturedCall {
        origin: url.origin().ascii_serialization(),
        request: Request {
            service: 0,
            method: method.into(),
            path: url[url::Position::BeforePath..url::Position::AfterQuery].into(),
            headers: sent,
            body: asked.into(),
        },
        response: TimedResponse {
            head: Head { status: status as u16, headers: received },
            body: answered.into(),
            latency_ms: time_ms - body_ms,
            body_ms,
        },
        at_ms: 0,
        effect: None,
    })
}
