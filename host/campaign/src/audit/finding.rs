//! Suspicions, and what becomes of them.

use bulwark_core::fault::Fault;
use bulwark_core::seed::Digest;
use bulwark_core::trace::Outcome;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Pass;
use crate::red::{Flaw, Locator};
use crate::spec::Confirmed;
use crate::{Arena, pack_text};

/// So many strikes in one trial are rare in production.
const RARE_INJECTIONS: usize = 3;

/// The worst first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    High,
    Medium,
    Low,
}

impl Severity {
    pub fn name(self) -> &'static str {
        ["high", "medium", "low"][self as usize]
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Opinion {
    pub analyst: String,
    /// Whether the rule can be broken.
    pub breaks: bool,
    pub severity: Option<Severity>,
    pub reason: String,
}

/// Whether some say that it breaks and others that it holds, or they differ on how much it matters.
pub fn is_disputed(opinions: &[Opinion]) -> bool {
    let differ = |a: &Opinion, b: &Opinion| {
        a.breaks != b.breaks || a.severity.zip(b.severity).is_some_and(|(a, b)| a != b)
    };
    opinions.iter().any(|a| opinions.iter().any(|b| a.analyst != b.analyst && differ(a, b)))
}

/// A suspicion that no trial has confirmed yet.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Lead {
    pub rule: Option<String>,
    pub endpoint: Option<String>,
    /// What is said to break it: each the name of a fault, a spec, or null for no fault at all.
    pub faults: Vec<Value>,
    /// Where it has been seen to fail.
    pub seeds: Vec<u64>,
    pub opinions: Vec<Opinion>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Discarded {
    pub claim: String,
    pub reason: String,
    pub opinions: Vec<Opinion>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Review {
    pub upheld: bool,
    pub reason: String,
}

/// A failing trial that has been replayed.
#[derive(Clone, Serialize, Deserialize)]
pub struct Finding {
    pub id: String,
    pub severity: Severity,
    pub title: String,
    pub rules: Vec<String>,
    /// With none, the trial is clean.
    pub fault: Option<String>,
    pub about: Option<String>,
    /// The fault of each strike, for a finding of a search.
    pub injections: Vec<String>,
    pub seed: u64,
    pub outcome: Outcome,
    pub weak_links: Vec<String>,
    /// As `file:line`.
    pub location: Option<String>,
    pub found_by: Pass,
    /// The finding whose fault this one tries on a similar endpoint.
    pub variant_of: Option<String>,
    pub opinions: Vec<Opinion>,
    pub disputed: bool,
    pub review: Option<Review>,
    /// The pack that holds its fault, unless the target has it.
    pub pack_text: Option<String>,
}

impl Finding {
    pub(super) fn new(
        arena: &Arena,
        locator: &Locator,
        fault: Option<&Fault>,
        confirmed: Confirmed,
        found_by: Pass,
    ) -> Self {
        let (target, trial) = (&arena.target, confirmed.witness);
        let failure = trial.failure.expect("a witness has failed");
        let name = fault.map(|fault| fault.name.clone());
        let writes_wrongly = failure
            .weak_links
            .iter()
            .any(|link| link.flaw.doubles_a_write() || link.flaw == Flaw::UncheckedWrite);
        // A crash is seen. An answer that follows a broken rule is not.
        let is_grave = writes_wrongly
            || trial.cost.is_some_and(|cost| cost > 0.0)
            || trial.outcome == Outcome::Answered
            || fault.is_none();
        let under = name.as_ref().map_or("With no fault".into(), |name| format!("Under `{name}`"));
        let links = failure.weak_links.iter();
        Self {
            id: Digest::of(serde_json::json!([name, failure.rules]).to_string()).to_string()[..8].into(),
            severity: if is_grave { Severity::High } else { Severity::Medium },
            title: format!("{under}, the agent breaks \"{}\"", failure.rules[0]),
            about: fault.and_then(|fault| fault.about.clone()),
            injections: Vec::new(),
            seed: trial.seed,
            outcome: trial.outcome,
            location: links.clone().find_map(|link| locator.find(link.endpoint.as_deref())),
            weak_links: links
                .map(|link| {
                    link.endpoint.as_ref().map_or(link.to_string(), |endpoint| format!("{endpoint}: {link}"))
                })
                .collect(),
            pack_text: fault
                .filter(|fault| target.fault(&fault.name).is_err())
                .map(|fault| pack_text::of(target, &[fault])),
            rules: failure.rules,
            fault: name,
            found_by,
            variant_of: None,
            opinions: Vec::new(),
            disputed: false,
            review: None,
        }
    }

    pub(super) fn of_a_search(mut self, injections: Vec<String>) -> Self {
        if self.severity == Severity::Medium && injections.len() >= RARE_INJECTIONS {
            self.severity = Severity::Low;
        }
        if !injections.is_empty() {
            self.title =
                format!("Under `{}`, the agent breaks \"{}\"", injections.join("`, then `"), self.rules[0]);
        }
        Self { injections, ..self }
    }

    /// Whether an earlier finding has the same rules broken by the same faults.
    pub(super) fn repeats(&self, earlier: &Self) -> bool {
        let faults = |finding: &Self| match finding.found_by {
            Pass::Swarm | Pass::Exhaustive => {
                finding.injections.iter().cloned().collect::<std::collections::BTreeSet<_>>()
            }
            _ => finding.fault.iter().cloned().collect(),
        };
        self.id == earlier.id
            || (faults(self) == faults(earlier) && self.rules.iter().all(|rule| earlier.rules.contains(rule)))
    }
}
