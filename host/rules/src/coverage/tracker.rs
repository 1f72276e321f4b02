//! Collects rule coverage while trials run.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bulwark_core::Target;
use bulwark_core::target::Rule;
use bulwark_core::trace::Trace;
use bulwark_expr::Expression;
use bulwark_expr::syntax::Syntax;
use parking_lot::Mutex;

use super::evidence::{CoverageEvidence, FieldEvidence, RuleEvidence, Siblings, add_siblings};
use super::fields::{FieldUse, field_uses};
use super::precondition::precondition;
use crate::english::explain_condition;
use crate::rule_variables::scope;
use crate::verdict::Verdict;

/// Collects rule coverage from trials on any thread. Facts only turn true, so their order does not matter.
pub struct Coverage<'a> {
    target: &'a Target,
    rules: Vec<RuleTracker<'a>>,
}

struct RuleTracker<'a> {
    rule: &'a Rule,
    /// The condition under which a trial tests the rule, and its English. With `None`, every trial does.
    precondition: Option<(Expression, String)>,
    exercised: AtomicBool,
    fields: Vec<FieldTracker>,
}

struct FieldTracker {
    field_use: FieldUse,
    seen: AtomicBool,
    siblings: Mutex<Siblings>,
}

impl<'a> RuleTracker<'a> {
    fn new(rule: &'a Rule) -> Self {
        let syntax = Syntax::parse(&rule.check.source).expect("it was compiled");
        // A condition that is past the limits on an expression is not worth an error.
        let precondition = precondition(&syntax).and_then(|condition| {
            Some((Expression::compile(&condition.to_string()).ok()?, explain_condition(&condition)))
        });
        let uses = field_uses(&syntax).filter(|field_use| !rule.may_lack.contains(&field_use.name));
        let track = |field_use| FieldTracker { field_use, seen: false.into(), siblings: Mutex::default() };
        let fields = uses.map(track).collect();
        Self { rule, exercised: precondition.is_none().into(), precondition, fields }
    }

    fn evidence(&self) -> RuleEvidence {
        RuleEvidence {
            says: self.rule.says.clone(),
            occasion: self.precondition.as_ref().map(|(_, english)| english.clone()),
            exercised: self.exercised.load(Relaxed),
            fields: self.fields.iter().map(FieldTracker::evidence).collect(),
            origin: Some(self.rule.check.origin.clone()),
        }
    }
}

impl FieldTracker {
    fn look_in(&self, target: &Target, trace: &Trace) {
        let owners = self.field_use.owners(target, trace);
        if owners.iter().any(|owner| owner.contains_key(&self.field_use.name)) {
            self.seen.store(true, Relaxed);
        } else if !owners.is_empty() {
            add_siblings(&mut self.siblings.lock(), owners.iter().flat_map(|owner| owner.keys().cloned()));
        }
    }

    fn evidence(&self) -> FieldEvidence {
        FieldEvidence {
            path: self.field_use.to_string(),
            name: self.field_use.name.clone(),
            is_read: self.field_use.is_read,
            is_tested: self.field_use.is_tested,
            held: self.seen.load(Relaxed),
            siblings: self.siblings.lock().clone(),
        }
    }
}

impl<'a> Coverage<'a> {
    pub fn new(target: &'a Target) -> Self {
        Self::of(target, &target.rules)
    }

    /// Starts collecting coverage of the given rules, which need not be the target's own.
    pub fn of(target: &'a Target, rules: &'a [Rule]) -> Self {
        Self { target, rules: rules.iter().map(RuleTracker::new).collect() }
    }

    /// Adds one trial. It is almost free once every rule has been tested and every field has been seen.
    pub fn add(&self, trace: &Trace, verdict: &Verdict) {
        if verdict.gap.is_some() {
            return;
        }
        for (index, rule) in self.rules.iter().enumerate() {
            if let Some((condition, _)) = rule.precondition.as_ref().filter(|_| !rule.exercised.load(Relaxed))
            {
                let applies = || scope(self.target, trace, [condition]).holds(condition) == Ok(true);
                rule.exercised.fetch_or(verdict.broken.contains(&index) || applies(), Relaxed);
            }
            for field in rule.fields.iter().filter(|field| !field.seen.load(Relaxed)) {
                field.look_in(self.target, trace);
            }
        }
    }

    /// Returns what has been collected. `all_faults` says whether the run included all the usual faults.
    pub fn evidence(&self, all_faults: bool) -> CoverageEvidence {
        CoverageEvidence { all_faults, rules: self.rules.iter().map(RuleTracker::evidence).collect() }
    }
}
