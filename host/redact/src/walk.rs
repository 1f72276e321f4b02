//! Splits a text into parts, through every container and encoding, and lets a visitor edit each part.
//! Learning, scrubbing and the search for leftovers are three visitors of this one walk.

use std::collections::BTreeMap;

use bulwark_common::limits::MAX_SCRUB_DEPTH;
use serde::de::IgnoredAny;

use crate::containers::{FORMAT_PARSERS, FormatParser};
use crate::edits::{TextEdit, apply_edits, without_overlaps};
use crate::encoded::{Escapes, Unescaped};
use crate::kinds::ScrubScope;
use crate::kinds::SensitiveKind::{self, *};
use crate::names::{FieldContext, FieldName, NameLocation};
use crate::parsed::{FieldType, ParsedText, TextField};
use crate::{encoded, patterns, streams, values};

/// The escapes that are tried on text that is in no container.
const FREE_TEXT_ESCAPES: [Escapes; 4] =
    [Escapes::QuotedPrintable, Escapes::Backslash, Escapes::Percent, Escapes::Entities];
/// The fields that name a sibling value, as `name` does in `{"name": "api_key", "value": "…"}`.
const LABELS: [&str; 6] = ["name", "key", "label", "field", "property", "propertyName"];
/// The fields that hold their group's value. All but the first are DynamoDB's.
const VALUES: [&str; 4] = ["value", "S", "N", "SS"];

#[derive(Clone, Copy, PartialEq)]
pub enum PartRole {
    /// A value whose field name marks it as this kind.
    Named(SensitiveKind),
    Text,
    Key,
    Number,
    /// A text whose parts are visited too. A secret with a quote or a `%` in it can be found only here.
    Whole,
    /// A run of valid UTF-8 inside binary data.
    Binary,
}

#[derive(Clone, Copy)]
pub struct TextPart<'a> {
    pub text: &'a str,
    /// The name of the innermost field that holds the text.
    pub name: &'a str,
    pub role: PartRole,
}

pub struct Walker<'a> {
    /// Called for each part. It must return edits that are in order and do not overlap.
    pub visit: &'a mut dyn FnMut(TextPart) -> Vec<TextEdit>,
    /// A field that this scope scrubs by name is visited as one value. Any other is walked like any text.
    pub scope: ScrubScope,
}

fn shifted(edits: Vec<TextEdit>, start: usize) -> impl Iterator<Item = TextEdit> {
    edits.into_iter().map(move |(span, replacement)| (start + span.start..start + span.end, replacement))
}

/// Classifies a field by its name. Returns `None` for nested JSON, and for personal data found by pattern.
fn kind_of(name: &str, value: &str, context: FieldContext) -> Option<SensitiveKind> {
    let is_json =
        || value.trim_start().starts_with(['{', '[']) && serde_json::from_str::<IgnoredAny>(value).is_ok();
    let covers = |(span, kind): &patterns::PatternMatch| *kind == Email || span.len() == value.len();
    let has_shape = || patterns::find_personal_data(value).iter().any(covers);
    FieldName::new(name)
        .kind_of(value, context)
        .filter(|kind| !is_json() && (kind.is_secret() || !has_shape()))
}

