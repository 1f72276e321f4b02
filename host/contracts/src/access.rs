//! Finds the conditions that a function puts on its caller.

use std::collections::BTreeSet;

use itertools::Itertools;
use serde_json::Value;

use crate::ast::{self, Definitions, callee, descendants, items, kind, text, type_of};
use crate::compiled::Build;

struct Reader<'a> {
    definitions: &'a Definitions<'a>,
    contract: &'a Value,
    /// The ids of the local variables and parameters that hold the caller's address.
    aliases: BTreeSet<i64>,
}

impl<'a> Reader<'a> {
    /// Lists the nodes that run with this one. A call on another contract has a caller of its own.
    fn reached(&self, node: &'a Value) -> Vec<&'a Value> {
        self.definitions.reached(self.contract, node, |used| !ast::is_external_call(used))
    }

    fn is_caller(&self, node: &Value) -> bool {
        let member = (text(&node["expression"], "name"), text(node, "memberName"));
        [("msg", "sender"), ("tx", "origin")].contains(&member)
            || callee(node) == "_msgSender"
            || text(&node["functionName"], "name") == "caller"
            || node["referencedDeclaration"].as_i64().is_some_and(|id| self.aliases.contains(&id))
    }

    fn note_aliases(&mut self, node: &Value) {
        let (values, variables) = match kind(node) {
            "VariableDeclarationStatement" => {
                (std::slice::from_ref(&node["initialValue"]), &node["declarations"])
            }
            "FunctionCall" => match self.definitions.called(self.contract, &node["expression"]) {
                Some(function) => (items(&node["arguments"]), &function["parameters"]["parameters"]),
                None => return,
            },
            _ => return,
        };
        let holders = values.iter().zip(items(variables)).filter(|(value, _)| self.is_caller(value));
        self.aliases.extend(holders.filter_map(|(_, variable)| variable["id"].as_i64()).collect_vec());
    }

    fn is_about_caller(&self, condition: &'a Value) -> bool {
        // No caller has the zero address, so such a comparison keeps nobody out.
        let is_zero =
            |side: &Value| type_of(side).starts_with("address") && side["arguments"][0]["value"] == "0";
        !is_zero(&condition["rightExpression"])
            && self.reached(condition).into_iter().any(|node| self.is_caller(node))
    }
}

fn stops(branch: &Value) -> bool {
    descendants(branch).into_iter().any(|node| {
        // A function that returns a value, such as `false`, leaves it to its caller to go on.
        let returns_early = kind(node) == "Return" && node["expression"].is_null();
        let called = [callee(node), text(&node["functionName"], "name")];
        returns_early || kind(node) == "RevertStatement" || called.contains(&"revert")
    })
}

/// Returns what a node tests before the function may go on, and whether that must be true.
fn condition(node: &Value) -> Option<(&Value, bool)> {
    let goes_on = |branch| descendants(branch).into_iter().any(|node| kind(node) == "PlaceholderStatement");
    let is_check = |call: &Value| {
        let name = callee(call).to_lowercase();
        ast::is_external_call(&call["expression"])
            && ["check", "auth", "only", "require"].iter().any(|word| name.contains(word))
    };
    match kind(node) {
        "IfStatement" if stops(&node["trueBody"]) => Some((&node["condition"], false)),
        "IfStatement" if stops(&node["falseBody"]) || goes_on(&node["trueBody"]) => {
            Some((&node["condition"], true))
        }
        "YulIf" if stops(&node["body"]) => Some((&node["condition"], false)),
        "FunctionCall" if ["require", "assert"].contains(&callee(node)) => {
            Some((&node["arguments"][0], true))
        }
        "ExpressionStatement" if is_check(&node["expression"]) => Some((&node["expression"], true)),
        _ => None,
    }
}

/// Lists what must be true of the caller, by a function, its modifiers and the internal functions that they call.
pub fn caller_checks(
    build: &Build,
    definitions: &Definitions,
    contract: &Value,
    function: &Value,
) -> Vec<String> {
    let mut reader = Reader { definitions, contract, aliases: BTreeSet::new() };
    let nodes = reader.reached(function);
    nodes.iter().for_each(|node| reader.note_aliases(node));
    let checks = nodes.into_iter().filter_map(condition).filter(|(tested, _)| reader.is_about_caller(tested));
    let say = |(tested, must_hold): (&Value, bool)| match (must_hold, text(tested, "operator")) {
        (true, _) => build.quote(tested),
        (false, "!") => build.quote(&tested["subExpression"]),
        (false, "!=") => format!(
            "{} == {}",
            build.quote(&tested["leftExpression"]),
            build.quote(&tested["rightExpression"])
        ),
        (false, _) => format!("!({})", build.quote(tested)),
    };
    checks.map(say).unique().collect()
}
