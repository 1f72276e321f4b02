//! Splits a text into parts, through every container and encoding, and lets a visitor edit each part.
//! Learning, scrubbing and the search for leftovers are three visitors of this one walk.

use std::collections::BTreeMap;

use bulwark_common::limits::MAX_SCRUB_DEPTH;
use serde::de::IgnoredAny;

use crate::containers::{Document, Field, Form, READERS, Reader};
use crate::encoded::{Decoded, Escapes};
use crate::names::{Context, Name};
use crate::{Edit, Kind, apart, apply, encoded, shapes, streams, values};

/// The escapes that are tried on text that is in no container.
const FREE_ESCAPES: [Escapes; 4] =
    [Escapes::QuotedPrintable, Escapes::Backslash, Escapes::Percent, Escapes::Entities];
/// The fields that name a sibling value, as `name` does in `{"name": "api_key", "value": "…"}`.
const LABELS: [&str; 6] = ["name", "key", "label", "field", "property", "propertyName"];
/// The fields that hold their group's value. All but the first are DynamoDB's.
const VALUES: [&str; 4] = ["value", "S", "N", "SS"];

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// A value whose field name marks it as this kind.
    Named(Kind),
    Text,
    Key,
    Number,
    /// A text whose parts are visited too. A secret with a quote or a `%` in it can be found only here.
    Whole,
    /// A run of valid UTF-8 inside binary data.
    Binary,
}

#[derive(Clone, Copy)]
pub struct Part<'a> {
    pub text: &'a str,
    /// The name of the innermost field that holds the text.
    pub name: &'a str,
    pub role: Role,
}

pub struct Walk<'a> {
    /// Called for each part. It must return edits that are in order and do not overlap.
    pub visit: &'a mut dyn FnMut(Part) -> Vec<Edit>,
    /// Whether a field of this kind is visited as one value. If not, it is walked like any other text.
    pub takes: &'a dyn Fn(Kind) -> bool,
}

fn shifted(edits: Vec<Edit>, start: usize) -> impl Iterator<Item = Edit> {
    edits.into_iter().map(move |(span, replacement)| (start + span.start..start + span.end, replacement))
}

/// Classifies a field by its name. Returns `None` for nested JSON, and for personal data found by pattern.
fn kind_of(name: &Name, value: &str, context: Context) -> Option<Kind> {
    let is_json =
        || value.trim_start().starts_with(['{', '[']) && serde_json::from_str::<IgnoredAny>(value).is_ok();
    let has_shape = || {
        shapes::personal(value).iter().any(|(span, kind)| *kind == Kind::Email || span.len() == value.len())
    };
    name.kind_of(value, context).filter(|kind| !is_json() && (kind.is_secret() || !has_shape()))
}

