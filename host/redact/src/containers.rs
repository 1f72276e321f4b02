//! Finds the named fields of forms, XML, CSV and multipart bodies. The parsers are written here because each
//! field must keep its position in the text, and the usual parsers return only values.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

use crate::encoded::{Escapes, Unescaped};
use crate::json;
use crate::names::FieldName;
use crate::parsed::ParsedText;
use crate::patterns::ascii_pattern;

/// A function that finds the fields of one format in a text.
pub type FormatParser = for<'a> fn(&'a str) -> Option<ParsedText<'a>>;

/// The parsers, in order. The first to find a field is used, and later ones get the text between its fields.
pub const FORMAT_PARSERS: [FormatParser; 6] =
    [parse_multipart, parse_csv, parse_xml_document, json::parse_json, parse_xml, parse_form];

const DELIMITERS: [char; 4] = [',', ';', '\t', '|'];
const MAX_HEADING_WORDS: usize = 4;
/// How many unclosed tags a closing tag may skip to find its element. HTML leaves some tags open.
const MAX_UNCLOSED_TAGS: usize = 16;

static PAIR: LazyLock<Regex> = LazyLock::new(|| ascii_pattern(r"(?:^|[?&])([\w\[\].%-]+)="));
static TAG: LazyLock<Regex> = LazyLock::new(|| {
    ascii_pattern(r"<!\[CDATA\[((?s:.*?))\]\]>|<(/?)(?:[\w.-]+:)?([A-Za-z_][\w.-]*)([ \t\r\n/][^<>]*)?>")
});
static ATTRIBUTE: LazyLock<Regex> =
    LazyLock::new(|| ascii_pattern(r#"([\w.-]+) *= *(?:"([^"]*)"|'([^']*)')"#));
static MULTIPART_HEADER: LazyLock<Regex> =
    LazyLock::new(|| ascii_pattern(r#"form-data; name="([^"\r]*)"([^\r]*)\r\n(?:[^\r]+\r\n)*\r\n"#));

/// Finds the fields of a URL-encoded form, or of the URL queries in a text.
fn parse_form(text: &str) -> Option<ParsedText<'_>> {
    if !text.contains('=') {
        return None;
    }
    let is_amid_prose = text.trim_end().contains(|c: char| c.is_whitespace() || c == '"');
    let (mut document, mut groups, mut at) = (ParsedText::new(), BTreeMap::new(), 0);
    while let Some(pair) = PAIR.captures_at(text, at) {
        let name = pair.get(1)?;
        at = name.end() + 1;
        let ends = |c: char| c == '&' || c.is_whitespace() || (is_amid_prose && "\"'<>)".contains(c));
        let value = text[at..].split(ends).next().unwrap_or_default();
        let value = if is_amid_prose { value.trim_end_matches(['.', ',', ';', ':']) } else { value };
        // Skip base64 padding and assignments in code, which only look like `name=value` pairs.
        if value.is_empty() || value.starts_with('=') || (is_amid_prose && name.start() == 0) {
            continue;
        }
        let name = Unescaped::new(name.as_str(), Escapes::Form).text;
        let parts = name.split(['[', ']']).filter(|part| !part.bytes().all(|byte| byte.is_ascii_digit()));
        let parts: Vec<_> = parts.collect();
        let owner = parts.len().checked_sub(2).map_or("query", |index| parts[index]);
        let prefix = name.rsplit_once('[').map_or("", |(prefix, _)| prefix).to_owned();
        let group = *groups.entry(prefix).or_insert_with(|| document.add_group(owner.to_owned().into(), 0));
        let field = parts.last().copied().unwrap_or_default().to_owned();
        document.add(at..at + value.len(), field, group, Escapes::Form);
        at += value.len();
    }
    document.non_empty()
}

fn parse_xml_document(text: &str) -> Option<ParsedText<'_>> {
    text.trim_start().starts_with('<').then(|| parse_xml(text)).flatten()
}

/// Finds the attributes of XML or HTML, and the elements that hold only text.
fn parse_xml(text: &str) -> Option<ParsedText<'_>> {
    if !text.contains("</") && !text.contains("/>") {
        return None;
    }
    let (mut document, mut open) = (ParsedText::new(), Vec::<(&str, usize)>::new());
    // Where the text of the latest element starts, as long as no other tag has followed.
    let mut content = None;
    for tag in TAG.captures_iter(text) {
        let (whole, (name, group)) = (tag.get(0)?, open.last().copied().unwrap_or(("", 0)));
        let (parent, start) = (document.groups[group].parent, content.take());
        let Some(own) = tag.get(3).map(|own| own.as_str()) else {
            document.add(tag.get(1)?.range(), name, parent, Escapes::None);
            continue;
        };
        if &tag[2] == "/" {
            if let Some(start) = start.filter(|_| own == name) {
                let inner: &str = &text[start..whole.start()];
                let start = start + inner.len() - inner.trim_start().len();
                document.add(start..start + inner.trim().len(), name, parent, Escapes::Entities);
            }
            let unclosed = open.iter().rev().take(MAX_UNCLOSED_TAGS).position(|(name, _)| *name == own);
            open.truncate(open.len() - unclosed.map_or(0, |unclosed| unclosed + 1));
            continue;
        }
        let (element, start) =
            (document.add_group(own.into(), group), tag.get(4).map_or(0, |all| all.start()));
        for attribute in tag.get(4).iter().flat_map(|all| ATTRIBUTE.captures_iter(all.as_str())) {
            let (name, value) = (attribute.get(1)?, attribute.get(2).or(attribute.get(3))?);
            let span = start + value.start()..start + value.end();
            document.add(span, name.as_str(), element, Escapes::Entities);
        }
        if !whole.as_str().ends_with("/>") {
            open.push((own, element));
            content = Some(whole.end());
        }
    }
    document.non_empty()
}

/// Returns the cells of the CSV row at `at`, without their quotes, and the offset of the next row.
fn parse_csv_row(text: &str, mut at: usize, delimiter: char) -> (Vec<Range<usize>>, usize) {
    let mut cells = Vec::new();
    loop {
        let rest = &text[at..];
        let mut is_quoted = false;
        let ends = |(index, c): &(usize, char)| {
            is_quoted ^= *c == '"' && (*index == 0 || rest.starts_with('"'));
            !is_quoted && (*c == delimiter || *c == '\n')
        };
        let (length, ending) = rest.char_indices().find(ends).unwrap_or((rest.len(), '\n'));
        let cell = rest[..length].trim();
        let inner = cell.strip_prefix('"').and_then(|cell| cell.strip_suffix('"'));
        let start = at + length - rest[..length].trim_start().len() + usize::from(inner.is_some());
        cells.push(start..start + inner.unwrap_or(cell).len());
        at = (at + length + 1).min(text.len());
        if ending == '\n' {
            return (cells, at);
        }
    }
}

/// Finds the cells of a CSV text whose header row names at least one column that may need scrubbing.
fn parse_csv(text: &str) -> Option<ParsedText<'_>> {
    let start = if text.starts_with('\u{feff}') { '\u{feff}'.len_utf8() } else { 0 };
    let first_line = text.split_once('\n')?.0;
    let delimiter = DELIMITERS.into_iter().max_by_key(|delimiter| first_line.matches(*delimiter).count())?;
    let (headings, mut at) = parse_csv_row(text, start, delimiter);
    let headings: Vec<_> = headings.into_iter().map(|span| &text[span]).collect();
    let is_heading = |heading: &&str| {
        heading.split(' ').count() <= MAX_HEADING_WORDS
            && heading.chars().all(|c| c.is_alphanumeric() || " _-./()#%".contains(c))
    };
    if headings.len() < 2
        || !headings.iter().all(is_heading)
        || !headings.iter().any(|heading| FieldName::new(heading).may_be_sensitive())
        || parse_csv_row(text, at, delimiter).0.len() != headings.len()
    {
        return None;
    }
    let mut document = ParsedText::new();
    while at < text.len() {
        let (cells, next) = parse_csv_row(text, at, delimiter);
        let group = document.add_group("".into(), 0);
        at = next;
        for (span, heading) in cells.into_iter().zip(&headings) {
            document.add(span, *heading, group, Escapes::DoubledQuotes);
        }
    }
    document.non_empty()
}

/// Finds the parts of a multipart form. A file part gets no name, since that says nothing of its contents.
fn parse_multipart(text: &str) -> Option<ParsedText<'_>> {
    let boundary = text.starts_with("--").then(|| text.split_once("\r\n"))??.0;
    let (mut document, mut at, ending) = (ParsedText::new(), 0, format!("\r\n{boundary}"));
    while let Some(part) = MULTIPART_HEADER.captures_at(text, at) {
        let start = part.get(0)?.end();
        at = text[start..].find(&ending).map_or(text.len(), |length| start + length);
        let name = if part[2].contains("filename") { "" } else { part.get(1)?.as_str() };
        document.add(start..at, name, 0, Escapes::None);
    }
    document.non_empty()
}
