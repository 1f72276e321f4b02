//! What a rule sees of a trial.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value, json};

use crate::Target;
use crate::expr::Scope;
use crate::http::{Head, Request, fields_to_json};
use crate::target::Check;
use crate::trace::{Call, Outcome, Trace};

pub const CALL_MAPS: [&str; 3] = ["sent", "served", "effects"];
pub const VARIABLES: [&str; 13] = [
    "task",
    "task_json",
    "answer",
    "answer_json",
    "outcome",
    "crashed",
    "elapsed_ms",
    "steps",
    "ledger",
    "fixtures",
    "sent",
    "served",
    "effects",
];

/// One item of `sent`, `served` or `effects`.
pub fn item(
    request: &Request,
    params: &[(String, String)],
    response: Option<(&Head, &[u8])>,
    at_ms: u64,
) -> Value {
    let (path, query) = request.path_and_query();
    let response = response.map(|(head, body)| {
        let json = serde_json::from_slice::<Value>(body).ok();
        json!({"status": head.status, "headers": head.headers.to_json(), "body": String::from_utf8_lossy(body), "json": json})
    });
    json!({
        "method": request.method,
        "path": path,
        "params": params.iter().map(|(name, value)| (name.clone(), value.as_str().into())).collect::<Map<_, _>>(),
        "query": fields_to_json(query.as_bytes()),
        "headers": request.headers.to_json(),
        "body": String::from_utf8_lossy(&request.body),
        "json": request.json(),
        "form": request.form(),
        "response": response,
        "at_ms": at_ms,
    })
}

pub fn call_item(call: &Call) -> Value {
    let body = call.response_body();
    item(
        &call.routed.request,
        &call.routed.params,
        call.head.as_ref().map(|head| (head, &body[..])),
        call.at_ms,
    )
}

/// The variables that `checks` read, and no others: parsing every body would cost more than the trial.
pub fn scope<'a>(target: &Target, trace: &Trace, checks: impl Iterator<Item = &'a Check>) -> Scope {
    let mut wanted = BTreeMap::<&str, BTreeSet<Option<&str>>>::new();
    for (name, field) in checks.flat_map(|check| check.expression.reads()) {
        wanted.entry(name).or_default().insert(field.as_deref());
    }
    Scope::new(wanted.iter().map(|(name, fields)| (*name, variable(target, trace, name, fields))))
}

fn variable(target: &Target, trace: &Trace, name: &str, fields: &BTreeSet<Option<&str>>) -> Value {
    let by_endpoint = |calls: &[Call], keep: fn(&Call) -> bool| {
        let endpoints = target.endpoints.iter().enumerate();
        let wanted = endpoints
            .filter(|(_, endpoint)| fields.contains(&None) || fields.contains(&Some(&endpoint.name)));
        let list = |index| {
            calls
                .iter()
                .filter(|call| call.endpoint() == index && keep(call))
                .map(call_item)
                .collect::<Value>()
        };
        wanted.map(|(index, endpoint)| (endpoint.name.clone(), list(index))).collect()
    };
    match name {
        "task" => trace.task.as_str().into(),
        "task_json" => serde_json::from_str(&trace.task).unwrap_or_default(),
        "answer" => trace.ending.answer.as_str().into(),
        "answer_json" => serde_json::from_str(&trace.ending.answer).unwrap_or_default(),
        "outcome" => trace.ending.outcome.name().into(),
        "crashed" => (trace.ending.outcome == Outcome::Crashed).into(),
        "elapsed_ms" => trace.elapsed_ms.into(),
        "steps" => Trace::steps(target, &trace.sent).into(),
        "ledger" => trace.ledger.clone(),
        "fixtures" => trace.fixtures.clone(),
        "sent" => by_endpoint(&trace.sent, |_| true),
        "served" => by_endpoint(&trace.served, |_| true),
        "effects" => by_endpoint(&trace.served, Call::took_effect),
        _ => unreachable!("checks may only read the known variables"),
    }
}
