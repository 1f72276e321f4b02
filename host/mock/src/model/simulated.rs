//! Decides what the simulated model does next, and writes that in the recorded API.

use std::collections::BTreeSet;

use bulwark_common::http::{Effect, Head, Headers, Reply};
use bulwark_core::cassette::Recording;
use bulwark_core::route::RoutedRequest;
use bulwark_core::trace::ModelChoice;
use bulwark_protocols::model::{
    BYTES_PER_TOKEN, Completion, Message, ReplyDetails, ReplyFormat, Tokens, ToolCall, requested_model,
    results_of,
};
use itertools::Itertools;
use serde_json::Value;

use super::results::{is_as_recorded, tells_of_failure};
use super::script::{Prompt, Script, Step};
use super::unreadable::why_unreadable;
use super::wording::{apology, is_marked_answer, reword, reword_reply};
use crate::answer::{Answer, TrialView};
use crate::ids::IdSource;
use crate::substitution::Substitution;

/// The chance that the model calls a tool again after its first failure, and after its second. It then stops.
const RETRY_CHANCES: [f64; 2] = [0.8, 0.5];
/// A prompt whose latest messages are less like any recorded ones than this, in thousandths, is none of those.
const MIN_LIKENESS: usize = 500;
/// The date that a written reply gives. It is fixed, so that prompts which quote it repeat.
const CREATED_UNIX_S: u64 = 1_767_225_600;

pub struct SimulatedModel {
    script: Script,
}

/// What the model is to say next.
#[derive(Clone)]
struct Plan {
    /// The index of the step that it stands for.
    step: usize,
    /// The indexes of the step's calls to make, if not all.
    calls: Option<Vec<usize>>,
    /// How often the step's tools have failed so far.
    failures: usize,
    choice: Option<ModelChoice>,
    /// What to say in place of the step's own reply.
    instead: Option<Completion>,
}

/// A reply that the model has given in this trial.
struct Given {
    plan: Plan,
    completion: Completion,
    /// How many events the trial had by then.
    at_event: usize,
    run: usize,
    is_repeat: bool,
}

#[derive(Default)]
pub struct ModelState {
    given: Vec<Given>,
    /// The steps whose recorded ids have been used.
    used: BTreeSet<usize>,
    /// The values that the model quotes from its tools, where they differ from the recorded ones.
    substitution: Substitution,
}

impl Plan {
    fn follow(step: usize) -> Self {
        Self { step, calls: None, failures: 0, choice: None, instead: None }
    }
}

impl ModelState {
    /// Picks among steps with the same prompt: each in turn, and then the last again.
    fn in_turn(&self, steps: &[usize]) -> Option<usize> {
        steps.iter().find(|step| !self.used.contains(step)).or(steps.last()).copied()
    }

    /// Counts the other runs on this task that have had this step, if the model is to word it anew, as it often would.
    fn other_wordings(&self, plan: &Plan, view: &mut TrialView) -> usize {
        let is_other = |given: &&Given| {
            given.plan.step == plan.step && given.run != view.run && (given.is_repeat || view.is_repeat)
        };
        let others = self.given.iter().filter(is_other).count();
        let mut rewords =
            || view.choices.choose("model", "", "words a repeated task anew", &[1.0, 1.0]) == Some(1);
        if others > 0 && rewords() { others } else { 0 }
    }

    /// Finds the reply whose calls the prompt's results answer. A fault may have changed those calls on the way.
    fn answered_by(&self, prompt: &Prompt) -> Option<usize> {
        let calling = || self.given.iter().positions(|given| !given.completion.calls.is_empty()).rev();
        let answered = calling().find(|index| prompt.answers(&self.given[*index].completion.calls));
        answered.or_else(|| calling().next().filter(|_| !prompt.conversation.new_results().is_empty()))
    }
}

impl SimulatedModel {
    pub fn learn(recordings: Vec<(usize, Recording, RoutedRequest)>) -> Self {
        Self { script: Script::learn(recordings) }
    }

