//! One trial as spans, in the GenAI conventions.

use std::collections::BTreeMap;

use bulwark_common::http::Effect;
use bulwark_common::text::clip;
use bulwark_core::Target;
use bulwark_core::trace::{Call, CallEnd, EventKind, Role, Trace};
use bulwark_protocols::model::{self, Api};
use bulwark_redact::Scrubber;
use bulwark_rules::verdict::Verdict;
use opentelemetry_proto::tonic::trace::v1::Span;
use opentelemetry_proto::tonic::trace::v1::span::SpanKind;
use serde_json::json;

use super::span::{SpanExt, SpanFactory};

/// The most spans that a trial gets for calls, and separately for the actions of faults and fixes.
const MAX_CHILD_SPANS: usize = 100;
const CONTENT_CHARS: usize = 3_999;
const NAME_CHARS: usize = 100;

pub struct SampledTrial<'a> {
    pub ids: &'a SpanFactory,
    pub target: &'a Target,
    pub trace: &'a Trace,
    pub verdict: &'a Verdict,
    pub start_ns: u64,
    /// Redacts tasks, answers and bodies. If it is `None`, they are left out of the spans.
    pub scrubber: Option<Scrubber>,
}

/// Builds a scrubber that has learned the sensitive values in the trial's tasks, requests and responses.
pub fn scrubber(trace: &Trace) -> Scrubber {
    let mut scrubber = Scrubber::default();
    trace.turns.iter().for_each(|turn| scrubber.learn_text(&turn.task));
    for call in &trace.sent {
        scrubber.learn_request(&call.routed.request);
        if let Some(head) = &call.head {
            scrubber.learn_response(&head.headers, &call.response_body());
        }
    }
    scrubber
}

impl SampledTrial<'_> {
    fn span(&self, name: &str, parent: &[u8], from_ms: u64, to_ms: u64) -> Span {
        let at = |ms: u64| self.start_ns + ms * 1_000_000;
        Span { end_time_unix_nano: at(to_ms.max(from_ms)), ..self.ids.span(name, parent, at(from_ms)) }
    }

    fn content(&self, raw: impl AsRef<[u8]>) -> Option<String> {
        let scrubber = self.scrubber.as_ref().filter(|_| !raw.as_ref().is_empty())?;
        Some(clip(&scrubber.text(&String::from_utf8_lossy(raw.as_ref())), CONTENT_CHARS))
    }

    fn message(&self, role: &str, raw: &str) -> Option<String> {
        Some(json!([{"role": role, "parts": [{"type": "text", "content": self.content(raw)?}]}]).to_string())
    }

    fn call(&self, call: &Call, parent: &[u8]) -> Span {
        let (endpoint, request, response) =
            (self.target.endpoint_of(call), &call.routed.request, call.response_body());
        let (request_text, response_text) = (self.content(&request.body), self.content(&response));
        let mut span;
        if endpoint.effect == Effect::Model {
            let model = request.json().and_then(|body| Some(clip(body["model"].as_str()?, NAME_CHARS)));
            let model = model.unwrap_or_else(|| endpoint.name.clone());
            let service = self.target.services[endpoint.service].name.as_str();
            let provider = endpoint.api.and_then(Api::model).map_or(service, |api| api.provider);
            let (input, output) = model::reported(&response).map(|used| (used.input, used.output)).unzip();
            span = self.span(&format!("chat {model}"), parent, call.at_ms, call.ended_ms);
            span.kind = SpanKind::Client.into();
            span.set("gen_ai.operation.name", "chat")
                .set("gen_ai.provider.name", provider)
                .set("gen_ai.request.model", &*model);
            span.set("gen_ai.usage.input_tokens", input).set("gen_ai.usage.output_tokens", output);
            span.set("input.value", request_text.as_deref()).set("output.value", response_text.as_deref());
        } else {
            span = self.span(&format!("execute_tool {}", endpoint.name), parent, call.at_ms, call.ended_ms);
            span.set("gen_ai.operation.name", "execute_tool").set("gen_ai.tool.name", &*endpoint.name);
            span.set("gen_ai.tool.call.arguments", request_text.as_deref())
                .set("gen_ai.tool.call.result", response_text.as_deref());
        }
        let status = call.head.as_ref().map(|head| u64::from(head.status));
        let error = match call.end {
            CallEnd::Disconnected => Some("disconnected".into()),
            CallEnd::GaveUp if status.is_none() => Some("timeout".into()),
            _ => status.filter(|status| *status >= 400).map(|status| status.to_string()),
        };
        span.set("http.response.status_code", status).set("error.type", error.as_deref());
        if let Some(error) = error {
            span.fail(&error);
        }
        span
    }

    /// Returns the trial's own span, followed by its children.
    pub fn spans(&self, parent: &[u8]) -> Vec<Span> {
        let Self { target, trace, verdict, .. } = self;
        let mut agent = self.span(&format!("invoke_agent {}", target.name), parent, 0, trace.elapsed_ms);
        agent.set("gen_ai.operation.name", "invoke_agent").set("gen_ai.agent.name", &*target.name);
        agent.set("bulwark.goal_met", verdict.goal_met());
        agent.set("bulwark.passed", verdict.passed()).set("bulwark.outcome", trace.ending.outcome.name());
        let broken = verdict.broken_rules(target);
        agent.set("bulwark.rules_broken", &broken[..]);
        agent.set("gen_ai.input.messages", self.message("user", trace.task()).as_deref());
        agent.set("gen_ai.output.messages", self.message("assistant", &trace.ending.answer).as_deref());
        let cause = trace.ending.cause.as_ref().and_then(|cause| self.content(cause));
        agent.set("bulwark.cause", cause.as_deref());
        if let Some(rule) = broken.first() {
            agent.fail(rule);
        }

        let (mut calls, mut acts, mut latest) = (Vec::new(), Vec::new(), BTreeMap::new());
        for event in &trace.events {
            match &event.kind {
                EventKind::Sent(index) if calls.len() < MAX_CHILD_SPANS => {
                    let call = self.call(&trace.sent[*index], &agent.span_id);
                    latest.insert(trace.sent[*index].endpoint(), call.span_id.clone());
                    calls.push(call);
                }
                EventKind::Sent(_) => latest.clear(),
                EventKind::Acted { by, endpoint, what } if acts.len() < MAX_CHILD_SPANS => {
                    let name = format!("{} {}", if by.role == Role::Fix { "fix" } else { "fault" }, by.name);
                    let parent =
                        endpoint.and_then(|endpoint| latest.get(&endpoint)).unwrap_or(&agent.span_id);
                    let mut act = self.span(&name, parent, event.at_ms, event.at_ms);
                    act.set("bulwark.act", &*Scrubber::default().text(what));
                    acts.push(act);
                }
                _ => {}
            }
        }
        [vec![agent], calls, acts].concat()
    }
}
