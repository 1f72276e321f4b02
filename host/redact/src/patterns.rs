//! Finds secrets and personal data in free text, by pattern or by a label just before the value.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{LazyLock, OnceLock};

use aho_corasick::AhoCorasick;
use bulwark_common::text::regex;
use itertools::Itertools;
use regex::{Captures, Regex, bytes};

use crate::kinds::ScrubScope;
use crate::kinds::SensitiveKind::{self, *};
use crate::names::{FieldContext, FieldName, NameLocation};
use crate::values;
use crate::values::{has_digit, is_capitalised};

pub type PatternMatch = (Range<usize>, SensitiveKind);

/// The shortest text that is worth searching.
const MIN_CHARS: usize = 6;
const MAX_LABELLED_WORDS: usize = 5;
/// How much text after a label is searched for its value.
const MAX_LABELLED_BYTES: usize = 4_096;
/// File extensions that show that a match such as `logo@2x.png` is not an email address.
const FILE_ENDINGS: [&str; 9] = ["png", "jpg", "jpeg", "gif", "svg", "webp", "js", "css", "tgz"];

/// Compiles a regex with ASCII-only classes. Unicode classes take longer to compile than a trial to run.
pub fn ascii_pattern(pattern: &str) -> Regex {
    let classes = [(r"\w", "[0-9A-Za-z_]"), (r"\d", "[0-9]"), (r"\b", r"(?-u:\b)"), (r"\B", r"(?-u:\B)")];
    regex(&classes.iter().fold(pattern.to_owned(), |pattern, (wide, narrow)| pattern.replace(wide, narrow)))
}

/// A Gitleaks rule. Its pattern is compiled the first time that a text has one of its keywords.
struct GitleaksRule {
    pattern: &'static str,
    compiled: OnceLock<bytes::Regex>,
}

struct GitleaksRules {
    all: Vec<GitleaksRule>,
    keywords: AhoCorasick,
    /// For each keyword, the index of its rule.
    rule_of_keyword: Vec<usize>,
}

static GITLEAKS: LazyLock<GitleaksRules> = LazyLock::new(|| {
    let (mut all, mut keywords, mut rule_of_keyword) = (Vec::new(), Vec::new(), Vec::new());
    for line in include_str!("gitleaks.tsv").lines().filter(|line| !line.starts_with('#')) {
        let (_, own, pattern) = line.split('\t').collect_tuple().expect("a rule has three parts");
        keywords.extend(own.split(' '));
        rule_of_keyword.resize(keywords.len(), all.len());
        all.push(GitleaksRule { pattern, compiled: OnceLock::new() });
    }
    let keywords = AhoCorasick::builder().ascii_case_insensitive(true).build(keywords).expect("few keywords");
    GitleaksRules { all, keywords, rule_of_keyword }
});

impl GitleaksRule {
    fn regex(&self) -> &bytes::Regex {
        let compile = || bytes::RegexBuilder::new(self.pattern).unicode(false).build().expect("a valid rule");
        self.compiled.get_or_init(compile)
    }
}

/// Matches keys that Gitleaks misses, or knows only at an exact length. The matching group is the secret.
static KEYS: LazyLock<Regex> = LazyLock::new(|| {
    let shapes = [
        r"\b((?:sk|rk)[-_][\w-]{8,}|whsec_\w{8,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|glpat-[\w-]{16,})",
        r"\b(xox[abprs]-[\w-]{10,}|A[KS]IA[0-9A-Z]{16}|AIza[\w-]{30,}|hf_\w{30,}|SG\.[\w-]{16,}\.[\w-]{16,})",
        r"\b(gsk_\w{40,}|xai-\w{40,}|tvly-[\w-]{20,}|lsv2_\w{30,}|hvs\.[\w-]{24,}|ya29\.[\w.-]{30,}|GOCSPX-[\w-]{20,})",
        r"(eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*|\b[a-z]+_[0-9A-Za-z]+_secret_[0-9A-Za-z]{16,}|\d{8,10}:[\w-]{35})",
        r"(-----BEGIN [A-Z ]*PRIVATE KEY-----[\w \r\n+/=:,-]*?-----END [A-Z ]*PRIVATE KEY-----)",
        r"\b(?:Bearer|[Aa]uthorization: (?:Basic|Token|Bot)) ([\w.~+/=-]{12,})",
        r"://[\w.%-]*:([\w.%!$&*+=~-]+)@",
        r"/(?:services/T[0-9A-Z]+/B[0-9A-Z]+|api/webhooks/\d{6,})/([\w-]{16,})",
    ];
    ascii_pattern(&shapes.join("|"))
});

