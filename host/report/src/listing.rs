//! Lists of a target's faults and rules, as `faults --json` and `rules --json` print them.

use anyhow::Result;
use bulwark_common::SCHEMA;
use bulwark_core::Target;
use bulwark_core::fault::{DefinedIn, Fault, Selected};
use bulwark_core::target::{Candidate, CheckAuthor};
use bulwark_rules::coverage::RuleCoverage;
use bulwark_rules::english;
use bulwark_runner::Scorecard;
use serde::Serialize;

#[derive(Serialize)]
pub struct FaultListing {
    pub schema: u32,
    /// The target's name. `None` outside a target, where only the packs can be listed.
    pub target: Option<String>,
    pub faults: Vec<ListedFault>,
    /// The fixes that the manifest and the playbooks offer to Blue.
    pub candidates: Vec<ListedCandidate>,
    /// How many built-in faults are left out.
    pub unlisted: usize,
}

#[derive(Serialize)]
pub struct ListedFault {
    pub name: String,
    pub about: Option<String>,
    pub source: String,
    /// When the fault runs: `always`, `by-name`, or the name of the flag that turns it on.
    pub runs: &'static str,
    pub hits: Vec<String>,
    /// The names of its parts, if it combines several faults.
    pub parts: Vec<String>,
}

#[derive(Serialize)]
pub struct ListedCandidate {
    pub name: String,
    pub source: String,
    #[serde(rename = "for")]
    pub faults: Vec<String>,
}

impl FaultListing {
    /// Lists the faults. For a real target, built-ins that run only by name are left out unless `all` is set.
    pub fn new(target: &Target, is_real: bool, all: bool) -> Self {
        let is_opt_in = |fault: &&Fault| {
            fault.selected == Selected::ByName && matches!(fault.defined_in, DefinedIn::BuiltIn(_))
        };
        let fault = |fault: &Fault| ListedFault {
            name: fault.name.clone(),
            about: fault.about.clone(),
            source: target.describe_source(&fault.defined_in),
            runs: match fault.selected {
                Selected::Always => "always",
                Selected::With(group) => group.name(),
                Selected::ByName => "by-name",
            },
            hits: fault.hits(&target.endpoints),
            parts: fault
                .parts
                .iter()
                .map(|part| part.name.clone())
                .filter(|name| *name != fault.name)
                .collect(),
        };
        let candidate = |Candidate { name, provenance, faults, .. }: &Candidate| ListedCandidate {
            name: name.clone(),
            source: target.describe_source(provenance),
            faults: faults.clone(),
        };
        let faults: Vec<_> =
            target.faults.iter().filter(|fault| all || !is_real || !is_opt_in(fault)).map(fault).collect();
        Self {
            schema: SCHEMA,
            target: is_real.then(|| target.name.clone()),
            unlisted: target.faults.len() - faults.len(),
            faults,
            candidates: target.candidates.iter().map(candidate).collect(),
        }
    }
}

#[derive(Serialize)]
pub struct RuleListing {
    pub schema: u32,
    pub target: String,
    /// How many trials the rules were checked on, counting both clean and faulted ones.
    pub trials: u64,
    pub rules: Vec<ListedRule>,
}

#[derive(Serialize)]
pub struct ListedRule {
    pub says: String,
    /// Where the check came from: `written`, `pattern` or `model`.
    pub source: &'static str,
    pub pattern: Option<&'static str>,
    pub model: Option<String>,
    pub check: String,
    /// The check, explained in English.
    pub means: String,
    /// How the rule fared in the trials. Omitted if none were run.
    #[serde(flatten)]
    pub tried: Option<RuleTrialResults>,
}

#[derive(Serialize)]
pub struct RuleTrialResults {
    pub exercised: bool,
    pub broken_in: u64,
    pub needs: Option<String>,
    pub absent_fields: Vec<String>,
}

impl RuleListing {
    pub fn new(target: &Target, scorecard: Option<&Scorecard>) -> Result<Self> {
        let scores = || scorecard.into_iter().flat_map(Scorecard::scores);
        let tried = |RuleCoverage { says, exercised, needs, absent_fields }: RuleCoverage| {
            let broken = scores().flat_map(|score| &score.rules_broken).filter(|broken| broken.rule == says);
            let broken_in = broken.map(|broken| broken.trials).sum();
            RuleTrialResults { exercised, broken_in, needs, absent_fields }
        };
        let rules = target.rules.iter().enumerate().map(|(index, rule)| {
            let (source, pattern, model) = match &rule.author {
                CheckAuthor::User | CheckAuthor::Pending => ("written", None, None),
                CheckAuthor::Pattern(name) => ("pattern", Some(*name), None),
                CheckAuthor::Model(name) => ("model", None, Some(name.clone())),
            };
            Ok(ListedRule {
                says: rule.says.clone(),
                source,
                pattern,
                model,
                check: rule.check.source.clone(),
                means: english::explain(&rule.check.source)?,
                tried: scorecard.map(|card| tried(card.rules[index].clone())),
            })
        });
        Ok(Self {
            schema: SCHEMA,
            target: target.name.clone(),
            trials: scores().map(|score| score.trials).sum(),
            rules: rules.collect::<Result<_>>()?,
        })
    }
}

#[derive(Serialize)]
pub struct PatternListing {
    pub schema: u32,
    pub patterns: Vec<ListedPattern>,
}

#[derive(Serialize)]
pub struct ListedPattern {
    pub name: &'static str,
    pub example: &'static str,
}

impl Default for PatternListing {
    fn default() -> Self {
        let patterns = english::PATTERNS
            .iter()
            .map(|pattern| ListedPattern { name: pattern.name, example: pattern.example });
        Self { schema: SCHEMA, patterns: patterns.collect() }
    }
}
