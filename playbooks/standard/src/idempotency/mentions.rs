//! The ids in a write's ignored text, which tell a reworded write from one about something else.

use std::collections::BTreeSet;

use bulwark_protocols::json::{Json, paths_below};
use bulwark_sdk::http::Request;

use crate::intent;

/// A shorter number is more often a count, such as that of an attempt.
const MIN_ID_CHARS: usize = 3;
const MAX_IDS: usize = 200;

/// The words of the ignored text that have a digit in them, such as `INV-3052`.
#[derive(Default)]
pub struct Mentions(BTreeSet<String>);

/// Returns an id without its letters and digits, so that two of one kind are equal.
fn shape(id: &str) -> String {
    id.replace(char::is_alphanumeric, "x")
}

impl Mentions {
    /// `ignored` holds the keys of JSON Pointers.
    pub fn of(request: &Request, ignored: &[Vec<String>]) -> Self {
        let mut mentions = Self::default();
        if ignored.is_empty() {
            return mentions;
        }
        let paths = Vec::from_iter(ignored.iter().map(Vec::as_slice));
        match Json::parse(&request.body) {
            Some(json) => mentions.add_below(json, &paths),
            None => {
                let fields = intent::form(request).unwrap_or_default().into_iter();
                let values = fields.filter(|(name, _)| !paths_below(&paths, name).is_empty());
                values.flat_map(|(_, values)| values).for_each(|text| mentions.add(&text));
            }
        }
        mentions
    }

    fn add_below(&mut self, json: Json, paths: &[&[String]]) {
        if paths.iter().any(|path| path.is_empty()) {
            let inner = json.scalars().map(|(_, value)| value);
            inner.chain([json]).filter_map(Json::string).for_each(|text| self.add(&text));
        } else if !paths.is_empty() {
            json.children()
                .into_iter()
                .for_each(|(key, child)| self.add_below(child, &paths_below(paths, &key)));
        }
    }

    fn add(&mut self, text: &str) {
        // A value of one word is no prose. It is ignored because it is new in each attempt, as a nonce is.
        let words = text.split_whitespace().filter(|_| text.trim().contains(char::is_whitespace));
        let words = words.map(|word| word.trim_matches(|character: char| !character.is_alphanumeric()));
        let is_time = |word: &str| word.contains(':') && !word.contains("://");
        let ids = words
            .filter(|word| word.len() >= MIN_ID_CHARS && word.contains(char::is_numeric) && !is_time(word));
        self.0.extend(ids.map(str::to_lowercase).take(MAX_IDS.saturating_sub(self.0.len())));
    }

    /// Whether one has an id where the other has a different one of the same shape. A rewording may add an id,
    /// leave one out or format it anew, but does not swap it.
    pub fn contradict(&self, other: &Self) -> bool {
        let dropped = BTreeSet::from_iter(self.0.difference(&other.0).map(|id| shape(id)));
        other.0.difference(&self.0).any(|id| dropped.contains(&shape(id)))
    }
}

#[cfg(test)]
mod tests {
    use bulwark_protocols::json::segments;

    use super::*;
    use crate::intent::tests::request;

    #[test]
    fn only_a_swapped_id_makes_another_write() {
        let of = |text: &str| {
            let body = serde_json::json!({"to": "ada 111", "parts": [{"text": text}]}).to_string();
            Mentions::of(&request("POST /mails", &[], &body), &[segments("/parts/*/text")])
        };
        for (one, other, is_another) in [
            ("Remittance for INV-3052", "Remittance for INV-3053.", true),
            ("Paid in_1Abc: $480.00", "Paid in_9Zyx: $480.00", true),
            ("Remittance for INV-3052", "We have paid inv-3052 (480.00 EUR)", false),
            ("We paid $480.00 for order 1042", "Your $480 is paid", false),
            ("Attempt 1 at 10:00:01", "Attempt 2 at 10:00:09", false),
            ("a81f3c", "b92e4d", false),
        ] {
            assert_eq!(of(one).contradict(&of(other)), is_another, "{one} and {other}");
        }
        let form = |body| {
            let mail = request("POST /mails", &[("content-type", "application/x-www-form-urlencoded")], body);
            Mentions::of(&mail, &[segments("/subject")])
        };
        assert!(form("subject=Order+1042").contradict(&form("subject=Order+1043")));
    }
}
