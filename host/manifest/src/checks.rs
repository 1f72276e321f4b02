//! Compiles the manifest's CEL: rules, goals, the money formula, and values that are computed.

use bulwark_common::limits::MAX_TURNS;
use bulwark_common::source::Origin;
use bulwark_core::reply::ValueTemplate;
use bulwark_core::target::{Check, CheckAuthor, Endpoint, MoneyFormula, Rule, TaskGoal};
use bulwark_expr::Expression;
use bulwark_rules::coverage::check_known_fields;
use bulwark_rules::english;
use bulwark_rules::rule_variables::VARIABLES;
use serde_json::Value;

use crate::LockedRule;
use crate::schema::{self, Money};
use crate::validate::{InputResult, check_each, require};

fn compile_expression(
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

/// Compiles values in which any part may be `{ expr = "…" }`, and collects those expressions.
pub struct TemplateCompiler<'a> {
    pub variables: &'a [&'a str],
    pub endpoints: &'a [Endpoint],
    pub expressions: Vec<Expression>,
}

impl TemplateCompiler<'_> {
    pub fn compile(&mut self, value: Value, origin: &Origin) -> InputResult<ValueTemplate> {
        Ok(match value {
            Value::Object(fields) if fields.len() == 1 && fields.contains_key("expr") => {
                let (source, origin) = (fields["expr"].as_str(), origin.key("expr"));
                let source = source.ok_or_else(|| origin.error("`expr` takes a string of CEL"))?;
                let expression = compile_expression(source, self.variables, self.endpoints, &origin)?;
                self.expressions.push(expression.clone());
                ValueTemplate::Computed(expression)
            }
            Value::Object(fields) => {
                let field =
                    |(name, field)| self.compile(field, &origin.key(&name)).map(|field| (name, field));
                ValueTemplate::Table(fields.into_iter().map(field).collect::<InputResult<_>>()?)
            }
            Value::Array(items) => {
                ValueTemplate::List(check_each(items, origin, |item, at| self.compile(item, &at))?)
            }
            plain => ValueTemplate::Plain(plain),
        })
    }
}

pub fn compile_check(source: &str, endpoints: &[Endpoint], origin: Origin) -> InputResult<Check> {
    let expression = compile_expression(source, &VARIABLES, endpoints, &origin)?;
    Ok(Check { source: source.into(), expression, origin })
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
        require(!rule.says.trim().is_empty(), &origin.key("says"), "say in a sentence what must hold")?;
        let locked = lock.iter().find(|(locked, _)| locked.says == rule.says);
        let (source, author, origin) = match (rule.check, locked) {
            (Some(source), _) => (source, CheckAuthor::User, origin.key("check")),
            // The lock is tried before the patterns, so that a new pattern cannot change a rule's meaning.
            (None, Some((locked, origin))) => {
                (locked.check.clone(), CheckAuthor::Model(locked.model.clone()), origin.clone())
            }
            (None, None) => match (english::compile(&rule.says, endpoints), origin.key("says")) {
                (Ok((source, pattern)), origin) => {
                    let source = if has_turns { for_every_answer(source) } else { source };
                    (source, CheckAuthor::Pattern(pattern.name), origin)
                }
                (Err(_), origin) if defers => ("true".into(), CheckAuthor::Pending, origin),
                (Err(error), origin) => return Err(origin.locate(error)),
            },
        };
        let check = compile_check(&source, endpoints, origin)?;
        Ok(Rule { check, says: rule.says, author, may_lack: rule.may_lack })
    })
}

/// Rewrites a check that reads `answer` so that it applies to every answer of a conversation.
fn for_every_answer(check: String) -> String {
    let reads_it =
        Expression::compile(&check).is_ok_and(|check| check.reads().iter().any(|(name, _)| name == "answer"));
    if reads_it { format!("answers.all(answer, {check})") } else { check }
}

pub fn task_turns(task: schema::Task, origin: Origin) -> InputResult<Vec<String>> {
    match task {
        schema::Task::One(task) => Ok(vec![task]),
        schema::Task::Turns(turns) if (1..=MAX_TURNS).contains(&turns.len()) => Ok(turns),
        schema::Task::Turns(_) => Err(origin.error(format!("a task has from 1 to {MAX_TURNS} turns"))),
    }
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
            let message = "this is none of the target's `tasks`, so no trial has this goal";
            let hint = "write the task here as it stands in `tasks`, or delete this goal";
            return Err(origin.key("task").error(message).hint(hint));
        }
        Ok(TaskGoal { task, check: compile_check(&goal.check, endpoints, origin.key("check"))? })
    })
}

pub fn load_money(money: Money, endpoints: &[Endpoint], origin: &Origin) -> InputResult<MoneyFormula> {
    require(money.per != Some(0), &origin.key("per"), "`per` must be at least 1")?;
    Ok(MoneyFormula {
        formula: compile_check(&money.formula, endpoints, origin.key("formula"))?,
        per: money.per.unwrap_or(1000),
        unit: money.unit.unwrap_or_else(|| "tasks".into()),
        currency: money.currency.unwrap_or_else(|| "$".into()),
    })
}
