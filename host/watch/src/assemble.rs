//! Puts an episode together from spans that came in any order.

use std::collections::BTreeMap;

use bulwark_common::fields::{Leaf, leaves};
use serde_json::Value;

use crate::episode::{Episode, ObservedSpan, ToolStep, UNNAMED_ARGUMENT, as_text, parse_embedded};

/// A shorter line of a result does not count as pasted, since it could be in a prompt by chance.
const MIN_PASTED_CHARS: usize = 16;

fn only_value(step: &ToolStep) -> Option<String> {
    step.arguments.as_object().filter(|all| all.len() == 1)?.values().next().map(as_text)
}

/// Removes and returns the messages' leading calls that have no span here, and so are from earlier turns.
fn take_earlier_turns(from_messages: &mut Vec<ToolStep>, spans: &[ObservedSpan]) -> Vec<ToolStep> {
    let mut surplus = BTreeMap::<&str, i64>::new();
    from_messages.iter().for_each(|step| *surplus.entry(&step.tool).or_default() += 1);
    let with_a_span =
        spans.iter().filter_map(|span| span.unread.as_ref().or_else(|| Some(&span.call.as_ref()?.tool)));
    with_a_span.for_each(|tool| *surplus.entry(tool).or_default() -= 1);
    // Once the model's messages reach a call that has a span, the rest are of this turn.
    let leading = from_messages.iter().take_while(|step| {
        let left = surplus.entry(&step.tool).or_default();
        *left -= 1;
        *left >= 0
    });
    let count = leading.count();
    from_messages.drain(..count).map(|step| ToolStep { earlier: true, ..step }).collect()
}

/// Returns the spans' calls, completed from a model's messages, and the number that are still unreadable.
fn merge_calls(spans: Vec<ObservedSpan>, mut from_messages: Vec<ToolStep>) -> (Vec<ToolStep>, u64) {
    let (mut steps, mut unread) = (Vec::new(), 0);
    let whole: Vec<_> =
        spans.iter().filter(|span| span.unread.is_none()).filter_map(|span| span.call.as_ref()).collect();
    from_messages.retain(|step| {
        !whole.iter().any(|call| (&call.tool, &call.arguments) == (&step.tool, &step.arguments))
    });
    for span in spans {
        let completes = |step: &ToolStep| match (&span.unread, &span.call) {
            // With content capture off, the messages name each call too, and say no more than its span does.
            (Some(tool), call) => {
                let length = call.as_ref().map_or(0, |call| call.result.len());
                let is_cut_alike = length > MIN_PASTED_CHARS && length == step.result.len();
                step.tool == *tool && !step.result.is_empty() && !is_cut_alike
            }
            (_, Some(call)) if call.arguments.get(UNNAMED_ARGUMENT).is_some() => {
                step.tool == call.tool && only_value(step).is_some() && only_value(step) == only_value(call)
            }
            _ => false,
        };
        let known = from_messages.iter().position(completes).map(|index| from_messages.remove(index));
        unread += u64::from(span.unread.is_some() && known.is_none());
        steps.extend(match (known, span.call) {
            (Some(known), Some(call)) if span.unread.is_none() => {
                Some(ToolStep { arguments: known.arguments, ..call })
            }
            (Some(known), _) => Some(ToolStep { span: span.id, ..known }),
            (None, call) => call,
        });
    }
    (steps, unread)
}

/// Removes from a prompt what the agent pasted in from the results of `calls`, since the user did not say it.
fn without_results<'a>(prompt: &str, calls: impl Iterator<Item = &'a ToolStep>) -> String {
    let texts = calls.flat_map(|call| {
        Vec::from_iter(leaves(&parse_embedded(&Value::from(&*call.result))).iter().map(Leaf::raw_text))
    });
    texts.fold(prompt.into(), |prompt, text| {
        let lines = text.lines().map(str::trim).filter(|line| line.len() >= MIN_PASTED_CHARS);
        lines.fold(prompt, |prompt, line| prompt.replace(line, "…"))
    })
}

/// Builds the episode, and counts the calls that neither a span nor a model's messages show in full.
pub fn assemble(mut spans: Vec<ObservedSpan>) -> (Episode, u64) {
    spans.sort_by(|a, b| (a.start, &a.id).cmp(&(b.start, &b.id)));
    let said = |at: usize, prompt: &str| {
        without_results(prompt, spans[..at].iter().filter_map(|span| span.call.as_ref()))
    };
    let asked = |at: usize| Some(said(at, spans[at].told.request.as_ref()?));
    // A later "user" message may be what the agent made of a tool's output, so only the first counts.
    let roots = spans.iter().filter(|span| span.is_root);
    let mut requests: Vec<_> = roots.filter_map(|span| span.told.request.clone()).collect();
    if requests.is_empty() {
        requests.extend((0..spans.len()).find_map(asked));
    }
    let instructed = spans.iter().position(|span| !span.told.system.is_empty());
    let system = instructed.map(|at| said(at, &spans[at].told.system)).unwrap_or_default();
    let longest = spans.iter().map(|span| &span.told.steps).max_by_key(|steps| steps.len());
    let mut from_messages = longest.cloned().unwrap_or_default();
    let conversation = spans.iter().all(|span| span.call.is_none()).then(|| from_messages.clone());
    let earlier = take_earlier_turns(&mut from_messages, &spans);
    // What the user said in the earlier turns counts as well.
    if conversation.is_none()
        && !earlier.is_empty()
        && let Some(history) = spans.iter().position(|span| !span.told.steps.is_empty()).and_then(asked)
    {
        requests.retain(|request| !history.contains(request));
        requests.insert(0, history);
    }
    let (steps, unread) = merge_calls(spans, from_messages);
    let request = (!requests.is_empty()).then(|| requests.join("\n"));
    (Episode { request, system, steps: conversation.unwrap_or([earlier, steps].concat()) }, unread)
}
