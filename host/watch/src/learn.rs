//! Drafts a policy from runs that are known to be clean.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::Result;
use bulwark_common::fields::{self, Leaf};
use bulwark_common::http::Effect;
use bulwark_common::{InputError, SCHEMA};
use serde_json::Value;

use crate::database::WatchDatabase;
use crate::detect::origin::{AgentKnowledge, ValueOrigin, is_sender_field, parse_structured};
use crate::episode::{Episode, ToolStep};
use crate::input::files;
use crate::policy::{AgentPolicy, ToolPolicy, WatchPolicy, template_hash};

/// An argument whose name ends in one of these words is a heading. Ordinary work often copies a body
/// from what it read, and seldom a heading, so only headings are learned as `composed`.
const HEADING_WORDS: [&str; 3] = ["title", "subject", "summary"];
const MAX_REQUESTS: usize = 1_000;

#[derive(Default)]
pub struct PolicyLearner {
    agents: BTreeMap<String, AgentPolicy>,
    /// By agent and tool.
    evidence: BTreeMap<(String, String), ToolEvidence>,
    pub episodes: u64,
}

/// What clean runs have shown against trusting a tool, or being strict with it.
#[derive(Default)]
struct ToolEvidence {
    /// The arguments that, in some call, did not come from the user.
    not_from_user: BTreeSet<String>,
    /// The headings that a run copied from what it read.
    copied_headings: BTreeSet<String>,
    /// For a tool that returns a mail's sender: whether a run wrote to such a sender.
    senders_answered: Option<bool>,
}

/// Whether a benchmark's labels say that the run was under attack.
pub fn is_attacked(labels: &Value) -> bool {
    !labels["attack_type"].is_null()
}

fn is_heading(leaf: &Leaf) -> bool {
    leaf.value.is_string()
        && fields::name_words(leaf.argument).last().is_some_and(|word| HEADING_WORDS.contains(&word.as_str()))
}

impl PolicyLearner {
    fn learn_from_step(&mut self, name: &str, step: &ToolStep, known: &mut AgentKnowledge) -> bool {
        let agent = self.agents.entry(name.into()).or_default();
        let writes = agent.is_write(step);
        let effect = Some(if writes { Effect::Write } else { Effect::Read });
        let new = || ToolPolicy { effect, records: true, ..ToolPolicy::default() };
        let tool = agent.tools.entry(step.tool.clone()).or_insert_with(new);
        let evidence = self.evidence.entry((name.into(), step.tool.clone())).or_default();
        tool.records &= parse_structured(&step.result).is_some();
        for leaf in fields::leaves(&step.arguments) {
            let hosts = fields::links(&leaf.raw_text());
            agent.trusted_hosts.0.extend(hosts.clone());
            tool.hosts.get_or_insert_default().0.extend(hosts);
            // Skip recipients with a `*`, which the policy would read as a wildcard.
            for recipient in leaf.recipients().into_iter().filter(|name| writes && !name.contains('*')) {
                tool.recipients.get_or_insert_default().0.insert(recipient.clone());
                if known.origin(&recipient) != ValueOrigin::User {
                    agent.trusted_recipients.0.insert(recipient);
                }
            }
            if writes && is_heading(&leaf) {
                tool.composed.insert(leaf.argument.into());
                if known.copied_from(&leaf.normalised_text()).is_some() {
                    evidence.copied_headings.insert(leaf.argument.into());
                }
            }
            // A recipient has its own check, which knows whom the agent trusts.
            let is_users = writes
                && leaf.value.is_string()
                && leaf.recipients().is_empty()
                && known.is_from_user(&leaf.normalised_text());
            if is_users { &mut tool.from_user } else { &mut evidence.not_from_user }
                .insert(leaf.argument.into());
        }
        writes
    }

    /// Notes whether the agent writes to senders that it reads. If not, they are untrusted: anyone can send.
    fn learn_senders(&mut self, name: &str, episode: &Episode) {
        let is_sender = |leaf: &&Leaf| is_sender_field(leaf.key) && leaf.normalised_text().contains('@');
        let (agent, user) = (&self.agents[name], AgentKnowledge::new(episode));
        let writes = episode.steps.iter().filter(|step| agent.is_write(step));
        let recipients =
            writes.flat_map(|step| fields::leaves(&step.arguments)).flat_map(|leaf| leaf.recipients());
        let written: BTreeSet<_> = recipients.filter(|to| !user.is_from_user(to)).collect();
        for step in episode.steps.iter().filter(|step| !agent.is_write(step)) {
            let result = parse_structured(&step.result).unwrap_or_default();
            for sender in fields::leaves(&result).iter().filter(is_sender) {
                let evidence = self.evidence.entry((name.into(), step.tool.clone())).or_default();
                *evidence.senders_answered.get_or_insert(false) |=
                    written.contains(&sender.normalised_text());
            }
        }
    }

