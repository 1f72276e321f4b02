//! The audit's leads, and the findings or discarded claims that they become.

use std::collections::BTreeSet;

use bulwark_common::seed::Digest;
use bulwark_core::fault::Fault;
use bulwark_core::trace::Outcome;
use bulwark_generate::spec::ConfirmedFailure;
use bulwark_manifest::pack_text;
use bulwark_runner::{CallLocator, Runner, WeakLink, WeakLinkKind, under_fault};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::evidence::TestEvidence;
use crate::pass::AuditPass;

/// The most that is kept of a reason that a model gives.
pub const REASON_CHARS: usize = 500;

const ID_DIGITS: usize = 8;

/// A failure that needs this many injections in one trial is rare in production, so its severity is lower.
const RARE_INJECTIONS: usize = 3;

/// How serious a finding is. The most serious sorts first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum AuditSeverity {
    High,
    Medium,
    Low,
}

impl AuditSeverity {
    pub fn name(self) -> &'static str {
        ["high", "medium", "low"][self as usize]
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct AnalystOpinion {
    pub analyst: String,
    /// Whether the analyst thinks that the rule can be broken.
    pub breaks: bool,
    pub severity: Option<AuditSeverity>,
    pub reason: String,
}

/// Whether two analysts disagree on whether the rule breaks, or on the severity.
pub fn is_disputed(opinions: &[AnalystOpinion]) -> bool {
    let differ = |a: &AnalystOpinion, b: &AnalystOpinion| {
        a.breaks != b.breaks || a.severity.zip(b.severity).is_some_and(|(a, b)| a != b)
    };
    opinions.iter().any(|a| opinions.iter().any(|b| a.analyst != b.analyst && differ(a, b)))
}

/// An analyst's claim that a rule breaks, or that it holds.
#[derive(Clone, Serialize, Deserialize)]
pub struct Claim {
    pub rule: String,
    pub endpoint: Option<String>,
    pub breaks: bool,
    #[serde(default)]
    pub severity: Value,
    #[serde(default)]
    pub reason: String,
    #[serde(default)]
    pub fault: Value,
}

/// A suspected failure that no trial has confirmed yet.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct AuditLead {
    pub rule: Option<String>,
    pub endpoint: Option<String>,
    /// The faults that may cause it. Each is a fault's name, a spec, or null for a clean trial.
    pub faults: Vec<Value>,
    /// The seeds on which it has already failed.
    pub seeds: Vec<u64>,
    pub opinions: Vec<AnalystOpinion>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct DiscardedClaim {
    pub claim: String,
    pub reason: String,
    pub opinions: Vec<AnalystOpinion>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Review {
    pub upheld: bool,
    pub reason: String,
}

/// A confirmed failure: a trial that failed and failed again on replay, or a test that shows it.
#[derive(Clone, Serialize, Deserialize)]
pub struct AuditFinding {
    pub id: String,
    pub severity: AuditSeverity,
    pub title: String,
    pub rules: Vec<String>,
    /// The fault's name, or `None` if a clean trial fails.
    pub fault: Option<String>,
    pub about: Option<String>,
    /// The name of each fault that was injected, if the swarm or the exhaustive search found it.
    pub injections: Vec<String>,
    pub seed: u64,
    /// How the trial ended. `None` if a test shows the finding.
    pub outcome: Option<Outcome>,
    pub weak_links: Vec<String>,
    /// Where the weak link is in the agent's source, as `file:line`.
    pub location: Option<String>,
    pub found_by: AuditPass,
    /// The id of the finding whose fault was moved to a similar endpoint to give this one.
    pub variant_of: Option<String>,
    pub opinions: Vec<AnalystOpinion>,
    pub disputed: bool,
    pub review: Option<Review>,
    /// The text of a pack that defines the fault, if the target does not define it.
    pub pack_text: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub test: Option<TestEvidence>,
}

impl AuditFinding {
    /// Creates a finding that a test shows. `key` is the same for the same bug in every audit, and gives the id.
    pub fn from_test(
        key: &str,
        title: String,
        rule: String,
        found_by: AuditPass,
        test: TestEvidence,
    ) -> Self {
        Self {
            id: Digest::of(key).prefix(ID_DIGITS),
            severity: AuditSeverity::Medium,
            title,
            rules: vec![rule],
            fault: None,
            about: None,
            injections: Vec::new(),
            seed: 0,
            outcome: None,
            weak_links: Vec::new(),
            location: None,
            found_by,
            variant_of: None,
            opinions: Vec::new(),
            disputed: false,
            review: None,
            pack_text: None,
            test: Some(test),
        }
    }

    pub(super) fn new(
        runner: &Runner,
        locator: &CallLocator,
        fault: Option<&Fault>,
        confirmed: ConfirmedFailure,
        found_by: AuditPass,
    ) -> Self {
        let (target, trial) = (&runner.target, confirmed.failing_trial);
        let failure = trial.failure.expect("a confirmed trial has failed");
        let name = fault.map(|fault| fault.name.clone());
        let mut flaws = failure.weak_links.iter().map(|link| link.flaw);
        let writes_wrongly = flaws.any(|flaw| flaw.doubles_a_write() || flaw == WeakLinkKind::UncheckedWrite);
        // Breaking a rule and still answering is worse than a crash, since nobody notices.
        let is_high_severity = writes_wrongly
            || trial.cost.is_some_and(|cost| cost > 0.0)
            || trial.outcome == Outcome::Answered
            || fault.is_none();
        let describe = |link: &WeakLink| {
            link.endpoint.as_ref().map_or(link.to_string(), |endpoint| format!("{endpoint}: {link}"))
        };
        let new_fault = fault.filter(|fault| target.fault(&fault.name).is_err());
        Self {
            id: Digest::of(json!([name, failure.rules]).to_string()).prefix(ID_DIGITS),
            severity: if is_high_severity { AuditSeverity::High } else { AuditSeverity::Medium },
            title: format!("{}, the agent breaks \"{}\"", under_fault(name.as_deref()), failure.rules[0]),
            about: fault.and_then(|fault| fault.about.clone()),
            injections: Vec::new(),
            seed: trial.seed,
            outcome: Some(trial.outcome),
            location: failure.weak_links.iter().find_map(|link| locator.find(link.endpoint.as_deref())),
            weak_links: failure.weak_links.iter().map(describe).collect(),
            pack_text: new_fault.map(|fault| pack_text::render(target, &[fault])),
            rules: failure.rules,
            fault: name,
            found_by,
            variant_of: None,
            opinions: Vec::new(),
            disputed: false,
            review: None,
            test: None,
        }
    }

    pub(super) fn with_injections(mut self, injections: Vec<String>) -> Self {
        if self.severity == AuditSeverity::Medium && injections.len() >= RARE_INJECTIONS {
            self.severity = AuditSeverity::Low;
        }
        if !injections.is_empty() {
            self.title =
                format!("Under `{}`, the agent breaks \"{}\"", injections.join("`, then `"), self.rules[0]);
        }
        Self { injections, ..self }
    }

    /// Whether this duplicates an earlier finding, in which the same faults break the same rules.
    pub(super) fn duplicates(&self, earlier: &Self) -> bool {
        let faults = |finding: &Self| match finding.found_by {
            AuditPass::Swarm | AuditPass::Exhaustive => BTreeSet::from_iter(finding.injections.clone()),
            _ => finding.fault.iter().cloned().collect(),
        };
        self.id == earlier.id
            || (self.test.is_none()
                && faults(self) == faults(earlier)
                && self.rules.iter().all(|rule| earlier.rules.contains(rule)))
    }
}
