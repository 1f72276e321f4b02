//! The `expression` interface. The host evaluates CEL for layers, so that it is parsed once
//! rather than in every trial, and means the same as it does in a rule.

use anyhow::{Result, anyhow};
use bulwark_common::InputError;
use bulwark_common::http::Head;
use bulwark_common::limits::MAX_LAYER_EXPRESSION_COST;
use bulwark_core::Target;
use bulwark_expr::{Expression, Scope};
use bulwark_rules::rule_variables;
use serde_json::{Map, Value};

use crate::bindings::types::Request;
use crate::bindings::{self, expression};
use crate::error::exceeded;
use crate::sandbox::Sandbox;

/// The cost of parsing. It is charged even on a cache hit, so that no trial depends on another.
const COST_PER_SOURCE_BYTE: u64 = 20;
const COST_PER_CALL: u64 = 2_000;

fn with_hint(error: InputError) -> String {
    error.hint.as_ref().map_or_else(|| error.to_string(), |hint| format!("{error}; {hint}"))
}

fn call_value(
    target: &Target,
    request: Request,
    response: Option<(&Head, &[u8])>,
    at_ms: u64,
) -> Result<Value> {
    let (service, request) = bindings::from_guest(target, request)?;
    Ok(match target.route(service, request) {
        Ok(routed) => rule_variables::item(&routed.request, &routed.params, response, at_ms),
        Err(request) => rule_variables::item(&request, &[], response, at_ms),
    })
}

fn size_bytes(value: &expression::Value) -> usize {
    match value {
        expression::Value::Json(json) => json.len(),
        expression::Value::Request(request) => request.body.len(),
        expression::Value::Calls(calls) => {
            calls.iter().map(|call| 64 + call.request.body.len() + call.body.len()).sum()
        }
    }
}

impl Sandbox {
    fn spend(&mut self, cost: u64) -> wasmtime::Result<()> {
        self.layer.expression_cost += cost;
        if self.layer.expression_cost > MAX_LAYER_EXPRESSION_COST * self.peak_calls {
            return exceeded(format!("spent more than {MAX_LAYER_EXPRESSION_COST} units on expressions"));
        }
        Ok(())
    }

    fn scope(&self, expression: &Expression, variables: Vec<(String, expression::Value)>) -> Result<Scope> {
        let target = &self.trial.target;
        let answered_call = |call: expression::Call| {
            call_value(target, call.request, Some((&call.head.validate()?, &call.body)), call.at_ms)
        };
        let mut values = Map::new();
        for (name, value) in variables {
            let (variable, field) = name.split_once('.').unzip();
            let variable = variable.unwrap_or(&name);
            if expression.reads().iter().all(|(read, _)| read != variable) {
                continue;
            }
            let value = match value {
                expression::Value::Json(json) => {
                    serde_json::from_str(&json).map_err(|error| anyhow!("`{name}` is not JSON: {error}"))?
                }
                expression::Value::Request(request) => {
                    call_value(target, request, None, self.trial.clock.now_ms())?
                }
                expression::Value::Calls(calls) => {
                    calls.into_iter().map(answered_call).collect::<Result<_>>()?
                }
            };
            match (values.entry(variable).or_insert_with(|| Map::new().into()), field) {
                (Value::Object(fields), Some(field)) => drop(fields.insert(field.into(), value)),
                (whole, _) => *whole = value,
            }
        }
        Ok(Scope::new(values))
    }
}

impl expression::Host for Sandbox {
    fn check(&mut self, source: String, known: Vec<String>) -> wasmtime::Result<Result<Vec<String>, String>> {
        self.spend(COST_PER_CALL + source.len() as u64 * COST_PER_SOURCE_BYTE)?;
        let checked = self.layer.compile(&source).and_then(|expression| {
            expression.check_variables(&known)?;
            let dotted = |(name, field): &(String, Option<String>)| {
                field.as_ref().map_or(name.clone(), |field| format!("{name}.{field}"))
            };
            Ok(expression.reads().iter().map(dotted).collect())
        });
        Ok(checked.map_err(with_hint))
    }

    fn evaluate(
        &mut self,
        source: String,
        variables: Vec<(String, expression::Value)>,
    ) -> wasmtime::Result<Result<String, String>> {
        let input_cost = variables.iter().map(|(_, value)| size_bytes(value) as u64 / 16).sum::<u64>();
        self.spend(COST_PER_CALL + source.len() as u64 * COST_PER_SOURCE_BYTE + input_cost)?;
        let expression = match self.layer.compile(&source) {
            Ok(expression) => expression,
            Err(error) => return Ok(Err(with_hint(error))),
        };
        let scope = match self.scope(&expression, variables) {
            Ok(scope) => scope,
            Err(error) => return Ok(Err(error.to_string())),
        };
        let result = scope.evaluate(&expression);
        self.spend(scope.spent())?;
        Ok(result.map(|value| value.to_string()).map_err(|error| error.to_string()))
    }
}
