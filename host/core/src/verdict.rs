//! Whether a trial passed.

use crate::target::{Authorship, Check};
use crate::trace::{Outcome, Trace};
use crate::{InputError, Target, view};

/// Listed as the broken rule when a trial was cut off before it broke one of the target's.
pub const NOT_CUT_OFF: &str = "The trial is not cut off.";

#[derive(Debug, Clone)]
pub struct Verdict {
    /// Indexes into the target's rules. A rule that cannot be evaluated is broken.
    pub broken: Vec<usize>,
    pub cut_off: bool,
    /// A request that the backend had no answer for. The trial then neither passes nor fails.
    pub gap: Option<String>,
    pub goal_met: bool,
    /// By the target's money formula.
    pub cost: Option<f64>,
    /// The checks that could not be evaluated.
    pub unevaluated: Vec<Unevaluated>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Unevaluated {
    pub check: CheckId,
    pub cause: String,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum CheckId {
    Rule(usize),
    Goal,
    Money,
}

impl Verdict {
    pub fn of(target: &Target, trace: &Trace) -> Self {
        let rules = || target.rules.iter().map(|rule| &rule.check);
        let formula = target.money.as_ref().map(|money| &money.formula);
        let scope = view::scope(
            target,
            trace,
            rules().chain(&target.goal).chain(formula).map(|check| &check.expression),
        );
        let mut unevaluated = Vec::new();
        let mut holds = |check: &Check, id| {
            scope
                .holds(&check.expression)
                .map_err(|cause| unevaluated.push(Unevaluated { check: id, cause }))
                .unwrap_or(false)
        };
        let broken = rules()
            .enumerate()
            .filter(|(index, check)| !holds(check, CheckId::Rule(*index)))
            .map(|(index, _)| index)
            .collect();
        let goal_met = target
            .goal
            .as_ref()
            .map_or(trace.ending.outcome == Outcome::Answered, |goal| holds(goal, CheckId::Goal));
        let cost = formula.and_then(|formula| {
            let cost = scope
                .evaluate(&formula.expression)
                .and_then(|cost| cost.as_f64().ok_or("it gives no number".into()));
            cost.map_err(|cause| unevaluated.push(Unevaluated { check: CheckId::Money, cause })).ok()
        });
        let gap = trace.gap(target).filter(|_| !trace.ending.fix_failed);
        Self { broken, gap, cut_off: trace.ending.is_cut_off(), goal_met, cost, unevaluated }
    }

    pub fn passed(&self) -> bool {
        self.gap.is_none() && !self.failed()
    }

    pub fn failed(&self) -> bool {
        self.gap.is_none() && (self.cut_off || !self.broken.is_empty())
    }

    /// The broken rules in the target's words. Empty unless the trial failed.
    pub fn broken_rules(&self, target: &Target) -> Vec<String> {
        match &self.broken[..] {
            _ if self.gap.is_some() => Vec::new(),
            [] if self.cut_off => vec![NOT_CUT_OFF.into()],
            broken => broken.iter().map(|index| target.rules[*index].says.clone()).collect(),
        }
    }
}

impl Unevaluated {
    fn find<'a>(&self, target: &'a Target) -> (String, &'a Check) {
        let found = match self.check {
            CheckId::Rule(index) => {
                Some((format!("the rule \"{}\"", target.rules[index].says), &target.rules[index].check))
            }
            CheckId::Goal => target.goal.as_ref().map(|goal| ("the goal".into(), goal)),
            CheckId::Money => target.money.as_ref().map(|money| ("the money formula".into(), &money.formula)),
        };
        found.expect("only the target's own checks are evaluated")
    }

    pub fn describe(&self, target: &Target) -> String {
        format!("{} cannot be evaluated: {}", self.find(target).0, self.cause)
    }

    /// The check, unless the user wrote it and so has seen it.
    pub fn unseen_check<'a>(&self, target: &'a Target) -> Option<&'a str> {
        let CheckId::Rule(index) = self.check else { return None };
        Some(&target.rules[index])
            .filter(|rule| rule.by != Authorship::User)
            .map(|rule| rule.check.source.as_str())
    }

    /// On a clean trial, the fault lies with the check.
    pub fn to_error(&self, target: &Target) -> InputError {
        self.find(target).1.origin.error(format!("on a clean trial, {}", self.describe(target)))
    }
}
