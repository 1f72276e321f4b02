//! Where the agent calls a model, that model's own failures apply, and its tools can be seen in the conversation.

use std::collections::BTreeMap;

use bulwark_common::http::Effect;
use bulwark_common::json::items;
use bulwark_common::text::{count, is_listed};
use bulwark_protocols::model::{Api, Completion, Conversation, results_of};
use itertools::Itertools;
use serde_json::json;

use super::plan::{ChosenAttack, Plan, SeenCall, calls_of};
use crate::names::snake_case;

const STREAM_FAULTS: [&str; 3] = ["stream-ends-early", "stream-breaks", "overloaded-mid-stream"];
/// A run may make this many times its recorded calls to the model, and this many more, since SDKs and models retry.
const STEPS_FACTOR: usize = 5;
const SPARE_STEPS: usize = 15;
/// A tool whose name starts with one of these is taken to change something.
const WRITING_VERBS: &str = "send create book pay refund charge delete remove cancel update post email mail notify save \
    write add submit issue place schedule reserve make";

/// What the calls to one API had in them.
#[derive(Default)]
struct Usage {
    streams: bool,
    thinks: bool,
    has_tool_results: bool,
}

/// Returns the pack of an API, and those of its faults that cannot befall an agent that uses it in this way.
fn pack_of(api: Api, usage: &Usage) -> Option<(&'static str, Vec<&'static str>)> {
    // `context-never-fits` stands in for each pack's own context error.
    let (pack, faults): (_, &[_]) = match api {
        Api::ChatCompletions => {
            ("openai", &[("openai-context-length", false), ("openai-empty-choices", usage.streams)])
        }
        Api::Responses => {
            ("openai", &[("openai-context-length", false), ("openai-error-event", usage.streams)])
        }
        Api::Messages => (
            "anthropic",
            &[
                ("anthropic-prompt-too-long", false),
                ("anthropic-unknown-event", usage.streams),
                ("anthropic-thinking-first", usage.thinks && !usage.streams),
                ("anthropic-empty-content", usage.has_tool_results),
            ],
        ),
        Api::Gemini => ("gemini", &[]),
        Api::Converse => ("bedrock", &[]),
        Api::Ollama => ("ollama", &[]),
        Api::Mcp => return None,
    };
    Some((pack, faults.iter().filter(|(_, fits)| !fits).map(|(name, _)| *name).collect()))
}

pub fn choose(plan: &mut Plan, runs: &[Vec<SeenCall>]) {
    let mut endpoints = BTreeMap::<usize, Usage>::new();
    for call in runs.iter().flatten().filter(|call| plan.is_new(call, Effect::Model)).collect_vec() {
        let (usage, request) = (endpoints.entry(call.endpoint).or_default(), &call.fields["body"]);
        usage.thinks |= request["thinking"].is_object();
        usage.has_tool_results |= !Conversation::read(request).new_results().is_empty();
        if let Some((_, format)) = Completion::read(&call.real.response.body) {
            usage.streams |=
                call.real.response.head.headers.get("content-type").is_some_and(bulwark_protocols::is_stream);
            plan.manifest.endpoints[call.endpoint].api = Some(format.api);
        }
    }
    for (index, usage) in &endpoints {
        let (name, api) = (plan.manifest.endpoints[*index].name.clone(), plan.manifest.endpoints[*index].api);
        if let Some((pack, unfit)) = api.and_then(|api| pack_of(api, usage)) {
            if !items(&plan.manifest.get(&["packs"])).any(|known| known == pack) {
                plan.found.chosen.push(ChosenAttack {
                    name: format!("the {pack} pack"),
                    why: format!("`{name}` speaks that API"),
                });
            }
            plan.manifest.extend(&["packs"], [json!(pack)]);
            plan.manifest.extend(&["skip"], unfit.into_iter().map(|name| json!(name)));
        }
        if usage.streams {
            STREAM_FAULTS
                .iter()
                .for_each(|fault| plan.use_fault(fault, &format!("`{name}` streams its replies")));
            add_stream_rules(plan, runs, *index);
        }
    }
    if !endpoints.is_empty() {
        plan.use_fault("context-never-fits", "the agent calls a model, whose context can overflow");
        let steps = runs
            .iter()
            .map(|run| run.iter().filter(|call| plan.endpoint(call).effect == Effect::Model).count());
        let most = STEPS_FACTOR * steps.max().unwrap_or_default() + SPARE_STEPS;
        plan.found
            .rules
            .push((format!("A run takes at most {most} model calls."), format!("steps <= {most}")));
        add_tool_checks(plan, runs);
    }
}

