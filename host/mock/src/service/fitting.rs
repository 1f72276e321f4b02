//! Fits a recorded reply to another request: its values, its batch of items, and its token.

use bulwark_common::http::Headers;
use bulwark_common::json::{child_pointer, entries, to_text};
use bulwark_common::text::is_listed;
use bulwark_redact::SECRET_STAND_IN;
use serde_json::Value;

use super::address::Subject;
use super::documents::{edit_list, id_field, item_pointer, merge};
use crate::substitution::{Leaf, Substitution, as_type_of, leaves, names_the_same};

/// The names of the tokens that a login gives, in lower case and without `_` or `-`.
const TOKEN_FIELDS: &str =
    "accesstoken refreshtoken idtoken token jwt authtoken sessiontoken bearertoken sessionid";
/// The values of a filter that let every item through.
const NO_FILTER: &str = "all any *";
/// Parameters that ask for a later page. What was created is shown on the first.
const PAGE_PARAMETERS: &str = "cursor after starting_after page_token pageToken next_token";
/// How deep in a request or a reply a batch's list may lie.
const BATCH_DEPTH: usize = 3;

/// Lists the tokens in a reply, which make it a login's.
pub fn token_fields(reply: &Value) -> Vec<Leaf<'_>> {
    let is_token = |leaf: &Leaf| is_listed(TOKEN_FIELDS, &leaf.key.to_lowercase().replace(['_', '-'], ""));
    // An item of a list belongs to the data, as a log probability's token does.
    let is_in_list = |leaf: &Leaf| leaf.pointer.split('/').any(|key| key.parse::<usize>().is_ok());
    leaves(reply)
        .into_iter()
        .filter(|leaf| leaf.value.is_string() && is_token(leaf) && !is_in_list(leaf))
        .collect()
}

/// Gives each token of a login another value. Digits are added, so that a stand-in stays one.
pub fn renew_tokens(reply: &mut Value, serial: impl FnOnce() -> u64) {
    let pointers: Vec<_> = token_fields(reply).into_iter().map(|leaf| leaf.pointer).collect();
    let serial = if pointers.is_empty() { return } else { serial() };
    for pointer in pointers {
        if let Some(Value::String(token)) = reply.pointer_mut(&pointer) {
            let separator = if token.ends_with(|last: char| last.is_ascii_digit()) { "" } else { "-" };
            *token = format!("{token}{separator}9{serial:03}");
        }
    }
}

/// Gives each secret in a login's headers, such as a session's cookie, another value.
pub fn renew_header_tokens(headers: &Headers, serial: u64) -> Headers {
    headers.map(|_, value| value.replace(SECRET_STAND_IN, &format!("{SECRET_STAND_IN}-9{serial:03}")))
}

/// Lists the outermost lists of a document that are not empty, each with its pointer.
pub fn outer_lists(document: &Value) -> Vec<(String, &[Value])> {
    lists(document, String::new(), BATCH_DEPTH)
}

fn lists(document: &Value, pointer: String, depth: usize) -> Vec<(String, &[Value])> {
    match document {
        Value::Array(items) if !items.is_empty() => vec![(pointer, items)],
        _ if depth == 0 => Vec::new(),
        _ => entries(document)
            .flat_map(|(name, field)| lists(field, child_pointer(&pointer, name), depth - 1))
            .collect(),
    }
}

