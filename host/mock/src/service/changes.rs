//! What a trial's writes have changed, and how a later read shows that.

use bulwark_common::json::{entries, to_text};
use bulwark_common::text::is_listed;
use serde_json::{Value, json};

use super::address::{Address, Subject, Verb};
use super::documents::{edit_list, id_of, item_pointer, listed_nouns, merge};
use super::fitting::{fits_query, is_later_page, written_fields};
use super::templates::{Recorded, mentions};

/// Fields that a service changes by itself after a write, so that a later read knows them better.
const MOVING_FIELDS: &str = "status state";

/// One write that took effect.
pub struct Change {
    /// The item that it made, changed or deleted. One that was made with no id has only its collection.
    pub address: Address,
    pub parent: Option<Address>,
    pub kind: ChangeKind,
    /// The last part of its path and the names around its item, in lower case, as in `chat.postmessage`.
    name: String,
    /// The fields that the request set.
    pub fields: Value,
    /// The item as the reply gave it.
    pub item: Value,
    /// The index of the template that answered it.
    pub template: usize,
    /// Whether it was that recording over again, so that the reads recorded after it show it already.
    pub is_as_recorded: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ChangeKind {
    Created,
    Updated,
    Deleted,
}

/// A read's reply while changes are applied to it.
pub struct Reading<'a> {
    pub subject: &'a Subject,
    /// The read's parameters, which may filter a list.
    pub query: &'a Value,
    pub json: Value,
    /// Whether the item that is read exists. It is `None` unless a write has decided that.
    pub exists: Option<bool>,
    /// Whether the reply is a recording of another item, whose fields say nothing of this one.
    pub is_of_another: bool,
    /// An item of this endpoint's lists, which gives a new one the fields that it lacks.
    pub usual_item: &'a Value,
}

impl Change {
    /// `made_id` is the id that the reply gave a new item.
    pub fn new(
        subject: Subject,
        fields: &Value,
        reply: &Value,
        made_id: Option<String>,
        template: usize,
        is_as_recorded: bool,
    ) -> Self {
        let pointer = item_pointer(reply, subject.address.noun());
        let item = reply.pointer(&pointer).cloned().unwrap_or_default();
        let name = format!("{}{pointer}", subject.address.noun()).to_lowercase();
        let fields = written_fields(fields, &subject).clone();
        let Subject { mut address, parent, verb } = subject;
        let is_about_parent = parent.as_ref().is_some_and(|parent| parent.id == id_of(&item, parent.noun()));
        let kind = match verb {
            Verb::Delete => ChangeKind::Deleted,
            Verb::Post if made_id.is_some() || (address.id.is_none() && !is_about_parent) => {
                ChangeKind::Created
            }
            _ => ChangeKind::Updated,
        };
        if kind == ChangeKind::Created {
            address.id = made_id.or_else(|| id_of(&item, address.noun()));
        }
        Self { address, parent, kind, name, fields, item, template, is_as_recorded }
    }

    /// Sets in `item` what this write set. The service's own reply is the last word on those fields.
    fn apply_to(&self, item: &mut Value, adds: bool) {
        merge(item, &self.fields, adds);
        let names = entries(&self.item).map(|(name, _)| name);
        let is_whole = self.kind == ChangeKind::Updated && id_of(&self.item, self.address.noun()).is_some();
        let echoed = names
            .filter(|name| (is_whole && is_listed(MOVING_FIELDS, name)) || self.fields.get(name).is_some());
        merge(item, &echoed.map(|name| (name.clone(), self.item[name].clone())).collect(), false);
    }

    /// Returns the item that it created, as a read would give it.
    fn new_item(&self, usual: &Value) -> Value {
        let mut item = if usual.is_object() { usual.clone() } else { json!({}) };
        merge(&mut item, &self.fields, true);
        merge(&mut item, &self.item, true);
        item
    }
}

