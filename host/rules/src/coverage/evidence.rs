//! What trials have shown of each rule, as plain data that can be merged across shards.

use std::collections::BTreeSet;

use bulwark_common::InputError;
use bulwark_common::source::Origin;
use serde::{Deserialize, Serialize};

use super::RuleCoverage;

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
    /// The other fields of the objects that lacked it. `None` if there was no such object.
    pub siblings: Option<BTreeSet<String>>,
}

pub(super) fn trim(siblings: &mut BTreeSet<String>) {
    while siblings.len() > SIBLINGS_KEPT {
        siblings.pop_last();
    }
}

impl CoverageEvidence {
    /// Merges in the evidence from other trials of the same target.
    pub fn merge(&mut self, other: Self) {
        for (rule, other) in self.rules.iter_mut().zip(other.rules) {
            rule.exercised |= other.exercised;
            for (field, other) in rule.fields.iter_mut().zip(other.fields) {
                field.held |= other.held;
                if let Some(more) = other.siblings {
                    let siblings = field.siblings.get_or_insert_default();
                    siblings.extend(more);
                    trim(siblings);
                }
            }
        }
    }

    /// Returns each rule's coverage, or an error if a rule reads a field that no trial holds.
    /// If some faults were left out, a field that the rule also tests for is allowed: one of them may add it.
    pub fn conclude(&self) -> Result<Vec<RuleCoverage>, InputError> {
        let conclude = |rule: &RuleEvidence| {
            let absent = || rule.fields.iter().filter(|field| !field.held && field.siblings.is_some());
            match absent().find(|field| field.is_read && (self.all_faults || !field.is_tested)) {
                Some(field) => Err(rule.missing_field_error(field)),
                None => Ok(RuleCoverage {
                    says: rule.says.clone(),
                    exercised: rule.exercised,
                    needs: rule.occasion.clone().filter(|_| !rule.exercised),
                    absent_fields: absent().map(|field| field.path.clone()).collect(),
                }),
            }
        };
        self.rules.iter().map(conclude).collect()
    }
}

impl RuleEvidence {
    fn missing_field_error(&self, field: &FieldEvidence) -> InputError {
        let message = format!("the rule \"{}\" reads `{}`, which no trial holds", self.says, field.path);
        let error =
            self.origin.as_ref().map_or_else(|| InputError::new(&message), |origin| origin.error(&message));
        let error = error.suggest(&field.name, field.siblings.iter().flatten());
        let workaround =
            format!("if the field is only rare, add may_lack = [\"{}\"] to the rule", field.name);
        let hint = error.hint.as_ref().map_or(workaround.clone(), |hint| format!("{hint} ({workaround})"));
        error.hint(hint)
    }
}
