//! Where the agent sends a batch, one item of it can fail while the others go through.

use bulwark_common::http::Effect;
use bulwark_common::json::{child_pointer, entries};
use bulwark_common::text::is_listed;
use bulwark_mock::{leaves, outer_lists};
use itertools::Itertools;
use serde_json::{Value, json};

use super::plan::{Plan, SeenCall, calls_of, field_of};

/// Fields of one item's result that say how it ended.
const FLAG_FIELDS: &str = "ok success succeeded successful accepted";
const STATUS_FIELDS: &str = "status state result outcome code status_code statuscode";
/// Parts of the names of fields, of a result or of the whole reply, that hold its failures.
const FAILURE_NAMES: [&str; 4] = ["error", "fail", "reject", "unprocessed"];
const MESSAGE: &str = "The item could not be processed. Try it again.";

fn is_one_of(list: &str, key: &str) -> bool {
    is_listed(list, &key.to_lowercase())
}

fn holds_failures(key: &str) -> bool {
    FAILURE_NAMES.iter().any(|part| key.to_lowercase().contains(part))
}

/// Writes CEL for a result like `recorded` that says that its item failed, and notes whether any field says so.
/// `item` is the recorded item, and `own` is CEL for the one that fails.
fn failed_result(key: &str, recorded: &Value, (item, own): (&Value, &str), says_so: &mut bool) -> String {
    let failure = match recorded {
        Value::Bool(true) if is_one_of(FLAG_FIELDS, key) => Some(json!(false)),
        Value::Number(code)
            if is_one_of(STATUS_FIELDS, key) && code.as_u64().is_some_and(|code| code / 100 == 2) =>
        {
            Some(json!(503))
        }
        Value::String(status) if is_one_of(STATUS_FIELDS, key) => {
            Some(json!(if *status == status.to_uppercase() { "FAILED" } else { "failed" }))
        }
        Value::Null if holds_failures(key) => Some(json!(MESSAGE)),
        _ => None,
    };
    *says_so |= failure.is_some();
    let echoed = || {
        leaves(item).into_iter().find(|leaf| leaf.value == recorded && leaf.pointer.matches('/').count() < 2)
    };
    match (failure, recorded) {
        (Some(failure), _) => failure.to_string(),
        (_, Value::Object(fields)) => {
            let mut field = |(name, field): (&String, &Value)| {
                format!("{}: {}", json!(name), failed_result(name, field, (item, own), says_so))
            };
            format!("{{{}}}", fields.iter().map(&mut field).join(", "))
        }
        _ => echoed().map_or("null".into(), |leaf| field_of(own, &leaf.pointer)),
    }
}

/// Returns the steps that make a reply say that the last item failed, if the reply has a way to say that.
fn report_failure(reply: &Value, items: &[Value], own: &str) -> Option<Vec<Value>> {
    let results = outer_lists(reply).into_iter().find(|(_, results)| results.len() == items.len());
    let mut says_so = false;
    let last = (items.last()?, own);
    let failed = results
        .as_ref()
        .and_then(|(_, results)| Some(failed_result("", results.last()?, last, &mut says_so)));
    let set = |path: String, value: Value| json!({"do": "set-field", "path": path, "value": value});
    let append = |list: &str| set(format!("{list}/-"), json!({"expr": failed.as_deref().unwrap_or(own)}));
    let mut steps = Vec::from_iter(results.iter().filter(|_| says_so).map(|(list, _)| append(list)));
    for (name, summary) in entries(reply).filter(|(name, _)| holds_failures(name)) {
        match summary {
            Value::Array(none) if none.is_empty() => steps.push(append(&child_pointer("", name))),
            Value::Bool(false) => steps.push(set(child_pointer("", name), json!(true))),
            zero if zero == 0 => steps.push(set(child_pointer("", name), json!(1))),
            _ => {}
        }
    }
    // A reply that only counts its failures marks each in its own place, as AWS's do.
    let counts = entries(reply).find(|(name, count)| holds_failures(name) && **count == 0);
    if let Some(((list, _), (name, _))) =
        results.filter(|(_, results)| !says_so && results[0].is_object()).zip(counts)
    {
        let is_capitalised = name.starts_with(char::is_uppercase);
        let failure = if is_capitalised {
            json!({"ErrorCode": "InternalFailure", "ErrorMessage": MESSAGE})
        } else {
            json!({"error": MESSAGE})
        };
        steps.push(set(format!("{list}/-"), failure));
    }
    (!steps.is_empty()).then_some(steps)
}

