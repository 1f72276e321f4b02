//! The error for a wrong command or input. Any other error is a failure of Bulwark itself.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use crate::text::join_limited;

/// A file that a user wrote, kept so that any later error can point into it.
#[derive(Debug)]
pub struct SourceFile {
    pub name: String,
    pub text: String,
}

#[derive(Debug, Clone, thiserror::Error)]
#[error("{}{message}", .location.as_ref().map_or(String::new(), |place| format!("{place}: ")))]
pub struct InputError {
    pub message: String,
    pub hint: Option<String>,
    pub location: Option<SourceSpan>,
}

/// The part of a user's file that an error points at.
#[derive(Debug, Clone)]
pub struct SourceSpan {
    pub source: Arc<SourceFile>,
    pub span: Range<usize>,
}

impl InputError {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), hint: None, location: None }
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

fn similarity(a: &str, b: &str) -> f64 {
    strsim::jaro_winkler(&a.to_lowercase(), &b.to_lowercase())
}

/// Whether one name could be a misspelling of the other.
pub fn is_similar(a: &str, b: &str) -> bool {
    similarity(a, b) > 0.8
}

fn suggestion<S: AsRef<str>>(unknown: &str, known: impl IntoIterator<Item = S>) -> Option<String> {
    const CHOICES_LISTED: usize = 50;
    let known: Vec<S> = known.into_iter().collect();
    let names = known.iter().map(AsRef::as_ref);
    let nearest = names.clone().max_by(|a, b| similarity(unknown, a).total_cmp(&similarity(unknown, b)))?;
    if is_similar(unknown, nearest) {
        return Some(format!("did you mean `{nearest}`?"));
    }
    let quoted: Vec<_> = names.map(|name| format!("`{name}`")).collect();
    Some(format!("expected one of {}", join_limited(&quoted, CHOICES_LISTED)))
}

impl fmt::Display for SourceSpan {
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
