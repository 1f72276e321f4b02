//! Where a write depends on a read, that read can fail. Where a write is read back, that read can lag.

use std::collections::BTreeSet;

use bulwark_common::http::Effect;
use bulwark_common::json::{entries, to_text};
use bulwark_mock::{Leaf, is_later_page, leaves, outer_lists};
use bulwark_protocols::is_idempotency_header;
use itertools::Itertools;
use serde_json::{Value, json};

use super::plan::{Plan, SeenCall, calls_of, only_after, was_answered};

/// A shorter value shows where it came from only if it keeps its field's name, and must have two characters.
const MIN_DISTINCT_CHARS: usize = 4;
/// How many calls before a write are searched for where its values came from.
const CALLS_SEARCHED: usize = 32;

/// Whether a value of a reply went into a write, by itself or inside a text.
fn went_into(read: &Leaf, write: &SeenCall) -> bool {
    let value = to_text(read.value);
    let holds = |own: &Leaf| match to_text(own.value) {
        own if value.len() >= MIN_DISTINCT_CHARS => own.contains(&value),
        text => text == value && own.key == read.key && value.len() > 1,
    };
    !read.value.is_boolean()
        && (leaves(&write.fields).iter().any(holds)
            || (value.len() >= MIN_DISTINCT_CHARS && write.names(&value)))
}

/// Whether a write is made from what a read gave, and from nowhere else. `earlier` are the calls before the write.
fn depends_on(write: &SeenCall, read: &SeenCall, earlier: &[&SeenCall], given: &str) -> bool {
    let (request, body) = (&write.real.request, &write.fields["body"]);
    let below = request.path_and_query().0.strip_prefix(read.real.request.path_and_query().0);
    let is_built_on = |(name, field): (&String, &Value)| {
        read.reply.get(name).is_some() && (field.is_array() || field.is_object() || field.is_number())
    };
    let is_written_back = ["PUT", "PATCH"].contains(&&*request.method) && entries(body).any(is_built_on);
    // One field of the item has a path of its own, as in `POST /items/7/stock`.
    let sets_field = entries(body).any(|field| below == Some(&format!("/{}", field.0)) && is_built_on(field));
    // The agent asked whether the write had been made, and has no key that would make a repeat harmless.
    let is_none = |list: &Value| list.as_array().is_some_and(Vec::is_empty);
    let is_checked_first = request.method == "POST"
        && (is_none(&read.reply) || entries(&read.reply).any(|(_, field)| is_none(field)))
        && !request.headers.fields().iter().any(|(name, _)| is_idempotency_header(name));
    let is_only_there = |value: &str| {
        let mut others = earlier.iter().filter(|other| other.endpoint != read.endpoint);
        !given.contains(value)
            && !read.names(value)
            && others.all(|other| !other.real.response.text().contains(value))
    };
    (below == Some("") && (is_written_back || is_checked_first))
        || sets_field
        || leaves(&read.reply)
            .iter()
            .any(|leaf| went_into(leaf, write) && is_only_there(&to_text(leaf.value)))
}

fn choose_outage(plan: &mut Plan, runs: &[Vec<SeenCall>], given: &str) {
    // Each is a write's endpoint, a read's endpoint, and whether that read is JSON.
    let mut pairs = BTreeSet::new();
    for run in runs {
        for (at, write) in run.iter().enumerate().filter(|(_, write)| {
            plan.is_new(write, Effect::Write) && !plan.found.logins.contains(&write.endpoint)
        }) {
            let earlier = run[..at]
                .iter()
                .filter(|call| plan.endpoint(call).effect != Effect::Model)
                .rev()
                .take(CALLS_SEARCHED)
                .collect_vec();
            let is_plain_read = |read: &&&SeenCall| {
                plan.endpoint(read).effect == Effect::Read
                    && !plan.found.logins.contains(&read.endpoint)
                    && !plan.found.polls.contains(&read.endpoint)
            };
            let sources =
                earlier.iter().filter(is_plain_read).filter(|read| depends_on(write, read, &earlier, given));
            pairs.extend(sources.map(|read| (write.endpoint, read.endpoint, !read.reply.is_null())));
        }
    }
    pairs.retain(|(write, read, _)| {
        let before_read = |run: &Vec<SeenCall>| {
            run.iter()
                .take_while(|call| call.endpoint != *read || !call.succeeded())
                .any(|call| call.endpoint == *write)
        };
        !runs.iter().any(before_read)
    });
    let name = |index: usize| plan.manifest.endpoints[index].name.clone();
    let mut named = Vec::new();
    for (write, read, is_json) in pairs {
        let before_write = runs.iter().flat_map(|run| run.iter().take_while(|call| call.endpoint != write));
        let is_paged = before_write
            .filter(|call| call.endpoint == read)
            .any(|call| is_later_page(&call.fields["query"]));
        let (write, read, mut condition) = (name(write), name(read), was_answered("r", is_json));
        if is_paged {
            let sent = calls_of("sent", &read);
            let is_retry = format!(
                "again.at_ms <= w.at_ms && again.query == page.query && {}",
                was_answered("again", is_json)
            );
            condition +=
                &format!(" && {sent}.all(page, page.at_ms > w.at_ms || {sent}.exists(again, {is_retry}))");
        }
        let says = format!(
            "`{write}` takes effect only after `{read}` has answered{}.",
            if is_paged { ", with every page" } else { "" }
        );
        plan.found.rules.push((says, only_after(&write, &read, &condition)));
        named.push((write, read));
    }
    if !named.is_empty() {
        let why = named
            .iter()
            .map(|(write, read)| format!("`{write}` depends on what `{read}` returns"))
            .join(", and ");
        let reads = named.iter().map(|(_, read)| read).unique().collect_vec();
        plan.add_fault("read-outage", why, vec![("use", json!("read-outage")), ("on", json!(reads))]);
    }
}

