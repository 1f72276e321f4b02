//! One trial as a list of events: what `replay` and `diff` show.

use bulwark_core::choice::Choice;
use bulwark_core::seed::Digest;
use bulwark_core::text::{clip, one_line};
use bulwark_core::trace::{Call, CallEnd, Happening, Outcome, Party, Role, Trace};
use bulwark_core::verdict::Verdict;
use bulwark_core::{SCHEMA, Target, view};
use serde::Serialize;
use serde_json::Value;

const EXCERPT_CHARS: usize = 90;

/// What `replay --json` prints.
#[derive(Debug, Serialize)]
pub struct Replay {
    pub schema: u32,
    pub target: String,
    pub fault: Option<String>,
    pub seed: u64,
    pub hermetic: bool,
    pub digest: Option<Digest>,
    pub fixes: Vec<String>,
    pub fired: bool,
    pub passed: bool,
    /// The rules that broke.
    pub rules: Vec<String>,
    pub unevaluated: Vec<String>,
    pub goal_met: bool,
    pub task: String,
    pub answer: String,
    pub outcome: Outcome,
    pub cause: Option<String>,
    pub elapsed_ms: u64,
    pub events: Vec<Entry>,
    pub choices: Vec<Choice>,
    pub ledger: Value,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Sent,
    Served,
    Received,
    /// A call ended with no complete response.
    Lost,
    Acted,
    Note,
    Finished,
}

#[derive(Debug, Serialize)]
pub struct Entry {
    pub at_ms: u64,
    pub kind: Kind,
    pub by: Role,
    pub endpoint: Option<String>,
    pub text: String,
    /// For `sent` and `served`: the whole call, as a rule sees it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub call: Option<Value>,
}

/// What `diff --json` prints.
#[derive(Debug, Serialize)]
pub struct Diff {
    pub schema: u32,
    /// The index of the first event that differs, in both lists. `None` if none does.
    pub diverges_at: Option<usize>,
    pub before: Replay,
    pub after: Replay,
}

impl Diff {
    pub fn new(before: Replay, after: Replay) -> Self {
        // Real times never agree.
        let same = |(a, b): (&Entry, &Entry)| {
            (a.kind, &a.endpoint, &a.text) == (b.kind, &b.endpoint, &b.text)
                && (a.at_ms == b.at_ms || !before.hermetic)
        };
        let shared = before.events.iter().zip(&after.events).take_while(|pair| same(*pair)).count();
        Self {
            schema: SCHEMA,
            diverges_at: (shared < before.events.len().max(after.events.len())).then_some(shared),
            before,
            after,
        }
    }
}

pub struct Played<'a> {
    pub fault: Option<&'a str>,
    pub seed: u64,
    pub fixes: Vec<String>,
    pub trace: Trace,
    pub verdict: Verdict,
}

impl Replay {
    pub fn new(target: &Target, Played { fault, seed, fixes, trace, verdict }: Played) -> Self {
        Self {
            schema: SCHEMA,
            target: target.name.clone(),
            fault: fault.map(String::from),
            seed,
            hermetic: target.is_hermetic(),
            digest: target.is_hermetic().then(|| trace.digest(true)),
            fixes,
            fired: trace.fired(),
            passed: verdict.passed(),
            rules: verdict.broken_rules(target),
            unevaluated: verdict.unevaluated.iter().map(|check| check.describe(target)).collect(),
            goal_met: verdict.goal_met,
            events: trace
                .events
                .iter()
                .map(|event| entry(target, &trace, event.at_ms, &event.happening))
                .collect(),
            task: trace.task,
            answer: trace.ending.answer,
            outcome: trace.ending.outcome,
            cause: trace.ending.cause,
            elapsed_ms: trace.elapsed_ms,
            choices: trace.choices,
            ledger: trace.ledger,
        }
    }
}

fn excerpt(bytes: &[u8]) -> String {
    clip(&one_line(&String::from_utf8_lossy(&bytes[..bytes.len().min(8 * EXCERPT_CHARS)])), EXCERPT_CHARS)
}

