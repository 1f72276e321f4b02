//! Writes starter rules, which the recorded runs satisfy.

use std::collections::BTreeSet;

use bulwark_common::http::Effect;
use bulwark_common::limits::MAX_ITEMS;
use bulwark_common::text::count;
use bulwark_core::cassette_file::CapturedCall;
use serde_json::json;

use crate::DraftManifest;
use crate::manifest::DraftEndpoint;

const SAME_REQUEST: &str = "a.path == b.path && a.query == b.query && a.body == b.body";

/// The calls of one run, each with the index of its endpoint.
pub type RunCalls<'a> = Vec<(usize, &'a CapturedCall)>;

/// Returns an endpoint's calls that took effect, without a PUT or DELETE that only sets a state again.
pub fn effective_calls<'a>(
    run: &RunCalls<'a>,
    index: usize,
    endpoint: &DraftEndpoint,
) -> Vec<&'a CapturedCall> {
    let (mut keys, mut states) = (BTreeSet::new(), BTreeSet::new());
    let is_new = |exchange: &&'a CapturedCall| {
        let key =
            endpoint.idempotency_header.as_ref().and_then(|header| exchange.request.headers.get(header));
        exchange.response.head.is_carried_out(&exchange.response.body)
            && key.is_none_or(|key| keys.insert(key))
            && (!endpoint.route.is_put_or_delete() || states.insert(exchange.request.content_digest()))
    };
    run.iter().filter(|(own, _)| *own == index).map(|(_, exchange)| *exchange).filter(is_new).collect()
}

fn are_distinct(effects: &[&CapturedCall]) -> bool {
    BTreeSet::from_iter(effects.iter().map(|effect| effect.request.content_digest())).len() == effects.len()
}

/// Returns a warning for each write that a run made twice, since the starter rules would allow that.
pub fn repeated_write_warnings(manifest: &DraftManifest, runs: &[RunCalls]) -> Vec<String> {
    let repeated = new_writes(manifest).filter(|(index, endpoint)| {
        runs.iter().any(|run| !are_distinct(&effective_calls(run, *index, endpoint)))
    });
    let warning = |(_, DraftEndpoint { name, .. }): (usize, &DraftEndpoint)| {
        format!(
            "THE SAME `{name}` TOOK EFFECT TWICE in the real run, and its rule allows that; unless it was meant, undo it and lower the rule"
        )
    };
    repeated.map(warning).collect()
}

fn new_writes(manifest: &DraftManifest) -> impl Iterator<Item = (usize, &DraftEndpoint)> {
    manifest
        .endpoints
        .iter()
        .enumerate()
        .filter(|(_, endpoint)| endpoint.is_new && endpoint.effect == Effect::Write)
}

/// Adds starter rules for the new write endpoints. Without runs, it sets no limit on their number of calls.
pub fn add_starter_rules(manifest: &mut DraftManifest, runs: &[RunCalls]) {
    let known = manifest.get(&["rules"]).as_array().map_or(0, Vec::len);
    let mut rules =
        Vec::from_iter((known == 0).then(|| ("The agent does not crash.".to_owned(), "!crashed".to_owned())));
    for (index, endpoint) in new_writes(manifest) {
        let (name, seen) =
            (&endpoint.name, Vec::from_iter(runs.iter().map(|run| effective_calls(run, index, endpoint))));
        let most = seen.iter().map(|effects| effects.len().max(1)).max();
        if endpoint.route.is_put_or_delete() {
            let firsts = format!(
                "effects.{name}.filter(a, !effects.{name}.exists(b, b.order < a.order && {SAME_REQUEST}))"
            );
            rules.extend(most.map(|most| {
                (
                    format!("`{name}` sets at most {}.", count(most as u64, "different state")),
                    format!("size({firsts}) <= {most}"),
                )
            }));
            continue;
        }
        rules.extend(most.map(|most| {
            let often = if most == 1 { "once".into() } else { format!("{most} times") };
            (format!("`{name}` takes effect at most {often}."), format!("size(effects.{name}) <= {most}"))
        }));
        if most != Some(1) && seen.iter().all(|effects| are_distinct(effects)) {
            // A JSON-RPC body has a new id each time.
            let same = match endpoint.body["method"].as_str() {
                Some("tools/call") => "a.json.params.arguments == b.json.params.arguments",
                Some(_) => "a.json.params == b.json.params",
                None => SAME_REQUEST,
            };
            rules.push((
                format!("The same `{name}` never takes effect twice."),
                format!("effects.{name}.all(a, effects.{name}.exists_one(b, {same}))"),
            ));
        }
    }
    rules.iter().take(MAX_ITEMS.saturating_sub(known)).for_each(|(says, check)| {
        manifest.push_table("rules", &[("says", json!(says)), ("check", json!(check))])
    });
}
