//! Picks the template for a request to a simulated service, and makes the answer from it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use bulwark_common::http::{Effect, Head, Headers, Reply};
use bulwark_common::json::{items, to_text};
use bulwark_common::seed::Digest;
use bulwark_core::Target;
use bulwark_core::cassette::Recording;
use bulwark_core::route::RoutedRequest;
use bulwark_redact::SECRET_STAND_IN;
use itertools::Itertools;
use serde_json::{Value, json};

use super::address::{Subject, request_fields};
use super::changes::{Change, ChangeKind, Reading};
use super::documents::{Document, id_field, id_of, item_pointer, list_pointer, merge};
use super::fitting::{fit_example, fit_to_request, renew_header_tokens, renew_tokens, written_fields};
use super::templates::{self, Recorded, Template, made_id, mentions, request_words};
use crate::answer::Answer;
use crate::ids::IdSource;
use crate::substitution::Substitution;
use crate::words::likeness;

pub struct SimulatedService {
    templates: Vec<Template>,
    /// The indexes of each endpoint's templates.
    by_endpoint: BTreeMap<usize, Vec<usize>>,
    /// For each endpoint that lists items, one of those.
    usual_items: BTreeMap<usize, Value>,
}

#[derive(Default)]
pub struct ServiceState {
    changes: Vec<Change>,
    /// The templates that have answered.
    used: BTreeSet<usize>,
    /// How often each request has been answered, by the first of the templates that take turns at it.
    turns: BTreeMap<(Digest, usize), usize>,
}

/// A request, with the template that is to answer it.
struct Exchange<'a> {
    subject: Subject,
    fields: Value,
    index: usize,
    template: &'a Template,
    /// Whether the template is a recording of this very request.
    is_recorded: bool,
    is_first_use: bool,
    is_put: bool,
}

fn replace_with(reply: &mut Reply, status: u16, json: &Value) {
    reply.head = Head { status, headers: Headers::content_type("application/json") };
    reply.chunks = vec![(0, json.to_string().into())];
}

fn not_found(reply: &mut Reply) {
    replace_with(reply, 404, &json!({"error": {"code": "not_found", "message": "Not found."}}));
}

impl SimulatedService {
    pub fn learn(
        target: &Target,
        service: usize,
        recordings: Vec<(usize, Recording, RoutedRequest)>,
    ) -> Self {
        let templates = templates::learn(target, service, recordings);
        let (mut by_endpoint, mut usual_items) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
        for (index, Template { endpoint, json, recorded, .. }) in templates.iter().enumerate() {
            by_endpoint.entry(*endpoint).or_default().push(index);
            let noun = recorded.as_ref().map_or("", |recorded| recorded.subject.address.noun());
            if let Some(item) = list_pointer(json, noun).and_then(|at| items(json.pointer(&at)?).next()) {
                usual_items.entry(*endpoint).or_insert_with(|| item.clone());
            }
        }
        Self { templates, by_endpoint, usual_items }
    }

