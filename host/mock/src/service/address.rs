//! Works out what a request asks for: its fields, what it is about, and what it does to that.

use bulwark_common::http::{Request, fields_to_json};
use bulwark_common::json::{entries, to_text};
use bulwark_common::text::is_listed;
use bulwark_core::Target;
use bulwark_core::route::RoutedRequest;
use bulwark_protocols::jsonrpc;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

const UPDATING_VERBS: &str = "update set edit modify change put patch";
const DELETING_VERBS: &str = "delete remove";

/// A collection such as `/refunds`, or one item of it.
#[derive(Debug, Clone, PartialEq)]
pub struct Address {
    pub collection: String,
    pub id: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Verb {
    /// It creates something if its reply has a new id, and otherwise acts on what it names.
    Post,
    Update,
    Delete,
}

/// What a request is about.
pub struct Subject {
    pub address: Address,
    /// The item that the address lies below, as `/tickets/7` for `/tickets/7/comments`.
    pub parent: Option<Address>,
    pub verb: Verb,
}

impl Address {
    /// Returns the last part of the collection's path, in the singular.
    pub fn noun(&self) -> &str {
        self.collection.rsplit('/').next().unwrap_or_default().trim_end_matches('s')
    }
}

/// Nests a form's fields, so that `metadata[order]` is read as JSON would spell it.
fn nested(flat: Value) -> Value {
    let mut whole = json!({});
    for (name, value) in entries(&flat) {
        let mut place = &mut whole;
        for key in name.split(['[', ']']).filter(|key| !key.is_empty()) {
            if !place.is_object() {
                *place = json!({});
            }
            place = &mut place[key];
        }
        *place = value.clone();
    }
    whole
}

/// Returns a request's `path` parameters, its `query` and its `body`. A tool's arguments count as the body.
pub fn request_fields(request: &Request, params: &[(String, String)]) -> Value {
    let body = match request.json() {
        Some(json) if jsonrpc::is_tool_call(&json) => json["params"]["arguments"].clone(),
        Some(json) if jsonrpc::is_message(&json) => json["params"].clone(),
        Some(json) if json["query"].is_string() && json["variables"].is_object() => json["variables"].clone(),
        Some(json) => json,
        None => request.form().map_or_else(|| request.text().into(), nested),
    };
    let path: Value = params.iter().map(|(name, value)| (name.clone(), json!(value))).collect();
    json!({"path": path, "query": nested(fields_to_json(request.path_and_query().1.as_bytes())), "body": body})
}

impl Subject {
    /// `fields` are the request's, as [`request_fields`] gives them.
    pub fn of(target: &Target, routed: &RoutedRequest, fields: &Value) -> Self {
        let endpoint = &target.endpoints[routed.endpoint];
        if target.services[routed.service].is_tools() || !endpoint.body.is_null() {
            return Self::of_tool(&endpoint.name, &fields["body"]);
        }
        let path = percent_decode_str(routed.request.path_and_query().0).decode_utf8_lossy();
        let path = path.trim_end_matches('/').trim_end_matches(".json");
        let verb = match routed.request.method.as_str() {
            "PUT" | "PATCH" => Verb::Update,
            "DELETE" => Verb::Delete,
            _ => Verb::Post,
        };
        let whole = Address { collection: path.into(), id: None };
        let item = routed.params.last().and_then(|(_, id)| {
            let (collection, below) = path.rsplit_once(&format!("/{id}"))?;
            Some((Address { collection: collection.into(), id: Some(id.clone()) }, below.is_empty()))
        });
        match item {
            Some((address, true)) => Self { address, parent: None, verb },
            item => Self { address: whole, parent: item.map(|(parent, _)| parent), verb },
        }
    }

    /// Reads a name such as `update_ticket` as a verb and a collection.
    fn of_tool(name: &str, arguments: &Value) -> Self {
        let (verb, rest) = name.split_once('_').unwrap_or(("", name));
        let noun = rest.rsplit('_').next().unwrap_or_default();
        let noun = noun.trim_end_matches('s');
        let is_id = |name: &&String| {
            ["id".into(), format!("{noun}id")].contains(&name.to_lowercase().replace('_', ""))
        };
        let id = entries(arguments).find(|(name, _)| is_id(name)).map(|(_, id)| to_text(id));
        let verb = match verb {
            _ if is_listed(UPDATING_VERBS, verb) => Verb::Update,
            _ if is_listed(DELETING_VERBS, verb) => Verb::Delete,
            _ => Verb::Post,
        };
        Self { address: Address { collection: noun.into(), id }, parent: None, verb }
    }
}
