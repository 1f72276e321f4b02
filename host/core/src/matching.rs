//! Decides when two requests to a service count as the same one.

use std::sync::LazyLock;

use bulwark_common::http::{Request, fields_to_json};
use bulwark_common::json::pointer_key;
use bulwark_common::text::regex;
use bulwark_protocols::model::answered_call;
use bulwark_redact::{Scrubber, without_marks};
use percent_encoding::percent_decode_str;
use regex::{Captures, Regex};
use serde_json::Value;

use crate::route::strip_base;

const MASK: &str = "*";

/// Matches dates and times in the usual formats, and recent Unix times in seconds or milliseconds.
pub static TIMES: LazyLock<Regex> = LazyLock::new(|| {
    let month = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*";
    let shapes = [
        "[0-9]{4}-[0-9]{2}-[0-9]{2}(?:[T ][0-9]{2}:[0-9]{2}(?::[0-9]{2}(?:[.][0-9]+)?)?(?:Z|[+-][0-9]{2}:?[0-9]{2})?)?",
        &format!("(?:[A-Z][a-z]{{2,8}},? )??(?:{month} [0-9]{{1,2}},?|[0-9]{{1,2}} {month}) [0-9]{{4}}"),
        "[0-9]{1,2}/[0-9]{1,2}/[0-9]{4}",
        "[0-9]{1,2}:[0-9]{2}(?::[0-9]{2}(?:[.][0-9]+)?)?(?: ?[AP]M)?",
        "(?:1[6-9]|2[01])[0-9]{8}(?:[0-9]{3})?(?:[.][0-9]+)?",
    ];
    regex(&format!(r"(?:(?-u:\b)|\\n)(?:{})(?-u:\b)", shapes.join("|")))
});

pub static UUIDS: LazyLock<Regex> =
    LazyLock::new(|| regex("[0-9a-fA-F]{8}-?(?:[0-9a-fA-F]{4}-?){3}[0-9a-fA-F]{12}"));

#[derive(Default)]
pub struct RequestMatcher {
    pub base_path: String,
    /// The fields to mask, as JSON Pointers into the body and the query. `*` is every item of a list.
    pub fields: Vec<String>,
    pub patterns: Vec<Regex>,
    /// The text of the target's tasks. A date or an id that a task names matters, so it is never masked.
    pub task_text: String,
}

impl RequestMatcher {
    /// Returns the request's canonical text, which ignores headers, spacing and the order of fields.
    pub fn exact_key(&self, request: &Request) -> String {
        self.canonical_text(request, &[])
    }

    /// Returns the canonical text with masks applied and secrets scrubbed. It is safe to show and to store.
    pub fn loose_key(&self, request: &Request) -> String {
        let scrubbed = Scrubber::for_request(request).request(request);
        let canonical = without_marks(&self.canonical_text(&scrubbed, &self.fields));
        let mask =
            |found: &Captures| if self.task_text.contains(&found[0]) { &found[0] } else { MASK }.to_owned();
        self.patterns.iter().fold(canonical, |text, pattern| pattern.replace_all(&text, mask).into())
    }

    fn canonical_text(&self, request: &Request, masked: &[String]) -> String {
        let (path, query) = request.path_and_query();
        let path = percent_decode_str(strip_base(path, &self.base_path).unwrap_or(path)).decode_utf8_lossy();
        let canonicalise = |mut fields: Value| {
            masked.iter().for_each(|pointer| mask_field(&mut fields, pointer));
            sort_tool_results(&mut fields);
            fields.to_string()
        };
        let query = match query {
            "" => String::new(),
            query => format!("?{}", canonicalise(fields_to_json(query.as_bytes()))),
        };
        // A cassette does not store that an empty body was labelled as a form.
        let fields = request.stable_fields().filter(|_| !request.body.is_empty());
        let body = fields.map_or_else(|| body_text(request), canonicalise);
        format!("{} {path}{query} {body}", request.method.to_ascii_uppercase())
    }
}

/// Returns the body as text, masking the boundary that a client makes up for each multipart body.
fn body_text(request: &Request) -> String {
    let escape = |chunk: std::str::Utf8Chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii());
    let text: String = request.body.utf8_chunks().map(escape).collect();
    let boundary = text.strip_prefix("--").and_then(|rest| rest.split('\r').next());
    match boundary.filter(|boundary| !boundary.is_empty() && text.contains(&format!("--{boundary}--"))) {
        Some(boundary) => text.replace(boundary, MASK),
        None => text,
    }
}

/// Removes the field at `pointer`, so that requests match whether or not they have it.
fn mask_field(value: &mut Value, pointer: &str) {
    let rest = pointer.strip_prefix('/').unwrap_or(pointer);
    let (first, rest) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    let key = pointer_key(first);
    match value {
        Value::Object(fields) if rest.is_empty() => drop(fields.remove(&key)),
        Value::Object(fields) => {
            // A form writes the same field as `a[b]`.
            fields.remove(&format!("{key}[{}]", rest[1..].replace('/', "][")));
            if let Some(field) = fields.get_mut(&key) {
                mask_field(field, rest);
            }
        }
        Value::Array(items) => {
            let is_chosen = |index: usize| key == MASK || key == index.to_string();
            for (_, item) in items.iter_mut().enumerate().filter(|(index, _)| is_chosen(*index)) {
                if rest.is_empty() { *item = Value::Null } else { mask_field(item, rest) }
            }
        }
        _ => {}
    }
}

/// Sorts adjacent tool results by call id, since tools that a model called together finish in any order.
fn sort_tool_results(value: &mut Value) {
    match value {
        Value::Object(fields) => fields.values_mut().for_each(sort_tool_results),
        Value::Array(items) => {
            let runs = items.chunk_by_mut(|a, b| answered_call(a).is_some() && answered_call(b).is_some());
            runs.for_each(|results| results.sort_by(|a, b| answered_call(a).cmp(&answered_call(b))));
            items.iter_mut().for_each(sort_tool_results);
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use bulwark_common::http::Headers;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_mask_reaches_into_lists_and_forms() {
        let mut body = json!({"a/b": 1, "c": [{"d": 1, "e": 2}], "f[g]": "1"});
        ["/a~1b", "/c/*/d", "/f/g"].iter().for_each(|pointer| mask_field(&mut body, pointer));
        assert_eq!(body, json!({"c": [{"e": 2}]}));
    }

    #[test]
    fn a_key_ignores_the_base_path_and_the_order_of_tool_results() {
        let body = r#"[{"tool_call_id": "b"}, {"tool_call_id": "a"}]"#.into();
        let request =
            Request { method: "post".into(), path: "/v1/x?q=1".into(), headers: Headers::default(), body };
        let key = RequestMatcher { base_path: "/v1".into(), ..Default::default() }.exact_key(&request);
        assert_eq!(key, r#"POST /x?{"q":"1"} [{"tool_call_id":"a"},{"tool_call_id":"b"}]"#);
    }
}
