//! HTTP Archives, as browsers and proxies export them.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bulwark_core::InputError;
use bulwark_core::http::{Head, Headers, Request};
use bulwark_core::limits::{DEFAULT_LATENCY_MS, MAX_IMPORT_BYTES, MAX_LATENCY_MS};
use bulwark_core::source::Source;
use bulwark_core::tape::{Exchange, Heard};
use bulwark_core::text::count;
use serde_json::Value;

use crate::{Draft, Setting, is_wanted, traffic};

/// What a page loads, and no agent calls.
const ASSET_TYPES: [&str; 8] =
    ["image/", "font", "text/css", "javascript", "text/html", "video/", "audio/", "wasm"];

pub fn from_har(setting: Setting, file: &Arc<Source>, only: &[String]) -> Result<Draft, InputError> {
    // The error must not show the file's lines, which are not scrubbed.
    let refuse = |flaw: String| InputError::new(format!("{} {flaw}", file.name));
    let har: Value =
        serde_json::from_str(&file.text).map_err(|error| refuse(format!("is not valid JSON: {error}")))?;
    let entries = har["log"]["entries"]
        .as_array()
        .ok_or_else(|| refuse("is not a HAR file: it has no `log.entries`".into()))?;
    let (mut exchanges, mut bodiless) = (Vec::new(), 0);
    for (number, entry) in (1..).zip(entries) {
        let exchange =
            exchange(entry, only).map_err(|flaw| refuse(format!("has {flaw}, in entry {number}")))?;
        let lacks_body = |exchange: &Exchange| {
            exchange.heard.body.is_empty() && entry["response"]["content"]["size"].as_f64() > Some(0.0)
        };
        bodiless += u64::from(exchange.as_ref().is_some_and(lacks_body));
        exchanges.extend(exchange);
    }
    if exchanges.is_empty() {
        let error = refuse(format!("has no API call among its {} entries", entries.len()));
        return Err(error.hint("pages, images, scripts, preflights and calls with no response are left out, as is what `--only` does not name"));
    }
    let mut draft = traffic::draft(setting, &[], &[&exchanges])?;
    let skipped = entries.len() - exchanges.len();
    draft.notes.extend((skipped > 0).then(|| {
        format!(
            "{skipped} of {} entries are left out: assets, unanswered calls, and what `--only` does not name",
            entries.len()
        )
    }));
    draft.notes.extend((bodiless > 0).then(|| {
        format!("the file lacks the bodies of {}; export it again with content", count(bodiless, "response"))
    }));
    Ok(draft)
}

/// `None` for -1, which is how a HAR says that it does not know.
fn number(value: &Value) -> Option<u64> {
    let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())?;
    (number >= 0.0).then_some(number.round() as u64)
}

fn pairs(list: &Value) -> impl Iterator<Item = (String, String)> {
    list.as_array()
        .into_iter()
        .flatten()
        .filter_map(|pair| Some((pair["name"].as_str()?.into(), pair["value"].as_str()?.into())))
}

/// Without the pseudo-headers of HTTP/2, and with the body's type if only `mimeType` gives it.
fn headers(message: &Value, content: &Value) -> Result<Headers, String> {
    let lines = pairs(&message["headers"])
        .flat_map(|(name, value)| Vec::from_iter(value.lines().map(|line| (name.clone(), line.to_owned()))));
    let mut fields: Vec<_> = lines.filter(|field| Headers::new(vec![field.clone()]).is_ok()).collect();
    if !fields.iter().any(|(name, _)| name.eq_ignore_ascii_case("content-type")) {
        fields.extend(
            content["mimeType"]
                .as_str()
                .filter(|kind| kind.contains('/'))
                .map(|kind| ("content-type".into(), kind.into())),
        );
    }
    Headers::new(fields)
}

fn body(content: &Value, headers: &mut Headers) -> Result<Vec<u8>, String> {
    let text = content["text"].as_str().unwrap_or_default();
    let bytes = match content["encoding"].as_str() {
        Some(encoding) if encoding.eq_ignore_ascii_case("base64") => BASE64_STANDARD
            .decode(text.replace(char::is_whitespace, ""))
            .map_err(|_| "a body that is not valid base64")?,
        _ if text.is_empty() => url::form_urlencoded::Serializer::new(String::new())
            .extend_pairs(pairs(&content["params"]))
            .finish()
            .into(),
        _ => text.into(),
    };
    // Most exporters unpack a body, and keep the header that says it is packed.
    let plain = match headers.unpack(bytes.clone(), MAX_IMPORT_BYTES) {
        Err(flaw) if str::from_utf8(&bytes).is_err() && headers.has_content_type("application/json") => {
            return Err(format!("a body {flaw}"));
        }
        unpacked => unpacked.unwrap_or(bytes),
    };
    headers.retain(|name| name != "content-encoding");
    Ok(plain)
}

/// `None` for an entry that is no call to an API.
fn exchange(entry: &Value, only: &[String]) -> Result<Option<Exchange>, String> {
    let (request, response) = (&entry["request"], &entry["response"]);
    let method = request["method"].as_str().ok_or("no `request.method`")?.trim().to_ascii_uppercase();
    let url = url::Url::parse(request["url"].as_str().ok_or("no `request.url`")?)
        .map_err(|error| format!("a URL that is not valid ({error})"))?;
    if !method.bytes().all(|byte| byte.is_ascii_alphabetic()) {
        return Err(format!("the method {method:?}, which is none of HTTP"));
    }
    let status = number(&response["status"]).unwrap_or_default();
    let (mut sent, mut received) =
        (headers(request, &request["postData"])?, headers(response, &response["content"])?);
    let kind = received.get("content-type").unwrap_or_default().to_lowercase();
    let is_asset = method == "GET" && only.is_empty() && ASSET_TYPES.iter().any(|asset| kind.contains(asset));
    let is_answered = (200..1000).contains(&status) && status != 304;
    if !url.scheme().starts_with("http")
        || !is_answered
        || method == "OPTIONS"
        || is_asset
        || !is_wanted(only, &method, url.as_str())
    {
        return Ok(None);
    }
    let (asked, answered) =
        (body(&request["postData"], &mut sent)?, body(&response["content"], &mut received)?);
    let time_ms = number(&entry["time"]).unwrap_or(DEFAULT_LATENCY_MS).min(MAX_LATENCY_MS);
    let body_ms = number(&entry["timings"]["receive"]).unwrap_or_default().min(time_ms);
    Ok(Some(Exchange {
        origin: url.origin().ascii_serialization(),
        request: Request {
            service: 0,
            method,
            path: url[url::Position::BeforePath..url::Position::AfterQuery].into(),
            headers: sent,
            body: asked.into(),
        },
        heard: Heard {
            head: Head { status: status as u16, headers: received },
            body: answered.into(),
            latency_ms: time_ms - body_ms,
            body_ms,
        },
        at_ms: 0,
        effect: None,
    }))
}
