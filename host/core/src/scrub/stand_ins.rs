//! What stands in for a scrubbed value.
//!
//! A stand-in starts from a plain form, such as `scrubbed-secret`, which several values may share. A mark keeps those
//! apart. Requests are matched by the plain forms, so a recording does not depend on what else was scrubbed with it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::encoded::{Decoded, Escapes};
use super::shapes::{ascii_pattern, luhn_sum};
use super::{Kind, encoded, values};
use crate::seed::Hasher;

/// The plain form for every secret.
pub const SECRET: &str = "scrubbed-secret";
const CARD: &str = "4242424242424242";
const BIRTH_DATE: &str = "1970-01-01";
/// A marked birth date is in this year or an earlier one, where no living person has theirs.
const LAST_MARKED_YEAR: u64 = 1909;
/// Twelve months of 28 days, which every year has.
const DAYS: u64 = 12 * 28;
/// The hash of a shorter number would give it away.
const MIN_HASHED_DIGITS: usize = 7;

const LOCAL_PHONE_DIGITS: usize = 9;

/// Each stand-in. A group is its plain form, where that is a part of it.
static STAND_IN: LazyLock<Regex> = LazyLock::new(|| {
    let shapes = [
        r"(scrubbed-secret)(?:-\d+)?",
        r"(user\d{6})\d*(@d\d{3}\.scrubbed\.example)",
        r"((?:Anon|ANON|anon|\+1555010|scrubbed-)\d{4})\d*",
        r"\b(?:42424242\d{8}|5550100\d{4,}|1970-01-01|1(?:[78]\d|90)\d-\d\d-\d\d)\b",
    ];
    ascii_pattern(&shapes.join("|"))
});

/// How values with the same plain form are kept apart.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Marks {
    /// They are not. This is for text that only people read.
    None,
    /// By the order in which they are met, so that the result does not depend on the values.
    Counted,
    /// By a few digits of a hash too, so that two recordings agree. Those are too few to work a value out from.
    #[default]
    Hashed,
}

#[derive(Default)]
pub struct StandIns {
    marks: Marks,
    /// By kind and value.
    given: BTreeMap<(Kind, String), String>,
    /// Each stand-in, with its value as that was first spelled.
    pub originals: BTreeMap<String, String>,
    /// How many values have wanted each first choice.
    counts: BTreeMap<String, u64>,
    /// The first phone number that ended in each run of digits.
    phones: BTreeMap<String, String>,
}

fn hash(value: &str) -> u64 {
    u64::from_le_bytes(*Hasher::default().bytes(value).finish().first_chunk().expect("32 bytes"))
}

fn digits(value: &str, count: u32) -> String {
    format!("{:01$}", hash(value) % 10u64.pow(count), count as usize)
}

/// The stand-in of a value that `earlier` others have come before with the same first choice.
fn spell(kind: Kind, value: &str, is_hashed: bool, earlier: u64) -> String {
    let count = if earlier == 0 { String::new() } else { earlier.to_string() };
    match kind {
        Kind::Secret if is_hashed && values::is_random(value) => {
            format!("{SECRET}-{}{count}", digits(value, 6))
        }
        Kind::Secret if earlier == 0 => SECRET.into(),
        Kind::Secret => format!("{SECRET}-{count}"),
        Kind::Email => {
            let domain = value.rsplit('@').next().unwrap_or_default();
            format!("user{}{count}@d{}.scrubbed.example", digits(value, 6), digits(domain, 3))
        }
        Kind::Name => format!("Anon{}{count}", digits(value, 4)),
        Kind::Phone => format!("+1555010{}{count}", digits(value, 4)),
        Kind::Detail => format!("scrubbed-{}{count}", digits(value, 4)),
        Kind::Number if is_hashed && value.len() >= MIN_HASHED_DIGITS => {
            format!("5550100{}{count}", digits(value, 4))
        }
        Kind::Number | Kind::SecretNumber => format!("55501000000{count}"),
        Kind::Card if !is_hashed && earlier == 0 => CARD.into(),
        Kind::Card => {
            let serial = if is_hashed { hash(value) % 10_000 * 1_000 } else { 0 } + earlier;
            let start = format!("{}{:07}", &CARD[..8], serial % 10_000_000);
            format!("{start}{}", (10 - luhn_sum(&format!("{start}0")) % 10) % 10)
        }
        Kind::BirthDay => "1".into(),
        Kind::BirthDate if !is_hashed && earlier == 0 => BIRTH_DATE.into(),
        Kind::BirthDate => {
            let day = if is_hashed { hash(value) % DAYS + earlier * DAYS } else { earlier };
            format!(
                "{}-{:02}-{:02}",
                LAST_MARKED_YEAR.saturating_sub(day / DAYS),
                day % DAYS / 28 + 1,
                day % 28 + 1
            )
        }
    }
}