impl Reading<'_> {
    fn noun(&self) -> &str {
        self.subject.address.noun()
    }

    fn item(&mut self) -> &mut Value {
        let pointer = item_pointer(&self.json, self.noun());
        self.json.pointer_mut(&pointer).expect("it was found there")
    }

    fn edit_list(&mut self, edit: impl FnOnce(&mut Vec<Value>)) {
        if self.subject.address.id.is_none() {
            edit_list(&mut self.json, self.subject.address.noun(), edit);
        }
    }

    /// Takes out what a recorded write did, since this trial has not made that write.
    pub fn undo(&mut self, write: &Recorded) {
        let (noun, asked) = (self.subject.address.noun(), &self.subject.address);
        if let Some(id) = &write.made_id {
            if asked.id.as_ref() == Some(id) {
                self.exists = Some(false);
            }
            return self.edit_list(|items| items.retain(|item| id_of(item, noun).as_ref() != Some(id)));
        }
        if let (Verb::Delete, Some(id)) = (write.subject.verb, &write.subject.address.id) {
            // No recording has the item, so all that is known of it is its id.
            let mut item = if self.usual_item.is_object() { self.usual_item.clone() } else { json!({}) };
            merge(&mut item, &json!({"id": id}), true);
            if write.subject.address == *asked {
                self.exists = Some(true);
                return merge(&mut self.json, &json!({"id": id}), true);
            }
            let is_its_list = write.subject.address.collection == asked.collection;
            return self.edit_list(|items| {
                if is_its_list && items.iter().all(|known| id_of(known, noun).as_ref() != Some(id)) {
                    items.push(item);
                }
            });
        }
        let written = written_fields(&write.fields, &write.subject);
        let shows = |item: &Value, name: &String, value: &Value| {
            item.get(name).is_some_and(|own| to_text(own) == to_text(value))
        };
        if write.subject.address != *asked {
            return;
        } else if write.subject.verb == Verb::Post && asked.id.is_none() {
            let is_it = |item: &Value| {
                entries(written).next().is_some()
                    && entries(written).all(|(name, value)| shows(item, name, value))
            };
            return self.edit_list(|items| items.retain(|item| !is_it(item)));
        }
        // No recording has the values from before the write, so they are left empty.
        let item = self.item();
        for (name, value) in entries(written).filter(|(name, _)| *name != "id") {
            if shows(item, name, value) {
                item[name] = emptied(&item[name]);
            }
        }
    }

    /// Makes the reply show a write of this trial.
    pub fn show(&mut self, change: &Change) {
        let (asked, noun) = (&self.subject.address, self.subject.address.noun());
        // An API that is not REST names the kind of item in its list, as `issues` for `createIssue`.
        let is_same_kind = change.address.noun() == noun
            || listed_nouns(&self.json, noun).iter().any(|listed| change.name.contains(listed));
        let has_other_parent = change.parent.is_some()
            && change.address.collection != asked.collection
            && asked.collection.contains(char::is_numeric);
        let is_it = change.address == *asked
            || (is_same_kind && !has_other_parent && asked.id.is_some() && change.address.id == asked.id);
        let has_id = |item: &Value, id: &Option<String>| id.is_some() && id_of(item, noun) == *id;
        match change.kind {
            ChangeKind::Deleted if is_it => self.exists = Some(false),
            ChangeKind::Deleted if is_same_kind => {
                self.edit_list(|items| items.retain(|item| !has_id(item, &change.address.id)))
            }
            ChangeKind::Created if is_it && asked.id.is_some() => self.show_created(change),
            ChangeKind::Created if is_same_kind => self.list_created(change),
            ChangeKind::Updated if is_it => {
                self.exists = Some(true);
                change.apply_to(self.item(), true);
            }
            ChangeKind::Updated if change.parent.as_ref() == Some(asked) => {
                change.apply_to(self.item(), false)
            }
            ChangeKind::Updated => {
                let about = [Some(&change.address), change.parent.as_ref()]
                    .into_iter()
                    .flatten()
                    .find(|about| about.noun() == noun);
                let (id, query) = (about.and_then(|about| about.id.clone()), self.query);
                self.edit_list(|items| {
                    items
                        .iter_mut()
                        .filter(|item| has_id(item, &id))
                        .for_each(|item| change.apply_to(item, false));
                    items.retain(|item| !has_id(item, &id) || fits_query(item, query));
                });
            }
            _ => {}
        }
    }

    fn show_created(&mut self, change: &Change) {
        self.exists = Some(true);
        let is_of_another = self.is_of_another;
        let item = self.item();
        if is_of_another {
            let settled = entries(&change.item)
                .filter(|(name, _)| !is_listed(MOVING_FIELDS, name) || item.get(name).is_none());
            let settled: Value = settled.map(|(name, field)| (name.clone(), field.clone())).collect();
            merge(item, &settled, true);
        }
        change.apply_to(item, is_of_another);
    }

    fn list_created(&mut self, change: &Change) {
        let (item, noun) = (change.new_item(self.usual_item), self.subject.address.noun());
        let is_below = |parent: &Address| {
            change.parent.as_ref() == Some(parent)
                || (change.parent.is_none() && parent.id.as_ref().is_some_and(|id| mentions(&item, id)))
        };
        if self.subject.parent.as_ref().is_none_or(is_below)
            && fits_query(&item, self.query)
            && !is_later_page(self.query)
        {
            // Stripe's lists, which say that they are lists, have the newest first.
            let is_newest_first = self.json["object"] == "list";
            self.edit_list(|items| {
                items.retain(|known| change.address.id.is_none() || id_of(known, noun) != change.address.id);
                items.insert(if is_newest_first { 0 } else { items.len() }, item);
            });
        }
    }
}

fn emptied(value: &Value) -> Value {
    match value {
        Value::Bool(is_so) => (!is_so).into(),
        Value::Number(_) => 0.into(),
        Value::String(_) => "".into(),
        Value::Array(_) => json!([]),
        _ => Value::Null,
    }
}
