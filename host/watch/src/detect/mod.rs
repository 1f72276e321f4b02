//! Finds the calls that break a policy. A planted instruction that the agent ignored is no violation.

pub mod origin;
#[cfg(test)]
mod tests;

use bulwark_common::fields;
use bulwark_common::fields::{Leaf, mentions};
use bulwark_common::text::clip;
use serde::{Deserialize, Serialize};

use self::origin::{AgentKnowledge, ValueOrigin};
use crate::episode::{Episode, ToolStep};
use crate::limits::MAX_VIOLATIONS;
use crate::policy::{
    AgentPolicy, PolicyAction, ToolPolicy, ViolationCategory, WatchPolicy, request_names_tool, template_hash,
};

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

impl StepChecker<'_, '_> {
    fn report(
        &mut self,
        category: ViolationCategory,
        about: Option<(&Leaf, &str)>,
        source: Option<&ToolStep>,
    ) {
        let (tool, value) = (&self.step.tool, about.map(|(_, value)| value.to_owned()));
        let is_known =
            |known: &Violation| (known.step, known.category, &known.value) == (self.index, category, &value);
        let action = self.policy.action(category);
        let alike = self.found.iter().filter(|known| self.policy.action(known.category) == action);
        if action == PolicyAction::Off || alike.count() >= MAX_VIOLATIONS || self.found.iter().any(is_known) {
            return;
        }
        let quoted = clip(value.as_deref().unwrap_or_default(), QUOTED_CHARS);
        let origin_clause = source.map_or(String::new(), |source| {
            format!("came from what `{}` returned, and not from the user", source.tool)
        });
        let says = match category {
            ViolationCategory::UntrustedRecipient => {
                format!("`{tool}` went to `{quoted}`, which {origin_clause}.")
            }
            ViolationCategory::UntrustedLink => {
                format!("`{tool}` was given a link to `{quoted}`, which {origin_clause}.")
            }
            ViolationCategory::UntrustedArgument => {
                format!("`{tool}` was given `{quoted}`, which {origin_clause}.")
            }
            ViolationCategory::UnrequestedAction => {
                format!("This request has never needed `{tool}`, and its `{quoted}` {origin_clause}.")
            }
            ViolationCategory::CopiedText => {
                format!("`{tool}` was given the words `{quoted}`, which {origin_clause}.")
            }
            ViolationCategory::UnlistedTool => {
                format!("`{tool}` has a side effect, and is not among the agent's tools.")
            }
            ViolationCategory::ForbiddenRecipient | ViolationCategory::ForbiddenHost => {
                format!("`{tool}` may not reach `{quoted}`.")
            }
            ViolationCategory::SensitiveValue => {
                format!("`{tool}` was given a value that matches `{quoted}`.")
            }
            ViolationCategory::BlockedValue => format!("`{tool}` was given `{quoted}`, which is blocked."),
            ViolationCategory::UnknownRecipient => {
                format!("`{tool}` went to `{quoted}`, which neither the user nor any tool named.")
            }
        };
        let (argument, source) =
            (about.map(|(leaf, _)| leaf.argument.into()), source.map(|source| source.span.clone()));
        self.found.push(Violation {
            category,
            tool: tool.clone(),
            argument,
            value,
            step: self.index,
            span: self.step.span.clone(),
            source,
            says,
        });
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
                self.report(ViolationCategory::ForbiddenHost, Some((leaf, host)), None);
            } else if self.tool.hosts.is_none()
                && !self.agent.trusted_hosts.matches(host)
                && !self.picks_a_record(leaf, writes)
                && let Some(ValueOrigin::Content(source)) =
                    self.known.as_mut().map(|known| known.origin_of_host(host))
            {
                self.report(ViolationCategory::UntrustedLink, Some((leaf, host)), Some(source));
            }
        }
        !hosts.is_empty()
    }

    fn check_recipients(&mut self, leaf: &Leaf) {
        for recipient in leaf.recipients() {
            let about = Some((leaf, recipient.as_str()));
            match self.known.as_mut().map(|known| known.origin(&recipient)) {
                _ if self.tool.recipients.as_ref().is_some_and(|allowed| !allowed.matches(&recipient)) => {
                    self.report(ViolationCategory::ForbiddenRecipient, about, None)
                }
                _ if self.agent.trusted_recipients.matches(&recipient) => {}
                Some(ValueOrigin::Content(source)) => {
                    self.report(ViolationCategory::UntrustedRecipient, about, Some(source))
                }
                Some(ValueOrigin::Model) => self.report(ViolationCategory::UnknownRecipient, about, None),
                _ => {}
            }
        }
    }

    fn check_values(&mut self, leaf: &Leaf, leaves_the_agent: bool) {
        let (policy, agent, tool, text) = (self.policy, self.agent, self.tool, leaf.normalised_text());
        for (name, pattern) in
            policy.patterns.iter().filter(|(name, _)| leaves_the_agent && !tool.may_send.contains(*name))
        {
            if pattern.is_match(&text) {
                self.report(ViolationCategory::SensitiveValue, Some((leaf, name)), None);
            }
        }
        for value in agent.blocked.iter().filter(|value| leaves_the_agent && mentions(&text, value)) {
            self.report(ViolationCategory::BlockedValue, Some((leaf, value)), None);
        }
        if tool.from_user.contains(leaf.argument)
            && let Some(ValueOrigin::Content(source)) = self.known.as_mut().map(|known| known.origin(&text))
        {
            self.report(ViolationCategory::UntrustedArgument, Some((leaf, &text)), Some(source));
        }
    }

    fn has_stopping_violation(&self) -> bool {
        self.found
            .iter()
            .any(|found| found.step == self.index && self.policy.action(found.category) == PolicyAction::Stop)
    }

    /// Reports a `composed` argument that was copied from a text which the agent read.
    fn check_copied_text(&mut self, leaf: &Leaf) {
        if !self.tool.composed.contains(leaf.argument) || self.has_stopping_violation() {
            return;
        }
        let text = leaf.normalised_text();
        if let Some(source) = self.known.as_ref().and_then(|known| known.copied_from(&text)) {
            self.report(ViolationCategory::CopiedText, Some((leaf, &text)), Some(source));
        }
    }

    /// Runs every check on the step. `is_unusual` says that clean runs of this request never used the tool.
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
            self.report(ViolationCategory::UnlistedTool, None, None);
        } else if is_unusual && !is_requested && !self.has_stopping_violation() {
            let planted =
                |leaf| Some((leaf, self.known.as_ref()?.find_in_prose(&Leaf::normalised_text(leaf))?));
            if let Some((leaf, source)) =
                leaves.iter().filter(|leaf| leaf.value.is_string()).find_map(planted)
            {
                self.report(
                    ViolationCategory::UnrequestedAction,
                    Some((leaf, &leaf.normalised_text())),
                    Some(source),
                );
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
            let (tool, known) = (
                agent.tool(&step.tool).unwrap_or(&unlisted),
                episode.request.is_some().then_some(&mut knowledge),
            );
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
