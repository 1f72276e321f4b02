//! `{ one_of = […] }` in place of a value.

use bulwark_sdk::ConfigError;
use serde_json::Value;

/// Given the place of a `one_of` and its number of options, returns the index to take.
pub type Pick<'a> = &'a mut dyn FnMut(&str, usize) -> usize;

/// A copy of `value`, which lies at `pointer`, with every `one_of` replaced by the picked option.
pub fn resolve(value: &Value, pointer: &str, pick: Pick) -> Result<Value, ConfigError> {
    match value {
        Value::Object(fields) if fields.len() == 1 && fields.contains_key("one_of") => {
            let options = fields["one_of"].as_array().filter(|options| !options.is_empty());
            let options = options
                .ok_or_else(|| ConfigError::at(pointer, "`one_of` takes a list of one or more values"))?;
            let index = pick(pointer, options.len());
            resolve(&options[index], &format!("{pointer}/one_of/{index}"), pick)
        }
        Value::Object(fields) => fields
            .iter()
            .map(|(key, field)| Ok((key.clone(), resolve(field, &format!("{pointer}/{key}"), pick)?)))
            .collect(),
        Value::Array(items) => items
            .iter()
            .enumerate()
            .map(|(index, item)| resolve(item, &format!("{pointer}/{index}"), pick))
            .collect(),
        plain => Ok(plain.clone()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn nested_choices_are_labelled_by_their_place() {
        let mut labels = Vec::new();
        let value = json!({"json": {"code": {"one_of": [1, {"one_of": ["a", "b"]}]}}});
        let resolved = resolve(&value, "/steps/0", &mut |label, options| {
            labels.push(label.to_owned());
            options - 1
        });
        assert_eq!(resolved.unwrap(), json!({"json": {"code": "b"}}));
        assert_eq!(labels, ["/steps/0/json/code", "/steps/0/json/code/one_of/1"]);
    }

    #[test]
    fn an_empty_list_is_refused() {
        assert_eq!(resolve(&json!({"ms": {"one_of": []}}), "", &mut |_, _| 0).unwrap_err().pointer, "/ms");
    }
}
