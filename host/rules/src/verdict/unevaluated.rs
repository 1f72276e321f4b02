//! A check that could not be evaluated on a trial.

use bulwark_common::InputError;
use bulwark_core::Target;
use bulwark_core::target::CheckAuthor;
use bulwark_expr::EvalError;

#[derive(Debug, Clone, PartialEq)]
pub struct UnevaluatedCheck {
    pub check: CheckId,
    pub cause: String,
    pub kind: CheckErrorKind,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum CheckId {
    Rule(usize),
    Goal,
    /// An index into the goals of single tasks.
    TaskGoal(usize),
    Money,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum CheckErrorKind {
    /// The check gave a value of the wrong type.
    WrongResult,
    OnString,
    OnNull,
    Other,
}

impl UnevaluatedCheck {
    pub(super) fn new(check: CheckId, error: &EvalError) -> Self {
        let kind = match error {
            EvalError::NotJson(_) | EvalError::NotBool(_) | EvalError::NotNumber => {
                CheckErrorKind::WrongResult
            }
            EvalError::OnString(_) => CheckErrorKind::OnString,
            EvalError::OnNull(_) => CheckErrorKind::OnNull,
            EvalError::OverBudget | EvalError::Failed(_) => CheckErrorKind::Other,
        };
        Self { check, cause: error.to_string(), kind }
    }

    pub fn describe(&self, target: &Target) -> String {
        let name: &str = match self.check {
            CheckId::Rule(index) => &format!("the rule \"{}\"", target.rules[index].says),
            CheckId::Goal | CheckId::TaskGoal(_) => "the goal",
            CheckId::Money => "the money formula",
        };
        format!("{name} cannot be evaluated: {}", self.cause)
    }

    /// Returns a rule's check if a pattern or a model wrote it, since the user has then not seen it.
    pub fn generated_check<'a>(&self, target: &'a Target) -> Option<&'a str> {
        let CheckId::Rule(index) = self.check else { return None };
        let rule = &target.rules[index];
        (rule.author != CheckAuthor::User).then_some(&rule.check.source)
    }

    /// Makes an error that points at the check. If it fails on a clean trial, the check itself is wrong.
    pub fn to_error(&self, target: &Target) -> InputError {
        let check = match self.check {
            CheckId::Rule(index) => Some(&target.rules[index].check),
            CheckId::Goal => target.goal.as_ref(),
            CheckId::TaskGoal(index) => Some(&target.task_goals[index].check),
            CheckId::Money => target.money.as_ref().map(|money| &money.formula),
        };
        let origin = &check.expect("only the target's own checks are evaluated").origin;
        origin.error(format!("on a clean trial, {}", self.describe(target)))
    }
}

#[cfg(test)]
mod tests {
    use bulwark_expr::{Expression, Scope};
    use serde_json::json;

    use super::*;

    #[test]
    fn an_error_is_classified_by_what_the_check_met() {
        let scope = Scope::new([("data", json!({"amount": "5", "nothing": null}))]);
        for (source, kind) in [
            ("data.amount", CheckErrorKind::WrongResult),
            ("data.amount < 9", CheckErrorKind::OnString),
            ("data.nothing.x < 9", CheckErrorKind::OnNull),
            ("data.absent > 2", CheckErrorKind::Other),
        ] {
            let error = scope.holds(&Expression::compile(source).unwrap()).unwrap_err();
            assert_eq!(UnevaluatedCheck::new(CheckId::Goal, &error).kind, kind, "{source}: {error}");
        }
    }
}