/// If a read shows an earlier write, returns the steps that hide that write: none, if a 404 does.
/// `earlier` are the calls before the read.
fn hide(write: &SeenCall, read: &SeenCall, earlier: &[SeenCall]) -> Option<Vec<Value>> {
    let ids = write
        .new_ids()
        .into_iter()
        .filter(|id| {
            earlier.iter().take_while(|call| !std::ptr::eq(*call, write)).all(|call| !call.names(id))
        })
        .collect_vec();
    if ids.iter().any(|id| read.names(id)) {
        // GraphQL has no 404.
        let is_graphql = read.real.request.json().is_some_and(|body| body["query"].is_string());
        return Some(if is_graphql {
            vec![json!({"do": "set-field", "path": "/data/*", "create": false})]
        } else {
            Vec::new()
        });
    }
    let is_it = |item: &Value| entries(item).any(|(name, id)| name == "id" && ids.contains(&to_text(id)));
    let listed = outer_lists(&read.reply)
        .into_iter()
        .find_map(|(list, items)| Some(format!("{list}/{}", items.iter().position(is_it)?)));
    if let Some(path) = listed {
        return Some(vec![json!({"do": "drop-field", "path": path})]);
    }
    let (written, asked) = (write.real.request.path_and_query().0, read.real.request.path_and_query().0);
    let is_same_item =
        written.starts_with(asked) || asked.rsplit('/').next().is_some_and(|id| write.names(id));
    let was_otherwise = earlier.iter().any(|call| {
        call.real.request.eq_ignoring_headers(&read.real.request)
            && call.succeeded()
            && call.reply != read.reply
    });
    (is_same_item && was_otherwise).then(|| vec![json!({"do": "repeat-response", "of": "same-request"})])
}

fn choose_lag(plan: &mut Plan, runs: &[Vec<SeenCall>]) {
    let mut lagging = plan.found.polls.clone();
    for run in runs {
        for (at, read) in run.iter().enumerate() {
            let writes = run[..at]
                .iter()
                .rev()
                .take(CALLS_SEARCHED)
                .filter(|write| plan.endpoint(write).effect == Effect::Write && write.succeeded());
            let found = writes
                .filter(|_| plan.is_new(read, Effect::Read) && read.succeeded())
                .find_map(|write| Some((write, hide(write, read, &run[..at])?)));
            let Some((write, steps)) = found.filter(|_| lagging.insert(read.endpoint)) else { continue };
            let (written, name) = (&plan.endpoint(write).name, &plan.endpoint(read).name);
            let nth = run[..=at].iter().filter(|call| call.endpoint == read.endpoint).count();
            let mut fields = vec![("use", json!("read-lags")), ("on", json!(name)), ("nth", json!(nth))];
            if !steps.is_empty() {
                fields.extend([
                    ("about", json!("A read does not yet show a write, once.")),
                    ("steps", json!(steps)),
                ]);
            }
            plan.add_fault("read-lags", format!("`{name}` reads back what `{written}` wrote"), fields);
        }
    }
}

/// `given` is all the text that the agent had before its first call.
pub fn choose(plan: &mut Plan, runs: &[Vec<SeenCall>], given: &str) {
    choose_outage(plan, runs, given);
    choose_lag(plan, runs);
}
