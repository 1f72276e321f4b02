//! The error for a wrong command or input. Any other error is a failure of Bulwark itself.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use crate::source::Source;

#[derive(Debug, Clone)]
pub struct InputError {
    pub message: String,
    pub hint: Option<String>,
    pub place: Option<Place>,
}

/// The part of a user's file that an error points at.
#[derive(Debug, Clone)]
pub struct Place {
    pub source: Arc<Source>,
    pub span: Range<usize>,
}

impl InputError {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), hint: None, place: None }
    }

    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    /// Hints at the known name that `unknown` most resembles, or lists them all.
    pub fn suggest<S: AsRef<str>>(self, unknown: &str, known: impl IntoIterator<Item = S>) -> Self {
        Self { hint: suggestion(unknown, known), ..self }
    }
}

/// Returns the known text that takes the fewest edits to become `wanted`.
pub fn nearest(wanted: &str, known: impl Iterator<Item = String>) -> Option<String> {
    known.min_by_key(|text| strsim::levenshtein(wanted, text))
}

fn likeness(a: &str, b: &str) -> f64 {
    strsim::jaro_winkler(&a.to_lowercase(), &b.to_lowercase())
}

/// Whether one name could be a misspelling of the other.
pub fn is_like(a: &str, b: &str) -> bool {
    likeness(a, b) > 0.8
}

fn suggestion<S: AsRef<str>>(unknown: &str, known: impl IntoIterator<Item = S>) -> Option<String> {
    const CHOICES_LISTED: usize = 50;
    let known: Vec<S> = known.into_iter().collect();
    let known = known.iter().map(AsRef::as_ref);
    match known.clone().max_by(|a, b| likeness(unknown, a).total_cmp(&likeness(unknown, b)))? {
        nearest if is_like(unknown, nearest) => Some(format!("did you mean `{nearest}`?")),
        _ => Some(format!(
            "expected one of {}",
            crate::text::listed(&Vec::from_iter(known.map(|name| format!("`{name}`"))), CHOICES_LISTED)
        )),
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A component has no lines to point at.
        if self.source.text.is_empty() {
            return f.write_str(&self.source.name);
        }
        let before = &self.source.text[..self.source.text.floor_char_boundary(self.span.start)];
        let column = before.rsplit('\n').next().unwrap_or_default().chars().count() + 1;
        write!(f, "{}:{}:{column}", self.source.name, before.matches('\n').count() + 1)
    }
}

impl fmt::Display for InputError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(place) = &self.place {
            write!(f, "{place}: ")?;
        }
        f.write_str(&self.message)
    }
}

impl std::error::Error for InputError {}
