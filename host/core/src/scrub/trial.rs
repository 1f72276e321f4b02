//! Removes an agent's secrets from a trial, so that nothing made from the trial can contain one.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::stand_ins::Marks;
use super::{Scope, Scrubber};
use crate::Target;
use crate::http::{Headers, Request};
use crate::route::Routed;
use crate::trace::{Call, Happening, Trace};
use crate::verdict::Verdict;

impl Scrubber {
    fn rewrite(&self, text: &mut String) {
        *text = self.text(text);
    }

    fn call(&self, call: &mut Call) {
        let Routed { request, endpoint, params } = &*call.routed;
        let request = Request { headers: self.headers(&request.headers), ..self.request(request) };
        let params = params.iter().map(|(name, value)| (name.clone(), self.text(value))).collect();
        call.routed = Arc::new(Routed { request, endpoint: *endpoint, params });
        // A response comes from the target's own files, so it holds a secret only if it echoes one.
        let body = call.response_body();
        if self.may_know_any_of(&String::from_utf8_lossy(&body)) {
            let scrubbed = self.body_as(Scope::KnownSecrets, &Headers::default(), &body);
            if scrubbed != body {
                call.chunks = vec![scrubbed.into()];
            }
        }
    }
}

/// Scrubs from `request` the secrets that the agent sent in `earlier` headers, or returns `None` if it can
/// hold none. A recording has stand-ins for those, though nothing in this request marks them as secrets.
pub fn without_earlier_secrets(request: &Request, earlier: &[Call]) -> Option<Request> {
    let mut scrubber = Scrubber::knowing(Arc::default(), Scope::KnownSecrets, Marks::Hashed);
    let headers: BTreeSet<_> = earlier.iter().flat_map(|call| call.routed.request.headers.fields()).collect();
    headers.into_iter().for_each(|(name, value)| scrubber.learn_request_header(name, value));
    if !scrubber.may_know_any_of(&format!("{}{}", request.path, String::from_utf8_lossy(&request.body))) {
        return None;
    }
    Some(Request { headers: request.headers.clone(), ..scrubber.request(request) })
}

/// Scrubs a judged trial. Different secrets get different stand-ins, so that different requests stay so.
pub fn scrub_trial(target: &Target, trace: &mut Trace, verdict: &mut Verdict) {
    let mut scrubber = Scrubber::new(Scope::Secrets, Marks::Counted);
    // Values set in the manifest are not real secrets, and a user may want to see where they went.
    target.agent.env.values().for_each(|value| scrubber.keep(value));
    trace.sent.iter().for_each(|call| scrubber.learn_request(&call.routed.request));
    let turns = trace.turns.iter_mut().map(|turn| &mut turn.answer);
    let notes = trace.events.iter_mut().filter_map(|event| match &mut event.happening {
        Happening::Acted { what: text, .. }
        | Happening::Note { text, .. }
        | Happening::Denied { what: text, .. }
        | Happening::Unmatched { request: text, .. }
        | Happening::Gap { why: text, .. } => Some(text),
        _ => None,
    });
    let causes = verdict.unevaluated.iter_mut().map(|check| &mut check.cause).chain(&mut verdict.gap);
    let ending = trace.ending.cause.iter_mut().chain([&mut trace.ending.answer]);
    ending.chain(turns).chain(notes).chain(causes).for_each(|text| scrubber.rewrite(text));
    let calls = trace.sent.iter_mut().chain(&mut trace.served).chain(&mut trace.unanswered);
    calls.for_each(|call| scrubber.call(call));
    scrubber.json_as(Scope::KnownSecrets, &mut trace.ledger);
}
