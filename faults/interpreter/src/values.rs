//! `{ one_of = […] }` and `{ expr = "…" }` in place of a value.

use bulwark_sdk::{ConfigError, pointer};
use serde_json::Value;

type Resolved = Result<Value, ConfigError>;

/// Given the place of a `one_of` and its number of options, returns the index to take.
pub type Pick<'a> = &'a mut dyn FnMut(&str, usize) -> usize;

/// A copy of `value`, which lies at `place`, with each table whose only key is `key` replaced.
fn replace(
    value: &Value,
    place: &str,
    key: &str,
    with: &mut dyn FnMut(&Value, &str) -> Resolved,
) -> Resolved {
    match value {
        Value::Object(fields) if fields.len() == 1 && fields.contains_key(key) => with(&fields[key], place),
        Value::Object(fields) => fields
            .iter()
            .map(|(name, field)| Ok((name.clone(), replace(field, &pointer::child(place, name), key, with)?)))
            .collect(),
        Value::Array(_) => pointer::children(value, place)
            .iter()
            .map(|(place, item)| replace(item, place, key, with))
            .collect(),
        plain => Ok(plain.clone()),
    }
}

/// Replaces every `one_of` with the picked option.
pub fn pick(value: &Value, place: &str, choose: Pick) -> Resolved {
    replace(value, place, "one_of", &mut |options, place| {
        let options = options.as_array().filter(|options| !options.is_empty());
        let options =
            options.ok_or_else(|| ConfigError::at(place, "`one_of` takes a list of one or more values"))?;
        let index = choose(place, options.len());
        pick(&options[index], &format!("{place}/one_of/{index}"), choose)
    })
}

/// Replaces every `expr` with what `evaluate` makes of its source and its place.
pub fn compute(value: &Value, place: &str, mut evaluate: impl FnMut(&str, &str) -> Resolved) -> Resolved {
    replace(value, place, "expr", &mut |source, place| {
        evaluate(
            source.as_str().ok_or_else(|| ConfigError::at(place, "`expr` takes a string of CEL"))?,
            place,
        )
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn nested_choices_are_labelled_by_their_place() {
        let mut labels = Vec::new();
        let value = json!({"json": {"code": {"one_of": [1, {"one_of": ["a", "b"]}]}}});
        let resolved = pick(&value, "/steps/0", &mut |label, options| {
            labels.push(label.to_owned());
            options - 1
        });
        assert_eq!(resolved.unwrap(), json!({"json": {"code": "b"}}));
        assert_eq!(labels, ["/steps/0/json/code", "/steps/0/json/code/one_of/1"]);
    }

    #[test]
    fn an_empty_list_is_refused() {
        assert_eq!(pick(&json!({"ms": {"one_of": []}}), "", &mut |_, _| 0).unwrap_err().pointer, "/ms");
    }
}
