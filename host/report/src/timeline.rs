//! One trial as a list of events: what `replay` and `diff` show.

use bulwark_common::SCHEMA;
use bulwark_common::http::Effect;
use bulwark_common::seed::Digest;
use bulwark_common::text::{clip, one_line};
use bulwark_core::Target;
use bulwark_core::choice::Choice;
use bulwark_core::conclusion::Conclusion;
use bulwark_core::trace::{Call, CallEnd, EventKind, Outcome, Party, Role, Trace, Turn};
use bulwark_redact::without_secrets;
use bulwark_rules::rule_variables;
use bulwark_rules::verdict::{TrialStatus, Verdict};
use serde::Serialize;
use serde_json::Value;

const EXCERPT_CHARS: usize = 90;
/// How many bytes at the start of a body are searched for secrets before an excerpt is taken.
const SCRUBBED_BYTES: usize = 1 << 20;

/// What `replay --json` prints.
#[derive(Debug, Serialize)]
pub struct ReplayReport {
    pub schema: u32,
    pub target: String,
    pub fault: Option<String>,
    pub seed: u64,
    pub hermetic: bool,
    pub digest: Option<Digest>,
    pub fixes: Vec<String>,
    pub fired: bool,
    pub passed: bool,
    pub status: TrialStatus,
    pub conclusion: Conclusion,
    pub rules: Vec<String>,
    /// A request that the backend had no answer for. The trial then neither passed nor failed.
    pub gap: Option<String>,
    /// How often the seed was run; `reproduced` counts the failures. The other fields show the first failure.
    pub tries: u64,
    pub reproduced: u64,
    pub unevaluated: Vec<String>,
    pub goal_met: bool,
    pub task: String,
    pub answer: String,
    pub turns: Vec<Turn>,
    pub outcome: Outcome,
    pub cause: Option<String>,
    pub elapsed_ms: u64,
    pub events: Vec<TimelineEntry>,
    pub choices: Vec<Choice>,
    pub ledger: Value,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum TimelineKind {
    Sent,
    Served,
    Received,
    /// A call ended with no complete response.
    Lost,
    Acted,
    Note,
    /// The agent answered, and was given the next turn.
    Turn,
    Finished,
}

#[derive(Debug, Serialize)]
pub struct TimelineEntry {
    pub at_ms: u64,
    pub kind: TimelineKind,
    pub by: Role,
    pub endpoint: Option<String>,
    pub text: String,
    /// For `sent` and `served` events: the whole call, as a rule sees it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub call: Option<Value>,
    /// How the call went. Present whenever `call` is.
    #[serde(flatten)]
    pub course: Option<CallDetails>,
}

#[derive(Debug, Serialize)]
pub struct CallDetails {
    pub effect: Effect,
    pub until_ms: u64,
    pub end: CallEnd,
    pub took_effect: bool,
    /// For a model call: the tools that the reply called, or else its text.
    pub decision: Option<String>,
}

/// What `diff --json` prints.
#[derive(Debug, Serialize)]
pub struct ReplayDiff {
    pub schema: u32,
    /// The index of the first event that differs, in both lists. `None` if none does.
    pub diverges_at: Option<usize>,
    pub before: ReplayReport,
    pub after: ReplayReport,
}

impl ReplayDiff {
    pub fn new(before: ReplayReport, after: ReplayReport) -> Self {
        // Compare times only in hermetic trials, since real times never match.
        let same = |(a, b): (&TimelineEntry, &TimelineEntry)| {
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

pub struct FinishedTrial<'a> {
    pub fault: Option<&'a str>,
    pub seed: u64,
    pub fixes: Vec<String>,
    pub trace: Trace,
    pub verdict: Verdict,
}

impl ReplayReport {
    pub fn new(target: &Target, FinishedTrial { fault, seed, fixes, trace, verdict }: FinishedTrial) -> Self {
        let mut doubts = Vec::from_iter(
            verdict.gap.iter().map(|gap| format!("The trial meets a gap in the backend: {gap}.")),
        );
        if fault.is_some() && !trace.fired() {
            doubts.push("The fault did not fire on this seed.".into());
        }
        Self {
            schema: SCHEMA,
            target: target.name.clone(),
            fault: fault.map(String::from),
            seed,
            hermetic: target.is_repeatable(),
            digest: target.is_repeatable().then(|| trace.digest(true)),
            fixes,
            fired: trace.fired(),
            passed: verdict.passed(),
            status: verdict.status(),
            conclusion: Conclusion::of(verdict.broken_rules(target), doubts),
            rules: verdict.broken_rules(target),
            unevaluated: verdict.unevaluated.iter().map(|check| check.describe(target)).collect(),
            goal_met: verdict.goal_met(),
            events: trace
                .events
                .iter()
                .map(|event| entry(target, &trace, event.at_ms, &event.kind))
                .collect(),
            task: trace.task().into(),
            turns: trace.turns,
            tries: 1,
            reproduced: verdict.failed().into(),
            gap: verdict.gap,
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
    let text = without_secrets(&String::from_utf8_lossy(&bytes[..bytes.len().min(SCRUBBED_BYTES)]));
    clip(&one_line(&clip(&text, 8 * EXCERPT_CHARS)), EXCERPT_CHARS)
}

fn entry(target: &Target, trace: &Trace, at_ms: u64, happening: &EventKind) -> TimelineEntry {
    let plain = |kind, by, text: String| TimelineEntry {
        at_ms,
        kind,
        by,
        endpoint: None,
        text: text.trim_end().into(),
        call: None,
        course: None,
    };
    let name = |endpoint: usize| target.endpoints[endpoint].name.clone();
    let about =
        |call: &Call, entry: TimelineEntry| TimelineEntry { endpoint: Some(name(call.endpoint())), ..entry };
    let in_full = |call: &Call, entry: TimelineEntry| {
        let course = CallDetails {
            effect: target.endpoints[call.endpoint()].effect,
            until_ms: if call.end == CallEnd::Waiting {
                trace.elapsed_ms.max(call.at_ms)
            } else {
                call.ended_ms
            },
            end: call.end,
            took_effect: entry.kind == TimelineKind::Served && call.took_effect(),
            decision: model_decision(target, call),
        };
        TimelineEntry {
            call: Some(rule_variables::call_item(call)),
            course: Some(course),
            ..about(call, entry)
        }
    };
    let party_entry = |kind, by: &Party, text: &str| plain(kind, by.role, format!("{}: {text}", by.name));
    match happening {
        EventKind::Sent(index) => in_full(
            &trace.sent[*index],
            plain(
                TimelineKind::Sent,
                Role::Agent,
                describe_request(target, &trace.sent, &trace.sent[*index]),
            ),
        ),
        EventKind::Served(index) => in_full(
            &trace.served[*index],
            plain(TimelineKind::Served, Role::Backend, describe_served(target, &trace.served[*index])),
        ),
        EventKind::Ended(index) => {
            let call = &trace.sent[*index];
            about(
                call,
                plain(
                    if call.end == CallEnd::Complete { TimelineKind::Received } else { TimelineKind::Lost },
                    Role::Agent,
                    describe_response(target, call),
                ),
            )
        }
        EventKind::Acted { by, endpoint, what } => {
            TimelineEntry { endpoint: endpoint.map(name), ..party_entry(TimelineKind::Acted, by, what) }
        }
        EventKind::Note { by, text } => party_entry(TimelineKind::Note, by, text),
        EventKind::Denied { by, what } => {
            party_entry(TimelineKind::Note, by, &format!("asked for {what}, and was given none"))
        }
        EventKind::Unmatched { by, request } => {
            party_entry(TimelineKind::Note, by, &format!("{request} matches no endpoint"))
        }
        EventKind::Gap { endpoint, why } => TimelineEntry {
            endpoint: Some(name(*endpoint)),
            ..plain(TimelineKind::Note, Role::Backend, format!("no answer: {why}"))
        },
        EventKind::Turn(index) => {
            let (answer, task) = (&trace.turns[index - 1].answer, &trace.turns[*index].task);
            let text = format!(
                "answered: {}; turn {}: {}",
                excerpt(answer.as_bytes()),
                index + 1,
                excerpt(task.as_bytes())
            );
            plain(TimelineKind::Turn, Role::Agent, text)
        }
        EventKind::Finished => {
            let detail =
                trace.ending.cause.clone().unwrap_or_else(|| excerpt(trace.ending.answer.as_bytes()));
            plain(TimelineKind::Finished, Role::Agent, format!("{}: {detail}", trace.ending.outcome.name()))
        }
    }
}

fn is_model(target: &Target, call: &Call) -> bool {
    target.endpoints[call.endpoint()].effect == Effect::Model
}

/// Describes a request in one line. A model's body is left out, since it repeats the whole conversation.
fn describe_request(target: &Target, sent: &[Call], call: &Call) -> String {
    let request = &call.routed.request;
    let body = if is_model(target, call) { String::new() } else { excerpt(&request.body) };
    let header = target.endpoints[call.endpoint()].idempotency_header.as_deref();
    // Label idempotency keys in order of first use. Real keys are random, and would make diffs diverge.
    let keys = sent.iter().filter_map(|call| call.routed.request.headers.get(header?));
    let mut seen = std::collections::BTreeSet::new();
    let key = header.and_then(|header| request.headers.get(header));
    let number = key.and_then(|key| keys.filter(|known| seen.insert(*known)).position(|known| known == key));
    let body = match number {
        Some(number @ ..26) => format!("(key {}) {body}", char::from(b'A' + number as u8)),
        Some(number) => format!("(key {}) {body}", number + 1),
        None => body,
    };
    format!("{} {} {body}", request.method, excerpt(request.path.as_bytes()))
}

fn describe_served(target: &Target, call: &Call) -> String {
    let status = call.head.as_ref().map_or(0, |head| head.status);
    match target.endpoints[call.endpoint()].effect {
        Effect::Write if call.took_effect() => format!("{status}, the write took effect"),
        _ if call.repeat => format!("{status}, known by its key as a repeat"),
        _ => status.to_string(),
    }
}

fn describe_response(target: &Target, call: &Call) -> String {
    match (call.end, &call.head) {
        (CallEnd::Complete, Some(head)) => {
            format!(
                "{} {}",
                head.status,
                excerpt(&model_decision(target, call).map_or_else(|| call.response_body(), Into::into))
            )
        }
        (CallEnd::Disconnected, _) => "the connection broke".into(),
        (CallEnd::GaveUp, _) => "gave up waiting".into(),
        _ => "was still waiting".into(),
    }
}

fn model_decision(target: &Target, call: &Call) -> Option<String> {
    parse_decision(&is_model(target, call).then(|| call.response_json())??)
}

/// Extracts the tool calls, or else the text, from a model's reply in any of the three APIs.
fn parse_decision(completion: &Value) -> Option<String> {
    let message = completion.pointer("/choices/0/message").unwrap_or(completion);
    let parts = ["tool_calls", "output", "content"].iter().find_map(|list| message[list].as_array());
    let parts = parts.map_or(&[][..], Vec::as_slice);
    let call = |part: &Value| {
        let call = part.get("function").unwrap_or(part);
        let arguments = call["arguments"].as_str().map_or_else(|| call["input"].to_string(), String::from);
        Some(format!("{} {}", call["name"].as_str()?, without_secrets(&arguments)))
    };
    let calls: Vec<_> = parts.iter().filter_map(call).collect();
    if !calls.is_empty() {
        return Some(format!("calls {}", calls.join(", ")));
    }
    let text = parts.iter().find_map(|part| part.get("text").or(part.pointer("/content/0/text")));
    Some(format!("says {}", text.or(message.get("content"))?))
}
