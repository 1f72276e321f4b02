//! Writes starter rules, which the recorded runs satisfy.

use std::collections::BTreeSet;

use bulwark_common::limits::MAX_ITEMS;
use bulwark_common::text::count;
use bulwark_core::cassette_file::CapturedCall;
use bulwark_protocols::jsonrpc;
use serde_json::json;

use crate::manifest::{DraftEndpoint, DraftManifest};

const SAME_REQUEST: &str = "a.path == b.path && a.query == b.query && a.body == b.body";

/// The calls of one run, each with the index of its endpoint.
pub type RunCalls<'a> = Vec<(usize, &'a CapturedCall)>;

/// Returns an endpoint's calls that took effect, without a PUT or DELETE that only sets a state again.
pub fn effective_calls<'a>(run: &RunCalls<'a>, index: usize, own: &DraftEndpoint) -> Vec<&'a CapturedCall> {
    let (mut keys, mut states) = (BTreeSet::new(), BTreeSet::new());
    let is_new = |call: &&'a CapturedCall| {
        let key = own.idempotency_header.as_ref().and_then(|header| call.request.headers.get(header));
        call.response.head.is_carried_out(&call.response.body)
            && key.is_none_or(|key| keys.insert(key))
            && (!own.route.is_put_or_delete() || states.insert(call.request.content_digest()))
    };
    run.iter().filter(|(endpoint, _)| *endpoint == index).map(|(_, call)| *call).filter(is_new).collect()
}

fn are_distinct(effects: &[&CapturedCall]) -> bool {
    BTreeSet::from_iter(effects.iter().map(|effect| effect.request.content_digest())).len() == effects.len()
}

/// Returns a warning for each write that a run made twice, since the starter rules would allow that.
pub fn repeated_write_warnings(manifest: &DraftManifest, runs: &[RunCalls]) -> Vec<String> {
    let mut warnings = Vec::new();
    for (index, endpoint) in
        manifest.writes().filter(|(_, endpoint)| endpoint.is_new && !endpoint.has_own_rule)
    {
        if runs.iter().any(|run| !are_distinct(&effective_calls(run, index, endpoint))) {
            let advice = "and its rule allows that; unless it was meant, undo it and lower the rule";
            warnings
                .push(format!("THE SAME `{}` TOOK EFFECT TWICE in the real run, {advice}", endpoint.name));
        }
    }
    warnings
}

/// Adds starter rules for the new write endpoints. Without runs, it sets no limit on their number of calls.
pub fn add_starter_rules(manifest: &mut DraftManifest, runs: &[RunCalls]) {
    let known = manifest.get(&["rules"]).as_array().map_or(0, Vec::len);
    let mut rules = Vec::new();
    let mut add = |says: String, check: String| rules.push([("says", json!(says)), ("check", json!(check))]);
    if known == 0 {
        add("The agent does not crash.".into(), "!crashed".into());
    }
    for (index, endpoint) in
        manifest.writes().filter(|(_, endpoint)| endpoint.is_new && !endpoint.has_own_rule)
    {
        let (name, sets_a_state) = (&endpoint.name, endpoint.route.is_put_or_delete());
        let seen = Vec::from_iter(runs.iter().map(|run| effective_calls(run, index, endpoint)));
        let (all, most) = (format!("effects.{name}"), seen.iter().map(|calls| calls.len().max(1)).max());
        if sets_a_state && let Some(most) = most {
            let firsts = format!("{all}.filter(a, !{all}.exists(b, b.order < a.order && {SAME_REQUEST}))");
            let states = count(most as u64, "different state");
            add(format!("`{name}` sets at most {states}."), format!("size({firsts}) <= {most}"));
        } else if let Some(most) = most {
            let often = if most == 1 { "once".into() } else { format!("{most} times") };
            add(format!("`{name}` takes effect at most {often}."), format!("size({all}) <= {most}"));
        }
        if !sets_a_state && most != Some(1) && seen.iter().all(|calls| are_distinct(calls)) {
            // A JSON-RPC body has a new id each time.
            let same = match endpoint.body["method"].as_str() {
                Some(jsonrpc::TOOL_CALL) => "a.json.params.arguments == b.json.params.arguments",
                Some(_) => "a.json.params == b.json.params",
                None => SAME_REQUEST,
            };
            let check = format!("{all}.all(a, {all}.exists_one(b, {same}))");
            add(format!("The same `{name}` never takes effect twice."), check);
        }
    }
    rules.iter().take(MAX_ITEMS.saturating_sub(known)).for_each(|rule| manifest.push_table("rules", rule));
}
