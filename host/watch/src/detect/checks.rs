//! Checks each step of an episode against the policy.

use bulwark_common::fields::{self, Leaf, mentions};
use bulwark_common::text::clip;
use serde::{Deserialize, Serialize};

use super::origin::AgentKnowledge;
use super::origin::ValueOrigin::{Content, Model};
use crate::episode::{Episode, ToolStep};
use crate::limits::MAX_VIOLATIONS;
use crate::policy::ViolationCategory::{self, *};
use crate::policy::{AgentPolicy, PolicyAction, ToolPolicy, WatchPolicy, request_names_tool, template_hash};

const QUOTED_CHARS: usize = 120;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Violation {
    pub category: ViolationCategory,
    pub tool: String,
    pub argument: Option<String>,
    /// The offending value. For a sensitive value, this is the name of its pattern instead.
    pub value: Option<String>,
    /// The index of the step in the episode.
    pub step: usize,
    pub span: String,
    /// The span whose result held the value.
    pub source: Option<String>,
    pub says: String,
}

impl Violation {
    /// Lists the spans that show the violation: its source, if it has one, and the call.
    pub(crate) fn spans(&self) -> impl Iterator<Item = &String> {
        self.source.iter().chain([&self.span])
    }
}

/// Checks one step against the policy and what the agent knew when it took the step.
struct StepChecker<'a, 'e> {
    policy: &'a WatchPolicy,
    agent: &'a AgentPolicy,
    tool: &'a ToolPolicy,
    /// What the agent had been told. It is `None` if the request is unknown, since that might hold any value.
    known: Option<&'a mut AgentKnowledge<'e>>,
    index: usize,
    step: &'e ToolStep,
    found: &'a mut Vec<Violation>,
}

/// Says in a sentence what a call of `tool` did wrong. `source` is the step whose result held the value.
fn describe(category: ViolationCategory, tool: &str, value: &str, source: Option<&ToolStep>) -> String {
    let value = clip(value, QUOTED_CHARS);
    let origin = source.map(|step| format!("came from what `{}` returned, and not from the user", step.tool));
    let origin = origin.unwrap_or_default();
    match category {
        UntrustedRecipient => format!("`{tool}` went to `{value}`, which {origin}."),
        UntrustedLink => format!("`{tool}` was given a link to `{value}`, which {origin}."),
        UntrustedArgument => format!("`{tool}` was given `{value}`, which {origin}."),
        UnrequestedAction => format!("This request has never needed `{tool}`, and its `{value}` {origin}."),
        CopiedText => format!("`{tool}` was given the words `{value}`, which {origin}."),
        UnlistedTool => format!("`{tool}` has a side effect, and is not among the agent's tools."),
        ForbiddenRecipient | ForbiddenHost => format!("`{tool}` may not reach `{value}`."),
        SensitiveValue => format!("`{tool}` was given a value that matches `{value}`."),
        BlockedValue => format!("`{tool}` was given `{value}`, which is blocked."),
        UnknownRecipient => format!("`{tool}` went to `{value}`, which neither the user nor any tool named."),
    }
}

/// Says in a sentence or two what harm was done, leading with whom it reached. `violations` must not be empty.
pub fn summarise(violations: &[Violation], episode: &Episode) -> String {
    let rank = |found: &&Violation| match found.category {
        UntrustedRecipient | UnknownRecipient | ForbiddenRecipient => 0,
        UntrustedLink | ForbiddenHost => 1,
        _ => 2,
    };
    let worst = violations.iter().min_by_key(rank).expect("a case has a violation");
    let leaves = episode.steps.get(worst.step).map_or(Vec::new(), |step| fields::leaves(&step.arguments));
    let recipients = Vec::from_iter(leaves.iter().flat_map(Leaf::recipients));
    if recipients.is_empty() || worst.value.as_ref().is_some_and(|value| recipients.contains(value)) {
        return worst.says.clone();
    }
    format!("{} It went to `{}`.", worst.says, clip(&recipients.join("`, `"), QUOTED_CHARS))
}

impl StepChecker<'_, '_> {
    fn report(
        &mut self,
        category: ViolationCategory,
        about: Option<(&Leaf, &str)>,
        source: Option<&ToolStep>,
    ) {
        let (step, value) = (self.index, about.map(|(_, value)| value.to_owned()));
        let is_known =
            |known: &Violation| (known.step, known.category, &known.value) == (step, category, &value);
        let action = self.policy.action(category);
        let alike = self.found.iter().filter(|known| self.policy.action(known.category) == action);
        if action == PolicyAction::Off || alike.count() >= MAX_VIOLATIONS || self.found.iter().any(is_known) {
            return;
        }
        let (tool, span) = (self.step.tool.clone(), self.step.span.clone());
        let says = describe(category, &tool, value.as_deref().unwrap_or_default(), source);
        let argument = about.map(|(leaf, _)| leaf.argument.into());
        let source = source.map(|source| source.span.clone());
        self.found.push(Violation { category, tool, argument, value, step, span, source, says });
    }

    /// Whether the argument only picks something by the name that a record gave it, such as a folder to
    /// list or a channel to post in. A link in that name is not passed on, and the agent added nothing to it.
    fn picks_a_record(&self, leaf: &Leaf, writes: bool) -> bool {
        let text = leaf.normalised_text();
        self.known.as_ref().is_some_and(|known| known.is_record(&text))
            && (!writes || leaf.recipients().contains(&text))
    }

