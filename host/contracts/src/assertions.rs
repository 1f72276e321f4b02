//! Reads a project's Halmos check, to learn whether Halmos could ever see it fail.

use serde_json::Value;

use crate::ast::{self, callee, descendants};
use crate::compiled::{Compiled, Contract};

/// Whether a node calls `assert`, or a test library's function such as `assertEq` or `fail`.
pub fn is_assertion(node: &Value) -> bool {
    ast::kind(node) == "FunctionCall" && (callee(node).starts_with("assert") || callee(node) == "fail")
}

/// Says why a check that Halmos passed is not verified, if it could not have failed.
/// Halmos ignores every revert but that of an assertion, unless `sees_any_panic`.
pub fn why_blind(
    project: &Compiled,
    compiled: &Compiled,
    test: &Contract,
    name: &str,
    sees_any_panic: bool,
) -> Option<&'static str> {
    let (build, contract, check) = compiled.function(test, name)?;
    let reached = build.definitions().reached(contract, check, |_| true).into_iter();
    let assertions = Vec::from_iter(reached.filter(|node| is_assertion(node)));
    if !build.asserts_panic() && assertions.iter().any(|call| callee(call) == "assert") {
        return Some("Halmos cannot see `assert` fail before Solidity 0.8; use a test library's assertion");
    }
    // The check may reach a contract's own `assert` through an interface or a low-level call.
    let is_audited = |file: &str| project.in_scope().any(|contract| contract.file == file);
    let trees = project.builds.iter().filter(|build| build.asserts_panic()).flat_map(|build| build.trees());
    let mut audited = trees.filter(|(file, _)| is_audited(file)).flat_map(|(_, tree)| descendants(tree));
    let can_fail = !assertions.is_empty() || sees_any_panic || audited.any(is_assertion);
    (!can_fail).then_some("it asserts nothing, and Halmos ignores a path on which `require` fails")
}