pub fn choose(plan: &mut Plan, runs: &[Vec<SeenCall>]) {
    for call in runs.iter().flatten() {
        let is_fit =
            plan.is_new(call, Effect::Write) && !plan.endpoint(call).has_own_rule && call.succeeded();
        let Some(body) = call.real.request.json().filter(|body| is_fit && *body == call.fields["body"])
        else {
            continue;
        };
        let batches = outer_lists(&body).into_iter().filter(|(_, items)| items.len() > 1);
        let found = batches.into_iter().find_map(|(pointer, items)| {
            let list = field_of("request.json", &pointer);
            Some((report_failure(&call.reply, items, &format!("{list}[size({list}) - 1]"))?, pointer))
        });
        let Some((steps, pointer)) = found else { continue };
        // The checks below need every call to hold such a list, and no run to send an item twice.
        let is_plain = |run: &Vec<SeenCall>| {
            let own = run.iter().filter(|other| other.endpoint == call.endpoint);
            let lists: Option<Vec<_>> =
                own.map(|other| other.fields["body"].pointer(&pointer)?.as_array()).collect();
            lists.is_some_and(|lists| lists.into_iter().flatten().all_unique())
        };
        if runs.iter().all(is_plain) {
            add(plan, runs, call.endpoint, &pointer, steps);
        }
    }
}

fn add(plan: &mut Plan, runs: &[Vec<SeenCall>], endpoint: usize, pointer: &str, report: Vec<Value>) {
    plan.manifest.endpoints[endpoint].has_own_rule = true;
    let name = plan.manifest.endpoints[endpoint].name.clone();
    let [asked, ours, theirs] = ["request.json", "a.json", "b.json"].map(|owner| field_of(owner, pointer));
    let last = format!("{} + string(size({asked}) - 1)", json!(format!("{pointer}/")));
    let steps = [vec![json!({"do": "drop-field", "path": {"expr": last}}), json!({"do": "forward"})], report]
        .concat();
    let mut fields = vec![
        ("about", json!("The last item of a batch fails and the reply says so, once.")),
        ("on", json!(name)),
        ("when", json!(format!("size({asked}) > 1"))),
        ("times", json!(1)),
        ("steps", json!(steps)),
    ];
    // A request that is repeated under its key gets its first reply again, failed item and all.
    let header =
        plan.manifest.endpoints[endpoint].idempotency_header.as_ref().map(|header| header.to_lowercase());
    let is_sent = |header: &String| {
        runs.iter()
            .flatten()
            .any(|call| call.endpoint == endpoint && call.real.request.headers.get(header).is_some())
    };
    if let Some(header) = header.filter(is_sent) {
        fields.push(("sticky", json!(format!("request.headers['{header}']"))));
    }
    plan.add_fault("item-fails", format!("`{name}` takes a batch, and answers for each item"), fields);
    let (sent, effects) = (calls_of("sent", &name), calls_of("effects", &name));
    let once = format!("{effects}.all(a, {ours}.all(item, {effects}.exists_one(b, item in {theirs})))");
    plan.found.rules.push((format!("No item of `{name}` takes effect twice."), once));
    let every_item = format!("{sent}.all(a, {ours}.all(item, {effects}.exists(b, item in {theirs})))");
    let with_batch = runs.iter().positions(|run| run.iter().any(|call| call.endpoint == endpoint));
    plan.found.goals.extend(with_batch.map(|run| (run, every_item.clone())));
}