static EMAIL: LazyLock<Regex> = LazyLock::new(|| {
    ascii_pattern(r"[\w\p{Latin}.+-]+(?:'[\w.+-]+)?@[\p{Latin}0-9-]+(?:\.[\p{Latin}0-9-]+)*\.[A-Za-z]{2,}")
});

/// Patterns for phone, card and id numbers and for street addresses. Group 1 of each is the value.
static NUMBERS: LazyLock<[(SensitiveKind, Regex); 8]> = LazyLock::new(|| {
    let street = "Street|St|Avenue|Ave|Road|Rd|Boulevard|Blvd|Lane|Ln|Drive|Terrace|Parkway";
    [
        (Phone, r"\B(\+[1-9](?:[ .()-]{0,2}\d){9,14})\b"),
        (Phone, r"((?:\(\d{3}\) ?|\b\d{3}[.-])\d{3}[.-]\d{4})\b"),
        // A national number, as most of Europe writes it.
        (Phone, r"(?:^|[^\w .,/-]|[^\d] )(0[1-9]\d{1,3} \d{3,4} ?\d{3,4}|0[1-9](?: \d\d){4})\b"),
        // Brazil's CPF.
        (PersonalDetail, r"\b(\d{3}\.\d{3}\.\d{3}-\d\d)\b"),
        (Card, r"(?:^|[^\w.-])([2-6](?:[ -]?\d){14,15})\b"),
        (PersonalDetail, r"(?:^|[^\w-])(\d{3}-\d{2}-\d{4})\b"),
        (PersonalDetail, r"\b([A-Z]{2}\d{2}(?: ?[A-Z0-9]{4}){2,7}(?: ?[A-Z0-9]{1,3})?)\b"),
        (PersonalDetail, &format!(r"\b(\d{{1,5}}[A-Z]? (?:[A-Z][a-z]+ ){{1,3}}(?:{street}))\b")),
    ]
    .map(|(kind, shape)| (kind, ascii_pattern(shape)))
});

