//! The policy: what each agent may do, as the user writes it in YAML.

use std::collections::{BTreeMap, BTreeSet};

use bulwark_common::fields::{name_words, normalise_text};
use bulwark_common::http::Effect;
use bulwark_common::seed::Digest;
use bulwark_common::source::SourceFile;
use bulwark_common::text::is_listed;
use bulwark_common::{InputError, SCHEMA};
use regex::Regex;
use serde::{Deserialize, Serialize};

use crate::episode::ToolStep;

const READING_VERBS: &str =
    "get read list search find fetch lookup look query check view show describe retrieve browse count load";
const MAX_NODES: usize = 1_000_000;
/// Shorter words in a tool's name, such as `to` or `by`, are ignored, since they only join the others.
const MIN_NAME_WORD_CHARS: usize = 3;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WatchPolicy {
    #[serde(default = "current_schema")]
    pub schema: u32,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub categories: BTreeMap<ViolationCategory, PolicyAction>,
    /// Regular expressions that match sensitive values, by name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub sensitive: BTreeMap<String, String>,
    /// Each agent's rules, by its name. The name `*` covers every agent that is not listed.
    pub agents: BTreeMap<String, AgentPolicy>,
    #[serde(skip)]
    pub(crate) patterns: BTreeMap<String, Regex>,
}

