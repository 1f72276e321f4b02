//! The recorded calls to a model, each linked to the calls that went on from its reply.

use std::cmp::Reverse;

use bulwark_core::cassette::Recording;
use bulwark_core::cassette_file::RecordedReply;
use bulwark_core::route::RoutedRequest;
use bulwark_protocols::model::{Completion, Conversation, Message, ReplyFormat, ToolCall};
use itertools::Itertools;

use crate::words::{Words, likeness, words};

/// How many later calls of a recording are searched for the one that goes on from a reply.
const SEARCHED_AHEAD: usize = 256;
/// A shorter reply could be in a later prompt by chance.
const MIN_QUOTED_CHARS: usize = 20;

/// A request to the model, prepared for comparing with others.
pub struct Prompt {
    pub conversation: Conversation,
    /// All of its messages, with a line break between them.
    pub text: String,
    /// The words of what the agent has added since the model last spoke, apart from its instructions.
    new_words: Words,
    all_words: Words,
}

/// One recorded call.
pub struct Step {
    /// Its number in the cassette.
    pub number: usize,
    pub endpoint: usize,
    pub prompt: Prompt,
    pub recorded: RecordedReply,
    /// What the model said, unless the reply is an error or in a form that is not known.
    pub completion: Option<(Completion, ReplyFormat)>,
    /// The indexes of the steps that go on from this one's reply.
    pub next: Vec<usize>,
}

pub struct Script {
    pub steps: Vec<Step>,
}

impl Prompt {
    pub fn of(routed: &RoutedRequest) -> Self {
        let conversation = Conversation::read(&routed.request.json().unwrap_or_default());
        let text = match &conversation.messages[..] {
            [] => routed.request.text().into_owned(),
            messages => messages.iter().map(Message::text).join("\n"),
        };
        let news = conversation.news().iter().filter(|message| !matches!(message, Message::Instructions(_)));
        let (new_words, mut all_words) =
            (news.flat_map(|message| words(message.text())).collect(), words(&text));
        all_words.extend(conversation.tools.iter().cloned());
        Self { conversation, text, new_words, all_words }
    }

    /// Returns how alike the latest messages of two prompts are, in thousandths.
    pub fn likeness_of_news(&self, other: &Self) -> usize {
        likeness(&self.new_words, &other.new_words)
    }

    /// Returns what follows the model's own words, if the prompt quotes them back as agents without tool calls do.
    pub fn text_after(&self, said: &str) -> Option<&str> {
        let said = Some(said.trim()).filter(|said| said.len() >= MIN_QUOTED_CHARS)?;
        Some(self.text.rsplit_once(said)?.1)
    }

    /// Whether the prompt's latest results answer these calls. Without ids, its latest calls must be the same.
    pub fn answers(&self, calls: &[ToolCall]) -> bool {
        let (results, messages) = (self.conversation.new_results(), &self.conversation.messages);
        if calls.iter().any(|call| !call.id.is_empty() && results.iter().any(|result| result.id == call.id)) {
            return true;
        }
        let earlier = messages[..messages.len() - self.conversation.news().len()].iter().rev();
        let mut latest = earlier.take_while(|message| message.is_the_models());
        !results.is_empty()
            && latest.any(|message| {
                let Message::Call(made) = message else { return false };
                let is_it = |call: &ToolCall| {
                    call.name == made.name && call.parsed_arguments() == made.parsed_arguments()
                };
                calls.iter().any(|call| (call.id.is_empty() || made.id.is_empty()) && is_it(call))
            })
    }
}

impl Step {
    pub fn calls(&self) -> &[ToolCall] {
        self.completion.as_ref().map_or(&[], |(completion, _)| &completion.calls)
    }

    pub fn text(&self) -> &str {
        self.completion.as_ref().map_or("", |(completion, _)| &completion.text)
    }

    fn is_followed_by(&self, later: &Self) -> bool {
        match self.calls() {
            [] => later.prompt.text_after(self.text()).is_some(),
            calls => later.prompt.answers(calls),
        }
    }
}

impl Script {
    pub fn learn(recordings: Vec<(usize, Recording, RoutedRequest)>) -> Self {
        let step = |(number, recording, routed): &(usize, Recording, RoutedRequest)| {
            let reply = &recording.response.reply;
            let completion = Completion::read(&reply.body()).filter(|_| reply.head.is_success());
            let (prompt, recorded) = (Prompt::of(routed), recording.response.clone());
            Step {
                number: *number,
                endpoint: routed.endpoint,
                prompt,
                recorded,
                completion,
                next: Vec::new(),
            }
        };
        let mut steps: Vec<_> = recordings.iter().map(step).collect();
        for index in 0..steps.len() {
            let later = (index + 1..steps.len()).take(SEARCHED_AHEAD);
            let mut later = later.take_while(|later| recordings[*later].1.file == recordings[index].1.file);
            let Some(first) = later.find(|later| steps[index].is_followed_by(&steps[*later])) else {
                continue;
            };
            // The agent may have sent the same prompt again, after an error.
            let again = later.filter(|later| steps[*later].prompt.text == steps[first].prompt.text);
            steps[index].next = [first].into_iter().chain(again).collect();
        }
        Self { steps }
    }

    /// Lists the steps whose prompts are most like this one, in their order.
    pub fn nearest(&self, prompt: &Prompt, endpoint: usize) -> Vec<usize> {
        let has_results = |prompt: &Prompt| !prompt.conversation.new_results().is_empty();
        (0..self.steps.len()).max_set_by_key(|index| {
            let Step { prompt: known, endpoint: own, .. } = &self.steps[*index];
            let alike = 2 * prompt.likeness_of_news(known) + likeness(&prompt.all_words, &known.all_words);
            let size_apart = prompt.conversation.messages.len().abs_diff(known.conversation.messages.len());
            (has_results(known) == has_results(prompt), alike, Reverse(size_apart), *own == endpoint)
        })
    }

    /// Lists a step and those that it leads to.
    pub fn from(&self, index: usize) -> impl Iterator<Item = &Step> {
        std::iter::successors(Some(&self.steps[index]), |step| Some(&self.steps[*step.next.last()?]))
    }
}
