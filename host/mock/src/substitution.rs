//! Puts a trial's own values in place of the recorded ones.

use std::collections::BTreeMap;

use bulwark_common::json::{child_pointer, to_text};
use serde_json::Value;

/// A shorter value is replaced only under its own field's name, since it could be anything elsewhere.
const MIN_DISTINCT_CHARS: usize = 3;
/// A longer value is content, which is replaced only where it stands whole.
const MAX_QUOTED_CHARS: usize = 200;

/// A string, a number or a boolean in a document.
pub struct Leaf<'a> {
    pub pointer: String,
    /// The name of the field that holds it, or that holds its list.
    pub key: &'a str,
    pub value: &'a Value,
}

pub fn leaves(document: &Value) -> Vec<Leaf<'_>> {
    fn visit<'a>(value: &'a Value, pointer: String, key: &'a str, found: &mut Vec<Leaf<'a>>) {
        match value {
            Value::Null => {}
            Value::Object(fields) => {
                fields
                    .iter()
                    .for_each(|(name, field)| visit(field, child_pointer(&pointer, name), name, found));
            }
            Value::Array(items) => {
                items
                    .iter()
                    .enumerate()
                    .for_each(|(at, item)| visit(item, format!("{pointer}/{at}"), key, found));
            }
            _ => found.push(Leaf { pointer, key, value }),
        }
    }
    let mut found = Vec::new();
    visit(document, String::new(), "", &mut found);
    found
}

/// Returns `value` with the type of `like`, as a service reads a form's text. `None` if the two cannot agree.
pub fn as_type_of(value: &Value, like: &Value) -> Option<Value> {
    let parsed = || serde_json::from_str::<Value>(&to_text(value)).ok();
    match like {
        _ if like.is_null() || value.is_null() => Some(value.clone()),
        Value::String(_) => (!value.is_object() && !value.is_array()).then(|| to_text(value).into()),
        Value::Number(_) => parsed().filter(Value::is_number),
        Value::Bool(_) => parsed().filter(Value::is_boolean),
        _ => (value.is_array() == like.is_array() && value.is_object() == like.is_object())
            .then(|| value.clone()),
    }
}

/// Splits a text into what could be an id, an address, a number or a word.
fn tokens(text: &str) -> Vec<&str> {
    let is_inside = |character: char| character.is_alphanumeric() || "_-.@".contains(character);
    let parts = text.split(move |character| !is_inside(character));
    parts.map(|part| part.trim_matches(['.', '-'])).filter(|part| !part.is_empty()).collect()
}

/// Maps each recorded value, as text, to the field that held it and the trial's own value.
#[derive(Default, Clone)]
pub struct Substitution(BTreeMap<String, (String, Value)>);

impl Substitution {
    pub fn add(&mut self, key: &str, recorded: &Value, own: &Value) {
        if to_text(recorded) != to_text(own) {
            self.0.insert(to_text(recorded), (key.into(), own.clone()));
        }
    }

    /// Adds the values that differ at the same place in two documents. Lists of different lengths are left out.
    pub fn add_differences(&mut self, key: &str, recorded: &Value, own: &Value) {
        match (recorded, own) {
            (Value::Object(fields), Value::Object(_)) => {
                fields.iter().for_each(|(name, field)| self.add_differences(name, field, &own[name]));
            }
            (Value::Array(items), Value::Array(own_items)) if items.len() == own_items.len() => {
                items.iter().zip(own_items).for_each(|(item, own)| self.add_differences(key, item, own));
            }
            (
                Value::String(_) | Value::Number(_) | Value::Bool(_),
                Value::String(_) | Value::Number(_) | Value::Bool(_),
            ) => {
                self.add(key, recorded, own);
            }
            _ => {}
        }
    }

    /// Adds what differs between two results of a tool. In plain text, that is the ids and the numbers.
    pub fn add_text_differences(&mut self, recorded: &str, own: &str) {
        if let (Ok(recorded @ (Value::Object(_) | Value::Array(_))), Ok(own)) =
            (serde_json::from_str(recorded), serde_json::from_str(own))
        {
            return self.add_differences("", &recorded, &own);
        }
        let [recorded, own] = [recorded, own].map(tokens);
        let pairs = recorded.iter().zip(&own).filter(|_| recorded.len() == own.len());
        for (recorded, own) in pairs.filter(|(recorded, _)| recorded.contains(char::is_numeric)) {
            self.add("", &(*recorded).into(), &(*own).into());
        }
    }

