//! Decodes escapes and base64, and writes edits back without changing how the rest of the text is encoded.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::LazyLock;

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use base64::prelude::BASE64_STANDARD;
use bulwark_common::text::regex;
use itertools::Itertools;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use regex::Regex;

use crate::edits::TextEdit;

const URL_ESCAPES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');
const ENTITIES: [(&str, char); 5] =
    [("&amp;", '&'), ("&lt;", '<'), ("&gt;", '>'), ("&quot;", '"'), ("&apos;", '\'')];
const ANY_PADDING: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// Matches base64 that is wrapped in lines, as in email, or one run in the standard or URL-safe alphabet.
static BASE64: LazyLock<Regex> =
    LazyLock::new(|| regex(r"(?:[A-Za-z0-9+/]{60,76}\r?\n)+[A-Za-z0-9+/]+={0,2}|[A-Za-z0-9+/_-]{10,}={0,2}"));

#[derive(Clone, Copy, PartialEq)]
pub enum Escapes {
    None,
    /// The backslash escapes of JSON, Python and JavaScript.
    Backslash,
    Percent,
    /// Percent-encoding, with `+` for a space.
    Form,
    /// The character entities of XML and HTML.
    Entities,
    /// CSV's `""` for a quote.
    DoubledQuotes,
    /// Email's `=XX` escapes. They are decoded only if the text declares this encoding.
    QuotedPrintable,
}

fn hex(text: &str, span: Range<usize>) -> Option<u32> {
    let digits = text.get(span).filter(|digits| digits.bytes().all(|byte| byte.is_ascii_hexdigit()))?;
    u32::from_str_radix(digits, 16).ok()
}

fn backslash_escape(rest: &str) -> Option<(char, usize)> {
    let simple = match rest.as_bytes().get(1)? {
        byte @ (b'"' | b'\'' | b'\\' | b'/') => char::from(*byte),
        b'n' => '\n',
        b'r' => '\r',
        b't' => '\t',
        b'x' => return Some((char::from_u32(hex(rest, 2..4)?)?, 4)),
        b'u' => {
            let second = rest.get(6..8).filter(|mark| *mark == "\\u").and_then(|_| hex(rest, 8..12));
            let units = [Some(hex(rest, 2..6)?), second].into_iter().flatten().map(|unit| unit as u16);
            let character = char::decode_utf16(units).next()?.ok()?;
            return Some((character, 6 * character.len_utf16()));
        }
        _ => return None,
    };
    Some((simple, 2))
}

/// Decodes one character whose UTF-8 bytes are each written as `sign` and two hex digits.
fn hex_escape(rest: &str, sign: char) -> Option<(char, usize)> {
    let byte = |at: usize| hex(rest.get(3 * at..)?.strip_prefix(sign)?, 0..2).map(|byte| byte as u8);
    let bytes: Vec<u8> = (0..4).map_while(byte).collect();
    let character = bytes.utf8_chunks().next()?.valid().chars().next()?;
    Some((character, 3 * character.len_utf8()))
}

/// Decodes one quoted-printable escape. A soft line break is consumed together with the next character.
fn quoted_printable_escape(rest: &str) -> Option<(char, usize)> {
    let Some(next) = rest.strip_prefix("=\r\n").or(rest.strip_prefix("=\n")) else {
        return hex_escape(rest, '=');
    };
    let (character, length) =
        hex_escape(next, '=').or_else(|| next.chars().next().map(|plain| (plain, plain.len_utf8())))?;
    Some((character, rest.len() - next.len() + length))
}

pub fn is_quoted_printable(text: &str) -> bool {
    text.contains(": quoted-printable")
        && text.match_indices('=').any(|(at, _)| quoted_printable_escape(&text[at..]).is_some())
}

fn entity(rest: &str) -> Option<(char, usize)> {
    if let Some((name, character)) = ENTITIES.iter().find(|(name, _)| rest.starts_with(name)) {
        return Some((*character, name.len()));
    }
    let end = rest.bytes().take(10).position(|byte| byte == b';')?;
    let number = rest[..end].strip_prefix("&#")?;
    let code =
        number.strip_prefix(['x', 'X']).map_or(number.parse().ok(), |digits| hex(digits, 0..digits.len()))?;
    Some((char::from_u32(code)?, end + 1))
}

