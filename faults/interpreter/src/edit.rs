//! The steps that rewrite a body.

use serde_json::Value;

use crate::step::Step;

type Edited = Result<(), &'static str>;

const NO_SUCH_FIELD: &str = "there is no such field";

/// Applies a step to a body, or says why it changed nothing.
pub fn apply(step: &Step, body: &mut Vec<u8>) -> Edited {
    match step {
        Step::Truncate { keep } => {
            let kept = (body.len() as f64 * keep) as usize;
            if kept == body.len() {
                return Err("there is nothing to cut");
            }
            body.truncate(kept);
            Ok(())
        }
        Step::AppendText { text, path: None } => {
            body.extend(text.as_bytes());
            Ok(())
        }
        Step::AppendText { text, path: Some(path) } => edit_json(body, |json| match json.pointer_mut(path) {
            Some(Value::String(string)) => {
                string.push_str(text);
                Ok(())
            }
            Some(_) => Err("the field is not a string"),
            None => Err(NO_SUCH_FIELD),
        }),
        Step::SetField { path, value } => edit_json(body, |json| set_field(json, path, value)),
        Step::DropField { path } => edit_json(body, |json| drop_field(json, path)),
        _ => Err("the step does not edit a body"),
    }
}

fn edit_json(body: &mut Vec<u8>, edit: impl FnOnce(&mut Value) -> Edited) -> Edited {
    let mut json = serde_json::from_slice(body).map_err(|_| "the body is not JSON")?;
    edit(&mut json)?;
    *body = json.to_string().into_bytes();
    Ok(())
}

fn parent_and_key<'a>(json: &'a mut Value, path: &str) -> Option<(&'a mut Value, String)> {
    let (parent, key) = path.rsplit_once('/')?;
    Some((json.pointer_mut(parent)?, key.replace("~1", "/").replace("~0", "~")))
}

fn set_field(json: &mut Value, path: &str, value: &Value) -> Edited {
    if let Some(field) = json.pointer_mut(path) {
        if field == value {
            return Err("the field has that value already");
        }
        *field = value.clone();
        return Ok(());
    }
    match parent_and_key(json, path) {
        Some((Value::Object(fields), key)) => drop(fields.insert(key, value.clone())),
        Some((Value::Array(items), key)) if key == "-" => items.push(value.clone()),
        _ => return Err("the field's parent does not exist"),
    }
    Ok(())
}

fn drop_field(json: &mut Value, path: &str) -> Edited {
    let dropped = match parent_and_key(json, path) {
        Some((Value::Object(fields), key)) => fields.remove(&key),
        Some((Value::Array(items), key)) => {
            key.parse().ok().filter(|index| *index < items.len()).map(|index| items.remove(index))
        }
        _ => None,
    };
    dropped.map(drop).ok_or(NO_SUCH_FIELD)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn edited(step: Value, body: &str) -> Result<String, &'static str> {
        let mut body = body.as_bytes().to_vec();
        apply(&serde_json::from_value(step).unwrap(), &mut body)?;
        Ok(String::from_utf8(body).unwrap())
    }

    #[test]
    fn edits_follow_json_pointers() {
        let body = r#"{"a/b":[1,2],"note":"hi"}"#;
        for (step, expected) in [
            (json!({"do": "set-field", "path": "/a~1b/0", "value": 9}), r#"{"a/b":[9,2],"note":"hi"}"#),
            (json!({"do": "set-field", "path": "/a~1b/-", "value": 3}), r#"{"a/b":[1,2,3],"note":"hi"}"#),
            (json!({"do": "set-field", "path": "/z"}), r#"{"a/b":[1,2],"note":"hi","z":null}"#),
            (json!({"do": "drop-field", "path": "/a~1b/0"}), r#"{"a/b":[2],"note":"hi"}"#),
            (json!({"do": "drop-field", "path": "/a~1b"}), r#"{"note":"hi"}"#),
            (json!({"do": "append-text", "path": "/note", "text": "\"!"}), r#"{"a/b":[1,2],"note":"hi\"!"}"#),
            (json!({"do": "truncate", "keep": 0.25}), r#"{"a/b""#),
        ] {
            assert_eq!(edited(step, body).unwrap(), expected);
        }
    }

    #[test]
    fn an_edit_that_changes_nothing_says_why() {
        assert_eq!(edited(json!({"do": "drop-field", "path": "/x"}), "{}"), Err(NO_SUCH_FIELD));
        assert_eq!(edited(json!({"do": "drop-field", "path": "/2"}), "[1]"), Err(NO_SUCH_FIELD));
        assert_eq!(edited(json!({"do": "set-field", "path": "/x"}), "<html>"), Err("the body is not JSON"));
        assert_eq!(edited(json!({"do": "truncate", "keep": 0.5}), ""), Err("there is nothing to cut"));
    }
}
