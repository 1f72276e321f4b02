//! Finds JSON fields in any text: whole documents, lines, events, truncated JSON, prose, or Python's repr.

use std::ops::Range;

use crate::encoded::Escapes;
use crate::names::FieldName;
use crate::parsed::{FieldType, ParsedText, TextField};

const LITERALS: [&str; 8] = ["true", "false", "null", "True", "False", "None", "NaN", "undefined"];

/// An object or a list that has not been closed yet.
struct OpenContainer<'a> {
    /// The index of the innermost enclosing object's group.
    group: usize,
    /// The field name that a list's items inherit. `None` for an object.
    list_name: Option<&'a str>,
    /// The key whose value comes next.
    key: Option<Range<usize>>,
    /// The strings and numbers seen so far, if this is a list.
    items: Vec<&'a str>,
    /// The column names from the first row, if this is a list of lists such as a spreadsheet.
    columns: Option<Vec<&'a str>>,
}

impl<'a> OpenContainer<'a> {
    fn new(group: usize, list_name: Option<&'a str>) -> Self {
        Self { group, list_name, key: None, items: Vec::new(), columns: None }
    }
}

struct JsonToken {
    /// The token's position, without any quotes.
    span: Range<usize>,
    is_quoted: bool,
    /// The offset of the next non-whitespace character.
    next: usize,
}

/// Reads the string, number or word at `at`. A string may be cut short by the end of the text.
fn token(text: &[u8], at: usize) -> Option<JsonToken> {
    let (first, mut end) = (text[at], at + 1);
    let is_quoted = first == b'"' || first == b'\'';
    let span = if is_quoted {
        while end < text.len() && text[end] != first {
            end += match text[end] {
                b'\n' => return None,
                b'\\' => 2,
                _ => 1,
            };
        }
        at + 1..end.min(text.len())
    } else {
        let is_part = |byte: &&u8| byte.is_ascii_alphanumeric() || b"_.+-".contains(byte);
        Some(at..at + text[at..].iter().take_while(is_part).count()).filter(|span| !span.is_empty())?
    };
    let after = (span.end + usize::from(is_quoted)).min(text.len());
    Some(JsonToken { span, is_quoted, next: text.len() - text[after..].trim_ascii_start().len() })
}

/// Whether JSON may start at `at`. A bracket after a name is an index, as in `settings["key"]`.
fn is_json_start(text: &[u8], at: usize) -> bool {
    let is_index = || at > 0 && (text[at - 1].is_ascii_alphanumeric() || b"_])".contains(&text[at - 1]));
    text[at] == b'{' || (text[at] == b'[' && !is_index())
}

struct JsonScanner<'a> {
    text: &'a str,
    document: ParsedText<'a>,
    open: Vec<OpenContainer<'a>>,
}

impl<'a> JsonScanner<'a> {
    fn add(&mut self, span: Range<usize>, name: &'a str, group: usize, field_type: FieldType) {
        let field = TextField { span, name: name.into(), group, escapes: Escapes::Backslash, field_type };
        self.document.fields.push(field);
    }

    /// Returns the group and field name of the value that starts here, or `None` if a key is expected.
    fn value_position(&mut self) -> Option<(usize, &'a str)> {
        let Some(open) = self.open.last_mut() else { return Some((0, "")) };
        let (group, key) = (open.group, open.key.take());
        let name = open.list_name.or(key.clone().map(|key| &self.text[key]))?;
        if let Some(key) = key {
            self.add(key, "", group, FieldType::Key);
        }
        Some((group, name))
    }

    /// Reads the token at `at` and returns the offset to continue from, or `None` if it cannot be JSON.
    fn step(&mut self, at: usize) -> Option<usize> {
        let bytes = self.text.as_bytes();
        match bytes[at] {
            b',' | b' ' | b'\t' | b'\r' | b'\n' => {}
            b'}' | b']' => {
                if let (Some(row), Some(rows)) = (self.open.pop(), self.open.last_mut())
                    && rows.list_name.is_some()
                {
                    // A list of pairs, such as headers, starts each row with a name and has no header row.
                    let is_header =
                        row.items.iter().skip(1).any(|item| FieldName::new(item).may_be_sensitive());
                    rows.columns.get_or_insert(if is_header { row.items } else { Vec::new() });
                }
            }
            b'[' => {
                let (group, name) = self.value_position()?;
                self.open.push(OpenContainer::new(group, Some(name)));
            }
            b'{' => {
                let (parent, name) = self.value_position()?;
                let group = self.document.add_group(name.into(), parent);
                self.open.push(OpenContainer::new(group, None));
            }
            _ => return self.scalar(token(bytes, at)?),
        }
        Some(at + 1)
    }

    fn scalar(&mut self, JsonToken { span, is_quoted, next }: JsonToken) -> Option<usize> {
        let (open, following) = (self.open.last_mut()?, self.text.as_bytes().get(next));
        if open.list_name.is_none() && open.key.is_none() {
            open.key = Some(span).filter(|_| following == Some(&b':'));
            return open.key.is_some().then_some(next + 1);
        }
        let spelled = &self.text[span.clone()];
        let is_literal = !is_quoted && LITERALS.contains(&spelled);
        let is_value =
            is_quoted || is_literal || (!spelled.starts_with('+') && spelled.parse::<f64>().is_ok());
        if !is_value || following.is_some_and(|byte| !b",]}".contains(byte)) {
            return None;
        }
        let (group, mut name) = self.value_position()?;
        if let [.., rows, row] = &mut self.open[..]
            && row.list_name.is_some()
        {
            name = rows.columns.as_ref().and_then(|columns| columns.get(row.items.len())).unwrap_or(&name);
            row.items.push(spelled);
        }
        if !is_literal {
            self.add(span, name, group, if is_quoted { FieldType::Text } else { FieldType::Number });
        }
        Some(next)
    }
}

pub fn parse_json(text: &str) -> Option<ParsedText<'_>> {
    let first = text.find(['{', '['])?;
    let (mut reader, mut at) = (JsonScanner { text, document: ParsedText::new(), open: Vec::new() }, first);
    while at < text.len() {
        let is_inside = !reader.open.is_empty() || is_json_start(text.as_bytes(), at);
        at = is_inside.then(|| reader.step(at)).flatten().unwrap_or_else(|| {
            reader.open.clear();
            at + 1
        });
    }
    reader.document.non_empty()
}
