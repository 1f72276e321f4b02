//! What analysts claim, and the leads into which their claims are merged.

use std::collections::BTreeMap;

use bulwark_audit::{AnalystOpinion, AuditSeverity, DiscardedClaim, REASON_CHARS};
use bulwark_common::text::{excerpt, slug};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub const ECONOMIST: &str = "economist";
const ATTACK_CHARS: usize = 2_000;

/// An analyst's claim that a function has a bug, or that a property holds.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Claim {
    pub breaks: bool,
    pub function: Option<String>,
    pub kind: Option<String>,
    /// The number of the property that it is about.
    #[serde(default)]
    property: Value,
    pub reason: Option<String>,
    /// A sentence, or a list of calls.
    #[serde(default)]
    attack: Value,
    #[serde(default)]
    pub severity: Value,
    #[serde(default)]
    pub cost: Value,
    #[serde(default)]
    pub gain: Value,
    /// The key of the lead in whose image this claim was made.
    pub similar_to: Option<String>,
}

/// A suspected bug that no test has confirmed yet.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Lead {
    /// The function, as `Contract.name`.
    pub function: String,
    pub kind: String,
    pub property: Option<String>,
    pub attack: String,
    pub opinions: Vec<AnalystOpinion>,
    pub similar_to: Option<String>,
}

impl Claim {
    fn lead(&self) -> Lead {
        let function = self.function.as_deref().unwrap_or_default().split('(').next().unwrap_or_default();
        let plain = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
        let attack = match &self.attack {
            Value::Null => self.reason.clone().unwrap_or_default(),
            Value::Array(calls) => calls.iter().map(plain).join("; "),
            other => plain(other),
        };
        Lead {
            function: excerpt(function.trim(), REASON_CHARS),
            kind: slug(self.kind.as_deref().unwrap_or("other")),
            attack: excerpt(&attack, ATTACK_CHARS),
            similar_to: self.similar_to.clone(),
            ..Lead::default()
        }
    }

    fn opinion(&self, analyst: &str) -> AnalystOpinion {
        let mut reason = excerpt(self.reason.as_deref().unwrap_or_default(), REASON_CHARS);
        if self.has_numbers() {
            reason += &format!(" It costs {} and gains {}.", self.cost, self.gain);
        }
        let severity = AuditSeverity::deserialize(&self.severity).ok().filter(|_| self.breaks);
        AnalystOpinion { analyst: analyst.into(), breaks: self.breaks, severity, reason }
    }

    /// Returns the number of its property, which a model may write as `4`, `"4"` or `"P4"`.
    pub fn property_number(&self) -> Option<usize> {
        self.property.to_string().trim_matches(|character: char| !character.is_ascii_digit()).parse().ok()
    }

    fn has_numbers(&self) -> bool {
        self.cost.is_number() && self.gain.is_number()
    }
}

impl Lead {
    /// Returns what is the same for this bug in every audit.
    pub fn key(&self) -> String {
        format!("{} in {}", self.kind, self.function)
    }

    pub fn title(&self) -> String {
        format!("`{}` has a bug of the kind \"{}\"", self.function, self.kind)
    }

    /// Returns the highest severity that an analyst gave.
    pub fn severity(&self) -> AuditSeverity {
        self.opinions.iter().filter_map(|opinion| opinion.severity).min().unwrap_or(AuditSeverity::Medium)
    }

    pub fn discarded(&self, reason: &str) -> DiscardedClaim {
        let reason = excerpt(reason, REASON_CHARS).trim_end_matches('.').into();
        DiscardedClaim { claim: self.title(), reason, opinions: self.opinions.clone() }
    }
}

/// Merges claims into one lead for each function and kind of bug, with every opinion of it, the worst lead first.
/// An economist's claim that has no numbers is discarded.
pub fn merge(claims: &[(&str, &Claim)], properties: &[String]) -> (Vec<Lead>, Vec<DiscardedClaim>) {
    let property = |claim: &Claim| properties.get(claim.property_number()?.checked_sub(1)?).cloned();
    let (mut leads, mut discarded) = (BTreeMap::<String, Lead>::new(), Vec::new());
    for (analyst, claim) in claims.iter().filter(|(_, claim)| claim.breaks) {
        if *analyst == ECONOMIST && !claim.has_numbers() {
            let lead = Lead { opinions: vec![claim.opinion(analyst)], ..claim.lead() };
            discarded.push(lead.discarded("the economist gave no numbers for its cost and gain"));
            continue;
        }
        let lead = leads.entry(claim.lead().key()).or_insert_with(|| claim.lead());
        lead.property = lead.property.take().or(property(claim));
        lead.opinions.push(claim.opinion(analyst));
    }
    for (analyst, claim) in claims.iter().filter(|(_, claim)| !claim.breaks) {
        let is_denied = |lead: &&mut Lead| {
            lead.key() == claim.lead().key() || (lead.property.is_some() && lead.property == property(claim))
        };
        leads.values_mut().filter(is_denied).for_each(|lead| lead.opinions.push(claim.opinion(analyst)));
    }
    let mut leads = Vec::from_iter(leads.into_values());
    leads.sort_by_key(Lead::severity);
    (leads, discarded)
}

#[cfg(test)]
mod tests {
    use bulwark_audit::is_disputed;
    use serde_json::json;

    use super::*;

    #[test]
    fn claims_of_one_bug_become_one_lead_that_keeps_a_disagreement() {
        let claim = |fields| Claim::deserialize(fields).unwrap();
        let claims = [
            (
                "attacker",
                claim(json!({"breaks": true, "function": "A.g", "kind": "rounding", "severity": "low"})),
            ),
            (
                "attacker",
                claim(
                    json!({"breaks": true, "function": "A.f(uint256)", "kind": "Reentrancy", "property": 1}),
                ),
            ),
            ("verifier", claim(json!({"breaks": false, "property": "P1"}))),
            (
                ECONOMIST,
                claim(
                    json!({"breaks": true, "function": "A.f", "kind": "reentrancy", "severity": "high", "cost": 1, "gain": 9}),
                ),
            ),
            (ECONOMIST, claim(json!({"breaks": true, "function": "A.h", "kind": "oracle", "gain": "a lot"}))),
        ];
        let claims = Vec::from_iter(claims.iter().map(|(analyst, claim)| (*analyst, claim)));
        let (leads, discarded) = merge(&claims, &["It is solvent.".into()]);
        let seen = leads
            .iter()
            .map(|lead| (lead.key(), lead.severity(), lead.opinions.len(), is_disputed(&lead.opinions)));
        assert_eq!(
            Vec::from_iter(seen),
            [
                ("reentrancy in A.f".into(), AuditSeverity::High, 3, true),
                ("rounding in A.g".into(), AuditSeverity::Low, 1, false)
            ]
        );
        assert_eq!(leads[0].property.as_deref(), Some("It is solvent."));
        assert_eq!(
            Vec::from_iter(discarded.iter().map(|it| &it.claim)),
            ["`A.h` has a bug of the kind \"oracle\""]
        );
    }
}
