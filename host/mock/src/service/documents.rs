//! Finds the parts of a JSON reply: the document itself, the item or the list in it, and an item's id.

use bulwark_common::http::Reply;
use bulwark_common::json::{child_pointer, entries, to_text};
use bulwark_common::text::is_listed;
use bulwark_protocols::jsonrpc;
use serde_json::Value;

use crate::substitution::as_type_of;

/// The names of an item's own id, most usual first.
const ID_FIELDS: [&str; 6] = ["id", "Id", "ID", "uuid", "sid", "ts"];
const LIST_FIELDS: &str = "data items results result records value values entries rows nodes";
const COUNT_FIELDS: &str = "count total total_count totalCount";

/// The JSON of a reply, taken out of any event or JSON-RPC message around it.
pub struct Document {
    pub json: Value,
    /// The chunk's text before and after the message.
    around: (String, String),
    message: Value,
}

/// Pointers to where an MCP result holds its content: as JSON, and as text.
const STRUCTURED: &str = "/result/structuredContent";
const AS_TEXT: &str = "/result/content/0/text";

impl Document {
    pub fn of(reply: &Reply) -> Option<Self> {
        let text = str::from_utf8(&reply.chunks.last()?.1).ok()?;
        let start = text
            .find("data: {")
            .filter(|_| !text.trim_start().starts_with(['{', '[']))
            .map_or(0, |at| at + "data: ".len());
        let end = text.trim_end().len();
        let message: Value = serde_json::from_str(text.get(start..end)?).ok()?;
        let json = match message.pointer(AS_TEXT).and_then(Value::as_str) {
            _ if !jsonrpc::is_message(&message) => message.clone(),
            Some(text) => serde_json::from_str(text).unwrap_or_else(|_| text.into()),
            None => message["result"].clone(),
        };
        Some(Self { json, around: (text[..start].into(), text[end..].into()), message })
    }

    /// Puts other JSON in its place in the reply that it came from.
    pub fn write(mut self, json: Value, reply: &mut Reply) {
        if !jsonrpc::is_message(&self.message) {
            self.message = json;
        } else if let Some(text) = self.message.pointer_mut(AS_TEXT) {
            *text = to_text(&json).into();
            // A result that is no object is wrapped in one there.
            for pointer in [STRUCTURED.into(), format!("{STRUCTURED}/result")] {
                if let Some(copy) = self.message.pointer_mut(&pointer).filter(|copy| **copy == self.json) {
                    *copy = json.clone();
                }
            }
        } else {
            self.message["result"] = json;
        }
        if let Some((_, chunk)) = reply.chunks.last_mut() {
            *chunk = format!("{}{}{}", self.around.0, self.message, self.around.1).into();
        }
    }
}

/// Returns the name of the field that holds an item's own id. `noun` says what kind of item it is.
pub fn id_field<'a>(item: &'a Value, noun: &str) -> Option<&'a str> {
    let ids = || entries(item).filter(|(_, id)| id.is_string() || id.is_u64()).map(|(name, _)| name.as_str());
    let is_named_for_it =
        |name: &&str| name.to_lowercase().replace('_', "") == format!("{}id", noun.to_lowercase());
    let only_one = || {
        ids()
            .filter(|name| name.ends_with("_id") || name.ends_with("Id"))
            .try_fold(None, |seen, name| seen.is_none().then_some(Some(name)))?
    };
    ID_FIELDS
        .iter()
        .find_map(|usual| ids().find(|name| name == usual))
        .or_else(|| ids().find(is_named_for_it))
        .or_else(only_one)
}

pub fn id_of(item: &Value, noun: &str) -> Option<String> {
    Some(to_text(&item[id_field(item, noun)?]))
}

/// Returns the pointer to the item that a document is about: itself, or the one that it wraps.
pub fn item_pointer(document: &Value, noun: &str) -> String {
    let has_own_id = id_field(document, noun).is_some_and(|name| !name.to_lowercase().starts_with("request"));
    let is_only_item = entries(document).filter(|(_, field)| id_field(field, noun).is_some()).count() == 1;
    let is_wrapper = |(name, field): &(&String, &Value)| {
        let is_named = *name == noun || is_listed(LIST_FIELDS, name) || entries(document).count() == 1;
        // A mutation's result has the item beside a flag, as in `{"success": true, "issue": {…}}`.
        let is_beside_flags = is_only_item
            && entries(document).all(|(other, flag)| other == *name || flag.is_boolean() || flag.is_null());
        field.is_object() && (is_named || is_beside_flags)
    };
    match entries(document).find(is_wrapper).filter(|_| !has_own_id) {
        Some((name, field)) => child_pointer("", name) + &item_pointer(field, noun),
        None => String::new(),
    }
}

/// Returns the pointer to the list of items in a document.
pub fn list_pointer(document: &Value, noun: &str) -> Option<String> {
    let holds_items = |list: &Value| list.as_array().is_some_and(|items| items.iter().all(Value::is_object));
    if holds_items(document) {
        return Some(String::new());
    }
    let is_usual = |name: &str| name.trim_end_matches('s') == noun || is_listed(LIST_FIELDS, name);
    let lists = entries(document).filter(|(name, field)| holds_items(field) && *name != "errors");
    let own = lists.min_by_key(|(name, _)| !is_usual(name)).map(|(name, _)| child_pointer("", name));
    own.or_else(|| {
        let mut wrappers =
            entries(document).filter(|(name, _)| is_usual(name) || entries(document).count() == 1);
        wrappers.find_map(|(name, field)| Some(child_pointer("", name) + &list_pointer(field, noun)?))
    })
}

/// Returns the names on the way to a document's list that say what it lists, in the singular and in lower case.
pub fn listed_nouns(document: &Value, noun: &str) -> Vec<String> {
    let pointer = list_pointer(document, noun).unwrap_or_default();
    let names = pointer.split('/').filter(|name| name.len() > 1 && !is_listed(LIST_FIELDS, name));
    names.map(|name| name.trim_end_matches('s').to_lowercase()).collect()
}

/// Edits the list of items in a document, and keeps any count of them true.
pub fn edit_list(document: &mut Value, noun: &str, edit: impl FnOnce(&mut Vec<Value>)) {
    let Some(Value::Array(items)) = list_pointer(document, noun).and_then(|at| document.pointer_mut(&at))
    else {
        return;
    };
    let before = items.len() as i64;
    edit(items);
    let added = items.len() as i64 - before;
    for (_, count) in
        document.as_object_mut().into_iter().flatten().filter(|(name, _)| is_listed(COUNT_FIELDS, name))
    {
        if let Some(known) = count.as_i64().filter(|known| *known >= before) {
            *count = known.saturating_add(added).into();
        }
    }
}

/// Sets an item's fields, in the types that it has them. A field that it lacks is added only if `adds`.
pub fn merge(item: &mut Value, fields: &Value, adds: bool) {
    let Value::Object(own) = item else { return };
    for (name, field) in entries(fields) {
        match own.get_mut(name) {
            Some(inner) if inner.is_object() && field.is_object() => merge(inner, field, true),
            Some(old) => *old = as_type_of(field, old).unwrap_or_else(|| old.take()),
            None if adds => drop(own.insert(name.clone(), field.clone())),
            None => {}
        }
    }
}
