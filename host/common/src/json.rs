//! Small helpers for JSON of unknown shape.

use jsonptr::Token;
use serde_json::Value;

/// Returns a string as it is, and any other value as JSON.
pub fn to_text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

/// Lists the items of an array. Any other value has none.
pub fn items(value: &Value) -> std::slice::Iter<'_, Value> {
    value.as_array().map_or(&[][..], Vec::as_slice).iter()
}

/// Lists the fields of an object. Any other value has none.
pub fn entries(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

/// Returns the items of an array, or any other value by itself.
pub fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// Extends a JSON Pointer by one key.
pub fn child_pointer(parent: &str, key: &str) -> String {
    format!("{parent}/{}", Token::new(key).encoded())
}

/// Returns the key that one segment of a JSON Pointer names. A badly escaped one is taken as it is.
pub fn pointer_key(segment: &str) -> String {
    Token::from_encoded(segment).map_or_else(|_| segment.into(), |token| token.decoded().into())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_key_survives_a_pointer() {
        assert_eq!(child_pointer("/a", "b/~1"), "/a/b~1~01");
        assert_eq!(["b~1~01", "a~b"].map(pointer_key), ["b/~1", "a~b"]);
    }

    #[test]
    fn a_value_of_another_shape_is_no_error() {
        let (list, text) = (json!([1, "a"]), json!("a"));
        assert_eq!(Vec::from_iter(items(&list).map(to_text)), ["1", "a"]);
        assert_eq!((items(&text).len(), entries(&list).count(), one_or_many(&text).len()), (0, 0, 1));
    }
}
