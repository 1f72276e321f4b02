//! Replaces spans of a text.

use std::cmp::Reverse;
use std::ops::Range;

/// A span of text and its replacement.
pub type TextEdit = (Range<usize>, String);

pub fn apply_edits(text: &str, edits: Vec<TextEdit>) -> String {
    let (mut edited, mut done) = (String::new(), 0);
    for (span, replacement) in edits {
        edited.extend([&text[done..span.start], &replacement]);
        done = span.end;
    }
    edited + &text[done..]
}

/// Sorts the items by position and removes overlaps, keeping the earliest and then the longest.
pub fn without_overlaps<T>(mut items: Vec<T>, span: impl Fn(&T) -> &Range<usize>) -> Vec<T> {
    items.sort_by_key(|item| (span(item).start, Reverse(span(item).end)));
    let mut done = 0;
    items.retain(|item| {
        let is_free = span(item).start >= done;
        if is_free {
            done = span(item).end;
        }
        is_free
    });
    items
}
