//! Answers that need no component: the manifest's replies, and cassettes.

use bulwark_common::http::{Effect, Reply};
use bulwark_common::seed::Hasher;
use bulwark_core::reply::EndpointReply;
use bulwark_core::route::RoutedRequest;
use bulwark_rules::rule_variables;

use crate::trial::RunningTrial;

/// Where a request's answer comes from.
pub enum ReplySource {
    /// The reply is known now, or an error says why there is none.
    Ready(Result<Reply, String>),
    /// The reply is this numbered sample of a live model.
    Sample(u64),
    Component,
}

pub fn find_reply(trial: &RunningTrial, routed: &RoutedRequest) -> ReplySource {
    let endpoint = &trial.target.endpoints[routed.endpoint];
    let key = endpoint.idempotency_header.as_ref().and_then(|header| routed.request.headers.get(header));
    let key = key.map(|key| (routed.endpoint, key.to_owned()));
    if let Some(first) = key.as_ref().and_then(|key| trial.state().idempotent_replies.get(key).cloned()) {
        return ReplySource::Ready(Ok(Reply { repeat: true, ..first }));
    }
    let source = match &endpoint.reply {
        Some(EndpointReply::Fixed(reply)) => ReplySource::Ready(Ok(reply.clone())),
        Some(EndpointReply::Computed(template, expressions)) => {
            let scope = rule_variables::reply_scope(
                &trial.target,
                routed,
                &trial.state().served,
                trial.clock.now_ms(),
                expressions,
            );
            let written = template.clone().try_map(|value, _| value.fill(&scope));
            let reply = written.and_then(|written| written.reply(endpoint.latency_ms));
            ReplySource::Ready(reply.map_err(|cause| format!("its `reply` cannot be computed: {cause}")))
        }
        None => find_in_cassette(trial, routed),
    };
    if let (Some(key), ReplySource::Ready(Ok(reply))) = (key, &source)
        && reply.head.is_carried_out(reply.chunks.last().map_or(&[], |(_, bytes)| bytes))
    {
        trial.state().idempotent_replies.insert(key, reply.clone());
    }
    source
}

/// Looks a request up in its cassette. Several recordings are replayed in turn, and then the last repeats.
fn find_in_cassette(
    trial: &RunningTrial,
    RoutedRequest { request, endpoint, .. }: &RoutedRequest,
) -> ReplySource {
    let (service, endpoint) = (&trial.target.services[request.service], &trial.target.endpoints[*endpoint]);
    let is_model = endpoint.effect == Effect::Model;
    let sample = service.live.as_ref().filter(|_| is_model).map(|live| live.sample(trial.seed));
    let Some(cassette) = service.cassette.as_ref().filter(|_| sample.is_none_or(|number| number == 0)) else {
        return sample.map_or(ReplySource::Component, ReplySource::Sample);
    };
    let scrubbed = || cassette.find(&trial.without_earlier_secrets(request)?);
    let Some(recordings) = cassette.find(request).or_else(scrubbed) else {
        let gap = || {
            ReplySource::Ready(Err(format!(
                "no cassette holds this request; {}",
                cassette.describe_nearest(request)
            )))
        };
        return sample.map_or_else(gap, ReplySource::Sample);
    };
    let mut state = trial.state();
    let turn =
        *state.replayed.entry((request.service, recordings[0])).and_modify(|turn| *turn += 1).or_default();
    // If the target has a live model, a proof counts only its samples, and not other models' recordings.
    if is_model && sample.is_some() == trial.target.has_live_model() {
        state.sample.get_or_insert_with(|| {
            Hasher::default().number(request.service as u64).number(recordings[0] as u64).digest()
        });
    }
    let recording = cassette.response(recordings[turn.min(recordings.len() - 1)]);
    ReplySource::Ready(Ok(recording.reply_to(request, endpoint.latency_ms)))
}
