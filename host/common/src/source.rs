//! Parses the files that users write, and points errors into them.

use std::ops::Range;
use std::sync::Arc;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;
use toml_edit::{Document, Item, Value};

use crate::encoding::decode_text_file;
pub use crate::error::SourceFile;
use crate::error::SourceSpan;
use crate::json::{child_pointer, pointer_key};
use crate::{InputError, SCHEMA};

/// Only the version of a file. It is read first, since a newer file may have any shape.
#[derive(Deserialize)]
#[serde(expecting = "a table")]
struct SchemaVersion {
    schema: Option<u32>,
}

impl SourceFile {
    pub fn new(name: impl Into<String>, text: impl Into<String>) -> Arc<Self> {
        Arc::new(Self { name: name.into(), text: text.into() })
    }

    /// Decodes a file that Bulwark only reads: any text, gzipped or not.
    pub fn decode(name: String, bytes: Vec<u8>, max_bytes: u64) -> Result<Arc<Self>, InputError> {
        let text = decode_text_file(bytes, max_bytes);
        Ok(Self::new(&name, text.map_err(|flaw| InputError::new(format!("{name} is {flaw}")))?))
    }

    /// Takes a file that Bulwark may patch. It must be UTF-8, and keeps its BOM.
    pub fn from_bytes(name: String, bytes: Vec<u8>) -> Result<Arc<Self>, InputError> {
        match String::from_utf8(bytes) {
            Ok(text) if !text.contains('\0') => Ok(Self::new(name, text)),
            _ => Err(InputError::new(format!("{name} is not UTF-8 text"))
                .hint("save it again as UTF-8, not as UTF-16 (\"Unicode\") or a Windows code page")),
        }
    }

    /// Parses a versioned TOML file.
    pub fn parse<T: DeserializeOwned>(self: &Arc<Self>) -> Result<T, InputError> {
        let explain =
            |error: toml::de::Error| self.explain(error.span().unwrap_or_default(), error.message());
        self.check_version(toml::from_str(&self.text).map_err(explain)?)?;
        // TOML keeps the line ends inside a multi-line string, and git changes them between checkouts.
        toml::from_str(&self.text.replace("\r\n", "\n")).map_err(|error| {
            // Only an error from the text as it was saved points at the right place.
            explain(toml::from_str::<T>(&self.text).err().unwrap_or(error))
        })
    }

    /// Parses a versioned JSON file.
    pub fn parse_json<T: DeserializeOwned>(self: &Arc<Self>) -> Result<T, InputError> {
        let text = self.text.trim_start_matches('\u{feff}');
        let explain = |error: serde_json::Error| {
            let lines_before = text.split_inclusive('\n').take(error.line().saturating_sub(1));
            let offset = lines_before.map(str::len).sum::<usize>() + error.column().saturating_sub(1);
            let at = self.text.floor_char_boundary(self.text.len() - text.len() + offset);
            let message = error.to_string();
            let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
            self.explain(at..self.text.ceil_char_boundary(at + 1), cause)
        };
        self.check_version(serde_json::from_str(text).map_err(explain)?)?;
        serde_json::from_str(text).map_err(explain)
    }

    fn check_version(self: &Arc<Self>, SchemaVersion { schema }: SchemaVersion) -> Result<(), InputError> {
        let Some(other) = schema.filter(|schema| *schema != SCHEMA) else { return Ok(()) };
        let error = self.at("/schema").error(format!("this Bulwark reads schema {SCHEMA}, not {other}"));
        Err(error.hint("a later schema needs a later Bulwark"))
    }

    /// Returns the origin of the value at a JSON Pointer, such as `/faults/0/on`.
    pub fn at(self: &Arc<Self>, pointer: impl Into<String>) -> Origin {
        Origin { source: self.clone(), pointer: pointer.into() }
    }

    /// Turns serde's "unknown field `x`, expected one of …" into a message and a suggestion.
    fn explain(self: &Arc<Self>, span: Range<usize>, message: &str) -> InputError {
        let error = match parse_unknown_name(message) {
            Some((name, start, known)) => {
                InputError::new(start.replace("variant", "name")).suggest(name, known)
            }
            None => reword_serde_error(message),
        };
        InputError { location: Some(SourceSpan { source: self.clone(), span }), ..error }
    }
}

