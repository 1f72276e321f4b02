//! Makes stand-ins: the fake values that replace scrubbed ones.
//!
//! A stand-in has a plain form, such as `scrubbed-secret`, and a mark that tells apart values of one form.
//! Requests are matched by plain forms, so a recording does not depend on what else was scrubbed with it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::LazyLock;

use bulwark_common::seed::Hasher;
use itertools::Itertools;
use regex::{Captures, Regex};

use crate::edits::apply_edits;
use crate::encoded::{Escapes, Unescaped};
use crate::kinds::SensitiveKind::{self, *};
use crate::patterns::{ascii_pattern, luhn_sum};
use crate::{encoded, values};

/// The plain form for every secret.
pub const SECRET_STAND_IN: &str = "scrubbed-secret";
const CARD_STAND_IN: &str = "4242424242424242";
const BIRTH_DATE_STAND_IN: &str = "1970-01-01";
/// The latest year of a marked birth date. It is too early to be any living person's.
const LAST_MARKED_YEAR: u64 = 1909;
/// The days that a marked birth date can fall on: 28 in each month, so that every date is valid.
const DAYS: u64 = 12 * 28;
/// The shortest number whose stand-in has a hash. A shorter one could be worked out from its hash.
const MIN_HASHED_DIGITS: usize = 7;
const LOCAL_PHONE_DIGITS: usize = 9;

/// Matches any stand-in. The capture groups, where there are any, make up its plain form.
static STAND_IN: LazyLock<Regex> = LazyLock::new(|| {
    let shapes = [
        r"(scrubbed-secret)(?:-\d+)?",
        r"(user\d{6})\d*(@d\d{3}\.scrubbed\.example)",
        r"((?:Anon|ANON|anon|\+1555010|scrubbed-)\d{4})\d*",
        r"\b(?:42424242\d{8}|5550100\d{4,}|1970-01-01|1(?:[78]\d|90)\d-\d\d-\d\d)\b",
    ];
    ascii_pattern(&shapes.join("|"))
});

/// How values with the same plain form are told apart.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Marks {
    /// No marks are added. This is for text that only people read.
    None,
    /// Values are numbered in the order of their appearance, so the result does not depend on the values.
    Counted,
    /// A few digits of a hash are added too, so that two recordings agree. They are too few to reverse.
    #[default]
    Hashed,
}

#[derive(Default)]
pub struct StandIns {
    marks: Marks,
    /// The stand-ins issued so far, keyed by kind and normalised value.
    issued: BTreeMap<(SensitiveKind, String), String>,
    /// The original value of each stand-in, as it was first spelled.
    pub originals: BTreeMap<String, String>,
    /// For each preferred stand-in, the number of values that have collided on it.
    collisions: BTreeMap<String, u64>,
    /// The first phone number seen for each local number (the last digits).
    phones: BTreeMap<String, String>,
}

fn hash(value: &str) -> u64 {
    u64::from_le_bytes(*Hasher::default().bytes(value).finish().first_chunk().expect("32 bytes"))
}

fn hash_digits(value: &str, count: u32) -> String {
    format!("{:01$}", hash(value) % 10u64.pow(count), count as usize)
}

/// Formats the stand-in for a value. `earlier` counts the earlier values that would get the same one.
fn format_stand_in(kind: SensitiveKind, value: &str, is_hashed: bool, earlier: u64) -> String {
    let count = if earlier == 0 { String::new() } else { earlier.to_string() };
    let mark = |digits| hash_digits(value, digits) + &count;
    match kind {
        Secret if is_hashed && values::is_random(value) => format!("{SECRET_STAND_IN}-{}", mark(6)),
        Secret if earlier == 0 => SECRET_STAND_IN.into(),
        Secret => format!("{SECRET_STAND_IN}-{count}"),
        Email => {
            let domain = value.rsplit('@').next().unwrap_or_default();
            format!("user{}@d{}.scrubbed.example", mark(6), hash_digits(domain, 3))
        }
        Name => format!("Anon{}", mark(4)),
        Phone => format!("+1555010{}", mark(4)),
        PersonalDetail => format!("scrubbed-{}", mark(4)),
        Number if is_hashed && value.len() >= MIN_HASHED_DIGITS => format!("5550100{}", mark(4)),
        Number | SecretNumber => format!("55501000000{count}"),
        Card if !is_hashed && earlier == 0 => CARD_STAND_IN.into(),
        Card => {
            let serial = if is_hashed { hash(value) % 10_000 * 1_000 } else { 0 } + earlier;
            let start = format!("{}{:07}", &CARD_STAND_IN[..8], serial % 10_000_000);
            format!("{start}{}", (10 - luhn_sum(&format!("{start}0")) % 10) % 10)
        }
        BirthDayOrMonth => "1".into(),
        BirthDate if !is_hashed && earlier == 0 => BIRTH_DATE_STAND_IN.into(),
        BirthDate => {
            let day = if is_hashed { hash(value) % DAYS + earlier * DAYS } else { earlier };
            let year = LAST_MARKED_YEAR.saturating_sub(day / DAYS);
            format!("{year}-{:02}-{:02}", day % DAYS / 28 + 1, day % 28 + 1)
        }
    }
}

