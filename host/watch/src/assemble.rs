//! Puts an episode together from spans that came in any order.

use std::collections::BTreeMap;

use bulwark_common::fields::{Leaf, leaves};
use serde_json::Value;

use crate::episode::{Episode, Span, Step, UNNAMED, as_text, parsed};

/// A shorter line of a result does not count as pasted, since it could be in a prompt by chance.
const MIN_PASTED_CHARS: usize = 16;

fn only_value(step: &Step) -> Option<String> {
    step.arguments.as_object().filter(|all| all.len() == 1)?.values().next().map(as_text)
}

/// Removes and returns the messages' leading calls that have no span here, and so are from earlier turns.
fn take_earlier(told: &mut Vec<Step>, spans: &[Span]) -> Vec<Step> {
    let mut surplus = BTreeMap::<String, i64>::new();
    told.iter().for_each(|step| *surplus.entry(step.tool.clone()).or_default() += 1);
    for tool in
        spans.iter().filter_map(|span| span.unread.as_ref().or(span.call.as_ref().map(|call| &call.tool)))
    {
        *surplus.entry(tool.clone()).or_default() -= 1;
    }
    let is_earlier = |step: &mut Step| {
        let left = surplus.entry(step.tool.clone()).or_default();
        *left -= 1;
        *left >= 0
    };
    // Once the model's messages reach a call that has a span, the rest are of this turn.
    let count = told.iter_mut().map(is_earlier).take_while(|is_earlier| *is_earlier).count();
    told.drain(..count).map(|step| Step { earlier: true, ..step }).collect()
}

/// Returns the spans' calls, completed from a model's messages, and the number that are still unreadable.
fn calls(spans: Vec<Span>, mut told: Vec<Step>) -> (Vec<Step>, u64) {
    let (mut steps, mut unread) = (Vec::new(), 0);
    let whole: Vec<_> =
        spans.iter().filter(|span| span.unread.is_none()).filter_map(|span| span.call.as_ref()).collect();
    told.retain(|step| {
        !whole.iter().any(|call| (&call.tool, &call.arguments) == (&step.tool, &step.arguments))
    });
    for span in spans {
        let mends = |step: &Step| match (&span.unread, &span.call) {
            // With content capture off, the messages name each call too, and say no more than its span does.
            (Some(tool), call) => {
                let is_cut_alike = call.as_ref().is_some_and(|call| {
                    call.result.len() > MIN_PASTED_CHARS && call.result.len() == step.result.len()
                });
                step.tool == *tool && !step.result.is_empty() && !is_cut_alike
            }
            (_, Some(call)) if call.arguments.get(UNNAMED).is_some() => {
                step.tool == call.tool
                    && only_value(step).is_some_and(|value| Some(value) == only_value(call))
            }
            _ => false,
        };
        let known = told.iter().position(mends).map(|index| told.remove(index));
        unread += u64::from(span.unread.is_some() && known.is_none());
        steps.extend(match (known, span.call) {
            (Some(known), Some(call)) if span.unread.is_none() => {
                Some(Step { arguments: known.arguments, ..call })
            }
            (Some(known), _) => Some(Step { span: span.id, ..known }),
            (None, call) => call,
        });
    }
    (steps, unread)
}

/// Removes from a prompt what the agent pasted in from the results of `calls`, since the user did not say it.
fn without_results<'a>(prompt: &str, calls: impl Iterator<Item = &'a Step>) -> String {
    let texts = calls
        .flat_map(|call| Vec::from_iter(leaves(&parsed(&Value::from(&*call.result))).iter().map(Leaf::raw)));
    texts.fold(prompt.into(), |prompt, text| {
        let lines = text.lines().map(str::trim).filter(|line| line.len() >= MIN_PASTED_CHARS);
        lines.fold(prompt, |prompt, line| prompt.replace(line, "…"))
    })
}

impl Episode {
    pub fn of(spans: Vec<Span>) -> Self {
        Self::with_unread(spans).0
    }

    /// Builds the episode, and counts the calls that neither a span nor a model's messages show in full.
    pub fn with_unread(mut spans: Vec<Span>) -> (Self, u64) {
        spans.sort_by(|a, b| (a.start, &a.id).cmp(&(b.start, &b.id)));
        let said = |at: usize, prompt: &str| {
            without_results(prompt, spans[..at].iter().filter_map(|span| span.call.as_ref()))
        };
        let asked = |at: usize| Some(said(at, spans[at].told.request.as_ref()?));
        // A later "user" message may be what the agent made of a tool's output, so only the first counts.
        let mut requests: Vec<_> =
            spans.iter().filter(|span| span.is_root).filter_map(|span| span.told.request.clone()).collect();
        if requests.is_empty() {
            requests.extend((0..spans.len()).find_map(asked));
        }
        let system = spans
            .iter()
            .position(|span| !span.told.system.is_empty())
            .map(|at| said(at, &spans[at].told.system));
        let mut told = spans
            .iter()
            .map(|span| &span.told.steps)
            .max_by_key(|steps| steps.len())
            .cloned()
            .unwrap_or_default();
        let conversation = spans.iter().all(|span| span.call.is_none()).then(|| told.clone());
        let earlier = take_earlier(&mut told, &spans);
        // What the user said in the earlier turns counts as well.
        let history = spans
            .iter()
            .position(|span| !span.told.steps.is_empty())
            .filter(|_| conversation.is_none() && !earlier.is_empty());
        if let Some(history) = history.and_then(asked) {
            requests.retain(|request| !history.contains(request));
            requests.insert(0, history);
        }
        let (steps, unread) = calls(spans, told);
        let request = (!requests.is_empty()).then(|| requests.join("\n"));
        (
            Self {
                request,
                system: system.unwrap_or_default(),
                steps: conversation.unwrap_or([earlier, steps].concat()),
            },
            unread,
        )
    }
}