/// Rewrites a serde message, which names Rust's types, in the words of TOML, and adds a hint.
fn reword_serde_error(message: &str) -> InputError {
    let text = message.trim().replace("a sequence", "a list").replace(": sequence", ": a list");
    let mut text = text.replace(": map", ": a table").replace("expected f64", "expected a number");
    for integer in ["usize", "u16", "u32", "u64"] {
        text = text.replace(&format!("expected {integer}"), "expected a whole number");
    }
    let hints = [
        ("a table, expected a list", "each table of a list is headed by double brackets, as in [[faults]]"),
        (", expected a list", "write each item apart, as in [\"python3\", \"agent.py\"]"),
        ("a table, expected a string", "write it in quotes; expressions are strings of CEL"),
    ];
    let hint = hints.iter().find(|(ending, _)| text.ends_with(ending)).map(|(_, hint)| hint.to_string());
    InputError { hint, ..InputError::new(text) }
}

/// Splits serde's "unknown …" message into the unknown name, the message's start, and the expected names.
fn parse_unknown_name(message: &str) -> Option<(&str, &str, impl Iterator<Item = &str>)> {
    let (start, known) = message.strip_prefix("unknown ").and(message.split_once(", expected "))?;
    Some((start.split('`').nth(1)?, start, known.split('`').skip(1).step_by(2)))
}

/// Where a value was written: a file, and a JSON Pointer into it.
#[derive(Debug, Clone)]
pub struct Origin {
    source: Arc<SourceFile>,
    pointer: String,
}

impl Origin {
    /// Returns the origin of one key or index inside this value.
    pub fn key(&self, key: impl ToString) -> Self {
        self.source.at(child_pointer(&self.pointer, &key.to_string()))
    }

    pub fn below(&self, pointer: &str) -> Self {
        self.source.at(format!("{}{pointer}", self.pointer))
    }

    /// Makes an existing error point at this value.
    pub fn locate(&self, error: InputError) -> InputError {
        InputError { hint: error.hint, ..self.error(error.message) }
    }

    /// Makes an error that points at this value, or at the nearest enclosing one that the file holds.
    pub fn error(&self, message: impl ToString) -> InputError {
        let message = &message.to_string();
        // Errors inside a tagged table only name the table, so look for the unknown field within it.
        let field = parse_unknown_name(message)
            .filter(|(name, start, _)| start.contains("field") && !self.pointer.ends_with(name));
        self.source.explain(field.map_or_else(|| self.span(), |(name, ..)| self.key(name).span()), message)
    }

    fn span(&self) -> Range<usize> {
        let Ok(document) = Document::parse(self.source.text.as_str()) else { return 0..0 };
        let mut item: &Item = document.as_item();
        let mut span = 0..0;
        for key in self.pointer.split('/').skip(1).map(pointer_key) {
            let Some(child) = item.get(&key).or_else(|| item.get(key.parse::<usize>().ok()?)) else { break };
            let key_span = || item.as_table_like()?.key(&key)?.span();
            span = child.span().or_else(key_span).unwrap_or(span);
            item = child;
        }
        span
    }
}

/// Converts a TOML value to JSON. Dates become strings.
pub fn to_json(value: toml::Value) -> Json {
    match value {
        toml::Value::String(text) => text.into(),
        toml::Value::Integer(number) => number.into(),
        // JSON has no NaN or infinity; as text they are refused where a number is wanted.
        toml::Value::Float(number) if !number.is_finite() => number.to_string().into(),
        toml::Value::Float(number) => number.into(),
        toml::Value::Boolean(flag) => flag.into(),
        toml::Value::Datetime(date) => date.to_string().into(),
        toml::Value::Array(items) => items.into_iter().map(to_json).collect(),
        toml::Value::Table(table) => table.into_iter().map(|(key, value)| (key, to_json(value))).collect(),
    }
}

/// Converts JSON to a TOML value. Nulls are left out, since TOML has none.
pub fn to_toml(json: &Json) -> Option<Value> {
    Some(match json {
        Json::Null => return None,
        Json::Bool(flag) => (*flag).into(),
        Json::Number(number) => number.as_i64().map(Value::from).or(number.as_f64().map(Value::from))?,
        Json::String(text) => text.as_str().into(),
        Json::Array(items) => items.iter().filter_map(to_toml).collect(),
        Json::Object(fields) => {
            fields.iter().filter_map(|(key, field)| Some((key, to_toml(field)?))).collect()
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq, Deserialize)]
    struct ExampleConfig {
        allow: String,
        attempts: u32,
    }

    #[test]
    fn a_file_saved_with_crlf_has_the_same_values_and_errors() {
        let parse = |attempts: &str| {
            let text = format!("allow = '''a\r\n  && b'''\r\nattempts = {attempts}\r\n");
            SourceFile::new("bulwark.toml", text).parse::<ExampleConfig>()
        };
        assert_eq!(parse("3").unwrap(), ExampleConfig { allow: "a\n  && b".into(), attempts: 3 });
        let SourceSpan { source, span } = parse("'x'").unwrap_err().location.unwrap();
        assert_eq!(&source.text[span], "'x'");
    }
}