impl StandIns {
    pub fn new(marks: Marks) -> Self {
        Self { marks, ..Self::default() }
    }

    /// Returns the stand-in for a value, which is the same each time. An existing stand-in is unchanged.
    pub fn for_value(&mut self, kind: SensitiveKind, value: &str) -> String {
        if kind == BirthDayOrMonth {
            return format_stand_in(kind, value, false, 0);
        }
        if kind != Name {
            return self.for_single_value(kind, value);
        }
        // Each word gets its own stand-in, so that an agent can still take a first name from a full one.
        let word = |word: &str| {
            let letters = word.trim_end_matches([',', '.']);
            self.for_single_value(kind, letters) + &word[letters.len()..]
        };
        value.split(' ').map(word).join(" ")
    }

    /// Returns the digits that this phone number first appeared as, so that a country code does not matter.
    fn canonical_phone(&mut self, digits: String) -> String {
        let local = digits.len().checked_sub(LOCAL_PHONE_DIGITS).and_then(|start| digits.get(start..));
        let Some(local) = local else { return digits };
        let first = self.phones.entry(local.into()).or_insert_with(|| digits.clone());
        if first.len() == digits.len() { digits } else { first.clone() }
    }

    fn for_single_value(&mut self, kind: SensitiveKind, value: &str) -> String {
        let normal = match kind {
            Email => value.to_lowercase(),
            Phone => self.canonical_phone(value.replace(|c: char| !c.is_numeric(), "")),
            Card => value.replace([' ', '-'], ""),
            _ => value.into(),
        };
        if value.is_empty() || is_stand_in(value) || (kind == Email && normal.ends_with(".scrubbed.example"))
        {
            return value.into();
        }
        if kind == Card && is_stand_in(&normal) {
            return normal;
        }
        let key = (kind, normal);
        if let Some(given) = self.issued.get(&key) {
            return given.clone();
        }
        let is_hashed = self.marks == Marks::Hashed;
        let mut stand_in = format_stand_in(kind, &key.1, is_hashed, 0);
        let earlier = self.collisions.entry(stand_in.clone()).or_default();
        while self.marks != Marks::None && self.originals.contains_key(&stand_in) {
            *earlier += 1;
            stand_in = format_stand_in(kind, &key.1, is_hashed, *earlier);
        }
        self.originals.insert(stand_in.clone(), value.into());
        self.issued.insert(key, stand_in.clone());
        stand_in
    }
}

pub fn spans(text: &str) -> impl Iterator<Item = Range<usize>> {
    STAND_IN.find_iter(text).map(|found| found.range())
}

pub fn is_stand_in(value: &str) -> bool {
    spans(value).next() == Some(0..value.len())
}

/// Decodes each run of base64 that holds a stand-in, since clients do not all encode in the same way.
fn decode_base64_stand_ins(text: &str) -> String {
    // A stand-in and its value differ in length, which moves an email's soft line breaks.
    let unwrapped = |plain: String| Unescaped::new(&plain, Escapes::QuotedPrintable).text.into_owned();
    let runs =
        encoded::base64_texts(text).map(|(span, plain)| (span, decode_base64_stand_ins(&unwrapped(plain))));
    apply_edits(text, runs.filter(|(_, plain)| STAND_IN.is_match(plain)).collect())
}

/// Returns `text` with each stand-in reduced to its plain form.
pub fn without_marks(text: &str) -> String {
    let plain = |groups: &Captures| match &groups[0] {
        _ if groups.iter().skip(1).any(|group| group.is_some()) => {
            groups.iter().skip(1).flatten().map(|group| group.as_str()).collect()
        }
        card if card.starts_with('4') => CARD_STAND_IN.to_owned(),
        number if number.starts_with('5') => "0".into(),
        _ => BIRTH_DATE_STAND_IN.into(),
    };
    STAND_IN.replace_all(&decode_base64_stand_ins(text), plain).into()
}

pub fn stand_ins_in(text: &str) -> BTreeSet<String> {
    STAND_IN.find_iter(&decode_base64_stand_ins(text)).map(|found| found.as_str().into()).collect()
}

/// Returns the stand-ins in `text` that have a mark.
pub fn marked_stand_ins_in(text: &str) -> BTreeSet<String> {
    stand_ins_in(text).into_iter().filter(|stand_in| without_marks(stand_in) != *stand_in).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counted_stand_ins_tell_values_apart_and_share_a_plain_form() {
        let mut stand_ins = StandIns::new(Marks::Counted);
        let issued = ["one", "two", "one"].map(|secret| stand_ins.for_value(Secret, secret));
        assert_eq!(issued, ["scrubbed-secret", "scrubbed-secret-1", "scrubbed-secret"]);
        assert_eq!(without_marks(&issued[1]), SECRET_STAND_IN);
    }
}
