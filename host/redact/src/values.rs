//! Classifies a value by how it looks: a word, a name, a placeholder, or a machine-generated string.

use std::collections::BTreeSet;
use std::sync::OnceLock;

/// Words separated by spaces, which are indexed on first use.
pub struct WordSet(&'static str, OnceLock<BTreeSet<&'static str>>);

pub const fn words(list: &'static str) -> WordSet {
    WordSet(list, OnceLock::new())
}

impl WordSet {
    pub fn contains(&self, word: &str) -> bool {
        self.1.get_or_init(|| self.0.split_whitespace().collect()).contains(word)
    }
}

/// The fewest digits that make a known number unique. A shorter one is kept in a field that holds an amount.
const MIN_UNIQUE_DIGITS: usize = 7;
/// The longest run of letters that still counts as a natural-language word.
const MAX_WORD_CHARS: usize = 14;
const MIN_RANDOM_CHARS: usize = 16;
/// A random value has at least this many letters and digits in a row.
const MIN_RANDOM_RUN: usize = 12;
/// The schemes that may come before the credential in an `Authorization` header.
const SCHEMES: [&str; 7] = ["bearer", "basic", "token", "bot", "apikey", "api-key", "oauth"];

/// Dummy values that appear in place of a secret or a name. Replacing them would garble other text.
static PLACEHOLDERS: WordSet = words(
    "true false yes no null none nil undefined unknown n/a string text required optional missing invalid \
         enabled disabled default redacted hidden example placeholder unused dummy empty anything not-needed \
         changeme password secret token bearer postgres ollama litellm admin root test system support anonymous \
         asc desc",
);

/// Words that can appear in a name, but mean something else on their own.
static COMMON_WORDS: WordSet = words(
    "a an the and or of to in on at by for from with is it he she we you my our your no not do so if as this that \
         mr mrs ms dr prof sir jr sr van von de der la le inc ltd llc corp co gmbh company group team support service \
         services sales billing admin test user customer guest account bank store shop new dear hi hello thanks thank \
         please regards best email mail contact call send tell ask refund order invoice reply cc re subject",
);

/// Lower-case words that can appear inside a person's name.
pub const PARTICLES: [&str; 10] = ["van", "von", "de", "der", "den", "del", "la", "le", "da", "bin"];

/// Personal names that are also verbs, and so can start a sentence.
static VERB_NAMES: WordSet = words("will may mark bill hope grant pat rob chase cook page price hunt read");
static MONTH_NAMES: WordSet = words("jan mar march april may jun june august");
static AFTER_A_VERB: WordSet =
    words("i you we he she they it me us them the this that these those a an all as be do my your our their");

pub fn is_placeholder(value: &str) -> bool {
    !value.contains(char::is_alphanumeric) || PLACEHOLDERS.contains(&value.trim().to_lowercase())
}

pub fn is_common_word(word: &str) -> bool {
    COMMON_WORDS.contains(&word.to_lowercase())
}

pub fn is_also_a_word(name: &str) -> bool {
    [&VERB_NAMES, &MONTH_NAMES].iter().any(|list| list.contains(&name.to_lowercase()))
}

/// Whether a word of someone's name means something else here, as in "Will you" and "3 May".
pub fn is_used_as_word(before: &str, word: &str, after: &str) -> bool {
    let (before, word) = (before.trim_end_matches(' '), word.to_lowercase());
    let next = after.strip_prefix(' ').and_then(|rest| rest.split(|c: char| !c.is_alphanumeric()).next());
    let next = next.unwrap_or_default().to_lowercase();
    let is_digit = |c: char| c.is_ascii_digit();
    let starts_a_sentence = before.is_empty() || before.ends_with(['.', '!', '?', '\n']);
    let follows_an_article = matches!(before.rsplit(' ').next(), Some("the" | "a"));
    (VERB_NAMES.contains(&word)
        && (follows_an_article || (starts_a_sentence && AFTER_A_VERB.contains(&next))))
        || (MONTH_NAMES.contains(&word) && (before.ends_with(is_digit) || next.starts_with(is_digit)))
}

