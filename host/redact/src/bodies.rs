//! Decodes an HTTP body to text, whatever its charset or framing, and encodes the edited text the same way.

use std::sync::LazyLock;

use bulwark_common::http::Headers;
use bulwark_protocols::aws_events::{self, Frame};
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use itertools::Itertools;
use regex::bytes::Regex;

use crate::edits::apply_edits;
use crate::walk::{PartRole, Walker};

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

impl Walker<'_> {
    /// Walks a body, and returns it with the visitor's edits.
    pub fn body(&mut self, headers: &Headers, body: &[u8]) -> Vec<u8> {
        let walked = if headers.has_content_type(aws_events::CONTENT_TYPE) {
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
        let frames: Vec<_> = std::iter::from_fn(|| Frame::read(&mut body)).collect();
        let text = frames.iter().map(Frame::event).join(EVENT_SEPARATOR);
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
