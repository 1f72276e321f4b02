//! Answers that need no component: the manifest's replies, and cassettes.

use bulwark_core::cassette::Cassette;
use bulwark_core::http::Reply;
use bulwark_core::limits::MAX_NOTE_CHARS;
use bulwark_core::reply::Recipe;
use bulwark_core::route::Routed;
use bulwark_core::text::clip;
use bulwark_core::view;

use crate::trial::Trial;

/// `None` if a component answers for the endpoint. An error says why there is no answer.
pub fn reply(trial: &Trial, routed: &Routed) -> Option<Result<Reply, String>> {
    let (target, endpoint) = (&trial.target, &trial.target.endpoints[routed.endpoint]);
    let reply = match &endpoint.reply {
        Some(Recipe::Fixed(reply)) => Ok(reply.clone()),
        Some(Recipe::Computed(template, expressions)) => {
            let scope =
                view::reply_scope(target, routed, &trial.state().served, trial.clock.now_ms(), expressions);
            let written = template.clone().try_map(|value, _| value.fill(&scope));
            written
                .and_then(|written| written.reply(endpoint.latency_ms))
                .map_err(|cause| format!("its `reply` cannot be computed: {cause}"))
        }
        None => replay(trial, target.services[endpoint.service].cassette.as_ref()?, routed),
    };
    let key = endpoint.idempotency_header.as_ref().and_then(|header| routed.request.headers.get(header));
    let is_repeat = || key.is_some_and(|key| !trial.state().keys.insert((routed.endpoint, key.into())));
    Some(reply.map(|reply| Reply { repeat: is_repeat(), ..reply }))
}

/// A request that was recorded several times gets those answers in turn, and then the last again.
fn replay(
    trial: &Trial,
    cassette: &Cassette,
    Routed { request, endpoint, .. }: &Routed,
) -> Result<Reply, String> {
    let (key, takes) = cassette.find(request).ok_or_else(|| {
        let asked = format!(
            "{} {} {}",
            request.method,
            request.path,
            String::from_utf8_lossy(&request.normal_body())
        );
        format!("no cassette holds {}", clip(asked.trim_end(), MAX_NOTE_CHARS))
    })?;
    let turn =
        *trial.state().replayed.entry((request.service, key)).and_modify(|turn| *turn += 1).or_default();
    let take = &takes[turn.min(takes.len() - 1)];
    Ok(Reply {
        delay_ms: take.latency_ms.unwrap_or(trial.target.endpoints[*endpoint].latency_ms),
        ..take.reply.clone()
    })
}