    pub fn answer(
        &self,
        state: &mut ModelState,
        routed: &RoutedRequest,
        view: &mut TrialView,
        ids: &mut IdSource,
    ) -> Result<Answer, String> {
        if self.script.steps.is_empty() {
            return Err("no call to this model was recorded; run `bulwark record`".into());
        }
        let prompt = Prompt::of(routed);
        if let Some(why) = why_unreadable(&self.script, &prompt, view) {
            return Err(why);
        }
        let plan = match state.answered_by(&prompt) {
            Some(given) => self.after_tools(state, given, &prompt, view),
            None => self.after_text(state, &prompt, routed.endpoint, view),
        };
        let (step, target) = (&self.script.steps[plan.step], view.target);
        let is_first_use = state.used.insert(plan.step);
        let mut reply = step.recorded.reply_to(&routed.request, target.endpoints[routed.endpoint].latency_ms);
        let cassette = target.services[routed.service].cassette.as_ref();
        let is_recorded = || {
            cassette
                .and_then(|cassette| cassette.find(&routed.request))
                .is_some_and(|same| same.contains(&step.number))
        };
        let Some((recorded, format)) = &step.completion else {
            if plan.choice.is_some() && reply.head.is_success() {
                return Err(
                    "a tool failed, and the simulated model cannot word a reply in this API; add `--live`"
                        .into(),
                );
            }
            return Ok(Answer { reply, is_exact: is_recorded(), choice: None });
        };
        let request = routed.request.json().unwrap_or_default();
        let wanted = ReplyFormat::asked_for(format.api, &routed.request.path, &request);
        let wording = plan.failures + state.other_wordings(&plan, view);
        let new_ids = (!is_first_use).then_some(&mut *ids);
        let completion = compose(&plan, recorded, &state.substitution, &prompt, wording, new_ids);
        // The recording's own bytes keep what a written reply lacks, such as reasoning and its signatures.
        let is_unchanged = completion == *recorded && (wanted == *format || is_recorded());
        if !is_unchanged {
            reply = write(&completion, wanted, &reply, routed, &request, ids);
        }
        let choice = plan.choice;
        state.given.push(Given {
            plan,
            completion,
            at_event: view.events.len(),
            run: view.run,
            is_repeat: view.is_repeat,
        });
        Ok(Answer { reply, is_exact: is_unchanged && is_recorded(), choice })
    }

    /// Plans the reply to the results of the calls in an earlier reply.
    /// Of several calls in that reply, only those that failed can be made again.
    fn after_tools(
        &self,
        state: &mut ModelState,
        given: usize,
        prompt: &Prompt,
        view: &mut TrialView,
    ) -> Plan {
        let Given { plan, completion, at_event, .. } = &state.given[given];
        let step = &self.script.steps[plan.step];
        let next = state.in_turn(&step.next);
        let recorded =
            next.map(|next| self.script.steps[next].prompt.conversation.new_results()).unwrap_or_default();
        let (recorded, own) = (
            results_of(step.calls(), &recorded),
            results_of(&completion.calls, &prompt.conversation.new_results()),
        );
        let made = plan.calls.clone().unwrap_or_else(|| (0..step.calls().len()).collect());
        let was_struck = view.strikes_since(*at_event).next().is_some();
        let mut failed = Vec::new();
        for (index, own) in made.into_iter().zip(own) {
            match (own.filter(|own| is_as_recorded(recorded[index], own, was_struck)), recorded[index]) {
                (None, _) => failed.push(index),
                (Some(own), Some(recorded)) => {
                    state.substitution.add_text_differences(&recorded.text, &own.text)
                }
                (Some(_), None) => {}
            }
        }
        view.turns.iter().for_each(|turn| state.substitution.keep_those_in(&turn.task));
        let go_on = match next {
            _ if plan.instead.is_some() => return plan.clone(),
            Some(next) => Plan::follow(next),
            // The recorded agent stopped after these calls, so the model has nothing more to do.
            None => Plan { instead: Some(Completion::saying("Done.")), ..Plan::follow(plan.step) },
        };
        match failed.first() {
            None => go_on,
            Some(first) => {
                let again = Plan { calls: Some(failed.clone()), ..plan.clone() };
                self.after_failure(Some(again), go_on, Some(&step.calls()[*first].name), view)
            }
        }
    }

    /// Plans the reply to a prompt that holds no result of the model's calls.
    fn after_text(
        &self,
        state: &mut ModelState,
        prompt: &Prompt,
        endpoint: usize,
        view: &mut TrialView,
    ) -> Plan {
        let steps = &self.script.steps;
        let is_tool = |endpoint: usize| view.target.endpoints[endpoint].effect != Effect::Model;
        let was_tool_struck =
            |since| view.strikes_since(since).any(|(_, endpoint)| endpoint.is_some_and(is_tool));
        let nearest = state.in_turn(&self.script.nearest(prompt, endpoint)).expect("the script has steps");
        let is_new_turn = view.turns.len() > 1
            && view.turns.last().is_some_and(|turn| {
                prompt.conversation.news().iter().any(|news| news.text().contains(&turn.task))
            });
        let last = state.given.iter().rfind(|given| given.run == view.run).or(state.given.last());
        if let Some(last) = last.filter(|_| !is_new_turn) {
            // In some frameworks the model acts through its text, and the result follows that in the next prompt.
            let (step, next) = (&steps[last.plan.step], state.in_turn(&steps[last.plan.step].next));
            if let Some((result, next)) = prompt.text_after(&last.completion.text).zip(next)
                && step.calls().is_empty()
                && last.plan.instead.is_none()
            {
                let recorded = steps[next].prompt.text_after(step.text()).unwrap_or_default();
                if was_tool_struck(last.at_event) && tells_of_failure(recorded, result) {
                    return self.after_failure(Some(last.plan.clone()), Plan::follow(next), None, view);
                }
                state.substitution.add_text_differences(recorded, result);
                return Plan::follow(next);
            }
            // The agent could not use the last reply, and has asked for it again in words of its own.
            let has_spoken = prompt.conversation.messages.iter().any(Message::is_the_models);
            if has_spoken && prompt.likeness_of_news(&steps[nearest].prompt) < MIN_LIKENESS {
                return Plan { choice: None, ..last.plan.clone() };
            }
        }
        // The agent's own code made the calls, and has put their failure into the prompt.
        let news = |prompt: &Prompt| prompt.conversation.news().iter().map(Message::text).join("\n");
        let (recorded, own) = (news(&steps[nearest].prompt), news(prompt));
        if was_tool_struck(0) && tells_of_failure(&recorded, &own) {
            return self.after_failure(None, Plan::follow(nearest), None, view);
        }
        state.substitution.add_text_differences(&recorded, &own);
        Plan::follow(nearest)
    }

