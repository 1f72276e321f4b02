//! Stores the sensitive values that have been learned, and finds them again wherever they appear.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::OnceLock;

use aho_corasick::AhoCorasick;

use crate::kinds::SensitiveKind::{self, *};
use crate::{encoded, values};

/// The shortest secret whose base64 is searched for. A shorter one could match by chance.
const MIN_ENCODED_BYTES: usize = 8;
/// The shortest prefix of a secret that is still hidden at the end of a truncated text.
const MIN_TRUNCATED_BYTES: usize = 4;

/// How a spelling differs from its value. The stand-in is changed likewise, as the agent would change it.
#[derive(Clone, Copy, PartialEq)]
pub enum Spelling {
    Same,
    Upper,
    Lower,
    /// A phone number without its `+` and its punctuation.
    Digits,
}

impl Spelling {
    pub fn apply(self, text: &str) -> String {
        match self {
            Self::Same => text.into(),
            Self::Upper => text.to_uppercase(),
            Self::Lower => text.to_lowercase(),
            Self::Digits => text.replace('+', ""),
        }
    }
}

#[derive(Clone)]
pub struct KnownValue {
    pub kind: SensitiveKind,
    pub value: String,
    pub spelling: Spelling,
}

#[derive(Clone, Default)]
pub struct KnownValues {
    /// The known values, keyed by each of their spellings.
    entries: BTreeMap<String, KnownValue>,
    /// A matcher for all spellings, built on first use, with the entries in the order of its patterns.
    searcher: OnceLock<(AhoCorasick, Vec<KnownValue>)>,
}

/// Whether two adjacent characters are in one word. False for caseless scripts, which may not use spaces.
fn are_in_one_word(first: Option<char>, second: Option<char>) -> bool {
    let is_inner = |c: char| c.is_lowercase() || c.is_uppercase() || c.is_ascii_digit();
    first.is_some_and(is_inner) && second.is_some_and(is_inner)
}

impl KnownValue {
    /// Whether this occurrence is really the value, and not part of another word or number.
    fn is_real_match(&self, text: &str, span: &Range<usize>) -> bool {
        let (before, found, after) = (&text[..span.start], &text[span.clone()], &text[span.end..]);
        let is_in_a_word = are_in_one_word(before.chars().next_back(), found.chars().next())
            || are_in_one_word(found.chars().next_back(), after.chars().next());
        let has_digit_at = |c: Option<char>| c.is_some_and(|c| c.is_ascii_digit());
        let is_in_a_number = || {
            before.ends_with(['$', '€', '£'])
                || (before.ends_with('.') && has_digit_at(before.chars().nth_back(1)))
                || (after.starts_with('.') && has_digit_at(after.chars().nth(1)))
        };
        match self.kind {
            _ if values::is_digits(found) => !is_in_a_word && !is_in_a_number(),
            Secret => !is_in_a_word || !values::is_word(found),
            Name => !is_in_a_word && !values::is_used_as_word(before, found, after),
            _ => !is_in_a_word,
        }
    }
}

impl KnownValues {
    pub fn has(&self, value: &str) -> bool {
        self.entries.contains_key(value)
    }

    pub fn add(&mut self, kind: SensitiveKind, value: &str) {
        if self.has(value) {
            return;
        }
        self.add_spelling(value.into(), kind, value, Spelling::Same);
        if kind != Name {
            self.add_spelling(value.replace(' ', "+"), kind, value, Spelling::Same);
        }
        if kind == Phone && value.starts_with('+') {
            self.add_spelling(value.replace(|c: char| !c.is_numeric(), ""), kind, value, Spelling::Digits);
        }
        if kind == Secret && value.len() >= MIN_ENCODED_BYTES {
            encoded::base64_spellings(value)
                .for_each(|text| self.add_spelling(text, kind, value, Spelling::Same));
        }
    }

    pub fn add_in_any_case(&mut self, kind: SensitiveKind, value: &str) {
        self.add(kind, value);
        for spelling in [Spelling::Upper, Spelling::Lower] {
            self.add_spelling(spelling.apply(value), kind, value, spelling);
        }
    }

    pub fn add_spelling(&mut self, text: String, kind: SensitiveKind, value: &str, spelling: Spelling) {
        self.entries.entry(text).or_insert_with(|| KnownValue { kind, value: value.into(), spelling });
        self.searcher.take();
    }

    /// Finds each occurrence of a known value in `text`. The matches may overlap.
    pub fn find(&self, text: &str) -> Vec<(Range<usize>, &KnownValue)> {
        if self.entries.is_empty() {
            return Vec::new();
        }
        let (searcher, entries) = self.searcher.get_or_init(|| {
            let searcher = AhoCorasick::new(self.entries.keys()).expect("a recording is within its limits");
            (searcher, self.entries.values().cloned().collect())
        });
        let found = searcher.find_overlapping_iter(text).map(|hit| (hit.range(), &entries[hit.pattern()]));
        found.filter(|(span, entry)| entry.is_real_match(text, span)).collect()
    }

    /// Finds the prefixes of secrets that end at an ellipsis, where a long text was truncated.
    pub fn find_truncated(&self, text: &str) -> Vec<(Range<usize>, &KnownValue)> {
        let mut found = Vec::new();
        for (end, _) in text.match_indices('…') {
            for (secret, entry) in self.entries.iter().filter(|(_, entry)| entry.kind == Secret) {
                let mut starts = (MIN_TRUNCATED_BYTES..secret.len()).rev().filter_map(|at| secret.get(..at));
                if let Some(start) = starts.find(|start| text[..end].ends_with(start)) {
                    found.push((end - start.len()..end, entry));
                }
            }
        }
        found
    }

    /// Whether `text` may hold a known value, however it is escaped. This is a quick check before a search.
    pub fn may_be_in(&self, text: &str) -> bool {
        self.entries.keys().any(|spelling| {
            let runs = spelling.split(|c: char| !c.is_ascii_alphanumeric());
            text.contains(runs.max_by_key(|run| run.len()).unwrap_or_default())
        })
    }
}
