//! Compiles the manifest's rules, goals and money formula.

use bulwark_common::source::Origin;
use bulwark_core::target::{Check, CheckAuthor, Endpoint, MoneyFormula, Rule, TaskGoal};
use bulwark_expr::Expression;
use bulwark_rules::coverage::check_known_fields;
use bulwark_rules::english;
use bulwark_rules::rule_variables::VARIABLES;

use crate::{InputResult, LockedRule, check_each, schema, task_turns};

pub fn compile_expression(
    source: &str,
    variables: &[&str],
    endpoints: &[Endpoint],
    origin: &Origin,
) -> InputResult<Expression> {
    let checked = Expression::compile(source).and_then(|expression| {
        expression.check_variables(variables)?;
        check_known_fields(source, endpoints).map(|()| expression)
    });
    checked.map_err(|error| origin.locate(error))
}

pub fn compile_check(source: &str, endpoints: &[Endpoint], origin: Origin) -> InputResult<Check> {
    Ok(Check {
        source: source.into(),
        expression: compile_expression(source, &VARIABLES, endpoints, &origin)?,
        origin,
    })
}

pub fn load_rules(
    rules: Vec<schema::Rule>,
    endpoints: &[Endpoint],
    has_turns: bool,
    lock: &[(LockedRule, Origin)],
    defers: bool,
    origin: &Origin,
) -> InputResult<Vec<Rule>> {
    if rules.is_empty() {
        let error = origin.error("the target has no rules, so no trial could break one");
        return Err(error.hint("add [[rules]] with says = \"The agent does not crash.\""));
    }
    check_each(rules, origin, |rule, origin| {
        if rule.says.trim().is_empty() {
            return Err(origin.key("says").error("say in a sentence what must hold"));
        }
        let locked = lock.iter().find(|(locked, _)| locked.says == rule.says);
        let (source, by, origin) = match (rule.check, locked) {
            (Some(source), _) => (source, CheckAuthor::User, origin.key("check")),
            // The lock is tried before the patterns, so that a new pattern cannot change a rule's meaning.
            (None, Some((locked, origin))) => {
                (locked.check.clone(), CheckAuthor::Model(locked.model.clone()), origin.clone())
            }
            (None, None) => match (english::compile(&rule.says, endpoints), origin.key("says")) {
                (Ok((source, pattern)), origin) => (
                    if has_turns { for_every_answer(source) } else { source },
                    CheckAuthor::Pattern(pattern.name),
                    origin,
                ),
                (Err(_), origin) if defers => ("true".into(), CheckAuthor::Pending, origin),
                (Err(error), origin) => return Err(origin.locate(error)),
            },
        };
        Ok(Rule {
            check: compile_check(&source, endpoints, origin)?,
            says: rule.says,
            author: by,
            may_lack: rule.may_lack,
        })
    })
}

/// Rewrites a check that reads `answer` so that it applies to every answer of a conversation.
fn for_every_answer(check: String) -> String {
    let reads_it =
        Expression::compile(&check).is_ok_and(|check| check.reads().iter().any(|(name, _)| name == "answer"));
    if reads_it { format!("answers.all(answer, {check})") } else { check }
}

pub fn load_task_goals(
    goals: Vec<schema::TaskGoal>,
    tasks: &[Vec<String>],
    endpoints: &[Endpoint],
    origin: &Origin,
) -> InputResult<Vec<TaskGoal>> {
    check_each(goals, origin, |goal, origin| {
        let task = task_turns(goal.task, origin.key("task"))?;
        if !tasks.contains(&task) {
            let error =
                origin.key("task").error("this is none of the target's `tasks`, so no trial has this goal");
            return Err(error.hint("write the task here as it stands in `tasks`, or delete this goal"));
        }
        Ok(TaskGoal { task, check: compile_check(&goal.check, endpoints, origin.key("check"))? })
    })
}

pub fn load_money(
    money: schema::Money,
    endpoints: &[Endpoint],
    origin: &Origin,
) -> InputResult<MoneyFormula> {
    if money.per == Some(0) {
        return Err(origin.key("per").error("`per` must be at least 1"));
    }
    Ok(MoneyFormula {
        formula: compile_check(&money.formula, endpoints, origin.key("formula"))?,
        per: money.per.unwrap_or(1000),
        unit: money.unit.unwrap_or_else(|| "tasks".into()),
        currency: money.currency.unwrap_or_else(|| "$".into()),
    })
}