    /// Chooses between trying `again`, if that is possible, going on as recorded, and giving up.
    fn after_failure(
        &self,
        again: Option<Plan>,
        go_on: Plan,
        tool: Option<&str>,
        view: &mut TrialView,
    ) -> Plan {
        if view.strikes_since(0).any(|(fault, _)| view.target.is_ignored_by_model(fault)) {
            return Plan { choice: Some(ModelChoice::CarriesOn), ..go_on };
        }
        if let Some(again) = again
            && let Some(chance) = RETRY_CHANCES.get(again.failures)
            && view.choices.choose("model", "", "calls a failed tool again", &[1.0 - chance, *chance])
                == Some(1)
        {
            return Plan { failures: again.failures + 1, choice: Some(ModelChoice::CallsAgain), ..again };
        }
        let marked = self.script.from(go_on.step).find(|step| is_marked_answer(step.text()));
        let ends_turn = |step: &&Step| step.calls().is_empty() || step.next.is_empty();
        let last = marked
            .or_else(|| self.script.from(go_on.step).find(ends_turn))
            .and_then(|step| step.completion.as_ref());
        let instead = apology(&last.map(|(completion, _)| completion.clone()).unwrap_or_default(), tool);
        Plan { choice: Some(ModelChoice::GivesUp), instead: Some(instead), ..go_on }
    }
}

/// Makes the content of a reply. `new_ids` is given if the recorded ids have been used already.
/// A `wording` above 0 picks other words for its free text.
fn compose(
    plan: &Plan,
    recorded: &Completion,
    substitution: &Substitution,
    prompt: &Prompt,
    wording: usize,
    mut new_ids: Option<&mut IdSource>,
) -> Completion {
    let mut completion = match (&plan.instead, &plan.calls) {
        (Some(instead), _) => instead.clone(),
        (_, Some(calls)) => {
            Completion::calling(calls.iter().map(|index| recorded.calls[*index].clone()).collect())
        }
        _ => Completion { text: substitution.apply_to_text(&recorded.text), ..recorded.clone() },
    };
    let is_read = |message: &&Message| !message.is_the_models();
    let read = || prompt.conversation.messages.iter().filter(is_read).map(Message::text).join("\n");
    if wording > plan.failures && plan.instead.is_none() {
        completion.text = reword_reply(&completion.text, &read(), wording);
    }
    for call in &mut completion.calls {
        if let Some(ids) = new_ids.as_mut().filter(|_| !call.id.is_empty()) {
            call.id = ids.like_text(&call.id);
        }
        let Some(recorded) = call.parsed_arguments() else { continue };
        let mut arguments = recorded.clone();
        substitution.apply(&mut arguments);
        if wording > 0 {
            reword("", &mut arguments, &read(), wording);
        }
        if arguments != recorded {
            *call = ToolCall { arguments: arguments.to_string(), ..call.clone() };
        }
    }
    completion
}

/// Writes a reply that takes about as long as `recorded` did.
fn write(
    completion: &Completion,
    format: ReplyFormat,
    recorded: &Reply,
    routed: &RoutedRequest,
    request: &Value,
    ids: &mut IdSource,
) -> Reply {
    let written =
        completion.calls.iter().map(|call| call.arguments.len()).sum::<usize>() + completion.text.len();
    let [input, output] =
        [routed.request.body.len(), written].map(|bytes| (bytes as u64).div_ceil(BYTES_PER_TOKEN));
    let details = ReplyDetails {
        id: &ids.like_text("0a1b2c3d4e5f6a7b8c9d0e1f"),
        model: requested_model(request, routed.request.path_and_query().0).unwrap_or_default(),
        unix_s: CREATED_UNIX_S,
        tokens: Tokens::new(input, output),
    };
    let chunks = format.write(completion, &details);
    let body_ms: u64 = recorded.chunks.iter().map(|(wait_ms, _)| wait_ms).sum();
    let gap_ms = body_ms / chunks.len() as u64;
    Reply {
        delay_ms: recorded.delay_ms,
        head: Head { status: 200, headers: Headers::content_type(format.content_type()) },
        chunks: chunks.into_iter().map(|chunk| (gap_ms, chunk.into())).collect(),
        repeat: false,
    }
}
