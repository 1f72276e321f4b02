//! Compares texts by their words.

use std::collections::BTreeSet;

pub type Words = BTreeSet<String>;

/// Returns the distinct words and numbers of a text, in lower case.
pub fn words(text: &str) -> Words {
    text.split(|character: char| !character.is_alphanumeric())
        .filter(|word| !word.is_empty())
        .map(str::to_lowercase)
        .collect()
}

/// Returns the words that have no digit, since ids and amounts differ between runs.
pub fn stable_words(text: &str) -> Words {
    words(text).into_iter().filter(|word| !word.contains(char::is_numeric)).collect()
}

/// Returns how much two sets share, in thousandths. Two empty sets are the same.
pub fn likeness(one: &Words, other: &Words) -> usize {
    (2_000 * one.intersection(other).count()).checked_div(one.len() + other.len()).unwrap_or(1_000)
}
