//! Rule coverage: which rules no trial really tested, and which name a field that no trial holds.

mod evidence;
mod fields;
mod precondition;

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bulwark_common::text::count;
use bulwark_core::Target;
use bulwark_core::target::Rule;
use bulwark_core::trace::Trace;
use bulwark_expr::Expression;
use bulwark_expr::syntax::Syntax;
use serde::Serialize;

pub use self::evidence::CoverageEvidence;
use self::evidence::{FieldEvidence, RuleEvidence, trim};
use self::fields::FieldUse;
pub use self::fields::check_known_fields;
use crate::verdict::Verdict;
use crate::{english, rule_variables};

/// Collects rule coverage from trials on any thread. Facts only turn true, so their order does not matter.
pub struct Coverage<'a> {
    target: &'a Target,
    checked: &'a [Rule],
    rules: Vec<RuleTracker>,
}

struct RuleTracker {
    /// The condition under which a trial tests the rule, and its English. With `None`, every trial does.
    precondition: Option<(Expression, String)>,
    exercised: AtomicBool,
    fields: Vec<FieldTracker>,
}

struct FieldTracker {
    field_use: FieldUse,
    seen: AtomicBool,
    /// The other fields of the objects that lacked it. `None` until there was such an object.
    siblings: Mutex<Option<BTreeSet<String>>>,
}

/// Returns a sentence for each of the first few untested rules, and one that counts the rest.
pub fn untested_rules(rules: &[RuleCoverage], sentence: impl Fn(&RuleCoverage) -> String) -> Vec<String> {
    const NAMED: usize = 10;
    let mut untested = rules.iter().filter(|rule| !rule.exercised);
    let mut sentences: Vec<_> = untested.by_ref().take(NAMED).map(sentence).collect();
    let rest = untested.count() as u64;
    if rest > 0 {
        sentences
            .push(format!("{} went untested too; `bulwark rules` lists them.", count(rest, "more rule")));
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

impl RuleTracker {
    fn of(rule: &Rule) -> Self {
        let syntax = Syntax::parse(&rule.check.source).expect("it was compiled");
        // A condition that is past the limits on an expression is not worth an error.
        let occasion = precondition::precondition(&syntax).and_then(|occasion| {
            Some((Expression::compile(&occasion.to_string()).ok()?, english::explain_condition(&occasion)))
        });
        let mentions =
            fields::field_uses(&syntax).into_iter().filter(|mention| !rule.may_lack.contains(&mention.name));
        Self {
            exercised: AtomicBool::new(occasion.is_none()),
            precondition: occasion,
            fields: mentions
                .map(|mention| FieldTracker {
                    field_use: mention,
                    seen: AtomicBool::new(false),
                    siblings: Mutex::default(),
                })
                .collect(),
        }
    }
}

impl FieldTracker {
    fn look_in(&self, target: &Target, trace: &Trace) {
        let owners = self.field_use.owners(target, trace);
        if owners.iter().any(|owner| owner.contains_key(&self.field_use.name)) {
            self.seen.store(true, Relaxed);
        } else if !owners.is_empty() {
            let mut siblings = self.siblings.lock().expect("no holder panics");
            let siblings = siblings.get_or_insert_default();
            siblings.extend(owners.iter().flat_map(|owner| owner.keys().cloned()));
            trim(siblings);
        }
    }

    fn evidence(&self) -> FieldEvidence {
        FieldEvidence {
            path: self.field_use.to_string(),
            name: self.field_use.name.clone(),
            is_read: self.field_use.is_read,
            is_tested: self.field_use.is_tested,
            held: self.seen.load(Relaxed),
            siblings: self.siblings.lock().expect("no holder panics").clone(),
        }
    }
}

impl<'a> Coverage<'a> {
    pub fn new(target: &'a Target) -> Self {
        Self::of(target, &target.rules)
    }

    /// Starts collecting coverage of the given rules, which need not be the target's own.
    pub fn of(target: &'a Target, rules: &'a [Rule]) -> Self {
        Self { target, checked: rules, rules: rules.iter().map(RuleTracker::of).collect() }
    }

    /// Adds one trial. It is almost free once every rule has been tested and every field has been seen.
    pub fn add(&self, trace: &Trace, verdict: &Verdict) {
        if verdict.gap.is_some() {
            return;
        }
        for (index, rule) in self.rules.iter().enumerate() {
            if let Some((occasion, _)) = rule.precondition.as_ref().filter(|_| !rule.exercised.load(Relaxed))
            {
                let applies = || {
                    rule_variables::scope(self.target, trace, std::iter::once(occasion)).holds(occasion)
                        == Ok(true)
                };
                rule.exercised.fetch_or(verdict.broken.contains(&index) || applies(), Relaxed);
            }
            rule.fields
                .iter()
                .filter(|field| !field.seen.load(Relaxed))
                .for_each(|field| field.look_in(self.target, trace));
        }
    }

    /// Returns what has been collected. `all_faults` says whether the run included all the usual faults.
    pub fn evidence(&self, all_faults: bool) -> CoverageEvidence {
        let of = |(rule, tracker): (&Rule, &RuleTracker)| RuleEvidence {
            says: rule.says.clone(),
            occasion: tracker.precondition.as_ref().map(|(_, english)| english.clone()),
            exercised: tracker.exercised.load(Relaxed),
            fields: tracker.fields.iter().map(FieldTracker::evidence).collect(),
            origin: Some(rule.check.origin.clone()),
        };
        CoverageEvidence { all_faults, rules: self.checked.iter().zip(&self.rules).map(of).collect() }
    }
}
