//! Scrubs a body in place. Its spacing and the order of its fields stay, since an agent may pass them on to its model.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde::de::IgnoredAny;
use serde_json::Value;

use super::kinds::Kind;
use super::{Scrubber, replace};
use crate::http::Headers;

/// A string, with the string or number that follows it if it is a key.
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"("(?:[^"\\]|\\.)*")(?:(\s*:\s*)("(?:[^"\\]|\\.)*"|-?[0-9][0-9.eE+-]*))?"#)
        .expect("a valid pattern")
});

/// Where the three model APIs put the pieces of one text.
const PIECES: [&str; 6] = [
    "/choices/0/delta/content",
    "/choices/0/delta/tool_calls/0/function/arguments",
    "/delta",
    "/delta/text",
    "/delta/partial_json",
    "/delta/thinking",
];

pub fn is_json(text: &str) -> bool {
    text.trim_start().starts_with(['{', '[', '"']) && serde_json::from_str::<IgnoredAny>(text).is_ok()
}

pub fn is_form(headers: &Headers, body: &str) -> bool {
    headers.has_content_type("application/x-www-form-urlencoded") && !is_json(body)
}

impl Scrubber {
    pub fn body(&self, headers: &Headers, body: &[u8]) -> Vec<u8> {
        match str::from_utf8(body) {
            Ok(text) if is_form(headers, text) => self.form(text).into(),
            Ok(text) if headers.has_content_type("text/event-stream") => self.stream(text).into(),
            Ok(text) => self.text(text).into(),
            // Changing more than a secret would only break the file.
            Err(_) => {
                let secrets = || self.known.iter().filter(|(_, (kind, _))| *kind == Kind::Secret);
                let scrub = |text: &str| {
                    secrets().fold(text.to_owned(), |text, (value, (_, to))| text.replace(value, to))
                };
                body.utf8_chunks()
                    .flat_map(|chunk| [scrub(chunk.valid()).as_bytes(), chunk.invalid()].concat())
                    .collect()
            }
        }
    }

    pub(super) fn form(&self, form: &str) -> String {
        let encode = |text: &str| form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
        let pair = |pair: &str| {
            let (name, value) = form_urlencoded::parse(pair.as_bytes()).next().unwrap_or_default();
            match (self.text(&name), self.field(&name, &value)) {
                (same_name, same_value) if same_name == name && same_value == value => pair.to_owned(),
                (name, value) => format!("{}={}", encode(&name), encode(&value)),
            }
        };
        form.split('&').map(pair).collect::<Vec<_>>().join("&")
    }

    pub(super) fn json(&self, json: &str) -> String {
        let string = |token: &str, scrub: &dyn Fn(&str) -> String| match serde_json::from_str::<String>(token)
        {
            Ok(plain) => match scrub(&plain) {
                same if same == plain => token.to_owned(),
                scrubbed => Value::from(scrubbed).to_string(),
            },
            // JSON may hold half of a surrogate pair, which no Rust string can. That is scrubbed as it is spelled.
            Err(_) => replace(token, self.finds(token)),
        };
        let scrub = |found: &Captures| {
            let first = string(&found[1], &|text| self.text(text));
            let name = serde_json::from_str::<String>(&found[1]).unwrap_or_default();
            let value = match found.get(3).map(|value| value.as_str()) {
                None => return first,
                Some(text) if text.starts_with('"') => string(text, &|text| self.field(&name, text)),
                Some(number) if self.fields.contains_key(&(name.clone(), number.into())) => "0".into(),
                Some(number) => number.into(),
            };
            format!("{first}{}{value}", &found[2])
        };
        TOKEN.replace_all(json, scrub).into()
    }

    /// A model sends an address in several events, so the pieces of each text are scrubbed as one.
    fn stream(&self, stream: &str) -> String {
        let lines: Vec<_> = stream.split_inclusive('\n').collect();
        let parse = |line: &&str| serde_json::from_str(line.strip_prefix("data:")?).ok();
        let events: Vec<Option<Value>> = lines.iter().map(parse).collect();
        let mut changed = BTreeMap::new();
        for pointer in PIECES {
            let pieces = events.iter().enumerate();
            let pieces: Vec<_> = pieces
                .filter_map(|(line, event)| Some((line, event.as_ref()?.pointer(pointer)?.as_str()?)))
                .collect();
            let finds = self.finds(&pieces.iter().map(|(_, piece)| *piece).collect::<String>());
            let mut start = 0;
            for (line, piece) in pieces {
                let end = start + piece.len();
                let touching = finds.iter().filter(|(span, _)| span.start < end && span.end > start);
                let here = touching.map(|(span, stand_in)| {
                    let stand_in = if span.start >= start { stand_in.clone() } else { String::new() };
                    (span.start.max(start) - start..span.end.min(end) - start, stand_in)
                });
                let scrubbed = replace(piece, here);
                if scrubbed != piece {
                    let event =
                        changed.entry(line).or_insert_with(|| events[line].clone().unwrap_or_default());
                    *event.pointer_mut(pointer).expect("the piece came from there") = scrubbed.into();
                }
                start = end;
            }
        }
        let scrub = |(index, line): (usize, &&str)| match (changed.get(&index), line.strip_prefix("data:")) {
            (Some(event), _) => format!("data: {}\n", self.json(&event.to_string())),
            (None, Some(data)) => format!("data:{}", self.text(data)),
            (None, None) => self.text(line),
        };
        lines.iter().enumerate().map(scrub).collect()
    }
}