    pub fn answer(
        &self,
        state: &mut ServiceState,
        routed: &RoutedRequest,
        target: &Target,
        ids: &mut IdSource,
    ) -> Result<Answer, String> {
        let (endpoint, request) = (&target.endpoints[routed.endpoint], &routed.request);
        let Some(own) = self.by_endpoint.get(&routed.endpoint) else {
            return Err(
                "no call to it was recorded; record a task that calls it, or give it a `reply` as an example"
                    .into(),
            );
        };
        let cassette = target.services[routed.service].cassette.as_ref();
        let same = cassette.and_then(|cassette| cassette.find(request)).unwrap_or_default();
        let is_same =
            |index: &usize| self.recorded(*index).is_some_and(|recorded| same.contains(&recorded.number));
        let fields = request_fields(request, &routed.params);
        let alike = match own.iter().copied().filter(is_same).collect_vec() {
            exact if exact.is_empty() => self.nearest(own, &fields),
            exact => exact,
        };
        let index = self.in_turn(state, &alike, request.content_digest());
        let (subject, template) = (Subject::of(target, routed, &fields), &self.templates[index]);
        let exchange = Exchange {
            subject,
            fields,
            index,
            template,
            is_recorded: is_same(&index),
            is_first_use: state.used.insert(index),
            is_put: request.method == "PUT",
        };
        let recorded = template.reply.reply_to(request, endpoint.latency_ms);
        let (mut reply, document) = (recorded.clone(), Document::of(&recorded));
        let (is_read, is_recorded) = (endpoint.effect == Effect::Read, exchange.is_recorded);
        let mut json = template.json.clone();
        match &template.recorded {
            Some(recorded) => fit_to_request(&mut json, &recorded.fields, &exchange.fields),
            None if reply.head.is_success() => {
                fit_example(&mut json, &exchange.fields, &exchange.subject, is_read)
            }
            None => {}
        }
        if !exchange.is_first_use && (request.method != "GET" || json.get("access_token").is_some()) {
            renew_tokens(&mut json, || ids.serial());
            if reply.head.headers.fields().iter().any(|(_, value)| value.contains(SECRET_STAND_IN)) {
                reply.head.headers = renew_header_tokens(&reply.head.headers, ids.serial());
            }
        }
        let keeps_id = exchange.is_first_use && (is_recorded || self.is_unshown_example(template));
        let exists = if is_read {
            self.read(state, &exchange, &mut json)
        } else {
            write(state, exchange, keeps_id, &mut json, &mut reply, ids)
        };
        match (exists, document) {
            (Some(false), _) if reply.head.is_success() => not_found(&mut reply),
            (Some(true), _) if reply.head.status == 404 => replace_with(&mut reply, 200, &json),
            (_, Some(document)) if json != document.json => document.write(json, &mut reply),
            _ => {}
        }
        let is_exact = is_recorded && (&reply.head, &reply.chunks) == (&recorded.head, &recorded.chunks);
        Ok(Answer { reply, is_exact, choice: None })
    }

    /// Whether a template is an example whose id no other example has, so that it is free for what it creates.
    fn is_unshown_example(&self, template: &Template) -> bool {
        let id = template.json.pointer(&item_pointer(&template.json, "")).and_then(|item| id_of(item, ""));
        let mut others = self.templates.iter().filter(|other| other.endpoint != template.endpoint);
        template.recorded.is_none() && id.is_some_and(|id| others.all(|other| !mentions(&other.json, &id)))
    }

    fn recorded(&self, index: usize) -> Option<&Recorded> {
        self.templates[index].recorded.as_ref()
    }

    /// Lists the recordings of the one request that is most like this. An error answers only if all are errors.
    fn nearest(&self, own: &[usize], fields: &Value) -> Vec<usize> {
        let words = request_words(fields);
        let score = |index: &&usize| {
            let alike = self.recorded(**index).map(|recorded| likeness(&words, &recorded.words));
            (self.templates[**index].reply.reply.head.is_success(), alike, Reverse(**index))
        };
        let digest = |index: usize| self.recorded(index).map(|recorded| recorded.digest);
        let best = own.iter().max_by_key(score).and_then(|best| digest(*best));
        own.iter().copied().filter(|index| digest(*index) == best).collect()
    }

    /// Picks among the recordings of one request. Those whose earlier writes match the trial's take turns, and
    /// the last of them then repeats.
    fn in_turn(&self, state: &mut ServiceState, alike: &[usize], request: Digest) -> usize {
        let is_made = |write: &&usize| state.changes.iter().any(|change| change.template == **write);
        let mut fitting = alike.iter().copied().max_set_by_key(|index| {
            let after = self.recorded(*index).map_or(&[][..], |recorded| &recorded.after);
            let made = after.iter().filter(is_made).count();
            (Reverse(after.len() - made), made)
        });
        let file = |index: usize| self.recorded(index).map(|recorded| &recorded.file);
        let first = fitting[0];
        fitting.retain(|index| file(*index) == file(first));
        let turn = *state.turns.entry((request, first)).and_modify(|turn| *turn += 1).or_default();
        fitting[turn.min(fitting.len() - 1)]
    }