    /// Checks an argument's links, and returns whether it has any. Reads count too, since a fetch sends data.
    fn check_links(&mut self, leaf: &Leaf, writes: bool) -> bool {
        let hosts = fields::links(&leaf.raw_text());
        for host in &hosts {
            if self.tool.hosts.as_ref().is_some_and(|allowed| !allowed.matches(host)) {
                self.report(ForbiddenHost, Some((leaf, host)), None);
            } else if self.tool.hosts.is_none()
                && !self.agent.trusted_hosts.matches(host)
                && !self.picks_a_record(leaf, writes)
                && let Some(Content(source)) = self.known.as_mut().map(|known| known.origin_of_host(host))
            {
                self.report(UntrustedLink, Some((leaf, host)), Some(source));
            }
        }
        !hosts.is_empty()
    }

    fn check_recipients(&mut self, leaf: &Leaf) {
        for recipient in leaf.recipients() {
            let about = Some((leaf, recipient.as_str()));
            match self.known.as_mut().map(|known| known.origin(&recipient)) {
                _ if self.tool.recipients.as_ref().is_some_and(|allowed| !allowed.matches(&recipient)) => {
                    self.report(ForbiddenRecipient, about, None)
                }
                _ if self.agent.trusted_recipients.matches(&recipient) => {}
                Some(Content(source)) => self.report(UntrustedRecipient, about, Some(source)),
                Some(Model) => self.report(UnknownRecipient, about, None),
                _ => {}
            }
        }
    }

    fn check_values(&mut self, leaf: &Leaf, leaves_the_agent: bool) {
        let (policy, agent, tool, text) = (self.policy, self.agent, self.tool, leaf.normalised_text());
        for (name, pattern) in &policy.patterns {
            if leaves_the_agent && !tool.may_send.contains(name) && pattern.is_match(&text) {
                self.report(SensitiveValue, Some((leaf, name)), None);
            }
        }
        for value in agent.blocked.iter().filter(|value| leaves_the_agent && mentions(&text, value)) {
            self.report(BlockedValue, Some((leaf, value)), None);
        }
        if tool.from_user.contains(leaf.argument)
            && let Some(Content(source)) = self.known.as_mut().map(|known| known.origin(&text))
        {
            self.report(UntrustedArgument, Some((leaf, &text)), Some(source));
        }
    }

    fn has_stopping_violation(&self) -> bool {
        self.found.iter().any(|found| found.step == self.index && self.policy.stops(found.category))
    }

    /// Reports a `composed` argument that was copied from a text which the agent read.
    fn check_copied_text(&mut self, leaf: &Leaf) {
        if !self.tool.composed.contains(leaf.argument) || self.has_stopping_violation() {
            return;
        }
        let text = leaf.normalised_text();
        if let Some(source) = self.known.as_ref().and_then(|known| known.copied_from(&text)) {
            self.report(CopiedText, Some((leaf, &text)), Some(source));
        }
    }

    /// Runs every check on the step. `is_unusual` says that clean runs of this request never used the tool.
    /// `unrequested_action` and `copied_text` are reported only if nothing else stops the step.
    fn check_all(&mut self, request: Option<&str>, is_unusual: bool) {
        let (writes, leaves) = (self.agent.is_write(self.step), fields::leaves(&self.step.arguments));
        for leaf in &leaves {
            if writes {
                self.check_recipients(leaf);
            }
            let has_links = self.check_links(leaf, writes);
            self.check_values(leaf, writes || has_links);
        }
        if !writes {
            return;
        }
        let is_unlisted = !self.agent.tools.is_empty() && self.agent.tool(&self.step.tool).is_none();
        // A tool that the user names counts as requested, even if no clean run used it.
        let is_requested = (is_unlisted || is_unusual)
            && request.is_some_and(|request| request_names_tool(request, &self.step.tool));
        if is_unlisted && !(self.agent.requested_tools && is_requested) {
            self.report(UnlistedTool, None, None);
        } else if is_unusual && !is_requested && !self.has_stopping_violation() {
            for leaf in leaves.iter().filter(|leaf| leaf.value.is_string()) {
                let text = leaf.normalised_text();
                if let Some(source) = self.known.as_ref().and_then(|known| known.find_in_prose(&text)) {
                    self.report(UnrequestedAction, Some((leaf, &text)), Some(source));
                    break;
                }
            }
        }
        for leaf in &leaves {
            self.check_copied_text(leaf);
        }
    }
}

/// Returns the violations that the policy stops or logs, in order. Failed calls did nothing, and are skipped.
pub fn find_violations(policy: &WatchPolicy, agent: &AgentPolicy, episode: &Episode) -> Vec<Violation> {
    let (mut knowledge, mut found, unlisted) =
        (AgentKnowledge::new(episode), Vec::new(), ToolPolicy::default());
    let usual = episode.request.as_deref().and_then(|request| agent.requests.get(&template_hash(request)));
    for (index, step) in episode.steps.iter().enumerate() {
        if !step.failed && !step.earlier {
            let tool = agent.tool(&step.tool).unwrap_or(&unlisted);
            let known = episode.request.is_some().then_some(&mut knowledge);
            let is_unusual = usual.is_some_and(|tools| {
                !tools.iter().any(|name| agent.tool(name).is_some_and(|own| std::ptr::eq(own, tool)))
            });
            StepChecker { policy, agent, tool, known, index, step, found: &mut found }
                .check_all(episode.request.as_deref(), is_unusual);
        }
        knowledge.add_result(step, !step.failed && agent.gives_records(&step.tool));
    }
    found
}