fn current_schema() -> u32 {
    SCHEMA
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ViolationCategory {
    UntrustedRecipient,
    UntrustedLink,
    UntrustedArgument,
    UnrequestedAction,
    CopiedText,
    UnlistedTool,
    ForbiddenRecipient,
    ForbiddenHost,
    SensitiveValue,
    BlockedValue,
    UnknownRecipient,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PolicyAction {
    Stop,
    Log,
    Off,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct AgentPolicy {
    pub tools: BTreeMap<String, ToolPolicy>,
    /// Whether the agent may also write with an unlisted tool, if the request names that tool.
    /// Off by default. A learned list needs it, since clean runs show only some of an agent's tools.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub requested_tools: bool,
    /// Recipients that are allowed wherever the agent found them.
    #[serde(skip_serializing_if = "NamePatterns::is_empty")]
    pub trusted_recipients: NamePatterns,
    #[serde(skip_serializing_if = "NamePatterns::is_empty")]
    pub trusted_hosts: NamePatterns,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub blocked: BTreeSet<String>,
    /// The writing tools that each known request has used, by the hash of the request's template.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub requests: BTreeMap<String, BTreeSet<String>>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct ToolPolicy {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub effect: Option<Effect>,
    /// Whether whole fields of the tool's results are trusted as the service's own data.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub records: bool,
    /// If set, the only recipients that the tool may reach, even if the user names another.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recipients: Option<NamePatterns>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hosts: Option<NamePatterns>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub from_user: BTreeSet<String>,
    /// Arguments that the agent must write itself. They may not be a passage from what it read.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub composed: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub may_send: BTreeSet<String>,
    /// The tool's endpoint name in shield's target, if that differs from its own name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<String>,
}

/// A set of recipients or hosts that ignores letter case. A leading `*` matches any text.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(from = "Vec<String>")]
pub struct NamePatterns(pub BTreeSet<String>);

impl From<Vec<String>> for NamePatterns {
    fn from(names: Vec<String>) -> Self {
        Self(names.iter().map(|name| normalise_text(name).trim_start_matches("www.").into()).collect())
    }
}

impl NamePatterns {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn wildcard_suffixes(&self) -> impl Iterator<Item = &str> {
        self.0.range("*".to_owned()..).map_while(|name| name.strip_prefix('*'))
    }

    pub fn matches(&self, name: &str) -> bool {
        self.0.contains(name) || self.wildcard_suffixes().any(|ending| name.ends_with(ending))
    }
}

/// Hashes a request without its numbers and addresses, so that requests which differ only in those match.
pub fn template_hash(request: &str) -> String {
    let request = normalise_text(request);
    let words = request.split(' ').map(|word| {
        if word.contains(|found: char| found.is_ascii_digit() || found == '@') { "#" } else { word }
    });
    format!("r{}", &Digest::of(Vec::from_iter(words).join(" ")).to_string()[..12])
}

/// Whether the request has every word of the tool's name, in the singular or the plural.
/// The verb alone is not enough, or "delete the mail" would ask for `delete_account` too.
pub fn request_names_tool(request: &str, tool: &str) -> bool {
    fn singular(word: &str) -> &str {
        word.strip_suffix('s').unwrap_or(word)
    }
    let (said, mut words) = (name_words(request), name_words(tool));
    words.retain(|word| word.chars().count() >= MIN_NAME_WORD_CHARS);
    !words.is_empty() && words.iter().all(|word| said.iter().any(|own| singular(own) == singular(word)))
}

impl AgentPolicy {
    /// Finds a tool by its name or else by its endpoint, which is what shield calls it.
    pub fn tool(&self, name: &str) -> Option<&ToolPolicy> {
        let by_endpoint = || self.tools.values().find(|tool| tool.endpoint.as_deref() == Some(name));
        self.tools.get(name).or_else(by_endpoint)
    }

    /// Whether the step is a write. If no effect is stated, it is one unless the tool's name has a read verb.
    pub fn is_write(&self, step: &ToolStep) -> bool {
        match self.tool(&step.tool).and_then(|tool| tool.effect).or(step.effect) {
            Some(effect) => effect == Effect::Write,
            None => !name_words(&step.tool).iter().any(|word| is_listed(READING_VERBS, word)),
        }
    }

    pub fn gives_records(&self, tool: &str) -> bool {
        self.tool(tool).map_or(self.tools.is_empty(), |tool| tool.records)
    }
}

impl WatchPolicy {
    pub fn parse(file: &SourceFile) -> Result<Self, InputError> {
        let refuse = |problem: String| InputError::new(format!("{}: {problem}", file.name));
        let options = serde_saphyr::options! {
            budget: serde_saphyr::budget! { max_nodes: MAX_NODES, max_events: 2 * MAX_NODES, },
            strict_booleans: true,
            with_snippet: false,
        };
        let mut policy: Self = serde_saphyr::from_str_with_options(&file.text, options).map_err(|error| {
            match error.to_string() {
                problem if problem.contains("anchor") => {
                    refuse(problem).hint("put a name that starts with `*` in quotes")
                }
                problem => refuse(problem).hint("docs/reference/policy.md describes the format"),
            }
        })?;
        if policy.schema != SCHEMA {
            return Err(refuse(format!("its schema is {}, and this Bulwark reads {SCHEMA}", policy.schema))
                .hint("a later schema needs a later Bulwark"));
        }
        if policy.agents.is_empty() {
            return Err(refuse("it lists no agent, so nothing would be watched".into()).hint(
                "list each under `agents` by its `service.name`, or write `agents: {\"*\": {}}` for all",
            ));
        }
        for (name, source) in &policy.sensitive {
            let pattern = Regex::new(&format!("(?i){source}"))
                .map_err(|error| refuse(format!("the pattern `{name}` is not valid: {error}")))?;
            if pattern.is_match("") {
                return Err(refuse(format!("the pattern `{name}` matches an empty text, and so every call")));
            }
            policy.patterns.insert(name.clone(), pattern);
        }
        for agent in policy.agents.values_mut() {
            agent.blocked = agent.blocked.iter().map(|value| normalise_text(value)).collect();
            let mut sent = agent.tools.values().flat_map(|tool| &tool.may_send);
            if let Some(name) = sent.find(|name| !policy.sensitive.contains_key(*name)) {
                let error = refuse(format!("`may_send` names `{name}`, which is not under `sensitive`"));
                return Err(error.suggest(name, policy.sensitive.keys()));
            }
            if let Some((name, _)) = agent.tools.iter().find(|(_, tool)| tool.effect == Some(Effect::Model)) {
                let problem = format!("the `effect` of `{name}` is `model`; expected one of read, write");
                return Err(refuse(problem));
            }
            let limits = agent.tools.values().flat_map(|tool| [&tool.recipients, &tool.hosts]).flatten();
            let mut names =
                limits.chain([&agent.trusted_recipients, &agent.trusted_hosts]).flat_map(|names| &names.0);
            if let Some(name) = names.find(|name| name.rfind('*') > Some(0)) {
                return Err(refuse(format!("in `{name}`, `*` can only come first")));
            }
        }
        Ok(policy)
    }

    pub fn to_yaml(&self) -> anyhow::Result<String> {
        Ok(format!(
            "# Drafted by `bulwark watch learn`. Check each tool's effect, and whom the agent trusts.\n# `records: true` trusts every whole field that a tool returns. Remove it where a stranger can fill one.\n{}",
            serde_saphyr::to_string(self)?
        ))
    }

    pub fn agent(&self, name: &str) -> Option<&AgentPolicy> {
        self.agents.get(name).or(self.agents.get("*"))
    }

    pub fn action(&self, category: ViolationCategory) -> PolicyAction {
        let is_weak = category == ViolationCategory::UnknownRecipient;
        let usual = if is_weak { PolicyAction::Log } else { PolicyAction::Stop };
        self.categories.get(&category).copied().unwrap_or(usual)
    }

    pub fn stops(&self, category: ViolationCategory) -> bool {
        self.action(category) == PolicyAction::Stop
    }
}