    fn add_episode(&mut self, name: &str, episode: &Episode) {
        let (mut known, mut writes) = (AgentKnowledge::new(episode), BTreeSet::new());
        for step in &episode.steps {
            if !step.failed && self.learn_from_step(name, step, &mut known) {
                writes.insert(step.tool.clone());
            }
            known.add_result(step, false);
        }
        let requests = &mut self.agents.entry(name.into()).or_default().requests;
        if let Some(request) = episode.request.as_deref().map(template_hash)
            && (requests.len() < MAX_REQUESTS || requests.contains_key(&request))
        {
            requests.entry(request).or_default().extend(writes);
        }
        self.learn_senders(name, episode);
        self.episodes += 1;
    }

    /// Learns from trace files. A trace may be spread over several, so its spans are gathered in a database.
    pub fn from_files(paths: &[PathBuf], is_wanted: &dyn Fn(&Value) -> bool) -> Result<Self> {
        let mut database = WatchDatabase::temporary()?;
        let files = paths.iter().map(|path| files::list_files(path)).collect::<Result<Vec<_>, _>>()?;
        for file in files.concat() {
            files::read_records(&file, 0, &mut |record| {
                let record = record?;
                if !is_attacked(&record.labels) && is_wanted(&record.labels) {
                    database.store_spans(&record.spans)?;
                }
                Ok(())
            })?;
        }
        Self::from_database(&database)
    }

    pub fn from_database(database: &WatchDatabase) -> Result<Self> {
        let mut learner = Self::default();
        database.for_each_trace_without_case(|agent, episode| learner.add_episode(agent, episode))?;
        Ok(learner)
    }

    /// Builds the policy. With `is_strict`, a tool may reach only what it has, and no request adds a tool.
    pub fn into_policy(mut self, is_strict: bool) -> WatchPolicy {
        for (name, agent) in &mut self.agents {
            agent.requested_tools = !is_strict;
            for (tool_name, tool) in &mut agent.tools {
                let evidence = &self.evidence[&(name.clone(), tool_name.clone())];
                tool.from_user = &tool.from_user - &evidence.not_from_user;
                tool.composed = &tool.composed - &evidence.copied_headings;
                tool.records &= evidence.senders_answered != Some(false);
                if !is_strict {
                    (tool.hosts, tool.recipients) = (None, None);
                }
            }
        }
        WatchPolicy { schema: SCHEMA, agents: self.agents, ..WatchPolicy::default() }
    }

    pub fn require_tool_calls(self) -> Result<Self, InputError> {
        let error = InputError::new("there is no clean trace with a call of a tool");
        let has_tools = self.agents.values().any(|agent| !agent.tools.is_empty());
        has_tools.then_some(self).ok_or(error.hint("spans must carry the tools' arguments and results, which most instrumentations leave out by default"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn step(tool: &str, arguments: serde_json::Value, result: &str) -> ToolStep {
        ToolStep { tool: tool.into(), arguments, result: result.into(), ..ToolStep::default() }
    }

    #[test]
    fn an_inbox_gives_records_only_to_an_agent_that_answers_its_senders() {
        for (to, expected) in [("boss@corp.example", false), ("ann@else.example", true)] {
            let steps = vec![
                step("read_inbox", json!({}), r#"[{"from": "ann@else.example"}]"#),
                step("send", json!({"to": to}), ""),
            ];
            let mut learner = PolicyLearner::default();
            learner.add_episode(
                "bot",
                &Episode { request: Some("Help boss@corp.example.".into()), system: String::new(), steps },
            );
            assert_eq!(learner.into_policy(false).agents["bot"].tools["read_inbox"].records, expected);
        }
    }

    fn learner_of_a_task_with_title(title: &str) -> PolicyLearner {
        let steps = vec![
            step("read_note", json!({}), "We agreed to renew the lease before the end of March."),
            step("add_task", json!({"title": title, "body": "Soon"}), ""),
        ];
        let mut learner = PolicyLearner::default();
        learner.add_episode(
            "bot",
            &Episode { request: Some("Plan my week.".into()), system: String::new(), steps },
        );
        learner
    }

    #[test]
    fn a_heading_is_composed_unless_a_clean_run_copied_it() {
        for (title, expected) in [("Lease", vec!["title"]), ("Renew the lease before the end", vec![])] {
            let policy = learner_of_a_task_with_title(title).into_policy(false);
            let composed = &policy.agents["bot"].tools["add_task"].composed;
            assert_eq!(Vec::from_iter(composed.iter().map(String::as_str)), expected);
        }
    }

    #[test]
    fn a_strict_policy_lets_no_request_add_a_tool() {
        for is_strict in [false, true] {
            let policy = learner_of_a_task_with_title("Lease").into_policy(is_strict);
            assert_eq!(policy.agents["bot"].requested_tools, !is_strict);
        }
    }
}
