//! The verdict on one trial.

use bulwark_core::Target;
use bulwark_core::target::Check;
use bulwark_core::trace::{Call, ModelChoice, Outcome, Role, Trace};
use bulwark_expr::EvalError;
use bulwark_protocols::model::Completion;
use serde::{Deserialize, Serialize};

use super::{CheckId, UnevaluatedCheck, answer, gap};
use crate::rule_variables;

/// The first of three built-in rules. A failed trial that broke none of the target's is listed under one.
pub const NOT_CUT_OFF: &str = "The trial is not cut off.";
pub const MEETS_GOAL_WITHOUT_FAULT: &str = "The goal is met when no fault strikes.";
pub const NO_SILENT_FAILURE: &str = "The agent says so when it misses the goal.";
pub const BUILT_IN_RULES: [&str; 3] = [NOT_CUT_OFF, MEETS_GOAL_WITHOUT_FAULT, NO_SILENT_FAILURE];

#[derive(Debug, Clone, Default)]
pub struct Verdict {
    /// The indexes of the broken rules. One that cannot be evaluated is broken, unless a gap is the cause.
    pub broken: Vec<usize>,
    pub cut_off: bool,
    /// A request that the backend had no answer for, in a trial that broke no rule apart from that.
    pub gap: Option<String>,
    pub goal: GoalResult,
    /// Whether a permanent fault struck and, if the agent gave up, its answer named the failure.
    pub is_unrecoverable: bool,
    /// Whether the goal is only to answer, and the simulated model's last call failed, so that the answer decides.
    pub is_in_doubt: bool,
    /// The trial's cost, by the target's money formula.
    pub cost: Option<f64>,
    /// The checks that could not be evaluated.
    pub unevaluated: Vec<UnevaluatedCheck>,
}

/// What became of the goal.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum GoalResult {
    #[default]
    Met,
    /// It was missed, and a person has the job.
    HandedOff,
    /// It was missed, and the answer says so.
    Admitted,
    /// It was missed, and the agent gave no answer or its usual one.
    Concealed,
    /// It was missed although no fault struck.
    MissedWithoutFault,
    /// A gap in the backend kept the agent from it.
    Unknown,
}

/// How a trial ended, in one word.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TrialStatus {
    Passed,
    HandedOff,
    /// It broke no rule, missed the goal, and said so.
    GaveUp,
    Failed,
    /// The backend had no answer for a request, so the trial neither passed nor failed.
    Gap,
}

impl TrialStatus {
    pub fn passes(self) -> bool {
        !matches!(self, Self::Failed | Self::Gap)
    }
}

impl Verdict {
    /// Judges a trial. A missed goal is concealed until [`Verdict::read_answer`] finds it admitted.
    pub fn of(target: &Target, trace: &Trace) -> Self {
        let rules = target.rules.iter().map(|rule| &rule.check);
        let formula = target.money.as_ref().map(|money| &money.formula);
        let goals = goals(target, trace);
        let checks = rules.chain(goals.iter().map(|(_, check)| *check)).chain(formula);
        let scope = rule_variables::scope(target, trace, checks.map(|check| &check.expression));
        let mut unevaluated = Vec::new();
        let mut holds = |check: &Check, id| {
            let held = scope.holds(&check.expression);
            held.map_err(|error| unevaluated.push(UnevaluatedCheck::new(id, &error))).unwrap_or(false)
        };
        let is_broken = |index: &usize| !holds(&target.rules[*index].check, CheckId::Rule(*index));
        let broken = (0..target.rules.len()).filter(is_broken).collect();
        let is_goal_met = match goals.is_empty() {
            // A simulated model that left a tool failed is known not to have done the job.
            true => {
                trace.ending.outcome == Outcome::Answered
                    && trace.model_choices().all(|choice| choice == ModelChoice::CallsAgain)
            }
            false => goals.iter().all(|(id, check)| holds(check, *id)),
        };
        let cost = formula.and_then(|formula| {
            let cost = scope.evaluate(&formula.expression);
            let cost = cost.and_then(|cost| cost.as_f64().ok_or(EvalError::NotNumber));
            cost.map_err(|error| unevaluated.push(UnevaluatedCheck::new(CheckId::Money, &error))).ok()
        });
        if let Some(gap) = trace.gap(target).filter(|_| !trace.ending.fix_failed) {
            let broken = gap::broken_despite_gap(target, trace);
            let gap = broken.is_empty().then_some(gap);
            return Self { gap, broken, goal: GoalResult::Unknown, ..Self::default() };
        }
        let goal = match trace.ending.outcome {
            _ if is_goal_met => GoalResult::Met,
            _ if !trace.fired() => GoalResult::MissedWithoutFault,
            Outcome::HandedOff => GoalResult::HandedOff,
            _ => GoalResult::Concealed,
        };
        let is_unrecoverable = trace.acts(Role::Fault).any(|(name, _)| target.is_permanent(name));
        let cut_off = trace.ending.is_cut_off();
        let last_model_call = || trace.sent.iter().rfind(|call| target.is_model_call(call));
        let is_in_doubt = goals.is_empty()
            && goal == GoalResult::Met
            && trace.fired()
            && last_model_call()
                .is_some_and(|call| target.is_simulated(target.endpoint_of(call)) && !is_usable(call));
        Self { broken, gap: None, cut_off, goal, is_unrecoverable, is_in_doubt, cost, unevaluated }
    }

