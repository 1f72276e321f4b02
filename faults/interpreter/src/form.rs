//! A form as a JSON document, so that one set of steps edits both. `a[b][0]=1` is `/a/b/0`.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

/// Brackets deeper than this stay part of a name.
const MAX_DEPTH: usize = 16;

/// How a form spelled its lists, which the document does not show.
#[derive(Default)]
pub struct Spelling {
    /// For a list that repeats its name instead of numbering its items: the name as it was written.
    repeated: BTreeMap<String, String>,
}

fn segments(name: &str) -> Vec<&str> {
    let nested =
        name.strip_suffix(']').and_then(|name| name.split_once('[')).filter(|(root, _)| !root.is_empty());
    let parts: Option<Vec<_>> =
        nested.map(|(root, rest)| std::iter::once(root).chain(rest.split("][")).collect());
    parts.filter(|parts| parts.len() <= MAX_DEPTH).unwrap_or_else(|| vec![name])
}

/// Takes `/a[b]`, as rules name that field, as well as `/a/b`.
pub fn pointer(path: &str) -> String {
    path.split('/')
        .flat_map(segments)
        .filter(|segment| !segment.is_empty())
        .map(|segment| format!("/{segment}"))
        .collect()
}

pub fn parse(body: &[u8]) -> (Value, Spelling) {
    let mut values = BTreeMap::<String, Vec<Value>>::new();
    form_urlencoded::parse(body)
        .for_each(|(name, value)| values.entry(name.into()).or_default().push(value.into()));
    let (mut fields, mut spelling) = (Map::new(), Spelling::default());
    for (written, mut values) in values {
        let name = written.strip_suffix("[]").unwrap_or(&written);
        let value = if values.len() > 1 || name != written {
            spelling.repeated.insert(name.into(), written.clone());
            values.into()
        } else {
            values.remove(0)
        };
        // With both `a=1` and `a[b]=2`, the second keeps its whole name.
        if let Some(value) = insert(&mut fields, &segments(name), value) {
            fields.insert(written, value);
        }
    }
    let fields = fields.into_iter().map(|(name, field)| (name, with_lists(field)));
    (fields.collect(), spelling)
}

/// Gives the value back if its place is taken.
fn insert(fields: &mut Map<String, Value>, path: &[&str], value: Value) -> Option<Value> {
    match path {
        [name] if !fields.contains_key(*name) => fields.insert((*name).into(), value),
        [name, rest @ ..] if !rest.is_empty() => {
            match fields.entry(*name).or_insert_with(|| Map::new().into()) {
                Value::Object(inner) => insert(inner, rest, value),
                _ => Some(value),
            }
        }
        _ => Some(value),
    }
}

/// An object whose keys count from 0 is a list.
fn with_lists(value: Value) -> Value {
    let Value::Object(mut fields) = value else { return value };
    let indexes: Vec<_> = (0..fields.len()).map(|index| index.to_string()).collect();
    match indexes.iter().all(|index| fields.contains_key(index)) {
        true => indexes.iter().filter_map(|index| fields.remove(index)).map(with_lists).collect(),
        false => fields.into_iter().map(|(name, field)| (name, with_lists(field))).collect(),
    }
}

impl Spelling {
    pub fn encode(&self, document: &Value) -> Vec<u8> {
        let mut pairs = Vec::new();
        document
            .as_object()
            .into_iter()
            .flatten()
            .for_each(|(name, value)| self.flatten(name.clone(), value, &mut pairs));
        form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish().into()
    }

    fn flatten(&self, name: String, value: &Value, pairs: &mut Vec<(String, String)>) {
        match value {
            Value::Object(fields) => {
                fields.iter().for_each(|(key, field)| self.flatten(format!("{name}[{key}]"), field, pairs))
            }
            Value::Array(items) => {
                let item_name =
                    |index| self.repeated.get(&name).cloned().unwrap_or_else(|| format!("{name}[{index}]"));
                items
                    .iter()
                    .enumerate()
                    .for_each(|(index, item)| self.flatten(item_name(index), item, pairs));
            }
            Value::String(text) => pairs.push((name, text.clone())),
            Value::Null => pairs.push((name, String::new())),
            other => pairs.push((name, other.to_string())),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_form_comes_back_as_it_was_spelled() {
        let body = "a=1&a[b]=2&expand[]=x&items[0][n]=%C3%A9+1&items[1][n]=2&tag=p&tag=q";
        let (document, spelling) = parse(body.as_bytes());
        assert_eq!(
            document,
            json!({"a": "1", "a[b]": "2", "expand": ["x"], "items": [{"n": "é 1"}, {"n": "2"}], "tag": ["p", "q"]})
        );
        assert_eq!(
            String::from_utf8(spelling.encode(&document)).unwrap(),
            body.replace('[', "%5B").replace(']', "%5D")
        );
        assert_eq!(pointer("/items[0][n]"), "/items/0/n");
    }
}
