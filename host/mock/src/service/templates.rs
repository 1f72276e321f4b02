//! The recordings and examples that a simulated service answers from.

use std::collections::{BTreeMap, BTreeSet};

use bulwark_common::http::Effect;
use bulwark_common::json::to_text;
use bulwark_common::seed::Digest;
use bulwark_core::Target;
use bulwark_core::cassette::Recording;
use bulwark_core::cassette_file::RecordedReply;
use bulwark_core::reply::EndpointReply;
use bulwark_core::route::RoutedRequest;
use serde_json::Value;

use super::address::{Subject, Verb, request_fields};
use super::documents::{Document, id_of, item_pointer};
use crate::substitution::leaves;
use crate::words::{Words, words};

/// How many of the writes before a recorded read are checked for a bearing on it.
const WRITES_CHECKED: usize = 64;

/// One recorded call.
pub struct Recorded {
    /// Its number in the cassette.
    pub number: usize,
    pub file: String,
    pub digest: Digest,
    /// The request, as [`request_fields`] gives it.
    pub fields: Value,
    pub words: Words,
    pub subject: Subject,
    /// The id of the item that it created.
    pub made_id: Option<String>,
    /// For a read: the indexes of the writes that came before it, and that its reply may show.
    pub after: Vec<usize>,
}

pub struct Template {
    pub endpoint: usize,
    pub reply: RecordedReply,
    /// The reply's JSON, or null.
    pub json: Value,
    /// It is `None` for an endpoint's `reply`, which is an example with no request.
    pub recorded: Option<Recorded>,
}

/// Returns each value of a request with its place, and the words of those values, for finding the nearest.
pub fn request_words(fields: &Value) -> Words {
    let leaves = leaves(fields);
    let placed =
        leaves.iter().flat_map(|leaf| [leaf.pointer.clone(), format!("{}={}", leaf.pointer, leaf.value)]);
    placed.chain(leaves.iter().flat_map(|leaf| words(&to_text(leaf.value)))).collect()
}

pub fn mentions(document: &Value, value: &str) -> bool {
    leaves(document).iter().any(|leaf| to_text(leaf.value) == value)
}

/// Returns the id in a write's reply, if the request did not give it, so that the service must have made it.
pub fn made_id(subject: &Subject, fields: &Value, reply: &Value) -> Option<String> {
    let noun = subject.address.noun();
    let id = id_of(reply.pointer(&item_pointer(reply, noun))?, noun)?;
    let is_given = leaves(fields)
        .iter()
        .any(|leaf| to_text(leaf.value) == id && (leaf.key.to_lowercase().ends_with("id") || id.len() > 2));
    (subject.verb == Verb::Post && subject.address.id.is_none() && !is_given).then_some(id)
}

/// Whether a read's reply may show what a write did.
fn bears_on(write: &Recorded, read: &Recorded, reply: &Value) -> bool {
    let (written, asked) = (&write.subject, &read.subject.address);
    let is_about = |id: &String| mentions(&write.fields, id);
    written.address.noun() == asked.noun()
        || written.parent.as_ref().is_some_and(|parent| parent.collection == asked.collection)
        || asked.id.as_ref().is_some_and(is_about)
        || write.made_id.as_ref().is_some_and(|id| mentions(reply, id) || mentions(&read.fields, id))
}

/// Makes a template of each recording, and of each fixed `reply`, which takes the place of its endpoint's recordings.
pub fn learn(
    target: &Target,
    service: usize,
    recordings: Vec<(usize, Recording, RoutedRequest)>,
) -> Vec<Template> {
    let json_of =
        |reply: &RecordedReply| Document::of(&reply.reply).map(|document| document.json).unwrap_or_default();
    let mut templates: Vec<Template> = Vec::new();
    // For each file: the writes so far, and the ids that its reads have shown.
    let mut files = BTreeMap::<&str, (Vec<usize>, BTreeSet<String>)>::new();
    for (number, Recording { file, response, .. }, routed) in
        recordings.iter().filter(|(.., routed)| target.endpoints[routed.endpoint].reply.is_none())
    {
        let (fields, json) = (request_fields(&routed.request, &routed.params), json_of(response));
        let (subject, (writes, seen_ids)) =
            (Subject::of(target, routed, &fields), files.entry(file).or_default());
        let (digest, words) = (routed.request.content_digest(), request_words(&fields));
        let mut own = Recorded {
            number: *number,
            file: (*file).into(),
            digest,
            fields,
            words,
            subject,
            made_id: None,
            after: Vec::new(),
        };
        if target.endpoints[routed.endpoint].effect == Effect::Read {
            let bears = |index: &usize| {
                templates[*index].recorded.as_ref().is_some_and(|write| bears_on(write, &own, &json))
            };
            own.after = writes.iter().rev().take(WRITES_CHECKED).copied().filter(bears).collect();
            let ids = leaves(&json).into_iter().filter(|leaf| leaf.key == "id" && own.after.is_empty());
            seen_ids
                .extend(ids.map(|leaf| format!("{} {}", own.subject.address.noun(), to_text(leaf.value))));
        } else if response.reply.is_carried_out() {
            let is_new = |id: &String| !seen_ids.contains(&format!("{} {id}", own.subject.address.noun()));
            own.made_id = made_id(&own.subject, &own.fields, &json).filter(is_new);
            writes.push(templates.len());
        }
        templates.push(Template {
            endpoint: routed.endpoint,
            reply: (*response).clone(),
            json,
            recorded: Some(own),
        });
    }
    for (index, endpoint) in
        target.endpoints.iter().enumerate().filter(|(_, endpoint)| endpoint.service == service)
    {
        if let Some(EndpointReply::Fixed(reply)) = &endpoint.reply {
            let reply = RecordedReply { reply: reply.clone(), latency_ms: None };
            templates.push(Template { endpoint: index, json: json_of(&reply), reply, recorded: None });
        }
    }
    templates
}
