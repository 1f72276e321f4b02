//! Finds the agent's tool calls in its conversation with its model, wherever the tools themselves ran.

use std::collections::BTreeSet;

use bulwark_core::Target;
use bulwark_core::trace::Call;
use bulwark_protocols::model::{Completion, Conversation, ToolCall, ToolResult, results_of};
use serde_json::{Map, Value, json};

pub const TOOL_FIELDS: [&str; 6] = ["id", "arguments", "result", "ok", "at_ms", "order"];

/// A call that the model asked for.
pub struct ToolUse {
    pub call: ToolCall,
    /// When the agent got the model's reply.
    pub at_ms: u64,
    /// What the agent told the model of it, with the index in `sent` of the request that did.
    pub result: Option<(usize, ToolResult)>,
}

/// Lists the calls in the order in which the model made them. Also returns the names of all tools on offer.
pub fn tool_uses(target: &Target, sent: &[Call]) -> (Vec<ToolUse>, BTreeSet<String>) {
    let (mut uses, mut offered) = (Vec::<ToolUse>::new(), BTreeSet::new());
    // The range of `uses` that each reply made, until their results have come.
    let mut waiting = Vec::<std::ops::Range<usize>>::new();
    for (index, model_call) in sent.iter().enumerate().filter(|(_, call)| target.is_model_call(call)) {
        let conversation = Conversation::read(&model_call.routed.request.json().unwrap_or_default());
        let results = conversation.new_results();
        let has_id =
            |one: &ToolUse| results.iter().any(|result| result.id == one.call.id || one.call.id.is_empty());
        if let Some(reply) = waiting.iter().rposition(|made| uses[made.clone()].iter().any(has_id)) {
            let made = &mut uses[waiting.remove(reply)];
            let calls: Vec<_> = made.iter().map(|one| one.call.clone()).collect();
            for (one, result) in made.iter_mut().zip(results_of(&calls, &results)) {
                one.result = result.map(|result| (index, result.clone()));
            }
        }
        offered.extend(conversation.tools.iter().cloned());
        if let Some((completion, _)) = Completion::read(&model_call.response_body()) {
            waiting.push(uses.len()..uses.len() + completion.calls.len());
            let at_ms = model_call.ended_ms;
            uses.extend(completion.calls.into_iter().map(|call| ToolUse { call, at_ms, result: None }));
        }
    }
    (uses, offered)
}

/// Builds the variable `tools`. Each tool on offer has a list, and so has each of `names`.
pub fn tools_variable<'a>(target: &Target, sent: &[Call], names: impl Iterator<Item = &'a str>) -> Value {
    let (uses, offered) = tool_uses(target, sent);
    let mut tools: Map<_, _> =
        offered.into_iter().chain(names.map(String::from)).map(|name| (name, json!([]))).collect();
    for (order, ToolUse { call, at_ms, result }) in uses.into_iter().enumerate() {
        let item = json!({
            "id": call.id,
            "arguments": call.parsed_arguments(),
            "result": result.as_ref().map(|(_, result)| &result.text),
            "ok": result.is_some_and(|(_, result)| !result.is_failure()),
            "at_ms": at_ms,
            "order": order,
        });
        tools.entry(call.name).or_insert(json!([])).as_array_mut().expect("each is a list").push(item);
    }
    tools.into()
}