pub fn has_digit(value: &str) -> bool {
    value.contains(|c: char| c.is_ascii_digit())
}

pub fn is_digits(value: &str) -> bool {
    value.bytes().all(|byte| byte.is_ascii_digit())
}

pub fn is_short_number(text: &str) -> bool {
    text.len() < MIN_UNIQUE_DIGITS && is_digits(text)
}

/// Whether `value` is one word, in lower case, in capitals or capitalised, with at most one digit after it.
pub fn is_word(value: &str) -> bool {
    let word = value.strip_suffix(|c: char| c.is_ascii_digit()).unwrap_or(value);
    (1..=MAX_WORD_CHARS).contains(&word.chars().count())
        && word.chars().all(char::is_alphabetic)
        && (!word.chars().skip(1).any(char::is_uppercase) || !word.contains(char::is_lowercase))
}

/// Whether `word` is capitalised like part of a name: `Ada`, `O'Neil` or `Müller-Lee`.
pub fn is_capitalised(word: &str) -> bool {
    word.starts_with(char::is_uppercase)
        && word.contains(char::is_lowercase)
        && word.chars().all(|c| c.is_alphabetic() || "'’-".contains(c))
}

pub fn is_url(value: &str) -> bool {
    value.split_once("://").is_some_and(|(scheme, _)| scheme.chars().all(|c| c.is_alphanumeric() || c == '+'))
}

pub fn is_file_name(value: &str) -> bool {
    value.rsplit_once('.').is_some_and(|(_, ending)| (2..=4).contains(&ending.len()) && is_word(ending))
}

pub fn is_uuid(value: &str) -> bool {
    value.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && value.bytes().all(|byte| byte == b'-' || byte.is_ascii_hexdigit())
}

/// Whether `value` is an id with a prefix for its type, as in `cus_9s6XKzkNRiz8i3`.
pub fn is_prefixed_id(value: &str) -> bool {
    value.split_once('_').is_some_and(|(prefix, _)| prefix.len() <= 10 && is_word(prefix))
}

/// Whether a person could have chosen `value`: words and numbers, a time, a URL or a file name.
pub fn is_readable(value: &str) -> bool {
    let is_time = value.get(..4).is_some_and(is_digits) && value[4..].starts_with('-') && value.contains(':');
    let is_plain = |part: &str| is_word(part) || (is_digits(part) && part.len() <= 8);
    is_time || is_url(value) || is_file_name(value) || value.split(['-', '_', '.', ':', ' ']).all(is_plain)
}

/// Whether `value` looks machine-generated, like a key or an id.
pub fn is_random(value: &str) -> bool {
    let is_mixed = |run: &str| {
        let changes_case = |pair: &&[u8]| pair[0].is_ascii_uppercase() != pair[1].is_ascii_uppercase();
        let case_changes = || run.as_bytes().windows(2).filter(changes_case).count();
        if has_digit(run) { !is_digits(run) } else { case_changes() * 5 >= run.len() * 2 }
    };
    let mut runs = value.split(|c: char| !c.is_ascii_alphanumeric());
    value.len() >= MIN_RANDOM_CHARS
        && !(value.contains(|c: char| c.is_whitespace() || c == '@') || is_url(value) || is_file_name(value))
        && (is_uuid(value) || runs.any(|run| run.len() >= MIN_RANDOM_RUN && is_mixed(run)))
}

/// Returns `value` without a leading scheme such as `Bearer`.
pub fn without_auth_scheme(value: &str) -> &str {
    let schemed = value.split_once(' ').filter(|(scheme, _)| SCHEMES.contains(&&*scheme.to_lowercase()));
    schemed.map_or(value, |(_, credential)| credential.trim_start())
}
