//! Finds what scrubbing has left that still looks like a secret or a person, for the user to judge.

use std::collections::{BTreeMap, BTreeSet};

use bulwark_common::http::Headers;
use bulwark_common::text::clip;
use serde::Serialize;

use crate::kinds::ScrubScope;
use crate::names::FieldName;
use crate::scrubber::Scrubber;
use crate::stand_ins::is_stand_in;
use crate::values::{is_capitalised, is_common_word};
use crate::walk::{PartRole, TextPart, Walker};
use crate::{encoded, values};

/// The lengths of a random value that is reported. Shorter ones are mostly ids, and longer ones files.
const SECRET_CHARS: std::ops::RangeInclusive<usize> = 20..=500;
const SHOWN_SECRET_CHARS: usize = 4;
const TITLES: [&str; 8] = ["Dear", "Hi", "Hello", "Mr", "Mrs", "Ms", "Dr", "Prof"];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum LeftoverKind {
    Secret,
    Person,
    /// A body that is not text. It was searched only for known secrets.
    Binary,
}

#[derive(Clone, Serialize)]
pub struct Leftover {
    pub looks_like: LeftoverKind,
    /// The value that was found. For a secret, this is only its first few characters.
    pub value: String,
    /// Where it was first seen.
    pub place: String,
    pub field: String,
}

pub struct LeftoverFinder<'a> {
    scrubber: &'a Scrubber,
    /// The leftovers so far, keyed by what each looks like and its whole value.
    found: BTreeMap<(LeftoverKind, String), Leftover>,
    /// The random values that are known to be ids. These are not reported.
    ids: BTreeSet<String>,
}

/// Finds likely personal names: runs of 2 to 4 capitalised words, or one after a title or greeting.
fn find_person_names(text: &str, is_ordinary: &dyn Fn(&str) -> bool) -> Vec<String> {
    let mut found = Vec::new();
    for clause in text.split(|c: char| !(c.is_alphanumeric() || " '’-".contains(c))) {
        let words: Vec<_> = clause.split(' ').collect();
        let is_name = |word: &&str| is_capitalised(word) && !is_ordinary(word);
        let mut at = 0;
        while at < words.len() {
            let length = words[at..].iter().copied().take_while(is_name).count();
            let is_addressed = at > 0 && TITLES.contains(&words[at - 1]);
            if (2..=4).contains(&length) || (length == 1 && is_addressed) {
                found.push(words[at..at + length].join(" "));
            }
            at += length.max(1);
        }
    }
    found
}

impl<'a> LeftoverFinder<'a> {
    pub fn new(scrubber: &'a Scrubber) -> Self {
        Self { scrubber, found: BTreeMap::new(), ids: BTreeSet::new() }
    }

    fn add(&mut self, looks_like: LeftoverKind, value: &str, place: &str, field: &str) {
        let shown =
            if looks_like == LeftoverKind::Secret { clip(value, SHOWN_SECRET_CHARS) } else { value.into() };
        let leftover = || Leftover { looks_like, value: shown, place: place.into(), field: field.into() };
        if !self.scrubber.is_kept(value) {
            self.found.entry((looks_like, value.into())).or_insert_with(leftover);
        }
    }

    fn visit(&mut self, TextPart { text, name, role }: TextPart, place: &str) {
        if role == PartRole::Binary && !self.found.contains_key(&(LeftoverKind::Binary, place.into())) {
            self.add(LeftoverKind::Binary, place, place, "");
        }
        if role != PartRole::Text {
            return;
        }
        let words = FieldName::new(name);
        let is_id = words.is_descriptive() && !values::is_url(text) || words.has("signature");
        for word in text.split(|c: char| !(c.is_ascii_alphanumeric() || "+_-".contains(c))) {
            if !SECRET_CHARS.contains(&word.len()) || !values::is_random(word) || is_stand_in(word) {
                continue;
            }
            if is_id || values::is_uuid(word) || values::is_prefixed_id(word) {
                self.ids.insert(word.into());
            } else if text.len() < 100 * SECRET_CHARS.end() && encoded::base64_texts(word).next().is_none() {
                self.add(LeftoverKind::Secret, word, place, name);
            }
        }
        if words.is_place() {
            return;
        }
        let is_ordinary = |word: &str| is_common_word(word) || self.scrubber.source_words.contains(word);
        for person in find_person_names(text, &is_ordinary) {
            self.add(LeftoverKind::Person, &person, place, name);
        }
    }

    /// Searches a text or a body that has been scrubbed.
    pub fn search(&mut self, place: &str, headers: &Headers, body: &[u8]) {
        let mut visit = |part: TextPart| {
            self.visit(part, place);
            Vec::new()
        };
        Walker { visit: &mut visit, scope: ScrubScope::KnownSecrets }.body(headers, body);
    }

    /// Returns the leftovers, with those that look like secrets first.
    pub fn finish(self) -> Vec<Leftover> {
        let unexplained = self.found.into_iter().filter(|((_, value), _)| !self.ids.contains(value));
        unexplained.map(|(_, leftover)| leftover).collect()
    }
}