impl Walk<'_> {
    /// Walks a text and returns the visitor's edits. `name` is the enclosing field's, or empty.
    pub fn text(&mut self, text: &str, name: &str) -> Vec<Edit> {
        self.within(text, name, 0, &READERS)
    }

    /// Walks the value of a header or a cookie, taking its name into account.
    pub fn named(&mut self, text: &str, name: &str, context: Context) -> Vec<Edit> {
        self.value(text, name, kind_of(&Name::new(name), text, context), 0)
    }

    fn within(&mut self, text: &str, name: &str, depth: usize, readers: &[Reader]) -> Vec<Edit> {
        if !text.contains(char::is_alphanumeric) {
            return Vec::new();
        }
        if depth > MAX_SCRUB_DEPTH {
            return (self.visit)(Part { text, name, role: Role::Named(Kind::Secret) });
        }
        let read = |(index, read): (usize, &Reader)| Some((read(text)?, &readers[index + 1..]));
        let mut escaped =
            FREE_ESCAPES.iter().map(|escapes| Decoded::new(text, *escapes)).filter(Decoded::had_escapes);
        // An email's soft line breaks may fall anywhere, so decode them before looking for containers.
        let readers =
            if encoded::is_quoted_printable(text) && !text.starts_with(['{', '[']) { &[] } else { readers };
        let (mut edits, role) = if let Some((document, later)) = readers.iter().enumerate().find_map(read) {
            (self.document(text, name, &document, depth, later), Role::Whole)
        } else if let Some(decoded) = escaped.next() {
            (decoded.raw_edits(self.within(&decoded.text, name, depth + 1, &READERS), 0), Role::Whole)
        } else {
            (self.base64(text, name, depth), Role::Text)
        };
        edits.extend((self.visit)(Part { text, name, role }));
        apart(edits, |(span, _)| span)
    }

    fn base64(&mut self, text: &str, name: &str, depth: usize) -> Vec<Edit> {
        let mut edits = Vec::new();
        for (span, plain) in encoded::base64_texts(text) {
            let inner = self.within(&plain, name, depth + 1, &READERS);
            if !inner.is_empty() {
                edits.push((span.clone(), encoded::base64_like(&text[span], &apply(&plain, inner))));
            }
        }
        edits
    }

    fn value(&mut self, text: &str, name: &str, kind: Option<Kind>, depth: usize) -> Vec<Edit> {
        let Some(kind) = kind.filter(|kind| (self.takes)(*kind)) else {
            return self.within(text, name, depth + 1, &READERS);
        };
        let value = if kind == Kind::Secret { values::credential(text) } else { text };
        shifted((self.visit)(Part { text: value, name, role: Role::Named(kind) }), text.len() - value.len())
            .collect()
    }

    fn document(
        &mut self,
        text: &str,
        name: &str,
        document: &Document,
        depth: usize,
        later: &[Reader],
    ) -> Vec<Edit> {
        let decoded = |field: &Field| Decoded::new(&text[field.span.clone()], field.escapes);
        let tables = Tables::new(text, name, document);
        let (mut edits, mut is_piece) = (Vec::new(), vec![false; document.fields.len()]);
        for pieces in streams::texts(text, document) {
            pieces.iter().for_each(|index| is_piece[*index] = true);
            let pieces: Vec<_> = pieces.iter().map(|index| &document.fields[*index]).collect();
            edits.extend(self.pieces(text, &pieces, depth));
        }
        let mut done = 0;
        for (field, is_piece) in document.fields.iter().zip(is_piece) {
            edits.extend(shifted(self.within(&text[done..field.span.start], name, depth, later), done));
            done = field.span.end;
            let (value, name) = (decoded(field), tables.name_of(field));
            let context = tables.contexts[field.table];
            let own = match field.form {
                _ if is_piece => continue,
                Form::Key => (self.visit)(Part { text: &value.text, name, role: Role::Key }),
                Form::Number => {
                    let kind = Name::new(name)
                        .kind_of_number(&value.text, context)
                        .filter(|kind| (self.takes)(*kind));
                    (self.visit)(Part {
                        text: &value.text,
                        name,
                        role: kind.map_or(Role::Number, Role::Named),
                    })
                }
                Form::Text => {
                    self.value(&value.text, name, kind_of(&Name::new(name), &value.text, context), depth)
                }
            };
            edits.extend(value.raw_edits(own, field.span.start));
        }
        edits.extend(shifted(self.within(&text[done..], name, depth, later), done));
        edits
    }

    /// Walks a stream's pieces as one text. Each replacement goes whole into the first piece that it touches.
    fn pieces(&mut self, text: &str, fields: &[&Field], depth: usize) -> Vec<Edit> {
        let pieces: Vec<_> =
            fields.iter().map(|field| Decoded::new(&text[field.span.clone()], field.escapes)).collect();
        let joined: String = pieces.iter().map(|piece| &*piece.text).collect();
        let found = self.within(&joined, &fields[0].name, depth + 1, &READERS);
        let (mut edits, mut start) = (Vec::new(), 0);
        for (piece, field) in pieces.iter().zip(fields).filter(|(piece, _)| !piece.text.is_empty()) {
            let end = start + piece.text.len();
            let touching = found[found.partition_point(|(span, _)| span.end <= start)..].iter();
            let own = touching.take_while(|(span, _)| span.start < end).map(|(span, replacement)| {
                let replacement = if span.start >= start { replacement.clone() } else { String::new() };
                (span.start.max(start) - start..span.end.min(end) - start, replacement)
            });
            edits.extend(piece.raw_edits(own.collect(), field.span.start));
            start = end;
        }
        edits
    }
}

/// What each group in a document implies about its fields.
struct Tables<'a> {
    contexts: Vec<Context>,
    /// For each group, the name to use for its `value` field: a sibling label, or else the group's name.
    value_names: Vec<&'a str>,
}

impl<'a> Tables<'a> {
    /// Reads the groups of `document`. `outer` is the name of the field that holds it.
    fn new(text: &'a str, outer: &'a str, document: &'a Document) -> Self {
        let (mut contexts, mut value_names) = (Vec::<Context>::new(), Vec::new());
        for table in &document.tables {
            let name = if table.name.is_empty() && table.parent == 0 { outer } else { &table.name };
            contexts.push(contexts.get(table.parent).copied().unwrap_or_default().below(&Name::new(name)));
            value_names.push(name);
        }
        let mut names = BTreeMap::new();
        for field in document.fields.iter().filter(|field| field.form != Form::Key) {
            let name = names.entry(&field.name).or_insert_with(|| Name::new(&field.name));
            let label = &text[field.span.clone()];
            contexts[field.table].notice(name, label);
            if LABELS.iter().any(|label| field.name.eq_ignore_ascii_case(label))
                && Name::new(label).has_meaning()
            {
                value_names[field.table] = label;
            }
        }
        Self { contexts, value_names }
    }

    fn name_of(&self, field: &'a Field) -> &'a str {
        let is_value = VALUES.iter().any(|value| field.name.eq_ignore_ascii_case(value))
            || (field.name.is_empty() && field.table == 0);
        if is_value { self.value_names[field.table] } else { &field.name }
    }
}