/// Makes the reply's list of results match the request's list of items, where the recorded ones did.
fn fit_batches(recorded_reply: &Value, recorded: &Value, own: &Value, reply: &mut Value) {
    for (asked_at, asked) in lists(&recorded["body"], "/body".into(), BATCH_DEPTH) {
        let Some(own_items) = own.pointer(&asked_at).and_then(Value::as_array).filter(|own| *own != asked)
        else {
            continue;
        };
        let key = asked_at.rsplit('/').next().unwrap_or_default();
        for (at, results) in outer_lists(recorded_reply) {
            let shares_a_value = || {
                leaves(&results[0])
                    .iter()
                    .any(|result| leaves(&asked[0]).iter().any(|item| item.value == result.value))
            };
            if results.len() != asked.len()
                || !(asked.len() > 1 || shares_a_value() || results[0].get("index").is_some())
            {
                continue;
            }
            let result_of = |(index, item): (usize, &Value)| {
                let like = asked.iter().position(|known| known == item).unwrap_or(index.min(asked.len() - 1));
                let (mut result, mut substitution) =
                    (Value::from_iter([(key, results[like].clone())]), Substitution::default());
                substitution.add_differences(key, &asked[like], item);
                substitution.add("index", &like.into(), &index.into());
                substitution.apply(&mut result);
                result[key].take()
            };
            if let Some(list) = reply.pointer_mut(&at) {
                *list = own_items.iter().enumerate().map(result_of).collect();
            }
        }
    }
}

/// Puts the request's own values where the recorded reply had those of the recorded request.
pub fn fit_to_request(reply: &mut Value, recorded: &Value, own: &Value) {
    let (recorded_reply, mut substitution) = (reply.clone(), Substitution::default());
    substitution.add_differences("", recorded, own);
    substitution.apply(reply);
    fit_batches(&recorded_reply, recorded, own, reply);
}

/// Returns the fields that a write sets, without any wrapper such as `{"ticket": {…}}`.
pub fn written_fields<'a>(fields: &'a Value, subject: &Subject) -> &'a Value {
    let body = &fields["body"];
    let noun = subject.address.noun();
    let is_wrapped =
        entries(body).count() == 1 && entries(body).all(|(name, _)| name == noun || name == "data");
    entries(body).map(|(_, inner)| inner).find(|inner| is_wrapped && inner.is_object()).unwrap_or(body)
}

/// Whether a read asks for a page other than the first.
pub fn is_later_page(query: &Value) -> bool {
    entries(query).any(|(name, value)| match (name.as_str(), &*to_text(value)) {
        (_, "" | "null") => false,
        ("page", number) => !["0", "1"].contains(&number),
        ("offset", number) => number != "0",
        _ => is_listed(PAGE_PARAMETERS, name),
    })
}

/// Whether an item fits the query, in each parameter that names one of its fields.
pub fn fits_query(item: &Value, query: &Value) -> bool {
    entries(query).all(|(name, wanted)| {
        let named = |(own, field): &(&String, &Value)| {
            *own == name || (*own != "id" && names_the_same(own, name) && !field.is_object())
        };
        let is_filter = (wanted.is_string() || wanted.is_number()) && !is_listed(NO_FILTER, &to_text(wanted));
        !is_filter
            || entries(item).find(named).is_none_or(|(_, field)| {
                field.is_object() || field.is_array() || to_text(field) == to_text(wanted)
            })
    })
}

/// Puts a request's values into an example, in the fields of the same names.
pub fn fit_example(reply: &mut Value, fields: &Value, subject: &Subject, is_read: bool) {
    let noun = subject.address.noun();
    if is_read && subject.address.id.is_none() {
        return edit_list(reply, noun, |items| {
            items.retain(|item| fits_query(item, &fields["query"]) && !is_later_page(&fields["query"]))
        });
    }
    let Some(item) = reply.pointer_mut(&item_pointer(reply, noun)) else { return };
    let mut parameters = fields["path"].clone();
    // A parameter called `id` names the parent in `/tickets/{id}/comments`, and not the comment.
    if let Value::Object(parameters) = &mut parameters {
        parameters.remove("id");
    }
    merge(item, &parameters, false);
    merge(item, written_fields(fields, subject), false);
    if let Some((id, name)) = subject.address.id.as_ref().zip(id_field(item, noun).map(String::from)) {
        item[&name] = as_type_of(&id.as_str().into(), &item[&name]).unwrap_or_else(|| id.as_str().into());
    }
}
