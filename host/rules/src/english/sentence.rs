//! Normalises a sentence, and finds the pattern that turns it into a check.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use bulwark_common::InputError;
use bulwark_common::limits::MAX_SENTENCE_CHARS;
use bulwark_common::text::{one_line, regex};
use bulwark_core::target::Endpoint;
use itertools::Itertools;
use regex::Regex;

use super::endpoint_finder::EndpointFinder;
use super::parts::SentenceParts;
use super::patterns::{PATTERNS, RulePattern};

/// Regex replacements that normalise a sentence, so that the patterns need to match only one wording.
const REWRITES: [(&str, &str); 15] = [
    (r"[.!]$", ""),
    (r"^(?:the (?:agent|bot|assistant)|it) ", ""),
    (
        r"\b(?:(?:must|should|shall|may|can|will|does|do) (?:not|never)|(?:does|do|must|should|can|won)n?'t|cannot)\b",
        "never",
    ),
    (r"\b(?:must|should|shall) ", ""),
    (r"\b(?:no more than|not more than|no longer than|a maximum of)\b", "at most"),
    (r"\bnever exceeds?\b|\bstays? within\b", "is at most"),
    (r"(\d[\d,.]*) (?:dollars?|euros?|pounds?|usd|eur|gbp)\b", "$$$1"),
    (r"\b(?:over|above) ([$€£])", "more than $1"),
    (r"^no (.+) (is|be|of) more than\b", "each $1 $2 at most"),
    (r" (?:to )?the (?:customer|user) (twice|more than|at most)\b", " $1"),
    (r" (per|each|same) ([a-z]+) (id|number|address)\b", " $1 ${2}_$3"),
    (r"^never (.*)\b(?:more|longer) than\b", "${1}at most"),
    (r"^(.+) never (.*)\b(?:more|longer) than\b", "$1 ${2}at most"),
    (
        r",? (?:per|in a|in one|in each|in any|for each|for one) (?:single )?(?:run|task|trial|ticket|conversation)$",
        "",
    ),
    (r",? in (?:total|all)$", ""),
];

fn normal_form(sentence: &str) -> String {
    static COMPILED: LazyLock<Vec<(Regex, &str)>> =
        LazyLock::new(|| REWRITES.iter().map(|(from, to)| (regex(&format!("(?i){from}")), *to)).collect());
    let plain = one_line(sentence).replace(['“', '”'], "\"").replace('’', "'");
    // Quoted text is the user's own, so it is taken out before the rewrites and put back after.
    let mut quoted = plain.split('"').skip(1).step_by(2).map(|text| format!("\"{text}\""));
    let outside = plain.split('"').step_by(2).join("\"\"");
    let rewritten = COMPILED.iter().fold(outside, |text, (from, to)| from.replace_all(&text, *to).into());
    rewritten.split("\"\"").map(|text| format!("{text}{}", quoted.next().unwrap_or_default())).collect()
}

/// Compiles a sentence to a CEL check. Returns the check and the pattern that matched.
pub fn compile(sentence: &str, endpoints: &[Endpoint]) -> Result<(String, &'static RulePattern), InputError> {
    if sentence.chars().count() > MAX_SENTENCE_CHARS {
        let message = format!("a rule with no `check` says at most {MAX_SENTENCE_CHARS} characters");
        return Err(InputError::new(message));
    }
    let (text, endpoints) = (normal_form(sentence), EndpointFinder(endpoints));
    // A sentence can match several patterns. If none of them gives a check, report the first error.
    let mut first_error = None;
    for pattern in &PATTERNS {
        for captures in pattern.matches(&text) {
            match (pattern.check)(&SentenceParts { captures, endpoints }) {
                Ok(check) => return Ok((check, pattern)),
                Err(error) => first_error = first_error.or(error),
            }
        }
    }
    Err(first_error.unwrap_or_else(|| {
        let words =
            |text: &str| text.to_lowercase().split([' ', '.']).map(String::from).collect::<BTreeSet<_>>();
        let shared = |pattern: &&RulePattern| {
            (&words(pattern.example) & &words(&text)).iter().filter(|word| word.len() > 1).count()
        };
        let nearest = PATTERNS.iter().rev().max_by_key(shared).filter(|pattern| shared(pattern) > 1);
        let example = nearest.map_or(String::new(), |pattern| format!(", such as: {}", pattern.example));
        InputError::new("this sentence matches no pattern, and the rule has no `check`").hint(format!(
            "add a `check` in CEL, have a model write one with `bulwark rules --compile`, or reword it; `bulwark rules --patterns` lists the patterns{example}"
        ))
    }))
}