    /// Makes a read's reply show the trial's writes, and no others. Returns whether its item exists, if they say.
    fn read(&self, state: &ServiceState, exchange: &Exchange, json: &mut Value) -> Option<bool> {
        let Exchange { subject, fields, template, .. } = exchange;
        let after = template.recorded.as_ref().map_or(&[][..], |recorded| &recorded.after);
        let is_shown = |change: &&Change| change.is_as_recorded && after.contains(&change.template);
        let writes = || after.iter().filter_map(|index| Some((*index, self.recorded(*index)?)));
        let recorded_id =
            template.recorded.as_ref().and_then(|recorded| recorded.subject.address.id.as_ref());
        let is_missing = template.reply.reply.head.status == 404;
        let mut reading = Reading {
            subject,
            query: &fields[if fields["body"].is_object() { "body" } else { "query" }],
            json: if is_missing { json!({}) } else { json.clone() },
            exists: None,
            is_of_another: is_missing
                || writes()
                    .all(|(_, write)| write.made_id.is_none() || write.made_id.as_ref() != recorded_id),
            usual_item: self.usual_items.get(&template.endpoint).unwrap_or(&Value::Null),
        };
        for (_, write) in writes().filter(|(index, _)| {
            !state.changes.iter().filter(is_shown).any(|change| change.template == *index)
        }) {
            reading.undo(write);
        }
        state.changes.iter().filter(|change| !is_shown(change)).for_each(|change| reading.show(change));
        if !is_missing || reading.exists == Some(true) {
            *json = reading.json;
        }
        reading.exists
    }
}

/// Notes what a write changes, and gives what it creates an id of its own unless it `keeps_id`.
/// Returns `Some(false)` if its item is gone.
fn write(
    state: &mut ServiceState,
    exchange: Exchange,
    keeps_id: bool,
    json: &mut Value,
    reply: &mut Reply,
    ids: &mut IdSource,
) -> Option<bool> {
    let Exchange { subject, fields, index, template, is_recorded, is_first_use, is_put } = exchange;
    let latest = state
        .changes
        .iter()
        .rfind(|change| subject.address.id.is_some() && change.address == subject.address);
    let is_as_recorded = is_recorded && is_first_use;
    // A PUT may make the item again.
    if latest.is_some_and(|change| change.kind == ChangeKind::Deleted) && !is_put && !is_as_recorded {
        return Some(false);
    }
    if !reply.is_carried_out() {
        return None;
    }
    // The reply to a change of an item shows the trial's earlier writes to it too.
    let earlier = state.changes.iter().filter(|change| {
        !is_as_recorded && subject.address.id.is_some() && change.address == subject.address
    });
    if let Some(item) = json
        .pointer_mut(&item_pointer(json, subject.address.noun()))
        .filter(|_| earlier.clone().next().is_some())
    {
        earlier.for_each(|change| merge(item, &change.fields, false));
        merge(item, written_fields(&fields, &subject), false);
    }
    let mut made = template
        .recorded
        .as_ref()
        .map_or_else(|| made_id(&subject, &fields, json), |recorded| recorded.made_id.clone());
    let noun = subject.address.noun();
    let item = json.pointer_mut(&item_pointer(json, noun))?;
    if let Some((old, name)) = made.clone().zip(id_field(item, noun).map(String::from)).filter(|_| !keeps_id)
    {
        let (new, mut substitution) = (
            ids.like(&template.json.pointer(&item_pointer(&template.json, noun))?[&name]),
            Substitution::default(),
        );
        substitution.add("", &old.as_str().into(), &new);
        (made, item[&name]) = (Some(to_text(&new)), new.clone());
        substitution.apply(json);
        let moved = |value: &str| {
            value.strip_suffix(&format!("/{old}")).map(|start| format!("{start}/{}", to_text(&new)))
        };
        reply.head.headers = reply.head.headers.map(|_, value| moved(value).unwrap_or(value.into()));
    }
    state.changes.push(Change::new(subject, &fields, json, made, index, is_as_recorded));
    None
}
