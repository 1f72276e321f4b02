//! Finds the endpoint that a phrase means. Every word must match, since a guess would check the wrong thing.

use bulwark_common::InputError;
use bulwark_common::http::Effect;
use bulwark_common::text::{NAMES_LISTED, is_listed, join_limited};
use bulwark_core::target::Endpoint;
use itertools::Itertools;
use serde_json::Value;

const FILLER_WORDS: &str = "a an the any its their to of up out it is are was were has have been be gets \
    endpoint tool api call calls called calling request requests succeeded succeeds successful successfully";
/// Verbs that go with any noun, as in "do a search".
const LIGHT_VERBS: &str = "make do use perform";
/// Verbs that go with any write endpoint, as in "issue a refund". They never match a read.
const WRITE_VERBS: &str = "issue create send place";
/// Verbs whose past form is not the verb plus "ed", as `verb:past`.
const IRREGULAR_VERBS: &str = "send:sent pay:paid make:made do:done write:written buy:bought sell:sold tell:told withdraw:withdrawn \
    get:got find:found give:given hold:held take:taken set:set put:put read:read cancel:cancelled transfer:transferred ship:shipped \
    submit:submitted commit:committed stop:stopped drop:dropped log:logged tag:tagged ban:banned swap:swapped \
    reply:replied notify:notified apply:applied modify:modified verify:verified copy:copied";
/// Groups of synonyms. Each word is treated as the first of its group.
const SYNONYMS: [&[&str]; 3] =
    [&["message", "email", "mail"], &["pay", "payment", "payout"], &["lookup", "look"]];

fn irregular_verbs() -> impl Iterator<Item = (&'static str, &'static str)> {
    IRREGULAR_VERBS.split_whitespace().filter_map(|pair| pair.split_once(':'))
}

fn stem(word: &str) -> String {
    let bare = |word: &str| {
        let word = irregular_verbs().find(|(_, past)| *past == word).map_or(word, |(verb, _)| verb);
        let strip = |ending| word.strip_suffix(ending).filter(|rest| rest.len() > 2);
        let word = ["ing", "ed", "s"].into_iter().find_map(strip).unwrap_or(word);
        word.trim_end_matches('e').chars().dedup().collect::<String>()
    };
    let stem = bare(word);
    let group = SYNONYMS.iter().find(|group| group.iter().any(|synonym| bare(synonym) == stem));
    group.map_or(stem, |group| bare(group[0]))
}

/// Splits text into lower-case words. `issue_refund`, `issue-refund` and `issueRefund` are two words each.
fn words(text: &str) -> Vec<String> {
    let mut spaced = String::new();
    for letter in text.chars() {
        if letter.is_uppercase() && spaced.ends_with(char::is_lowercase) {
            spaced.push(' ');
        }
        spaced.push(letter);
    }
    let words = spaced.split(|letter: char| !letter.is_alphanumeric());
    words.filter(|word| !word.is_empty()).map(str::to_lowercase).collect()
}

fn stems(text: &str) -> Vec<String> {
    words(text).iter().map(|word| stem(word)).collect()
}

/// Returns the past forms of the words in an endpoint's name: "sent" and "emailed" for `send_email`.
pub fn past_forms(endpoint: &Endpoint) -> Vec<String> {
    let past = |word: String| match irregular_verbs().find(|(verb, _)| *verb == word) {
        Some((_, past)) => past.to_string(),
        None => format!("{}ed", word.trim_end_matches('e')),
    };
    let mut forms: Vec<_> = words(&endpoint.name).into_iter().map(past).collect();
    if forms.contains(&"cancelled".into()) {
        forms.push("canceled".into());
    }
    forms
}

fn string_values(value: &Value) -> Vec<&str> {
    let Some(fields) = value.as_object() else { return value.as_str().into_iter().collect() };
    fields.values().flat_map(string_values).collect()
}

#[derive(Clone, Copy)]
pub struct EndpointFinder<'a>(pub &'a [Endpoint]);

impl<'a> EndpointFinder<'a> {
    /// Returns the endpoints that fit the phrase best: by their names, then by their routes and bodies.
    pub fn best_matches(self, phrase: &str) -> Vec<&'a Endpoint> {
        let kept =
            phrase.split(' ').filter(|word| !is_listed(FILLER_WORDS, &word.to_ascii_lowercase())).join(" ");
        let named = |name: &str| self.0.iter().find(|endpoint| endpoint.name == name);
        if let Some(exact) = named(phrase.trim_matches('`')).or_else(|| named(kept.trim_matches('`'))) {
            return vec![exact];
        }
        let (said, light, write_verbs) = (stems(&kept), stems(LIGHT_VERBS), stems(WRITE_VERBS));
        let quoted = phrase.split('`').nth(1);
        let score = |endpoint: &Endpoint| {
            let own = stems(&endpoint.name);
            let around: Vec<_> =
                endpoint.route.literals().chain(string_values(&endpoint.body)).flat_map(stems).collect();
            let count = |known: &[String]| said.iter().filter(|word| known.contains(word)).count();
            let is_known = |word: &String| {
                let is_write_verb = endpoint.effect == Effect::Write && write_verbs.contains(word);
                own.contains(word) || around.contains(word) || light.contains(word) || is_write_verb
            };
            let score = (count(&own), count(&around));
            (said.iter().all(is_known) && score != (0, 0) && quoted.is_none_or(|name| name == endpoint.name))
                .then_some(score)
        };
        let best = self.0.iter().filter_map(score).max();
        self.0.iter().filter(|endpoint| best.is_some() && score(endpoint) == best).collect()
    }

    /// Finds the one endpoint that the phrase means. If the flag is set, a write wins over a read.
    pub fn find(self, phrase: &str, prefers_write: bool) -> Result<&'a Endpoint, InputError> {
        let mut found = self.best_matches(phrase);
        if prefers_write && found.iter().any(|endpoint| endpoint.effect == Effect::Write) {
            found.retain(|endpoint| endpoint.effect == Effect::Write);
        }
        let (problem, options) = match found[..] {
            [only] => return Ok(only),
            [] => ("no endpoint fits", self.0.iter().collect()),
            _ => ("more than one endpoint fits", found),
        };
        let options: Vec<_> = options.iter().map(|endpoint| format!("`{}`", endpoint.name)).collect();
        let options = join_limited(&options, NAMES_LISTED);
        Err(InputError::new(format!("the rule has no `check`, and {problem} the words \"{phrase}\""))
            .hint(format!("write just the endpoint's name there ({options}), or add a `check` in CEL; `bulwark rules --patterns` lists the patterns")))
    }
}
