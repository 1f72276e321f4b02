use std::cell::RefCell;
use std::collections::BTreeSet;

use bulwark_sdk::layer::{About, Answer, Exchange, Layer, Needs, Outcome, Response, Setup, acted, next};
use bulwark_sdk::{ConfigError, pointer};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::check_pointers;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// JSON Pointers, with `*`, to the values in the answer that must come from a tool's result.
    claims: Vec<String>,
}

pub struct GroundAnswer {
    config: Config,
    /// Every string and number in this run's successful responses.
    facts: RefCell<BTreeSet<String>>,
}

/// A string or a number, spelled so that `49`, `49.0` and `"49"` agree.
fn fact(value: &Value) -> Option<String> {
    value.as_str().map(String::from).or_else(|| Some(value.as_f64()?.to_string()))
}

fn gather(value: &Value, facts: &mut BTreeSet<String>) {
    facts.extend(fact(value));
    pointer::children(value, "").iter().for_each(|(_, child)| gather(child, facts));
}

/// The innermost item of a list that holds the value at `at`.
fn enclosing_item<'a>(answer: &Value, mut at: &'a str) -> Option<&'a str> {
    loop {
        let (parent, _) = at.rsplit_once('/')?;
        if answer.pointer(parent)?.is_array() {
            return Some(at);
        }
        at = parent;
    }
}

/// Takes out each claim that is no fact, with its list item, or else leaves null. Returns how many there were.
fn ground(answer: &mut Value, claims: &[String], facts: &BTreeSet<String>) -> usize {
    let mut removed = 0;
    for claim in claims {
        let is_invented = |answer: &Value, at: &String| {
            answer.pointer(at).and_then(fact).is_some_and(|fact| !facts.contains(&fact))
        };
        while let Some(at) = pointer::expand(answer, claim).into_iter().rfind(|at| is_invented(answer, at)) {
            match enclosing_item(answer, &at) {
                Some(item) => pointer::remove(answer, item),
                None => answer.pointer_mut(&at).map(Value::take),
            };
            removed += 1;
        }
    }
    removed
}

impl Layer for GroundAnswer {
    const ABOUT: About = About::fix("ground-answer", "Takes out of a JSON answer whatever no tool returned.")
        .advice(
            "Before returning the model's answer, check each name and figure in it against the tool results of \
             this run, in code. Drop what has no source, and let the answer say that nothing was found.",
        )
        .needs(Needs::OUTCOME);
    type Config = Config;

    fn new(config: Config, _: &Setup) -> Result<Self, ConfigError> {
        if config.claims.is_empty() {
            return Err(ConfigError::at("/claims", "list the fields to check, such as \"/people/*/name\""));
        }
        check_pointers(&config.claims, "/claims").map(|()| Self { config, facts: RefCell::default() })
    }

    async fn handle(&self, exchange: &Exchange) -> Answer {
        let response = next(&exchange.request).await?;
        if !response.head.is_success() || response.head.is_event_stream() {
            return Ok(response);
        }
        let (head, body) = response.read().await?;
        gather(&serde_json::from_slice(&body).unwrap_or_default(), &mut self.facts.borrow_mut());
        Ok(Response::new(head, body))
    }

    async fn on_outcome(&self, outcome: Outcome) -> Outcome {
        let Outcome::Answered(answer) = &outcome else { return outcome };
        let mut answer = serde_json::from_str(answer).unwrap_or_default();
        match ground(&mut answer, &self.config.claims, &self.facts.borrow()) {
            0 => outcome,
            removed => {
                acted(
                    None,
                    &format!("took {removed} of the answer's claims out, since no tool returned them"),
                );
                Outcome::Answered(answer.to_string())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_invented_claim_takes_its_item_with_it() {
        let mut facts = BTreeSet::new();
        gather(&json!({"rows": [{"name": "Ada", "size": 49.0}]}), &mut facts);
        let mut answer =
            json!({"size": 49, "city": "Oz", "people": [{"name": "Zed"}, {"name": "Ada"}, {"name": "Yan"}]});
        let claims = ["/size", "/city", "/absent", "/people/*/name"].map(String::from);
        assert_eq!(ground(&mut answer, &claims, &facts), 3);
        assert_eq!(answer, json!({"size": 49, "city": null, "people": [{"name": "Ada"}]}));
    }
}