impl Walker<'_> {
    /// Walks a text and returns the visitor's edits. `name` is the enclosing field's, or empty.
    pub fn text(&mut self, text: &str, name: &str) -> Vec<TextEdit> {
        self.walk(text, name, 0, &FORMAT_PARSERS)
    }

    /// Walks the value of a header or a cookie, taking its name into account.
    pub fn parameter(&mut self, text: &str, name: &str) -> Vec<TextEdit> {
        self.value(text, name, FieldContext::at(NameLocation::Parameter), 0)
    }

    pub fn part(&mut self, text: &str, name: &str, role: PartRole) -> Vec<TextEdit> {
        (self.visit)(TextPart { text, name, role })
    }

    /// Walks a text that was found inside one at `depth`.
    fn inner(&mut self, text: &str, name: &str, depth: usize) -> Vec<TextEdit> {
        self.walk(text, name, depth + 1, &FORMAT_PARSERS)
    }

    fn walk(&mut self, text: &str, name: &str, depth: usize, parsers: &[FormatParser]) -> Vec<TextEdit> {
        if !text.contains(char::is_alphanumeric) {
            return Vec::new();
        }
        if depth > MAX_SCRUB_DEPTH {
            return self.part(text, name, PartRole::Named(Secret));
        }
        let read = |(index, read): (usize, &FormatParser)| Some((read(text)?, &parsers[index + 1..]));
        let mut decodings = FREE_TEXT_ESCAPES.iter().map(|escapes| Unescaped::new(text, *escapes));
        // An email's soft line breaks may fall anywhere, so decode them before looking for containers.
        let parsers =
            if encoded::is_quoted_printable(text) && !text.starts_with(['{', '[']) { &[] } else { parsers };
        let (mut edits, role) = if let Some((document, later)) = parsers.iter().enumerate().find_map(read) {
            (self.document(text, name, &document, depth, later), PartRole::Whole)
        } else if let Some(decoded) = decodings.find(Unescaped::had_escapes) {
            (decoded.raw_edits(self.inner(&decoded.text, name, depth), 0), PartRole::Whole)
        } else {
            (self.base64(text, name, depth), PartRole::Text)
        };
        edits.extend(self.part(text, name, role));
        without_overlaps(edits, |(span, _)| span)
    }

    fn base64(&mut self, text: &str, name: &str, depth: usize) -> Vec<TextEdit> {
        let mut edits = Vec::new();
        for (span, plain) in encoded::base64_texts(text) {
            let inner = self.inner(&plain, name, depth);
            if !inner.is_empty() {
                edits.push((span.clone(), encoded::base64_like(&text[span], &apply_edits(&plain, inner))));
            }
        }
        edits
    }

    fn value(&mut self, text: &str, name: &str, context: FieldContext, depth: usize) -> Vec<TextEdit> {
        let kind = kind_of(name, text, context).filter(|kind| self.scope.scrubs_by_name(*kind));
        let Some(kind) = kind else { return self.inner(text, name, depth) };
        let value = if kind == Secret { values::without_auth_scheme(text) } else { text };
        shifted(self.part(value, name, PartRole::Named(kind)), text.len() - value.len()).collect()
    }

    fn document(
        &mut self,
        text: &str,
        name: &str,
        document: &ParsedText,
        depth: usize,
        later: &[FormatParser],
    ) -> Vec<TextEdit> {
        let groups = GroupContexts::new(text, name, document);
        let (mut edits, mut is_piece) = (Vec::new(), vec![false; document.fields.len()]);
        for pieces in streams::streamed_texts(text, document) {
            pieces.iter().for_each(|index| is_piece[*index] = true);
            let pieces: Vec<_> = pieces.iter().map(|index| &document.fields[*index]).collect();
            edits.extend(self.pieces(text, &pieces, depth));
        }
        let mut done = 0;
        for (field, is_piece) in document.fields.iter().zip(is_piece) {
            edits.extend(shifted(self.walk(&text[done..field.span.start], name, depth, later), done));
            done = field.span.end;
            let (value, name) = (field.value(text), groups.name_of(field));
            let context = groups.contexts[field.group];
            let own = match field.field_type {
                _ if is_piece => continue,
                FieldType::Key => self.part(&value.text, name, PartRole::Key),
                FieldType::Number => {
                    let kind = FieldName::new(name).kind_of_number(&value.text, context);
                    let kind = kind.filter(|kind| self.scope.scrubs_by_name(*kind));
                    self.part(&value.text, name, kind.map_or(PartRole::Number, PartRole::Named))
                }
                FieldType::Text => self.value(&value.text, name, context, depth),
            };
            edits.extend(value.raw_edits(own, field.span.start));
        }
        edits.extend(shifted(self.walk(&text[done..], name, depth, later), done));
        edits
    }

    /// Walks a stream's pieces as one text. Each replacement goes whole into the first piece that it touches.
    fn pieces(&mut self, text: &str, fields: &[&TextField], depth: usize) -> Vec<TextEdit> {
        let pieces: Vec<_> = fields.iter().map(|field| field.value(text)).collect();
        let joined: String = pieces.iter().map(|piece| &*piece.text).collect();
        let found = self.inner(&joined, &fields[0].name, depth);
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
struct GroupContexts<'a> {
    contexts: Vec<FieldContext>,
    /// For each group, the name to use for its `value` field: a sibling label, or else the group's name.
    value_names: Vec<&'a str>,
}

impl<'a> GroupContexts<'a> {
    /// Reads the groups of `document`. `outer` is the name of the field that holds it.
    fn new(text: &'a str, outer: &'a str, document: &'a ParsedText) -> Self {
        let (mut contexts, mut value_names) = (Vec::<FieldContext>::new(), Vec::new());
        for group in &document.groups {
            let name = if group.name.is_empty() && group.parent == 0 { outer } else { &group.name };
            let around = contexts.get(group.parent).copied().unwrap_or_default();
            contexts.push(around.nested(&FieldName::new(name)));
            value_names.push(name);
        }
        let mut names = BTreeMap::new();
        for field in document.fields.iter().filter(|field| field.field_type != FieldType::Key) {
            let name = names.entry(&field.name).or_insert_with(|| FieldName::new(&field.name));
            let label = &text[field.span.clone()];
            contexts[field.group].observe_field(name, label);
            if LABELS.iter().any(|label| field.name.eq_ignore_ascii_case(label))
                && FieldName::new(label).may_be_sensitive()
            {
                value_names[field.group] = label;
            }
        }
        Self { contexts, value_names }
    }

    fn name_of(&self, field: &'a TextField) -> &'a str {
        let is_value = VALUES.iter().any(|value| field.name.eq_ignore_ascii_case(value))
            || (field.name.is_empty() && field.group == 0);
        if is_value { self.value_names[field.group] } else { &field.name }
    }
}
