//! The named fields that a parser found in a text, with their positions.

use std::borrow::Cow;
use std::ops::Range;

use crate::encoded::{Escapes, Unescaped};

#[derive(Clone, Copy, PartialEq)]
pub enum FieldType {
    Text,
    /// A JSON number, which only a number can replace.
    Number,
    /// The key of a JSON object.
    Key,
}

pub struct TextField<'a> {
    /// The value's position in the text, without any quotes.
    pub span: Range<usize>,
    pub name: Cow<'a, str>,
    /// The index of the group that holds this field.
    pub group: usize,
    pub escapes: Escapes,
    pub field_type: FieldType,
}

impl TextField<'_> {
    /// Decodes the field's value. `text` is the whole text that was parsed.
    pub fn value<'t>(&self, text: &'t str) -> Unescaped<'t> {
        Unescaped::new(&text[self.span.clone()], self.escapes)
    }
}

/// A group of fields that belong together: a JSON object, an XML element or a CSV row.
pub struct FieldGroup<'a> {
    pub name: Cow<'a, str>,
    pub parent: usize,
    /// The index of the top-level group (a child of the root) that is or contains this one.
    pub outermost: usize,
}

pub struct ParsedText<'a> {
    /// The fields, in the order in which they appear in the text.
    pub fields: Vec<TextField<'a>>,
    /// The groups. The first is the root, which covers the whole text, and each comes after its parent.
    pub groups: Vec<FieldGroup<'a>>,
}

impl<'a> ParsedText<'a> {
    pub fn new() -> Self {
        Self { fields: Vec::new(), groups: vec![FieldGroup { name: "".into(), parent: 0, outermost: 0 }] }
    }

    pub fn add_group(&mut self, name: Cow<'a, str>, parent: usize) -> usize {
        let index = self.groups.len();
        let outermost = if parent == 0 { index } else { self.groups[parent].outermost };
        self.groups.push(FieldGroup { name, parent, outermost });
        index
    }

    pub fn add(&mut self, span: Range<usize>, name: impl Into<Cow<'a, str>>, group: usize, escapes: Escapes) {
        self.fields.push(TextField { span, name: name.into(), group, escapes, field_type: FieldType::Text });
    }

    pub fn non_empty(self) -> Option<Self> {
        (!self.fields.is_empty()).then_some(self)
    }
}
