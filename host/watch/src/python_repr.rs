//! Reads what Python's `repr` writes, which is how LangChain hands a tool's arguments to its tracers.
//!
//! An object such as `Options(urgent=True)` becomes a JSON object. Any other expression stays as text.

use bulwark_common::json::to_text;
use serde_json::{Map, Value};

const MAX_DEPTH: usize = 64;

struct ReprParser<'a> {
    rest: &'a str,
    depth: usize,
}

/// Parses a dict or a list. Returns `None` unless that is the whole text.
pub fn parse_literal(text: &str) -> Option<Value> {
    let rest = Some(text.trim()).filter(|text| text.starts_with(['{', '[']))?;
    let mut reader = ReprParser { rest, depth: 0 };
    reader.value().filter(|_| reader.rest.is_empty())
}

/// Parses the fields of a pydantic model as its `str` prints them: `a=1 b='x'`.
pub fn parse_fields(text: &str) -> Option<Value> {
    let (mut reader, mut fields) = (ReprParser { rest: text.trim(), depth: 0 }, Map::new());
    while !reader.rest.is_empty() {
        fields.insert(reader.keyword()?.into(), reader.value()?);
    }
    Some(fields.into())
}

/// Reads the character that this many hex digits stand for.
fn hex_escape(characters: &mut std::str::Chars, digits: usize) -> Option<char> {
    let code = u32::from_str_radix(&String::from_iter(characters.take(digits)), 16).ok()?;
    Some(char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER))
}

impl<'a> ReprParser<'a> {
    fn consume(&mut self, sign: char) -> bool {
        self.rest.trim_start().strip_prefix(sign).map(|rest| self.rest = rest).is_some()
    }

    fn word(&mut self) -> &'a str {
        let text = self.rest.trim_start();
        self.rest = text.trim_start_matches(|c: char| c.is_alphanumeric() || "_.+-".contains(c));
        &text[..text.len() - self.rest.len()]
    }

    /// Consumes `name=` if that comes next, and returns the name.
    fn keyword(&mut self) -> Option<&'a str> {
        let (before, name) = (self.rest, self.word());
        let found = (!name.is_empty() && self.consume('=')).then_some(name);
        if found.is_none() {
            self.rest = before;
        }
        found
    }

    fn string(&mut self, quote: char) -> Option<Value> {
        let (mut text, mut characters) = (String::new(), self.rest.chars());
        loop {
            let character = match characters.next()? {
                end if end == quote => break,
                '\\' => match characters.next()? {
                    'n' => '\n',
                    'r' => '\r',
                    't' => '\t',
                    'x' => hex_escape(&mut characters, 2)?,
                    'u' => hex_escape(&mut characters, 4)?,
                    'U' => hex_escape(&mut characters, 8)?,
                    itself => itself,
                },
                plain => plain,
            };
            text.push(character);
        }
        self.rest = characters.as_str();
        Some(text.into())
    }

    /// Parses the items up to `end`: as an object if any has a key or a keyword, and otherwise as a list.
    fn items(&mut self, end: char) -> Option<Value> {
        let (mut listed, mut named) = (Vec::new(), Map::new());
        self.depth = Some(self.depth + 1).filter(|depth| *depth <= MAX_DEPTH)?;
        while !self.consume(end) {
            match (self.keyword(), self.value()?) {
                (Some(name), value) => drop(named.insert(name.into(), value)),
                (None, key) if self.consume(':') => drop(named.insert(to_text(&key), self.value()?)),
                (None, value) => listed.push(value),
            }
            if !self.consume(',') && !self.rest.trim_start().starts_with(end) {
                return None;
            }
        }
        self.depth -= 1;
        if named.is_empty() && (end != '}' || !listed.is_empty()) {
            return Some(listed.into());
        }
        named.extend(listed.into_iter().enumerate().map(|(index, value)| (index.to_string(), value)));
        Some(named.into())
    }

    fn value(&mut self) -> Option<Value> {
        let (start, word) = (self.rest.trim_start(), self.word());
        let text = |reader: &Self| Value::from(&start[..start.len() - reader.rest.len()]);
        let mut next = self.rest.chars();
        let opening = next.next().filter(|sign| "'\"([{<".contains(*sign));
        if opening.is_some() {
            self.rest = next.as_str();
        }
        match (word, opening) {
            ("" | "b", Some(quote @ ('\'' | '"'))) => self.string(quote),
            ("", Some('[')) => self.items(']'),
            ("", Some('{')) => self.items('}'),
            ("", Some('(')) => self.items(')'),
            // A member of an enum, or an object that shows only its address.
            ("", Some('<')) => {
                self.rest = self.rest.split_once('>')?.1;
                Some(text(self))
            }
            (_, Some('(')) => Some(match self.items(')')? {
                // A call with one argument, such as `Decimal('9.50')`, becomes that argument.
                Value::Array(mut items) if items.len() == 1 => items.remove(0),
                Value::Array(_) => text(self),
                fields => fields,
            }),
            ("True" | "False", None) => Some((word == "True").into()),
            ("None", None) => Some(Value::Null),
            ("inf" | "-inf" | "nan" | "...", None) => Some(word.into()),
            (_, None) if word.contains('.') && word.starts_with(char::is_alphabetic) => Some(word.into()),
            (_, None) => serde_json::from_str(word).ok().filter(Value::is_number),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_repr_is_read_as_its_value() {
        let text = r#"{'to': ('a@b.c',), 'body': 'it\'s "so"\n\xe9', 7: [True, None, -1.5e3], 'empty': {},
            'sum': Decimal('9.50'), 'on': datetime.date(2030, 1, 2), 'how': Options(kind=<Kind.A: 1>)}"#;
        let expected = json!({"to": ["a@b.c"], "body": "it's \"so\"\né", "7": [true, null, -1500.0], "empty": {},
            "sum": "9.50", "on": "datetime.date(2030, 1, 2)", "how": {"kind": "<Kind.A: 1>"}});
        assert_eq!(parse_literal(text), Some(expected));
        assert_eq!(parse_fields("content='a b' id=None"), Some(json!({"content": "a b", "id": null})));
    }

    #[test]
    fn other_text_is_not() {
        for text in ["[urgent] Call me", "{'to': 'cut", "[1] [2]", "{name}", &"[".repeat(100_000)] {
            assert_eq!(parse_literal(text), None, "{text}");
        }
    }
}