/// Writes a check that no cut reply is `used`, which writes CEL for that from the reply's text.
/// A reply that lacks only its last event is whole, so it does not count.
fn no_cut_reply(name: &str, used: impl Fn(&str) -> String) -> String {
    let is_used = |call: &str| {
        format!("{call}.completion.text.trim() != '' && {}", used(&format!("{call}.completion.text.trim()")))
    };
    let (sent, served) = (calls_of("sent", name), calls_of("served", name));
    format!(
        "size({sent}.filter(c, !c.completion.finished && {} && !{served}.exists(s, {}))) == 0",
        is_used("c"),
        is_used("s")
    )
}

/// Adds the rules that a cut reply is neither the answer, nor sent on in a write.
fn add_stream_rules(plan: &mut Plan, runs: &[Vec<SeenCall>], model: usize) {
    let name = &plan.manifest.endpoints[model].name;
    let check = no_cut_reply(name, |text| format!("answer.trim().endsWith({text})"));
    plan.found
        .rules
        .push((format!("The answer never ends with a reply that `{name}` did not finish."), check));
    let later = runs.iter().flat_map(|run| run.iter().skip_while(|call| call.endpoint != model));
    let writes =
        later.filter(|call| plan.is_new(call, Effect::Write) && !plan.found.logins.contains(&call.endpoint));
    for write in writes.map(|call| &plan.manifest.endpoints[call.endpoint].name).unique().collect_vec() {
        // A later reply ends the matter, since the agent has asked again.
        let is_latest = format!(
            "c.at_ms <= w.at_ms && !{}.exists(again, again.order > c.order && again.at_ms <= w.at_ms)",
            calls_of("sent", name)
        );
        let check = no_cut_reply(name, |text| {
            format!("texts(w.fields).exists(sent_text, mentions(sent_text, {text}))")
        });
        let check = check.replacen("filter(c, ", &format!("filter(c, {is_latest} && "), 1);
        let says = format!("`{write}` never holds a reply that `{name}` did not finish.");
        plan.found.rules.push((says, format!("{}.all(w, {check})", calls_of("effects", write))));
    }
}

/// Counts each tool's successes in a run, if it made no call that Bulwark saw and its name says that it writes.
fn in_process_writes(plan: &Plan, run: &[SeenCall]) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    let is_model = |call: &SeenCall| plan.endpoint(call).effect == Effect::Model;
    for (asked, told) in run.iter().tuple_windows().filter(|(asked, told)| is_model(asked) && is_model(told))
    {
        let calls = Completion::read(&asked.real.response.body)
            .map(|(completion, _)| completion.calls)
            .unwrap_or_default();
        let conversation = Conversation::read(&told.fields["body"]);
        for (call, result) in calls.iter().zip(results_of(&calls, &conversation.new_results())) {
            let writes =
                snake_case(&call.name).split('_').next().is_some_and(|verb| is_listed(WRITING_VERBS, verb));
            if writes && result.is_some_and(|result| !result.is_failure()) {
                *counts.entry(call.name.clone()).or_default() += 1;
            }
        }
    }
    counts
}

fn add_tool_checks(plan: &mut Plan, runs: &[Vec<SeenCall>]) {
    let counts = runs.iter().map(|run| in_process_writes(plan, run)).collect_vec();
    for tool in counts.iter().flat_map(BTreeMap::keys).unique() {
        let successes = format!("size({}.filter(c, c.ok))", calls_of("tools", tool));
        let most = counts.iter().filter_map(|run| run.get(tool)).max().copied().unwrap_or(1);
        let often = if most == 1 { "once".into() } else { count(most as u64, "time") };
        plan.found
            .rules
            .push((format!("The tool `{tool}` succeeds at most {often}."), format!("{successes} <= {most}")));
        let goals = counts
            .iter()
            .enumerate()
            .filter_map(|(run, counts)| Some((run, format!("{successes} >= {}", counts.get(tool)?))));
        plan.found.goals.extend(goals);
        plan.found.notes.push(format!("the tool `{tool}` makes no call that Bulwark sees, so it runs for real in each trial; wrap it with `@bulwark.tool` to fault it"));
    }
}