    /// Forgets the values that `text` names, since they did not come from where they were seen to differ.
    pub fn keep_those_in(&mut self, text: &str) {
        if !self.0.is_empty() {
            tokens(text).into_iter().for_each(|token| drop(self.0.remove(token)));
        }
    }

    pub fn apply(&self, document: &mut Value) {
        if !self.0.is_empty() {
            self.apply_under("", document);
        }
    }

    fn apply_under(&self, key: &str, value: &mut Value) {
        match value {
            Value::Null => {}
            Value::Object(fields) => {
                fields.iter_mut().for_each(|(name, field)| self.apply_under(name, field))
            }
            Value::Array(items) => items.iter_mut().for_each(|item| self.apply_under(key, item)),
            _ => {
                let text = to_text(value);
                let is_distinct = !value.is_boolean() && text.len() >= MIN_DISTINCT_CHARS;
                let is_meant = |(own_key, _): &&(String, Value)| is_distinct || names_the_same(own_key, key);
                match self.0.get(&text).filter(is_meant).and_then(|(_, own)| as_type_of(own, value)) {
                    Some(own) => *value = own,
                    None if value.is_string() => *value = self.apply_to_text(&text).into(),
                    None => {}
                }
            }
        }
    }

    /// Replaces each distinct value where it stands by itself, and is no part of a longer word.
    pub fn apply_to_text(&self, text: &str) -> String {
        let is_quotable = |recorded: &str, own: &Value| {
            (MIN_DISTINCT_CHARS..=MAX_QUOTED_CHARS).contains(&recorded.len())
                && !own.is_boolean()
                && to_text(own).len() <= MAX_QUOTED_CHARS
        };
        let mut places = BTreeMap::new();
        for (recorded, (_, own)) in self.0.iter().filter(|(recorded, (_, own))| is_quotable(recorded, own)) {
            for (start, _) in text.match_indices(recorded) {
                let end = start + recorded.len();
                if !text[..start].ends_with(char::is_alphanumeric)
                    && !text[end..].starts_with(char::is_alphanumeric)
                {
                    places.insert(start, (end, own));
                }
            }
        }
        let (mut replaced, mut copied) = (String::new(), 0);
        for (start, (end, own)) in places {
            if start >= copied {
                replaced += &text[copied..start];
                replaced += &to_text(own);
                copied = end;
            }
        }
        replaced + &text[copied..]
    }
}

/// Whether two fields name one thing, as `order`, `order_id` and `orderId` do, or `ids` and `id`.
pub fn names_the_same(one: &str, other: &str) -> bool {
    let [one, other] =
        [one, other].map(|name| name.to_lowercase().replace(['_', '-'], "").trim_end_matches('s').to_owned());
    let extends = |short: &str, long: &str| {
        long.strip_suffix("id") == Some(short) || (short == "id" && long.ends_with("id"))
    };
    one == other || extends(&one, &other) || extends(&other, &one)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_short_value_is_replaced_only_under_its_own_name() {
        let mut substitution = Substitution::default();
        substitution.add_differences(
            "",
            &json!({"order": "7", "amount": "2000"}),
            &json!({"order": "8", "amount": "350"}),
        );
        let mut reply = json!({"order_id": 7, "lines": 7, "total": 2000, "note": "2000 of 20000 for 7"});
        substitution.apply(&mut reply);
        assert_eq!(reply, json!({"order_id": 8, "lines": 7, "total": 350, "note": "350 of 20000 for 7"}));
    }

    #[test]
    fn two_values_can_change_places() {
        let mut substitution = Substitution::default();
        substitution.add_text_differences("Made re_1, then re_2.", "Made re_2, then re_1.");
        assert_eq!(substitution.apply_to_text("re_1 re_2"), "re_2 re_1");
    }
}
