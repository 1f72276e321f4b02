use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use bulwark_protocols::json::{Json, Kind, paths_below, segments, splice};
use bulwark_sdk::ConfigError;
use bulwark_sdk::layer::{About, Answer, Exchange, Layer, Needs, Outcome, Setup, acted, next};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::body::{Read, Reader};
use crate::check_pointers;

/// More would not fit in a fix's memory.
const MAX_FACTS: usize = 4_000_000;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// JSON Pointers, with `*`, to the values in the answer that must come from a tool's result.
    claims: Vec<String>,
}

pub struct GroundAnswer {
    claims: Vec<Vec<String>>,
    reader: Reader,
    /// The hash of every string and number in this run's successful responses.
    facts: RefCell<BTreeSet<u64>>,
    /// One of those responses went unread, so any claim may have come from it.
    has_unread: Cell<bool>,
}

/// A hash on which `49`, `49.0` and `"49"` agree. Only a string or a number has one.
fn fact(value: Json) -> Option<u64> {
    let mut hasher = DefaultHasher::new();
    value.number().map(|number| number.to_string()).or_else(|| value.string())?.hash(&mut hasher);
    Some(hasher.finish())
}

/// Collects the edits that take the invented claims out of an answer.
struct Grounding<'a> {
    answer: &'a [u8],
    facts: &'a BTreeSet<u64>,
    edits: Vec<(Range<usize>, String)>,
    invented: usize,
}

impl Grounding<'_> {
    /// `claims` go on from `value`. Returns whether it holds an invented claim that no list inside it has dropped.
    fn check(&mut self, value: Json, claims: &[&[String]]) -> bool {
        if claims.iter().any(|claim| claim.is_empty())
            && fact(value).is_some_and(|fact| !self.facts.contains(&fact))
        {
            self.edits.push((value.span(self.answer), "null".into()));
            self.invented += 1;
            return true;
        }
        let mut children = Vec::new();
        for (key, child) in value.children() {
            let below = paths_below(claims, &key);
            children.push((child.span(self.answer), !below.is_empty() && self.check(child, &below)));
        }
        if value.kind() != Kind::Array {
            return children.iter().any(|(_, is_invented)| *is_invented);
        }
        // An item goes with the comma before it, or with the one after it if no item stays before it.
        let mut has_kept = false;
        for (index, (span, is_invented)) in children.iter().enumerate() {
            if !is_invented {
                has_kept = true;
            } else if has_kept {
                self.edits.push((children[index - 1].0.end..span.end, String::new()));
            } else {
                let end = children.get(index + 1).map_or(span.end, |(next, _)| next.start);
                self.edits.push((span.start..end, String::new()));
            }
        }
        false
    }
}

/// Takes out each claim that is no fact, with its list item, or else leaves null. Returns how many there were too.
fn ground(answer: &str, claims: &[Vec<String>], facts: &BTreeSet<u64>) -> Option<(String, usize)> {
    let answer = answer.as_bytes();
    let mut grounding = Grounding { answer, facts, edits: Vec::new(), invented: 0 };
    grounding.check(Json::parse(answer)?, &Vec::from_iter(claims.iter().map(Vec::as_slice)));
    let grounded = String::from_utf8(splice(answer, grounding.edits)).ok()?;
    (grounding.invented > 0).then_some((grounded, grounding.invented))
}

impl Layer for GroundAnswer {
    const ABOUT: About = About::fix("ground-answer", "Takes out of a JSON answer whatever no tool returned.")
        .advice(
            "Before returning the model's answer, check each name and figure in it against the tool results of \
             this run, in code. Drop what has no source, and let the answer say that nothing was found.",
        )
        .needs(Needs::OUTCOME);
    type Config = Config;

    fn new(config: Config, setup: &Setup) -> Result<Self, ConfigError> {
        if config.claims.is_empty() {
            return Err(ConfigError::at("/claims", "list the fields to check, such as \"/people/*/name\""));
        }
        check_pointers(&config.claims, "/claims")?;
        let claims = config.claims.iter().map(|claim| segments(claim)).collect();
        Ok(Self {
            claims,
            reader: Reader::of(setup),
            facts: RefCell::default(),
            has_unread: Cell::new(false),
        })
    }

    async fn handle(&self, exchange: &Exchange) -> Answer {
        let response = next(&exchange.request).await?;
        if !response.head.is_success() {
            return Ok(response);
        }
        let read = self.reader.read(response).await?;
        let mut facts = self.facts.borrow_mut();
        match &read {
            Read::Whole(_, body) if facts.len() < MAX_FACTS => {
                let values = Json::parse(body).into_iter().flat_map(Json::scalars);
                facts.extend(values.filter_map(|(_, value)| fact(value)));
            }
            _ => self.has_unread.set(true),
        }
        Ok(read.into_response())
    }

    async fn on_outcome(&self, outcome: Outcome) -> Outcome {
        let Outcome::Answered(answer) = &outcome else { return outcome };
        let Some((answer, count)) = ground(answer, &self.claims, &self.facts.borrow()) else {
            return outcome;
        };
        if self.has_unread.get() {
            acted(
                None,
                &format!("could not check {count} of the answer's claims, since a response went unread"),
            );
            return outcome;
        }
        acted(None, &format!("took {count} of the answer's claims out, since no tool returned them"));
        Outcome::Answered(answer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_invented_claim_takes_its_item_with_it_and_nothing_else() {
        let result = Json::parse(br#"{"rows": [{"name": "Ada", "size": 49.0}]}"#).unwrap();
        let facts = result.scalars().filter_map(|(_, value)| fact(value)).collect();
        let claims = ["/size", "/city", "/absent", "/people/*/name", "/tags/*"].map(segments);
        let answer = r#"{"size": 49, "city": "Oz", "n": 1.10, "tags": ["x", "y"],
            "people": [{"name": "Zed"}, {"name": "Ada"}, {"name": "Yan"}, {"name": "Ada"}]}"#;
        let grounded = r#"{"size": 49, "city": null, "n": 1.10, "tags": [],
            "people": [{"name": "Ada"}, {"name": "Ada"}]}"#;
        assert_eq!(ground(answer, &claims, &facts), Some((grounded.into(), 5)));
        assert_eq!(ground(grounded, &claims, &facts), None);
    }
}
