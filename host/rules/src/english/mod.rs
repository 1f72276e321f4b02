//! Compiles English rules to checks by pattern, with no model, and explains checks in English.

mod endpoint_finder;
mod explain;
mod patterns;

use std::collections::BTreeSet;
use std::sync::LazyLock;

use bulwark_common::InputError;
use bulwark_common::limits::MAX_SENTENCE_CHARS;
use bulwark_common::text::one_line;
use bulwark_core::target::Endpoint;
use regex::Regex;

use self::endpoint_finder::EndpointFinder;
pub use self::explain::{explain, explain_condition};
pub use self::patterns::PATTERNS;
use self::patterns::{RulePattern, SentenceParts};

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

fn regex(source: &str) -> Regex {
    Regex::new(&format!("(?i){source}")).expect("the patterns are valid")
}

fn normal_form(sentence: &str) -> String {
    static COMPILED: LazyLock<Vec<(Regex, &str)>> =
        LazyLock::new(|| REWRITES.iter().map(|(from, to)| (regex(from), *to)).collect());
    let plain = one_line(sentence).replace(['“', '”'], "\"").replace('’', "'");
    // Quoted text is the user's own, so it is taken out before the rewrites and put back after.
    let quoted: Vec<_> = plain.split('"').skip(1).step_by(2).collect();
    let held = plain.split('"').step_by(2).collect::<Vec<_>>().join("\"\"");
    let rewritten = COMPILED.iter().fold(held, |text, (from, to)| from.replace_all(&text, *to).into_owned());
    let restored = rewritten
        .split("\"\"")
        .zip(quoted.iter().map(|text| format!("\"{text}\"")).chain(std::iter::repeat(String::new())));
    restored.map(|(outside, inside)| format!("{outside}{inside}")).collect()
}

/// Compiles a sentence to a CEL check. Returns the check and the pattern that matched.
pub fn compile(sentence: &str, endpoints: &[Endpoint]) -> Result<(String, &'static RulePattern), InputError> {
    if sentence.chars().count() > MAX_SENTENCE_CHARS {
        return Err(InputError::new(format!(
            "a rule with no `check` says at most {MAX_SENTENCE_CHARS} characters"
        )));
    }
    let (text, names) = (normal_form(sentence), EndpointFinder(endpoints));
    // A sentence can match several patterns. If none of them gives a check, report the first error.
    let mut first_refusal = None;
    for pattern in &PATTERNS {
        for captures in pattern.matches(&text) {
            match (pattern.check)(&SentenceParts { captures, endpoints: names }) {
                Ok(check) => return Ok((check, pattern)),
                Err(refusal) => first_refusal = first_refusal.or(refusal),
            }
        }
    }
    Err(first_refusal.unwrap_or_else(|| {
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
