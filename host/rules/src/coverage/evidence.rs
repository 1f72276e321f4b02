//! What trials have shown of each rule, as plain data that can be merged across shards.

use std::collections::BTreeSet;

use bulwark_common::InputError;
use bulwark_common::source::Origin;
use bulwark_common::text::count;
use serde::{Deserialize, Serialize};

/// How many names of neighbouring fields are kept for a "did you mean" hint.
const SIBLINGS_KEPT: usize = 30;

#[derive(Clone, Serialize, Deserialize)]
pub struct CoverageEvidence {
    pub(super) all_faults: bool,
    pub(super) rules: Vec<RuleEvidence>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct RuleEvidence {
    pub says: String,
    /// What makes a trial a test of the rule, in English.
    pub occasion: Option<String>,
    pub exercised: bool,
    pub fields: Vec<FieldEvidence>,
    /// Where the rule was written. It is `None` when shards are merged, since there is no manifest then.
    #[serde(skip)]
    pub origin: Option<Origin>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct FieldEvidence {
    pub path: String,
    pub name: String,
    pub is_read: bool,
    pub is_tested: bool,
    pub held: bool,
    pub siblings: Siblings,
}

/// The other fields of the objects that lacked a field. `None` if there was no such object.
pub(super) type Siblings = Option<BTreeSet<String>>;

pub(super) fn add_siblings(siblings: &mut Siblings, more: impl IntoIterator<Item = String>) {
    let siblings = siblings.get_or_insert_default();
    siblings.extend(more);
    while siblings.len() > SIBLINGS_KEPT {
        siblings.pop_last();
    }
}

/// Returns a sentence for each of the first few untested rules, and one that counts the rest.
pub fn untested_rules(rules: &[RuleCoverage], sentence: impl Fn(&RuleCoverage) -> String) -> Vec<String> {
    const NAMED: usize = 10;
    let mut untested = rules.iter().filter(|rule| !rule.exercised);
    let mut sentences: Vec<_> = untested.by_ref().take(NAMED).map(sentence).collect();
    let rest = untested.count() as u64;
    if rest > 0 {
        let rest = count(rest, "more rule");
        sentences.push(format!("{rest} went untested too; `bulwark rules` lists them."));
    }
    sentences
}

#[derive(Debug, Clone, Serialize)]
pub struct RuleCoverage {
    pub says: String,
    /// Whether some trial broke it, or could have.
    pub exercised: bool,
    /// What a trial would need in order to test the rule, if none did.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub needs: Option<String>,
    /// The fields that the rule tests for, and that no trial holds.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub absent_fields: Vec<String>,
}

impl CoverageEvidence {
    /// Merges in the evidence from other trials of the same target.
    pub fn merge(&mut self, other: Self) {
        for (rule, other) in self.rules.iter_mut().zip(other.rules) {
            rule.exercised |= other.exercised;
            for (field, other) in rule.fields.iter_mut().zip(other.fields) {
                field.held |= other.held;
                if let Some(more) = other.siblings {
                    add_siblings(&mut field.siblings, more);
                }
            }
        }
    }

    /// Returns each rule's coverage, or an error if a rule reads a field that no trial holds.
    /// If some faults were left out, a field that the rule also tests for is allowed: one of them may add it.
    pub fn conclude(&self) -> Result<Vec<RuleCoverage>, InputError> {
        self.rules.iter().map(|rule| rule.conclude(self.all_faults)).collect()
    }
}

impl RuleEvidence {
    fn conclude(&self, all_faults: bool) -> Result<RuleCoverage, InputError> {
        let absent = || self.fields.iter().filter(|field| !field.held && field.siblings.is_some());
        if let Some(field) = absent().find(|field| field.is_read && (all_faults || !field.is_tested)) {
            return Err(self.missing_field_error(field));
        }
        let needs = self.occasion.clone().filter(|_| !self.exercised);
        let absent_fields = absent().map(|field| field.path.clone()).collect();
        Ok(RuleCoverage { says: self.says.clone(), exercised: self.exercised, needs, absent_fields })
    }

    fn missing_field_error(&self, field: &FieldEvidence) -> InputError {
        let message = format!("the rule \"{}\" reads `{}`, which no trial holds", self.says, field.path);
        let error = self.origin.as_ref().map_or(InputError::new(&message), |origin| origin.error(&message));
        let error = error.suggest(&field.name, field.siblings.iter().flatten());
        let workaround =
            format!("if the field is only rare, add may_lack = [\"{}\"] to the rule", field.name);
        let hint = error.hint.as_ref().map_or(workaround.clone(), |hint| format!("{hint} ({workaround})"));
        error.hint(hint)
    }
}