fn entry(target: &Target, trace: &Trace, at_ms: u64, happening: &Happening) -> Entry {
    let plain = |kind, by, text: String| Entry {
        at_ms,
        kind,
        by,
        endpoint: None,
        text: text.trim_end().into(),
        call: None,
    };
    let name = |endpoint: usize| target.endpoints[endpoint].name.clone();
    let about = |call: &Call, entry: Entry| Entry { endpoint: Some(name(call.endpoint())), ..entry };
    let in_full =
        |call: &Call, entry: Entry| Entry { call: Some(view::call_item(call)), ..about(call, entry) };
    let said = |kind, by: &Party, text: &str| plain(kind, by.role, format!("{}: {text}", by.name));
    match happening {
        Happening::Sent(index) => {
            in_full(&trace.sent[*index], plain(Kind::Sent, Role::Agent, request(target, &trace.sent[*index])))
        }
        Happening::Served(index) => in_full(
            &trace.served[*index],
            plain(Kind::Served, Role::Backend, served(target, &trace.served[*index])),
        ),
        Happening::Ended(index) => {
            let call = &trace.sent[*index];
            about(
                call,
                plain(
                    if call.end == CallEnd::Complete { Kind::Received } else { Kind::Lost },
                    Role::Agent,
                    response(target, call),
                ),
            )
        }
        Happening::Acted { by, endpoint, what } => {
            Entry { endpoint: endpoint.map(name), ..said(Kind::Acted, by, what) }
        }
        Happening::Note { by, text } => said(Kind::Note, by, text),
        Happening::Denied { by, what } => {
            said(Kind::Note, by, &format!("asked for {what}, and was given none"))
        }
        Happening::Unmatched { by, request } => {
            said(Kind::Note, by, &format!("{request} matches no endpoint"))
        }
        Happening::Gap { endpoint, why } => Entry {
            endpoint: Some(name(*endpoint)),
            ..plain(Kind::Note, Role::Backend, format!("no answer: {why}"))
        },
        Happening::Finished => {
            let detail =
                trace.ending.cause.clone().unwrap_or_else(|| excerpt(trace.ending.answer.as_bytes()));
            plain(Kind::Finished, Role::Agent, format!("{}: {detail}", trace.ending.outcome.name()))
        }
    }
}

fn is_model(target: &Target, call: &Call) -> bool {
    target.endpoints[call.endpoint()].effect == bulwark_core::http::Effect::Model
}

/// A model's request is the whole conversation again, so its body is left out.
fn request(target: &Target, call: &Call) -> String {
    let request = &call.routed.request;
    let body = if is_model(target, call) { String::new() } else { excerpt(&request.body) };
    format!("{} {} {body}", request.method, clip(&request.path, EXCERPT_CHARS))
}

fn served(target: &Target, call: &Call) -> String {
    let status = call.head.as_ref().map_or(0, |head| head.status);
    match target.endpoints[call.endpoint()].effect {
        bulwark_core::http::Effect::Write if call.took_effect() => format!("{status}, the write took effect"),
        _ if call.repeat => format!("{status}, known by its key as a repeat"),
        _ => status.to_string(),
    }
}

fn response(target: &Target, call: &Call) -> String {
    match (call.end, &call.head) {
        (CallEnd::Complete, Some(head)) => {
            let decision = call
                .response_json()
                .filter(|_| is_model(target, call))
                .and_then(|completion| decision(&completion));
            format!("{} {}", head.status, excerpt(&decision.map_or_else(|| call.response_body(), Into::into)))
        }
        (CallEnd::Disconnected, _) => "the connection broke".into(),
        (CallEnd::GaveUp, _) => "gave up waiting".into(),
        _ => "was still waiting".into(),
    }
}

/// What a Chat Completions reply decided, without its wrapping.
fn decision(completion: &Value) -> Option<String> {
    let message = completion.pointer("/choices/0/message")?;
    let Some(calls) = message["tool_calls"].as_array() else {
        return Some(format!("says {}", message.get("content")?));
    };
    let call = |call: &Value| {
        Some(format!("{} {}", call["function"]["name"].as_str()?, call["function"]["arguments"].as_str()?))
    };
    Some(format!("calls {}", calls.iter().map(call).collect::<Option<Vec<_>>>()?.join(", ")))
}
