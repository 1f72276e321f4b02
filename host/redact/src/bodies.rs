//! Decodes an HTTP body to text, whatever its charset or framing, and encodes the edited text the same way.

use std::sync::LazyLock;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bulwark_common::http::Headers;
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use itertools::Itertools;
use regex::bytes::Regex;
use serde_json::Value;

use crate::edits::apply_edits;
use crate::walk::{PartRole, Walker};

/// The size of a frame's prelude in AWS's event stream: two lengths and their checksum.
const PRELUDE_BYTES: usize = 12;
const CHECKSUM_BYTES: usize = 4;
/// Separates the events while they are walked as one text. Valid JSON cannot contain it.
const EVENT_SEPARATOR: &str = "\n\0\n";

static CHARSET: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?i-u)(?:; *charset|^<\?xml[^>]* encoding) *= *["']?([\w:.-]+)"#).expect("a valid pattern")
});

fn declared_charset(text: &[u8]) -> Option<&'static Encoding> {
    Encoding::for_label(&CHARSET.captures(text)?[1])
}

/// Detects the body's character encoding. Returns `None` if the body is not text.
fn detect_charset(headers: &Headers, body: &[u8]) -> Option<&'static Encoding> {
    let kind = headers.get("content-type").unwrap_or_default();
    let marked = Encoding::for_bom(body).map(|(encoding, _)| encoding);
    let in_body = || declared_charset(body.get(..200).unwrap_or(body));
    let declared = marked.or(declared_charset(kind.as_bytes())).or_else(in_body);
    let is_text = ["text/", "json", "/xml", "+xml", "urlencoded"].iter().any(|sign| kind.contains(sign));
    // Windows-1252 maps every byte to its own character, so unedited bytes survive the round trip.
    let mut candidates = [declared, Some(UTF_8), is_text.then_some(WINDOWS_1252)].into_iter().flatten();
    candidates.find(|encoding| encoding.decode_without_bom_handling_and_without_replacement(body).is_some())
}

fn encode(text: &str, encoding: &'static Encoding) -> Vec<u8> {
    match encoding {
        _ if encoding == UTF_16LE => text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        _ if encoding == UTF_16BE => text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        _ => encoding.encode(text).0.into(),
    }
}

/// One frame of AWS's event stream.
struct EventStreamFrame<'a> {
    headers: &'a [u8],
    payload: &'a str,
    /// The model's event as (base64, decoded text), if the payload wraps it in base64.
    wrapped: Option<(String, String)>,
}

impl<'a> EventStreamFrame<'a> {
    /// Parses the first frame of `body`, and advances `body` past it.
    fn read(body: &mut &'a [u8]) -> Option<Self> {
        let length = |at: usize| Some(u32::from_be_bytes(*body.get(at..)?.first_chunk()?) as usize);
        let (total, headers) = (length(0)?, length(4)?);
        let inner = body.get(PRELUDE_BYTES..total.checked_sub(CHECKSUM_BYTES)?)?;
        let (headers, payload) = inner.split_at_checked(headers)?;
        *body = body.get(total..)?;
        let payload = str::from_utf8(payload).ok().filter(|payload| !payload.contains('\0'))?;
        let unwrap = || {
            let encoded = serde_json::from_str::<Value>(payload).ok()?["bytes"].as_str()?.to_owned();
            let event = String::from_utf8(BASE64_STANDARD.decode(&encoded).ok()?).ok()?;
            (!event.contains('\0')).then_some((encoded, event))
        };
        Some(Self { headers, payload, wrapped: unwrap() })
    }

    fn event(&self) -> &str {
        self.wrapped.as_ref().map_or(self.payload, |(_, event)| event)
    }

    fn with_event(&self, event: &str) -> Vec<u8> {
        let wrap =
            |(encoded, _): &(String, String)| self.payload.replace(encoded, &BASE64_STANDARD.encode(event));
        let payload = self.wrapped.as_ref().map_or_else(|| event.into(), wrap);
        let total = PRELUDE_BYTES + self.headers.len() + payload.len() + CHECKSUM_BYTES;
        let summed = |bytes: Vec<u8>| [&bytes[..], &crc32fast::hash(&bytes).to_be_bytes()].concat();
        let prelude =
            summed([total, self.headers.len()].map(|length| (length as u32).to_be_bytes()).concat());
        summed([&prelude, self.headers, payload.as_bytes()].concat())
    }
}

impl Walker<'_> {
    /// Walks a body, and returns it with the visitor's edits.
    pub fn body(&mut self, headers: &Headers, body: &[u8]) -> Vec<u8> {
        let walked = if headers.has_content_type("application/vnd.amazon.eventstream") {
            self.event_stream(body)
        } else if let Some(encoding) = detect_charset(headers, body) {
            let text = encoding.decode_without_bom_handling(body).0;
            let edits = self.text(&text, "");
            Some(if edits.is_empty() { body.into() } else { encode(&apply_edits(&text, edits), encoding) })
        } else {
            self.multipart(body)
        };
        walked.unwrap_or_else(|| self.binary(body))
    }

    fn event_stream(&mut self, mut body: &[u8]) -> Option<Vec<u8>> {
        let frames: Vec<_> = std::iter::from_fn(|| EventStreamFrame::read(&mut body)).collect();
        let text = frames.iter().map(EventStreamFrame::event).join(EVENT_SEPARATOR);
        let text = apply_edits(&text, self.text(&text, ""));
        let whole =
            frames.iter().zip(text.split(EVENT_SEPARATOR)).flat_map(|(frame, event)| frame.with_event(event));
        // Any remaining bytes are a truncated or unreadable frame.
        (!frames.is_empty()).then(|| whole.chain(self.binary(body)).collect())
    }

    /// Walks a multipart body that has a binary part. Text parts and all part headers are walked as text.
    fn multipart(&mut self, body: &[u8]) -> Option<Vec<u8>> {
        let boundary = body.starts_with(b"--").then(|| body.split(|byte| *byte == b'\r').next())??;
        let ending = [b"\r\n", boundary].concat();
        let ends = memchr::memmem::find_iter(body, &ending).map(|end| end + 2).chain([body.len()]);
        let (mut walked, mut start) = (Vec::new(), 0);
        for end in ends {
            let whole = &body[std::mem::replace(&mut start, end)..end];
            let part = whole.strip_suffix(b"\r\n").unwrap_or(whole);
            let head_bytes = memchr::memmem::find(part, b"\r\n\r\n").unwrap_or_default();
            let text = str::from_utf8(part).or(str::from_utf8(&part[..head_bytes])).unwrap_or_default();
            walked.extend(apply_edits(text, self.text(text, "")).bytes());
            walked.extend(self.binary(&part[text.len()..]));
            walked.extend(&whole[part.len()..]);
        }
        Some(walked)
    }

    fn binary(&mut self, body: &[u8]) -> Vec<u8> {
        let mut walked = Vec::with_capacity(body.len());
        for chunk in body.utf8_chunks() {
            let edits = self.part(chunk.valid(), "", PartRole::Binary);
            walked.extend(apply_edits(chunk.valid(), edits).bytes().chain(chunk.invalid().iter().copied()));
        }
        walked
    }
}
