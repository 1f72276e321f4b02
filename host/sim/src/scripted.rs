//! Answers that need no component: the manifest's replies, and cassettes.

use bulwark_common::http::{Effect, Reply};
use bulwark_common::seed::Hasher;
use bulwark_core::reply::Recipe;
use bulwark_core::route::Routed;
use bulwark_rules::view;

use crate::trial::Trial;

/// Where a request's answer comes from.
pub enum Script {
    /// The reply is known now, or an error says why there is none.
    Ready(Result<Reply, String>),
    /// The reply is this numbered sample of a live model.
    Sample(u64),
    Component,
}

pub fn reply(trial: &Trial, routed: &Routed) -> Script {
    let endpoint = &trial.target.endpoints[routed.endpoint];
    let key = endpoint.idempotency_header.as_ref().and_then(|header| routed.request.headers.get(header));
    let key = key.map(|key| (routed.endpoint, key.to_owned()));
    if let Some(first) = key.as_ref().and_then(|key| trial.state().keys.get(key).cloned()) {
        return Script::Ready(Ok(Reply { repeat: true, ..first }));
    }
    let script = match &endpoint.reply {
        Some(Recipe::Fixed(reply)) => Script::Ready(Ok(reply.clone())),
        Some(Recipe::Computed(template, expressions)) => {
            let scope = view::reply_scope(
                &trial.target,
                routed,
                &trial.state().served,
                trial.clock.now_ms(),
                expressions,
            );
            let written = template.clone().try_map(|value, _| value.fill(&scope));
            let reply = written.and_then(|written| written.reply(endpoint.latency_ms));
            Script::Ready(reply.map_err(|cause| format!("its `reply` cannot be computed: {cause}")))
        }
        None => recorded(trial, routed),
    };
    if let (Some(key), Script::Ready(Ok(reply))) = (key, &script)
        && reply.head.is_carried_out(reply.chunks.last().map_or(&[], |(_, bytes)| bytes))
    {
        trial.state().keys.insert(key, reply.clone());
    }
    script
}

/// Looks a request up in its cassette. Several recordings are replayed in turn, and then the last repeats.
fn recorded(trial: &Trial, Routed { request, endpoint, .. }: &Routed) -> Script {
    let (service, endpoint) = (&trial.target.services[request.service], &trial.target.endpoints[*endpoint]);
    let is_model = endpoint.effect == Effect::Model;
    let sample = service.live.as_ref().filter(|_| is_model).map(|live| live.sample(trial.seed));
    let Some(cassette) = service.cassette.as_ref().filter(|_| sample.is_none_or(|number| number == 0)) else {
        return sample.map_or(Script::Component, Script::Sample);
    };
    let scrubbed = || cassette.find(&trial.without_earlier_secrets(request)?);
    let Some(recordings) = cassette.find(request).or_else(scrubbed) else {
        let gap =
            || Script::Ready(Err(format!("no cassette holds this request; {}", cassette.nearest(request))));
        return sample.map_or_else(gap, Script::Sample);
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
    let take = cassette.take(recordings[turn.min(recordings.len() - 1)]);
    Script::Ready(Ok(take.reply_to(request, endpoint.latency_ms)))
}
