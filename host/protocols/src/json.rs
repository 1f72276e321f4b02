//! JSON that is read where it lies. No tree is built and no number is converted, so memory grows only with
//! the text, a number of any size keeps its digits, and an edit leaves every other byte alone.

use std::collections::BTreeMap;
use std::ops::Range;

use serde_json::value::RawValue;

/// How deep in a document its lists are looked for.
const MAX_LIST_DEPTH: usize = 8;

/// The text of one valid JSON value.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Json<'a>(&'a str);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    Null,
    Boolean,
    Number,
    String,
    Array,
    Object,
}

/// The keys of a JSON Pointer, unescaped.
pub fn segments(pointer: &str) -> Vec<String> {
    pointer.split('/').skip(1).map(|segment| segment.replace("~1", "/").replace("~0", "~")).collect()
}

/// What is left of each path whose first key is `key` or `*`.
pub fn paths_below<'a>(paths: &[&'a [String]], key: &str) -> Vec<&'a [String]> {
    let steps = paths.iter().filter_map(|path| path.split_first());
    steps.filter(|(step, _)| *step == "*" || *step == key).map(|(_, rest)| rest).collect()
}

impl<'a> Json<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let text = str::from_utf8(bytes).ok()?.trim_start_matches('\u{feff}');
        serde_json::from_str(text).ok().map(|raw: &RawValue| Self(raw.get()))
    }

    /// Whether the bytes begin a list or an object, and end before it does.
    pub fn is_cut_short(bytes: &[u8]) -> bool {
        matches!(bytes.trim_ascii_start().first(), Some(b'{' | b'['))
            && serde_json::from_slice::<&RawValue>(bytes).is_err_and(|error| error.is_eof())
    }

    pub fn text(self) -> &'a str {
        self.0
    }

    pub fn kind(self) -> Kind {
        match self.0.as_bytes()[0] {
            b'n' => Kind::Null,
            b't' | b'f' => Kind::Boolean,
            b'"' => Kind::String,
            b'[' => Kind::Array,
            b'{' => Kind::Object,
            _ => Kind::Number,
        }
    }

    pub fn is_null(self) -> bool {
        self.kind() == Kind::Null
    }

    pub fn is_json_rpc(self) -> bool {
        self.kind() == Kind::Object && self.get("jsonrpc").is_some()
    }

    pub fn string(self) -> Option<String> {
        serde_json::from_str(self.0).ok()
    }

    pub fn number(self) -> Option<f64> {
        self.0.parse().ok()
    }

    /// A string's content, or any other value as it is spelled.
    pub fn plain(self) -> String {
        self.string().unwrap_or_else(|| self.0.into())
    }

    /// The items of a list. Any other value has none.
    pub fn items(self) -> Vec<Self> {
        let items: Vec<&RawValue> = serde_json::from_str(self.0).unwrap_or_default();
        items.into_iter().map(|raw| Self(raw.get())).collect()
    }

    /// The fields of an object. Of two with one name, the last counts.
    pub fn fields(self) -> BTreeMap<String, Self> {
        let fields: BTreeMap<String, &RawValue> = serde_json::from_str(self.0).unwrap_or_default();
        fields.into_iter().map(|(name, raw)| (name, Self(raw.get()))).collect()
    }

    /// The items or the fields, each with its key in a JSON Pointer.
    pub fn children(self) -> Vec<(String, Self)> {
        match self.kind() {
            Kind::Array => {
                self.items().into_iter().zip(0..).map(|(item, at)| (format!("{at}"), item)).collect()
            }
            Kind::Object => self.fields().into_iter().collect(),
            _ => Vec::new(),
        }
    }

    /// The lists that lie in no other list.
    pub fn outermost_lists(self) -> Vec<Self> {
        self.lists_within(MAX_LIST_DEPTH)
    }

    fn lists_within(self, depth: usize) -> Vec<Self> {
        match self.kind() {
            Kind::Array => vec![self],
            _ if depth == 0 => Vec::new(),
            _ => self.fields().into_values().flat_map(|field| field.lists_within(depth - 1)).collect(),
        }
    }

    pub fn get(self, key: &str) -> Option<Self> {
        match self.kind() {
            Kind::Array => self.items().get(key.parse::<usize>().ok()?).copied(),
            _ => self.fields().remove(key),
        }
    }

    pub fn pointer(self, pointer: &str) -> Option<Self> {
        segments(pointer).iter().try_fold(self, |parent, key| parent.get(key))
    }

    /// Every string and number in one pass, at any depth, each with the last field name before it.
    pub fn scalars(self) -> impl Iterator<Item = (&'a str, Self)> {
        let (text, bytes, mut at, mut name) = (self.0, self.0.as_bytes(), 0, "");
        std::iter::from_fn(move || {
            loop {
                let start =
                    at + bytes[at..].iter().position(|byte| matches!(byte, b'"' | b'-' | b'0'..=b'9'))?;
                at = start + 1;
                if bytes[start] == b'"' {
                    while bytes[at] != b'"' {
                        at += if bytes[at] == b'\\' { 2 } else { 1 };
                    }
                    at += 1;
                } else {
                    at += bytes[at..].iter().take_while(|byte| b"+-.0123456789Ee".contains(byte)).count();
                }
                if !bytes[at..].trim_ascii_start().starts_with(b":") {
                    return Some((name, Self(&text[start..at])));
                }
                name = &text[start + 1..at - 1];
            }
        })
    }

    /// Where the value lies in `source`, which it must have been read from.
    pub fn span(self, source: &[u8]) -> Range<usize> {
        let start = self.0.as_ptr().addr() - source.as_ptr().addr();
        start..start + self.0.len()
    }
}

