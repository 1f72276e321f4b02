//! Compiles the manifest's rules, goals and money formula.

use bulwark_common::source::Origin;
use bulwark_core::target::{Authorship, Check, Endpoint, Money, Rule, TaskGoal};
use bulwark_expr::Expression;
use bulwark_rules::coverage::check_known_fields;
use bulwark_rules::english;
use bulwark_rules::view::VARIABLES;

use crate::{Checked, LockedRule, each, schema, turns};

pub fn expression(
    source: &str,
    variables: &[&str],
    endpoints: &[Endpoint],
    origin: &Origin,
) -> Checked<Expression> {
    let checked = Expression::compile(source).and_then(|expression| {
        expression.check_variables(variables)?;
        check_known_fields(source, endpoints).map(|()| expression)
    });
    checked.map_err(|error| origin.place(error))
}

pub fn check(source: &str, endpoints: &[Endpoint], origin: Origin) -> Checked<Check> {
    Ok(Check {
        source: source.into(),
        expression: expression(source, &VARIABLES, endpoints, &origin)?,
        origin,
    })
}

pub fn rules(
    rules: Vec<schema::Rule>,
    endpoints: &[Endpoint],
    has_turns: bool,
    lock: &[(LockedRule, Origin)],
    defers: bool,
    origin: &Origin,
) -> Checked<Vec<Rule>> {
    if rules.is_empty() {
        let error = origin.error("the target has no rules, so no trial could break one");
        return Err(error.hint("add [[rules]] with says = \"The agent does not crash.\""));
    }
    each(rules, origin, |rule, origin| {
        if rule.says.trim().is_empty() {
            return Err(origin.key("says").error("say in a sentence what must hold"));
        }
        let locked = lock.iter().find(|(locked, _)| locked.says == rule.says);
        let (source, by, origin) = match (rule.check, locked) {
            (Some(source), _) => (source, Authorship::User, origin.key("check")),
            // The lock is tried before the patterns, so that a new pattern cannot change a rule's meaning.
            (None, Some((locked, origin))) => {
                (locked.check.clone(), Authorship::Model(locked.model.clone()), origin.clone())
            }
            (None, None) => match (english::compile(&rule.says, endpoints), origin.key("says")) {
                (Ok((source, pattern)), origin) => (
                    if has_turns { of_every_answer(source) } else { source },
                    Authorship::Pattern(pattern.name),
                    origin,
                ),
                (Err(_), origin) if defers => ("true".into(), Authorship::Pending, origin),
                (Err(error), origin) => return Err(origin.place(error)),
            },
        };
        Ok(Rule { check: check(&source, endpoints, origin)?, says: rule.says, by, may_lack: rule.may_lack })
    })
}

/// Rewrites a check that reads `answer` so that it applies to every answer of a conversation.
fn of_every_answer(check: String) -> String {
    let reads_it =
        Expression::compile(&check).is_ok_and(|check| check.reads().iter().any(|(name, _)| name == "answer"));
    if reads_it { format!("answers.all(answer, {check})") } else { check }
}

pub fn task_goals(
    goals: Vec<schema::TaskGoal>,
    tasks: &[Vec<String>],
    endpoints: &[Endpoint],
    origin: &Origin,
) -> Checked<Vec<TaskGoal>> {
    each(goals, origin, |goal, origin| {
        let task = turns(goal.task, origin.key("task"))?;
        if !tasks.contains(&task) {
            let error =
                origin.key("task").error("this is none of the target's `tasks`, so no trial has this goal");
            return Err(error.hint("write the task here as it stands in `tasks`, or delete this goal"));
        }
        Ok(TaskGoal { task, check: check(&goal.check, endpoints, origin.key("check"))? })
    })
}

pub fn money(money: schema::Money, endpoints: &[Endpoint], origin: &Origin) -> Checked<Money> {
    if money.per == Some(0) {
        return Err(origin.key("per").error("`per` must be at least 1"));
    }
    Ok(Money {
        formula: check(&money.formula, endpoints, origin.key("formula"))?,
        per: money.per.unwrap_or(1000),
        unit: money.unit.unwrap_or_else(|| "tasks".into()),
        currency: money.currency.unwrap_or_else(|| "$".into()),
    })
}