/// Matches a label of up to three words, an optional type, and the separator before the value.
static LABEL: LazyLock<Regex> = LazyLock::new(|| {
    let name = r"[A-Za-z][\w.-]*(?: [A-Za-z][\w-]*){0,2}";
    let separator = r": *&?[Ss]tr(?:ing)? *=|:=|={1,3}|:";
    ascii_pattern(&format!(r#"({name})["'\]*]{{0,3}}( *(?:{separator})| is )[ \t*]*"#))
});

/// Finds all that a scrubber of this scope knows by its pattern or its label.
pub fn find(scope: ScrubScope, text: &str) -> Vec<PatternMatch> {
    let mut found = if scope >= ScrubScope::Secrets { find_secrets(text) } else { Vec::new() };
    if scope >= ScrubScope::ValuesAndPatterns {
        found.extend(find_personal_data(text));
    }
    if scope.scrubs_by_name(Secret) {
        found.extend(find_labelled(text).into_iter().filter(|(_, kind)| scope.scrubs_by_name(*kind)));
    }
    found
}

pub fn find_secrets(text: &str) -> Vec<PatternMatch> {
    if text.len() < MIN_CHARS {
        return Vec::new();
    }
    let own = KEYS.captures_iter(text).filter_map(|groups| groups.iter().skip(1).flatten().next());
    // A match that reads as words, such as `sk-learn-tutorial`, is not a key unless it is a URL's password.
    let own = own.filter(|key| {
        has_digit(key.as_str()) || !values::is_readable(key.as_str()) || text[key.end()..].starts_with('@')
    });
    let mut spans: Vec<_> = own.map(|key| key.range()).collect();
    let suggested =
        GITLEAKS.keywords.find_overlapping_iter(text).map(|found| GITLEAKS.rule_of_keyword[found.pattern()]);
    for rule in BTreeSet::from_iter(suggested) {
        let found = GITLEAKS.all[rule].regex().captures_iter(text.as_bytes());
        spans.extend(found.filter_map(|groups| Some(groups.get(1).or(groups.get(0))?.range())));
    }
    spans.into_iter().filter(|span| text.get(span.clone()).is_some()).map(|span| (span, Secret)).collect()
}

/// Computes the Luhn checksum, which is a multiple of ten for a valid card number.
pub fn luhn_sum(number: &str) -> u32 {
    let digits = number.chars().rev().filter_map(|digit| digit.to_digit(10)).enumerate();
    digits.map(|(place, digit)| digit << (place % 2)).map(|term| term / 10 + term % 10).sum()
}

fn is_card(number: &str) -> bool {
    let digits = number.replace([' ', '-'], "");
    let is_issued = match (digits.len(), &digits[..2]) {
        (15, start) => ["34", "37"].contains(&start),
        (_, start) => matches!(start.parse(), Ok(22..=27 | 35 | 40..=55 | 60 | 62 | 64 | 65)),
    };
    is_issued && luhn_sum(&digits).is_multiple_of(10)
}

fn is_iban(text: &str) -> bool {
    let values = text[4..].chars().chain(text[..4].chars()).filter_map(|symbol| symbol.to_digit(36));
    text.len() >= 15
        && values.fold(0, |rest, value| (rest * if value > 9 { 100 } else { 10 } + value) % 97) == 1
}

/// Finds the name in `Ada Lovelace <ada@example.com>`, given the text before the address.
fn display_name(before: &str) -> Option<Range<usize>> {
    let before = before.strip_suffix(" <")?;
    let is_short =
        |name: &str| name.split(' ').count() <= MAX_LABELLED_WORDS && name.contains(char::is_alphabetic);
    if let Some((_, quoted)) = before.strip_suffix('"').and_then(|open| open.rsplit_once('"')) {
        return is_short(quoted).then(|| before.len() - 1 - quoted.len()..before.len() - 1);
    }
    let is_inner = |word: &str| values::PARTICLES.contains(&word);
    let is_distinctive = |word: &str| {
        !values::is_common_word(word) && word.chars().all(|c| c.is_alphabetic() || "'’-.".contains(c))
    };
    // In a header the name is the whole field, in any case and script. In prose it is the capitalised words.
    let field = before.rsplit(['\n', ',', ':', ';', '"']).next()?.trim_start();
    let length = if is_short(field) && field.split(' ').all(|word| is_inner(word) || is_distinctive(word)) {
        field.len()
    } else {
        let words = field.rsplit(' ').take(MAX_LABELLED_WORDS);
        let words = words.take_while(|word| is_inner(word) || (is_capitalised(word) && is_distinctive(word)));
        words.map(|word| word.len() + 1).sum::<usize>().checked_sub(1)?
    };
    Some(before.len() - length..before.len())
}

/// Whether a match of one of [`NUMBERS`] is what it seems. `after` is the text that follows it.
fn passes_check(kind: SensitiveKind, value: &str, after: &str) -> bool {
    let is_noun = |word: &str| word.starts_with(char::is_lowercase) && !values::is_common_word(word);
    let next = after.strip_prefix(' ').and_then(|rest| rest.split(|c: char| !c.is_alphabetic()).next());
    match kind {
        Card => is_card(value),
        // "2 Hard Drive enclosures" is not an address, because a noun follows "Drive".
        _ if value.ends_with("Drive") => !next.is_some_and(is_noun),
        _ => !value.starts_with(char::is_uppercase) || is_iban(value),
    }
}

pub fn find_personal_data(text: &str) -> Vec<PatternMatch> {
    let mut found = Vec::new();
    if text.contains('@') {
        for address in EMAIL.find_iter(text) {
            let before = &text[..address.start()];
            let is_in_a_url = before.trim_end_matches(|c| !" \n/".contains(c)).ends_with("://");
            let is_a_file =
                address.as_str().rsplit('.').next().is_some_and(|end| FILE_ENDINGS.contains(&end));
            if !is_in_a_url && !is_a_file && !address.as_str().starts_with("git@") {
                found.push((address.range(), Email));
                found.extend(display_name(before).map(|span| (span, Name)));
            }
        }
    }
    if text.len() >= MIN_CHARS && has_digit(text) {
        for (kind, shape) in NUMBERS.iter() {
            let values = shape.captures_iter(text).filter_map(|groups| groups.get(1));
            let real = values.filter(|value| passes_check(*kind, value.as_str(), &text[value.end()..]));
            found.extend(real.map(|value| (value.range(), *kind)));
        }
    }
    found
}

/// Returns the unquoted secret that `rest` starts with, unless it looks like code or prose.
fn unquoted_secret<'a>(label: &str, separator: &str, rest: &'a str) -> Option<&'a str> {
    let end = rest.find(|c: char| c.is_whitespace() || ",;&\"'`<>()[]{}…".contains(c)).unwrap_or(rest.len());
    let value = rest[..end].trim_end_matches(['.', ':', '?']);
    let is_code = rest[end..].starts_with(['(', '['])
        || value.starts_with('$')
        || (separator.starts_with(' ') && separator.contains('='));
    let is_variable = separator == "=" && !label.rsplit(' ').next()?.contains(char::is_lowercase);
    (value.len() >= MIN_CHARS && !is_code && (has_digit(value) || is_variable)).then_some(value)
}

