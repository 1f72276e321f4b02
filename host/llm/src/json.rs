//! Finds the JSON object in a model's answer.

use serde::de::DeserializeOwned;
use serde_json::{Deserializer, Value};

/// The most invalid objects to try. It bounds the time, since each try may read to the end of the text.
const MAX_INVALID_OBJECTS: usize = 200;

/// Why a text has no object of the wanted type. Each message completes "the answer …".
#[derive(Debug, thiserror::Error)]
pub enum NoObject {
    #[error("is empty")]
    Empty,
    #[error("holds no JSON object")]
    Prose,
    #[error("is not valid JSON: {0}")]
    Syntax(serde_json::Error),
    #[error("is not of the shape that was asked for: {0}")]
    Shape(serde_json::Error),
}

/// Returns the last object that parses as `T`, as drafts may come first, or else the first error.
pub fn find_object<T: DeserializeOwned>(text: &str) -> Result<T, NoObject> {
    let is_thinking = text.trim_start().starts_with("<think>");
    let mut rest = text.split_once("</think>").filter(|_| is_thinking).map_or(text, |(_, answer)| answer);
    let (mut found, mut problem, mut invalid_objects) = (None, None, 0);
    while let Some(start) = rest.find('{').filter(|_| invalid_objects < MAX_INVALID_OBJECTS) {
        let mut values = Deserializer::from_str(&rest[start..]).into_iter::<Value>();
        let mut length = 1;
        match values.next() {
            Some(Ok(value)) => {
                length = values.byte_offset();
                match T::deserialize(value) {
                    Ok(fitting) => found = Some(fitting),
                    Err(error) => problem = problem.or(Some(NoObject::Shape(error))),
                }
            }
            Some(Err(error)) if rest[start + 1..].trim_start().starts_with('"') => {
                problem = problem.or(Some(NoObject::Syntax(error)));
                invalid_objects += 1;
            }
            _ => {}
        }
        rest = &rest[start + length..];
    }
    found.ok_or(problem.unwrap_or(if text.trim().is_empty() { NoObject::Empty } else { NoObject::Prose }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(serde::Deserialize)]
    struct Answer {
        a: String,
    }

    fn a(text: &str) -> Result<String, NoObject> {
        find_object::<Answer>(text).map(|answer| answer.a)
    }

    #[test]
    fn finds_json_among_prose() {
        for text in [
            r#"{"a": "}"}"#,
            "Sure {friend}!\n```json\n{\"a\": \"}\"}\n```\nAlso {\"b\": 1}.",
            r#"You asked for {"a": "…"}, so: {"a": "}"}"#,
            r#"<think>{"a": "no"</think> é {"a": "}"}"#,
        ] {
            assert_eq!(a(text).unwrap(), "}", "{text}");
        }
    }

    #[test]
    fn says_what_is_wrong() {
        let deep = "{\"a\":".repeat(100_000);
        for (text, problem) in [
            (" ", "empty"),
            ("No.", "no JSON"),
            (r#"{"a": 1}"#, "shape"),
            (r#"{"a": "b"#, "not valid"),
            (&deep, "not valid"),
        ] {
            assert!(a(text).unwrap_err().to_string().contains(problem), "{problem}");
        }
    }
}
