//! A simplified trial that a model can edit, and its conversion back into a full, consistent trace.

use std::sync::Arc;

use bulwark_common::http::{Effect, Head, Headers, Request, as_form};
use bulwark_core::Target;
use bulwark_core::route::RoutedRequest;
use bulwark_core::trace::{Call, CallEnd, Ending, Outcome, Trace, Turn};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct TrialOutline {
    task: String,
    answer: String,
    outcome: Outcome,
    elapsed_ms: u64,
    fixtures: Value,
    ledger: Value,
    calls: Vec<Sketched>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Sketched {
    endpoint: String,
    path: Option<String>,
    #[serde(default)]
    body: Value,
    status: Option<u16>,
    #[serde(default)]
    response: Value,
}

/// An edit that sets the value at a JSON Pointer. `-` appends to a list, and null removes an item or field.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Change {
    path: String,
    #[serde(default)]
    value: Value,
}

impl Change {
    fn apply(&self, outline: &mut Value) -> Option<()> {
        let (parent, key) = self.path.rsplit_once('/')?;
        let (key, value) = (key.replace("~1", "/").replace("~0", "~"), self.value.clone());
        match outline.pointer_mut(parent)? {
            Value::Array(items) if key == "-" => items.push(value),
            Value::Array(items) => {
                let index = key.parse::<usize>().ok().filter(|index| *index < items.len())?;
                items.splice(index..=index, Some(value).filter(|value| !value.is_null()));
            }
            Value::Object(fields) if value.is_null() => _ = fields.remove(&key)?,
            Value::Object(fields) => _ = fields.insert(key, value),
            _ => return None,
        }
        Some(())
    }
}

fn outline(target: &Target, trace: &Trace) -> Value {
    let call = |call: &Call| Sketched {
        endpoint: target.endpoints[call.endpoint()].name.clone(),
        path: Some(call.routed.request.path.clone()),
        body: call
            .routed
            .request
            .form()
            .unwrap_or_else(|| bulwark_prompts::describe_body(&call.routed.request.body)),
        status: call.head.as_ref().map(|head| head.status),
        response: bulwark_prompts::describe_body(&call.response_body()),
    };
    json!(TrialOutline {
        task: trace.task().into(),
        answer: trace.ending.answer.clone(),
        outcome: trace.ending.outcome,
        elapsed_ms: trace.elapsed_ms,
        fixtures: trace.fixtures.clone(),
        ledger: trace.ledger.clone(),
        calls: trace.served.iter().map(call).collect(),
    })
}

/// Returns the trial's outline, shortened for a prompt.
pub fn for_prompt(target: &Target, trace: &Trace) -> Value {
    let mut whole = outline(target, trace);
    let calls = whole["calls"].take();
    let call = |(call, served): (&Value, &Call)| match target.endpoints[served.endpoint()].effect {
        Effect::Model => json!({"endpoint": call["endpoint"]}),
        _ => bulwark_prompts::truncate_json(call),
    };
    whole = bulwark_prompts::truncate_json(&whole);
    whole["calls"] =
        calls.as_array().into_iter().flatten().zip(&trace.served).take(MAX_CALLS_SHOWN).map(call).collect();
    whole
}

const MAX_CALLS_SHOWN: usize = 40;

fn body_text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

impl Sketched {
    /// Builds a full call. Its headers, and its path if it has none, come from a real call to the endpoint.
    fn to_call(&self, target: &Target, real: &Trace, at_ms: u64) -> Result<Call, String> {
        let index = target.endpoints.iter().position(|endpoint| endpoint.name == self.endpoint);
        let index = index.ok_or_else(|| format!("there is no endpoint called `{}`", self.endpoint))?;
        let (endpoint, like) =
            (&target.endpoints[index], real.served.iter().find(|call| call.endpoint() == index));
        let pattern = like.map(|call| &call.routed.request);
        let body = match (pattern.and_then(Request::form), as_form(&self.body)) {
            (Some(_), Value::Object(fields)) => {
                let values = |value: &Value| {
                    value
                        .as_array()
                        .map_or_else(|| vec![body_text(value)], |items| items.iter().map(body_text).collect())
                };
                let pairs = fields
                    .iter()
                    .flat_map(|(name, value)| values(value).into_iter().map(move |value| (name, value)));
                form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish()
            }
            _ => body_text(&self.body),
        };
        let request = Request {
            service: endpoint.service,
            method: endpoint.route.method.clone(),
            path: self
                .path
                .clone()
                .or(pattern.map(|request| request.path.clone()))
                .unwrap_or_else(|| target.full_path(endpoint)),
            headers: pattern.map(|request| request.headers.clone()).unwrap_or_default(),
            body: body.into(),
        };
        let routed = target.route(request).ok().filter(|routed: &RoutedRequest| routed.endpoint == index);
        let routed =
            routed.ok_or_else(|| format!("a call's path or body is not one of `{}`", self.endpoint))?;
        let headers =
            like.and_then(|call| Some(call.head.as_ref()?.headers.clone())).unwrap_or_else(Headers::default);
        Ok(Call {
            head: Some(Head { status: self.status.unwrap_or(200), headers }),
            chunks: vec![body_text(&self.response).into()],
            end: CallEnd::Complete,
            ..Call::new(Arc::new(routed), at_ms)
        })
    }
}

/// Applies the edits to the trial's outline, and builds a full trace from the result.
pub fn apply_edits(target: &Target, real: &Trace, changes: &[Change]) -> Result<Trace, String> {
    let mut whole = outline(target, real);
    for change in changes {
        change.apply(&mut whole).ok_or_else(|| format!("the trial has no `{}`", change.path))?;
    }
    let edited = TrialOutline::deserialize(whole).map_err(|error| error.to_string())?;
    let at_ms = |number: usize| real.served.get(number).map_or(real.elapsed_ms, |call| call.at_ms);
    let calls =
        edited.calls.iter().enumerate().map(|(number, call)| call.to_call(target, real, at_ms(number)));
    let calls = calls.collect::<Result<Vec<_>, _>>()?;
    Ok(Trace {
        turns: vec![Turn { task: edited.task, answer: edited.answer.clone() }],
        sample: None,
        fixtures: edited.fixtures,
        events: Vec::new(),
        sent: calls.clone(),
        served: calls,
        unanswered: Vec::new(),
        choices: Vec::new(),
        ending: Ending::with_answer(edited.outcome, edited.answer),
        elapsed_ms: edited.elapsed_ms,
        ledger: edited.ledger,
    })
}
