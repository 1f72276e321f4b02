//! Rules, the goal and the money formula.

use super::{Checked, each, schema};
use crate::InputError;
use crate::expr::Expression;
use crate::source::Origin;
use crate::target::{Check, Endpoint, Money, Rule};
use crate::view::{CALL_MAPS, VARIABLES};

pub fn check(source: &str, endpoints: &[Endpoint], origin: Origin) -> Checked<Check> {
    let placed = |error: InputError| InputError { hint: error.hint, ..origin.error(error.message) };
    let expression = Expression::compile(source).map_err(placed)?;
    expression.check_variables(&VARIABLES).map_err(placed)?;
    for (variable, field) in expression.reads() {
        let unknown =
            field.as_ref().filter(|field| endpoints.iter().all(|endpoint| endpoint.name != **field));
        if let Some(field) = unknown.filter(|_| CALL_MAPS.contains(&variable.as_str())) {
            let error = origin.error(format!("`{variable}.{field}` names no endpoint"));
            return Err(error.suggest(field, endpoints.iter().map(|endpoint| &endpoint.name)));
        }
    }
    Ok(Check { expression, origin })
}

pub fn rules(rules: Vec<schema::Rule>, endpoints: &[Endpoint], origin: &Origin) -> Checked<Vec<Rule>> {
    if rules.is_empty() {
        let error = origin.error("the target has no rules, so no trial could break one");
        return Err(
            error.hint("add [[rules]] with says = \"The agent does not crash.\" and check = \"!crashed\"")
        );
    }
    each(rules, origin, |rule, origin| {
        if rule.says.trim().is_empty() {
            return Err(origin.key("says").error("say in a sentence what must hold"));
        }
        Ok(Rule { check: check(&rule.check, endpoints, origin.key("check"))?, says: rule.says })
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