impl Escapes {
    /// The characters that may start an escape.
    fn start_chars(self) -> &'static [char] {
        match self {
            Self::None => &[],
            Self::Backslash => &['\\'],
            Self::Percent => &['%'],
            Self::Form => &['%', '+'],
            Self::Entities => &['&'],
            Self::DoubledQuotes => &['"'],
            Self::QuotedPrintable => &['='],
        }
    }

    /// Decodes the escape at `at`. Returns its character and the escape's length in bytes.
    fn unescape_at(self, raw: &str, at: usize) -> Option<(char, usize)> {
        let rest = &raw[at..];
        match self {
            Self::None => None,
            Self::Backslash => backslash_escape(rest),
            // A value that starts with `+` is a phone number that nobody encoded.
            Self::Form if rest.starts_with('+') => (at > 0).then_some((' ', 1)),
            Self::Percent | Self::Form => hex_escape(rest, '%'),
            Self::QuotedPrintable => quoted_printable_escape(rest),
            Self::Entities => entity(rest),
            Self::DoubledQuotes => rest.starts_with("\"\"").then_some(('"', 2)),
        }
    }

    /// Escapes a replacement in the same style as the text that it replaces.
    fn escape_like(self, text: String, replaced: &str) -> String {
        let encoded = || utf8_percent_encode(&text, URL_ESCAPES).to_string();
        match self {
            Self::Backslash => text.replace('\\', "\\\\").replace('\n', "\\n").replace('\r', "\\r"),
            Self::Percent if replaced.contains('%') => encoded(),
            Self::Form if replaced.contains('@') || replaced.starts_with('+') => text,
            Self::Form if replaced.contains("%20") => encoded(),
            Self::Form => encoded().replace("%20", "+"),
            _ => text,
        }
    }
}

/// A text with its escapes decoded, which can map offsets back to the raw text.
pub struct Unescaped<'a> {
    raw: &'a str,
    escapes: Escapes,
    pub text: Cow<'a, str>,
    /// Where each escape ends, as (offset in the decoded text, offset in the raw text).
    ends: Vec<(usize, usize)>,
}

impl<'a> Unescaped<'a> {
    pub fn new(raw: &'a str, escapes: Escapes) -> Self {
        let (mut text, mut ends, mut done) = (String::new(), Vec::new(), 0);
        let applies = escapes != Escapes::QuotedPrintable || is_quoted_printable(raw);
        for (at, _) in raw.match_indices(if applies { escapes.start_chars() } else { &[] }) {
            if let Some((character, length)) = escapes.unescape_at(raw, at).filter(|_| at >= done) {
                text.push_str(&raw[done..at]);
                text.push(character);
                done = at + length;
                ends.push((text.len(), done));
            }
        }
        let text = if ends.is_empty() { raw.into() } else { (text + &raw[done..]).into() };
        Self { raw, escapes, text, ends }
    }

    pub fn had_escapes(&self) -> bool {
        !self.ends.is_empty()
    }

    fn raw_offset(&self, offset: usize) -> usize {
        let passed = self.ends.partition_point(|(end, _)| *end <= offset);
        passed.checked_sub(1).map_or(offset, |last| self.ends[last].1 + offset - self.ends[last].0)
    }

    /// Maps edits of the decoded text to the enclosing text, in which the raw text begins at `start`.
    pub fn raw_edits(&self, edits: Vec<TextEdit>, start: usize) -> Vec<TextEdit> {
        let raw_edit = |(span, replacement): TextEdit| {
            let (from, to) = (self.raw_offset(span.start), self.raw_offset(span.end));
            (start + from..start + to, self.escapes.escape_like(replacement, &self.raw[from..to]))
        };
        edits.into_iter().map(raw_edit).collect()
    }
}

/// Finds each run of base64 that decodes to text, and returns its span and that text.
pub fn base64_texts(text: &str) -> impl Iterator<Item = (Range<usize>, String)> {
    BASE64.find_iter(text).filter_map(|run| {
        let standard = run.as_str().replace(['\r', '\n'], "").replace('-', "+").replace('_', "/");
        let plain = String::from_utf8(ANY_PADDING.decode(standard).ok()?).ok()?;
        (!plain.contains(|c: char| c.is_control() && !c.is_whitespace())).then(|| (run.range(), plain))
    })
}

/// Encodes `text` as base64 with the same alphabet, padding and line length as the given example.
pub fn base64_like(example: &str, text: &str) -> String {
    let mut encoded = BASE64_STANDARD.encode(text);
    if let Some((line, _)) = example.split_once('\n') {
        let (width, ending) = line.strip_suffix('\r').map_or((line.len(), "\n"), |line| (line.len(), "\r\n"));
        return encoded.as_bytes().chunks(width).map(String::from_utf8_lossy).join(ending);
    }
    if !example.len().is_multiple_of(4) {
        encoded.retain(|c| c != '=');
    }
    if example.contains(['-', '_']) { encoded.replace('+', "-").replace('/', "_") } else { encoded }
}

/// Returns the substrings that `value` produces inside longer base64, for each of the three byte alignments.
pub fn base64_spellings(value: &str) -> impl Iterator<Item = String> {
    (0..3).flat_map(move |shift| {
        let encoded = BASE64_STANDARD.encode([&[0; 2][..shift], value.as_bytes()].concat());
        // Drop the characters at each end, which also hold bits of the neighbouring bytes.
        let own = &encoded[(8 * shift).div_ceil(6)..8 * (shift + value.len()) / 6];
        [own.to_owned(), own.replace('+', "-").replace('/', "_")]
    })
}