impl StandIns {
    pub fn new(marks: Marks) -> Self {
        Self { marks, ..Self::default() }
    }

    /// The same for the same value, and never that of another. A stand-in stands for itself.
    pub fn of(&mut self, kind: Kind, value: &str) -> String {
        if kind == Kind::BirthDay {
            return spell(kind, value, false, 0);
        }
        if kind != Kind::Name {
            return self.of_one(kind, value);
        }
        // Each word has its own, so that an agent can still take a first name from a full one.
        let word = |word: &str| {
            let letters = word.trim_end_matches([',', '.']);
            self.of_one(kind, letters) + &word[letters.len()..]
        };
        value.split(' ').map(word).collect::<Vec<_>>().join(" ")
    }

    /// The digits by which a phone number was first met, with or without its country's code.
    fn whole_phone(&mut self, digits: String) -> String {
        let Some(local) = digits.len().checked_sub(LOCAL_PHONE_DIGITS).and_then(|start| digits.get(start..))
        else {
            return digits;
        };
        let first = self.phones.entry(local.into()).or_insert_with(|| digits.clone());
        if first.len() == digits.len() { digits } else { first.clone() }
    }

    fn of_one(&mut self, kind: Kind, value: &str) -> String {
        let normal = match kind {
            Kind::Email => value.to_lowercase(),
            Kind::Phone => self.whole_phone(value.replace(|c: char| !c.is_numeric(), "")),
            Kind::Card => value.replace([' ', '-'], ""),
            _ => value.into(),
        };
        if value.is_empty()
            || is_stand_in(value)
            || (kind == Kind::Email && normal.ends_with(".scrubbed.example"))
        {
            return value.into();
        }
        if kind == Kind::Card && is_stand_in(&normal) {
            return normal;
        }
        let key = (kind, normal);
        if let Some(given) = self.given.get(&key) {
            return given.clone();
        }
        let is_hashed = self.marks == Marks::Hashed;
        let mut stand_in = spell(kind, &key.1, is_hashed, 0);
        let earlier = self.counts.entry(stand_in.clone()).or_default();
        while self.marks != Marks::None && self.originals.contains_key(&stand_in) {
            *earlier += 1;
            stand_in = spell(kind, &key.1, is_hashed, *earlier);
        }
        self.originals.insert(stand_in.clone(), value.into());
        self.given.insert(key, stand_in.clone());
        stand_in
    }
}

pub fn spans(text: &str) -> impl Iterator<Item = Range<usize>> {
    STAND_IN.find_iter(text).map(|found| found.range())
}

pub fn is_stand_in(value: &str) -> bool {
    spans(value).next() == Some(0..value.len())
}

/// The text with the base64 in it decoded where that holds a stand-in, since clients do not all encode alike.
fn decoded(text: &str) -> String {
    // A stand-in has another length than its value, which moves a mail's soft line breaks.
    let unwrapped = |plain: String| Decoded::new(&plain, Escapes::QuotedPrintable).text.into_owned();
    let runs = encoded::base64_texts(text).map(|(span, plain)| (span, decoded(&unwrapped(plain))));
    super::apply(text, runs.filter(|(_, plain)| STAND_IN.is_match(plain)).collect())
}

/// The text with each stand-in in its plain form.
pub fn unmarked(text: &str) -> String {
    let plain = |groups: &Captures| match &groups[0] {
        _ if groups.iter().skip(1).any(|group| group.is_some()) => {
            groups.iter().skip(1).flatten().map(|group| group.as_str()).collect()
        }
        card if card.starts_with('4') => CARD.to_owned(),
        number if number.starts_with('5') => "0".into(),
        _ => BIRTH_DATE.into(),
    };
    STAND_IN.replace_all(&decoded(text), plain).into()
}

pub fn stand_ins_in(text: &str) -> BTreeSet<String> {
    STAND_IN.find_iter(&decoded(text)).map(|found| found.as_str().into()).collect()
}

/// Those of its stand-ins that have a mark.
pub fn marked_stand_ins_in(text: &str) -> BTreeSet<String> {
    stand_ins_in(text).into_iter().filter(|stand_in| unmarked(stand_in) != *stand_in).collect()
}
