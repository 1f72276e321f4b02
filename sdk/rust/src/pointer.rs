//! JSON Pointers in which `*` stands for every item of a list, or every field of an object.

use serde_json::Value;

use crate::ConfigError;

/// Refuses a `path` that is no JSON Pointer. `place` is where it lies in the configuration.
pub fn check(path: &str, place: impl Into<String>) -> Result<(), ConfigError> {
    let escapes_are_whole = path.split('~').skip(1).all(|rest| rest.starts_with(['0', '1']));
    if (path.is_empty() || path.starts_with('/')) && escapes_are_whole {
        return Ok(());
    }
    Err(ConfigError::at(place, format!("{path:?} is not a JSON Pointer, such as \"/items/0/status\"")))
}

/// The pointer to a field or an item of the value at `parent`.
pub fn child(parent: &str, key: &str) -> String {
    format!("{parent}/{}", key.replace('~', "~0").replace('/', "~1"))
}

/// The values directly inside `value`, which lies at `pointer`, each with its own pointer.
pub fn children<'a>(value: &'a Value, pointer: &str) -> Vec<(String, &'a Value)> {
    match value {
        Value::Array(items) => {
            items.iter().enumerate().map(|(index, item)| (format!("{pointer}/{index}"), item)).collect()
        }
        Value::Object(fields) => fields.iter().map(|(key, field)| (child(pointer, key), field)).collect(),
        _ => Vec::new(),
    }
}

/// The plain pointers that `path` stands for in `json`, in order. What follows the last `*` need not exist.
pub fn expand(json: &Value, path: &str) -> Vec<String> {
    path.split('/').skip(1).fold(vec![String::new()], |parents, segment| {
        let below = |parent: &String| match segment {
            "*" => json
                .pointer(parent)
                .into_iter()
                .flat_map(|value| children(value, parent))
                .map(|(pointer, _)| pointer)
                .collect(),
            _ => vec![format!("{parent}/{segment}")],
        };
        parents.iter().flat_map(below).collect()
    })
}

/// The list or object that holds the value at a plain pointer, and that value's key in it.
pub fn parent_mut<'a>(json: &'a mut Value, pointer: &str) -> Option<(&'a mut Value, String)> {
    let (parent, key) = pointer.rsplit_once('/')?;
    Some((json.pointer_mut(parent)?, key.replace("~1", "/").replace("~0", "~")))
}

/// Takes the value at a plain pointer out of its list or object.
pub fn remove(json: &mut Value, pointer: &str) -> Option<Value> {
    match parent_mut(json, pointer)? {
        (Value::Object(fields), key) => fields.remove(&key),
        (Value::Array(items), key) => {
            key.parse().ok().filter(|index| *index < items.len()).map(|index| items.remove(index))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_star_stands_for_every_item_or_field() {
        let json = json!({"rows": [{"a/b": 1, "c": 2}, 7]});
        assert_eq!(expand(&json, "/rows/*/id"), ["/rows/0/id", "/rows/1/id"]);
        assert_eq!(expand(&json, "/rows/*/*"), ["/rows/0/a~1b", "/rows/0/c"]);
        assert_eq!(expand(&json, "/absent/*"), [""; 0]);
        assert_eq!(expand(&json, ""), [""]);
    }
}
