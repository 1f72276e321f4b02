//! Decides when two requests to a service count as the same one.

use std::sync::LazyLock;

use bulwark_common::http::{Request, fields_to_json};
use bulwark_redact::Scrubber;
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
    Regex::new(&format!(r"(?:(?-u:\b)|\\n)(?:{})(?-u:\b)", shapes.join("|"))).expect("a valid pattern")
});

pub static UUIDS: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new("[0-9a-fA-F]{8}-?(?:[0-9a-fA-F]{4}-?){3}[0-9a-fA-F]{12}").expect("a valid pattern")
});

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
        let canonical = bulwark_redact::without_marks(
            &self.canonical_text(&Scrubber::for_request(request).request(request), &self.fields),
        );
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
        let query = if query.is_empty() {
            String::new()
        } else {
            format!("?{}", canonicalise(fields_to_json(query.as_bytes())))
        };
        // A cassette does not store that an empty body was labelled as a form.
        let body = request
            .stable_fields()
            .filter(|_| !request.body.is_empty())
            .map_or_else(|| body_text(request), canonicalise);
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
    let key = first.replace("~1", "/").replace("~0", "~");
    match value {
        Value::Object(fields) if rest.is_empty() => drop(fields.remove(&key)),
        Value::Object(fields) => {
            // A form writes the same field as `a[b]`.
            fields.remove(&format!("{key}[{}]", rest[1..].replace('/', "][")));
            fields.get_mut(&key).into_iter().for_each(|field| mask_field(field, rest));
        }
        Value::Array(items) => {
            let chosen =
                items.iter_mut().enumerate().filter(|(index, _)| key == MASK || key == index.to_string());
            chosen.for_each(
                |(_, item)| if rest.is_empty() { *item = Value::Null } else { mask_field(item, rest) },
            );
        }
        _ => {}
    }
}

/// Sorts adjacent tool results by call id, since tools that a model called together finish in any order.
fn sort_tool_results(value: &mut Value) {
    fn answered_call(item: &Value) -> Option<&str> {
        let of_responses = || item.get("call_id").filter(|_| item.get("output").is_some());
        item.get("tool_call_id").or(item.get("tool_use_id")).or_else(of_responses)?.as_str()
    }
    match value {
        Value::Object(fields) => fields.values_mut().for_each(sort_tool_results),
        Value::Array(items) => {
            for results in items.chunk_by_mut(|a, b| answered_call(a).is_some() && answered_call(b).is_some())
            {
                results.sort_by(|a, b| answered_call(a).cmp(&answered_call(b)));
            }
            items.iter_mut().for_each(sort_tool_results);
        }
        _ => {}
    }
}