/// `source` with each span replaced. An edit that begins inside an earlier one is left out.
/// Of two edits to one span, the last counts.
pub fn splice(source: &[u8], mut edits: Vec<(Range<usize>, String)>) -> Vec<u8> {
    edits.reverse();
    edits.sort_by_key(|(span, _)| (span.start, usize::MAX - span.end));
    let (mut edited, mut done) = (Vec::new(), 0);
    for (span, text) in edits {
        if span.start >= done {
            edited.extend(&source[done..span.start]);
            edited.extend(text.as_bytes());
            done = span.end;
        }
    }
    edited.extend(&source[done..]);
    edited
}

#[cfg(test)]
mod tests {
    use super::*;

    const BODY: &[u8] = br#" {"b" : [1e400, "x\"y", true], "a/": {"n": -123456789012345678901234567890}} "#;

    #[test]
    fn values_keep_their_spelling() {
        let json = Json::parse(BODY).unwrap();
        assert_eq!(json.pointer("/a~1/n").unwrap().text(), "-123456789012345678901234567890");
        let scalars: Vec<_> =
            json.scalars().map(|(name, value)| format!("{name}={}", value.plain())).collect();
        assert_eq!(scalars, ["b=1e400", "b=x\"y", "n=-123456789012345678901234567890"]);
        assert_eq!((json.pointer("/b/3"), Json::parse(&BODY[..20])), (None, None));
    }

    #[test]
    fn an_edit_leaves_the_other_bytes_alone() {
        let span = |pointer| Json::parse(BODY).unwrap().pointer(pointer).unwrap().span(BODY);
        let edits =
            vec![(span("/a~1/n"), "1".into()), (span("/b/1"), "0".into()), (span("/a~1"), "{}".into())];
        assert_eq!(splice(BODY, edits), br#" {"b" : [1e400, 0, true], "a/": {}} "#);
    }

    #[test]
    fn only_a_document_that_ends_early_is_cut_short() {
        let cut = [&BODY[..20], BODY, b"{\"a\": NaN}", b"{}\n{}", b"", b"OK"].map(Json::is_cut_short);
        assert_eq!(cut, [true, false, false, false, false, false]);
    }
}
