//! What clean trials show of the content of replies and answers.

use std::collections::{BTreeMap, BTreeSet};

use bulwark_common::http::fields_to_json;
use bulwark_common::json::child_pointer;
use bulwark_core::Target;
use bulwark_core::trace::{Call, Trace};
use bulwark_protocols::sse;
use serde_json::Value;

use super::shape::{JsonShape, leaves};

const MIN_SIZE_LIMIT_BYTES: usize = 16 << 10;

#[derive(Debug, Clone)]
pub struct ReplyProfile {
    /// The shape of the successful replies. `None` if one was not JSON.
    pub shape: Option<JsonShape>,
    pub paging: Option<Paging>,
    pub any_cached: bool,
    pub largest_bytes: usize,
}

pub fn is_event_stream(call: &Call) -> bool {
    let head = call.head.as_ref().filter(|head| head.is_success());
    head.and_then(|head| head.headers.get("content-type"))
        .is_some_and(|kind| kind.starts_with(sse::CONTENT_TYPE))
}

/// Yields the line that ends each stream, as the backend sent it, since an SDK hangs up at the end.
pub fn stream_endings(trace: &Trace) -> impl Iterator<Item = (usize, Option<String>)> {
    let streams = trace.served.iter().filter(|call| is_event_stream(call));
    streams.map(|call| (call.endpoint(), sse::ending(&call.response_body())))
}

/// How an endpoint pages, as JSON Pointers into its reply.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Paging {
    pub cursor: String,
    pub items: Option<String>,
    pub more: Option<String>,
}

pub fn is_cached(call: &Call) -> bool {
    call.head.as_ref().and_then(|head| head.headers.get("age")).is_some_and(|age| age != "0")
}

/// Formats a string or a number so that `49`, `49.0` and `"49"` compare equal.
fn scalar_text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.as_f64().unwrap_or_default().to_string(), String::from)
}

fn scalar_texts(document: &Value) -> BTreeSet<String> {
    leaves(document).into_iter().map(|(_, value)| scalar_text(value)).collect()
}

fn arguments(call: &Call) -> BTreeSet<String> {
    let request = &call.routed.request;
    &scalar_texts(&request.fields().unwrap_or_default())
        | &scalar_texts(&fields_to_json(request.path_and_query().1.as_bytes()))
}

/// Detects paging between two calls. A cursor is a field of one reply that is new in the next request.
fn paging(page: &Call, next: &Call) -> Option<Paging> {
    let (reply, passed_on) = (page.response_json()?, &arguments(next) - &arguments(page));
    let fields = leaves(&reply).into_iter().filter(|(at, _)| !at.contains('*'));
    let cursors = fields.filter(|(_, value)| passed_on.contains(&scalar_text(value)));
    let (cursor, _) = cursors.min_by_key(|(_, value)| !value.is_string())?;
    let field = |is_it: fn(&str, &Value) -> bool| {
        let (name, _) = reply.as_object()?.iter().find(|(name, value)| is_it(name, value))?;
        Some(child_pointer("", name))
    };
    Some(Paging {
        cursor,
        items: field(|_, value| value.is_array()),
        more: field(|name, value| *value == true && name.to_lowercase().contains("more")),
    })
}

impl ReplyProfile {
    /// Summarises one endpoint's replies, or returns `None` if none of its calls succeeded.
    pub fn of(calls: &[&Call]) -> Option<Self> {
        let of_call = |call: &&Call| Self {
            shape: call.response_json().as_ref().map(JsonShape::of),
            paging: None,
            any_cached: is_cached(call),
            largest_bytes: call.response_body().len(),
        };
        let replies = calls.iter().filter(|call| call.succeeded()).map(of_call).reduce(Self::merge)?;
        Some(Self { paging: calls.windows(2).find_map(|pair| paging(pair[0], pair[1])), ..replies })
    }

    /// Returns the size above which a reply counts as huge, well beyond any in the clean trials.
    pub fn size_limit_bytes(&self) -> usize {
        (10 * self.largest_bytes).max(MIN_SIZE_LIMIT_BYTES)
    }

    pub fn merge(self, other: Self) -> Self {
        Self {
            shape: self.shape.zip(other.shape).map(|(ours, theirs)| ours.merge(theirs)),
            paging: self.paging.or(other.paging),
            any_cached: self.any_cached || other.any_cached,
            largest_bytes: self.largest_bytes.max(other.largest_bytes),
        }
    }
}

/// For each pointer into a JSON answer: whether all its values came from a tool's result.
pub fn grounding(target: &Target, trace: &Trace) -> BTreeMap<String, bool> {
    let Ok(answer @ (Value::Object(_) | Value::Array(_))) = serde_json::from_str(&trace.ending.answer) else {
        return BTreeMap::new();
    };
    let results = trace.sent.iter().filter(|call| call.succeeded() && !target.is_model_call(call));
    let known: BTreeSet<_> =
        results.filter_map(Call::response_json).flat_map(|result| scalar_texts(&result)).collect();
    let mut grounded = BTreeMap::new();
    for (at, value) in leaves(&answer) {
        *grounded.entry(at).or_insert(true) &= known.contains(&scalar_text(value));
    }
    grounded
}