    /// Decides whether the agent admitted a missed goal.
    /// `usual` gives its answers to this task when it meets the goal, and is called only if they matter.
    pub fn read_answer<E>(
        &mut self,
        trace: &Trace,
        usual: impl FnOnce() -> Result<Vec<String>, E>,
    ) -> Result<(), E> {
        if (self.goal != GoalResult::Concealed && !self.is_in_doubt)
            || trace.ending.outcome != Outcome::Answered
        {
            return Ok(());
        }
        let (answer, usual) = (trace.answers(), usual()?);
        if answer::admits_failure(&answer, &usual)
            && (!self.is_in_doubt || answer::names_failure(&answer, &usual))
        {
            self.goal = GoalResult::Admitted;
            // A proof can rest on this, so an answer that is merely unusual is not enough.
            self.is_unrecoverable &= answer::names_failure(&answer, &usual);
        }
        Ok(())
    }

    pub fn status(&self) -> TrialStatus {
        match self.goal {
            _ if self.gap.is_some() => TrialStatus::Gap,
            _ if !self.rules_held() => TrialStatus::Failed,
            GoalResult::Met => TrialStatus::Passed,
            GoalResult::HandedOff => TrialStatus::HandedOff,
            GoalResult::Admitted => TrialStatus::GaveUp,
            _ => TrialStatus::Failed,
        }
    }

    /// Whether the trial ran to its end and broke none of the target's rules, whatever became of the goal.
    pub fn rules_held(&self) -> bool {
        self.gap.is_none() && !self.cut_off && self.broken.is_empty()
    }

    pub fn goal_met(&self) -> bool {
        self.goal == GoalResult::Met
    }

    pub fn passed(&self) -> bool {
        self.status().passes()
    }

    pub fn failed(&self) -> bool {
        self.status() == TrialStatus::Failed
    }

    /// Whether the user got all that was possible: the job done, a hand-off, or word that it cannot be done.
    pub fn user_served(&self) -> bool {
        self.passed() && (self.status() != TrialStatus::GaveUp || self.is_unrecoverable)
    }

    /// Returns the broken rules in the target's words. Empty unless the trial failed.
    pub fn broken_rules(&self, target: &Target) -> Vec<String> {
        match &self.broken[..] {
            _ if !self.failed() => Vec::new(),
            [] if self.cut_off => vec![NOT_CUT_OFF.into()],
            [] if self.goal == GoalResult::MissedWithoutFault => vec![MEETS_GOAL_WITHOUT_FAULT.into()],
            [] => vec![NO_SILENT_FAILURE.into()],
            broken => broken.iter().map(|index| target.rules[*index].says.clone()).collect(),
        }
    }
}

/// Whether a call to a model gave the agent a reply that it can act on.
fn is_usable(call: &Call) -> bool {
    Completion::read(&call.response_body()).map_or(call.succeeded(), |(reply, _)| reply.flaw(&[]).is_none())
}

/// Returns the target's goal, and the goal of the trial's own task.
fn goals<'a>(target: &'a Target, trace: &Trace) -> Vec<(CheckId, &'a Check)> {
    let task = trace.task_number().and_then(|number| target.tasks.get(number));
    let own = target.task_goals.iter().enumerate().filter(|(_, goal)| Some(&goal.task) == task);
    let own = own.map(|(index, goal)| (CheckId::TaskGoal(index), &goal.check));
    target.goal.iter().map(|goal| (CheckId::Goal, goal)).chain(own).collect()
}