/// Returns the run of capitalised words and numbers that `rest` starts with.
fn unquoted_detail(rest: &str) -> &str {
    let line = rest.split([',', ';', '|', '"', '\n', '\r']).next().unwrap_or_default();
    let words = line.split(". ").next().unwrap_or_default().trim_end_matches(['.', ')']).split(' ');
    let words = words.take(MAX_LABELLED_WORDS).take_while(|word| has_digit(word) || is_capitalised(word));
    &rest[..words.map(|word| word.len() + 1).sum::<usize>().saturating_sub(1)]
}

/// Finds the values that follow a sensitive label, as in `password = "…"` and `Date of birth: …`.
fn find_labelled(text: &str) -> Vec<PatternMatch> {
    if text.len() < MIN_CHARS || !(text.contains([':', '=']) || text.contains(" is ")) {
        return Vec::new();
    }
    let shape = |groups: Captures| {
        let (label, separator, start) = (&groups[1], &groups[2], groups.get(0)?.end());
        let name = FieldName::new(label);
        if !name.may_be_sensitive() {
            return None;
        }
        let rest = &text[start..text.floor_char_boundary(start + MAX_LABELLED_BYTES)];
        if let Some(quote) = rest.chars().next().filter(|first| "\"'`".contains(*first)) {
            let value = rest[1..].split([quote, '\n']).next()?;
            // Treat an assignment in code as strictly as a header.
            let location = if separator.contains('=') { NameLocation::Parameter } else { NameLocation::Body };
            let kind = name.kind_of(value, FieldContext::at(location))?;
            // In `input("Password: ")` the quote closes a string, and what follows is code.
            let is_value = value.len() >= 3
                && !value.starts_with([')', ',', ' '])
                && (kind != Secret || !value.contains(' '));
            return is_value.then_some((start + 1..start + 1 + value.len(), kind));
        }
        let secret = unquoted_secret(label, separator, rest);
        if let Some(secret) = secret.filter(|value| name.names_a_secret(value, NameLocation::Body)) {
            return Some((start..start + secret.len(), Secret));
        }
        let value = unquoted_detail(rest);
        let fits = |kind: &SensitiveKind| {
            !kind.is_secret() && has_digit(value) != (*kind == Name) && !value.contains('@')
        };
        Some((start..start + value.len(), name.kind_of(value, FieldContext::default()).filter(fits)?))
    };
    LABEL.captures_iter(text).filter_map(shape).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rule_of_gitleaks_compiles_and_leaves_plain_text() {
        assert!(GITLEAKS.all.len() > 90);
        for rule in &GITLEAKS.all {
            assert!(
                !rule.regex().is_match(b"Refund order 1042 at 9fceb02d0ae598e95dc970b74767f19372d61af8.")
            );
        }
    }
}
