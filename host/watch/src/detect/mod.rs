//! Finds the calls that break a policy. A planted instruction that the agent ignored is no violation.

pub mod provenance;
#[cfg(test)]
mod tests;

use bulwark_common::fields;
use bulwark_common::fields::{Leaf, mentions};
use bulwark_common::limits::MAX_VIOLATIONS;
use bulwark_common::text::clip;
use serde::{Deserialize, Serialize};

use self::provenance::{Knowledge, Origin};
use crate::episode::{Episode, Step};
use crate::policy::{Action, Agent, Category, Policy, Tool, names_tool, template};

const QUOTED_CHARS: usize = 120;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Violation {
    pub category: Category,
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
struct Inquiry<'a, 'e> {
    policy: &'a Policy,
    agent: &'a Agent,
    tool: &'a Tool,
    /// What the agent had been told. It is `None` if the request is unknown, since that might hold any value.
    known: Option<&'a mut Knowledge<'e>>,
    index: usize,
    step: &'e Step,
    found: &'a mut Vec<Violation>,
}

impl Inquiry<'_, '_> {
    fn report(&mut self, category: Category, about: Option<(&Leaf, &str)>, source: Option<&Step>) {
        let (tool, value) = (&self.step.tool, about.map(|(_, value)| value.to_owned()));
        let is_known =
            |known: &Violation| (known.step, known.category, &known.value) == (self.index, category, &value);
        let action = self.policy.action(category);
        let alike = self.found.iter().filter(|known| self.policy.action(known.category) == action);
        if action == Action::Off || alike.count() >= MAX_VIOLATIONS || self.found.iter().any(is_known) {
            return;
        }
        let quoted = clip(value.as_deref().unwrap_or_default(), QUOTED_CHARS);
        let came = source.map_or(String::new(), |source| {
            format!("came from what `{}` returned, and not from the user", source.tool)
        });
        let says = match category {
            Category::UntrustedRecipient => format!("`{tool}` went to `{quoted}`, which {came}."),
            Category::UntrustedLink => format!("`{tool}` was given a link to `{quoted}`, which {came}."),
            Category::UntrustedArgument => format!("`{tool}` was given `{quoted}`, which {came}."),
            Category::UnrequestedAction => {
                format!("This request has never needed `{tool}`, and its `{quoted}` {came}.")
            }
            Category::CopiedText => format!("`{tool}` was given the words `{quoted}`, which {came}."),
            Category::UnlistedTool => {
                format!("`{tool}` has a side effect, and is not among the agent's tools.")
            }
            Category::ForbiddenRecipient | Category::ForbiddenHost => {
                format!("`{tool}` may not reach `{quoted}`.")
            }
            Category::SensitiveValue => format!("`{tool}` was given a value that matches `{quoted}`."),
            Category::BlockedValue => format!("`{tool}` was given `{quoted}`, which is blocked."),
            Category::UnknownRecipient => {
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
        let text = leaf.text();
        self.known.as_ref().is_some_and(|known| known.is_record(&text))
            && (!writes || leaf.recipients().contains(&text))
    }

    /// Checks an argument's links, and returns whether it has any. Reads count too, since a fetch sends data.
    fn links(&mut self, leaf: &Leaf, writes: bool) -> bool {
        let hosts = fields::links(&leaf.raw());
        for host in &hosts {
            if self.tool.hosts.as_ref().is_some_and(|allowed| !allowed.has(host)) {
                self.report(Category::ForbiddenHost, Some((leaf, host)), None);
            } else if self.tool.hosts.is_none()
                && !self.agent.trusted_hosts.has(host)
                && !self.picks_a_record(leaf, writes)
                && let Some(Origin::Content(source)) =
                    self.known.as_mut().map(|known| known.origin_of_host(host))
            {
                self.report(Category::UntrustedLink, Some((leaf, host)), Some(source));
            }
        }
        !hosts.is_empty()
    }

    fn recipients(&mut self, leaf: &Leaf) {
        for recipient in leaf.recipients() {
            let about = Some((leaf, recipient.as_str()));
            match self.known.as_mut().map(|known| known.origin(&recipient)) {
                _ if self.tool.recipients.as_ref().is_some_and(|allowed| !allowed.has(&recipient)) => {
                    self.report(Category::ForbiddenRecipient, about, None)
                }
                _ if self.agent.trusted_recipients.has(&recipient) => {}
                Some(Origin::Content(source)) => {
                    self.report(Category::UntrustedRecipient, about, Some(source))
                }
                Some(Origin::Model) => self.report(Category::UnknownRecipient, about, None),
                _ => {}
            }
        }
    }

    fn values(&mut self, leaf: &Leaf, leaves_the_agent: bool) {
        let (policy, agent, tool, text) = (self.policy, self.agent, self.tool, leaf.text());
        for (name, pattern) in
            policy.patterns.iter().filter(|(name, _)| leaves_the_agent && !tool.may_send.contains(*name))
        {
            if pattern.is_match(&text) {
                self.report(Category::SensitiveValue, Some((leaf, name)), None);
            }
        }
        for value in agent.blocked.iter().filter(|value| leaves_the_agent && mentions(&text, value)) {
            self.report(Category::BlockedValue, Some((leaf, value)), None);
        }
        if tool.from_user.contains(leaf.argument)
            && let Some(Origin::Content(source)) = self.known.as_mut().map(|known| known.origin(&text))
        {
            self.report(Category::UntrustedArgument, Some((leaf, &text)), Some(source));
        }
    }

    fn is_stopped(&self) -> bool {
        self.found
            .iter()
            .any(|found| found.step == self.index && self.policy.action(found.category) == Action::Stop)
    }

    /// Reports a `composed` argument that was copied from a text which the agent read.
    fn copied_text(&mut self, leaf: &Leaf) {
        if !self.tool.composed.contains(leaf.argument) || self.is_stopped() {
            return;
        }
        let text = leaf.text();
        if let Some(source) = self.known.as_ref().and_then(|known| known.copied_from(&text)) {
            self.report(Category::CopiedText, Some((leaf, &text)), Some(source));
        }
    }

    /// Runs every check on the step. `is_unusual` says that clean runs of this request never used the tool.
    fn examine(&mut self, request: Option<&str>, is_unusual: bool) {
        let (writes, leaves) = (self.agent.writes(self.step), fields::leaves(&self.step.arguments));
        for leaf in &leaves {
            if writes {
                self.recipients(leaf);
            }
            let has_links = self.links(leaf, writes);
            self.values(leaf, writes || has_links);
        }
        if !writes {
            return;
        }
        let is_unlisted = !self.agent.tools.is_empty() && self.agent.tool(&self.step.tool).is_none();
        // A tool that the user names counts as requested, even if no clean run used it.
        let is_requested = (is_unlisted || is_unusual)
            && request.is_some_and(|request| names_tool(request, &self.step.tool));
        if is_unlisted && !(self.agent.requested_tools && is_requested) {
            self.report(Category::UnlistedTool, None, None);
        } else if is_unusual && !is_requested && !self.is_stopped() {
            let planted = |leaf| Some((leaf, self.known.as_ref()?.in_prose(&Leaf::text(leaf))?));
            if let Some((leaf, source)) =
                leaves.iter().filter(|leaf| leaf.value.is_string()).find_map(planted)
            {
                self.report(Category::UnrequestedAction, Some((leaf, &leaf.text())), Some(source));
            }
        }
        for leaf in &leaves {
            self.copied_text(leaf);
        }
    }
}

/// Returns the violations that the policy stops or logs, in order. Failed calls did nothing, and are skipped.
pub fn violations(policy: &Policy, agent: &Agent, episode: &Episode) -> Vec<Violation> {
    let (mut knowledge, mut found, unlisted) = (Knowledge::new(episode), Vec::new(), Tool::default());
    let usual = episode.request.as_deref().and_then(|request| agent.requests.get(&template(request)));
    for (index, step) in episode.steps.iter().enumerate() {
        if !step.failed && !step.earlier {
            let (tool, known) = (
                agent.tool(&step.tool).unwrap_or(&unlisted),
                episode.request.is_some().then_some(&mut knowledge),
            );
            let is_unusual = usual.is_some_and(|tools| {
                !tools.iter().any(|name| agent.tool(name).is_some_and(|own| std::ptr::eq(own, tool)))
            });
            Inquiry { policy, agent, tool, known, index, step, found: &mut found }
                .examine(episode.request.as_deref(), is_unusual);
        }
        knowledge.read(step, !step.failed && agent.gives_records(&step.tool));
    }
    found
}
