//! The function that a lead names, and whether a test of an attack went through it.

use crate::ast::{self, text};
use crate::compiled::{Compiled, Contract, function_name};
use crate::scope::Origin;
use crate::trace::{Round, Stage, Steps};

pub struct Suspect<'a> {
    compiled: &'a Compiled,
    pub contract: &'a Contract,
    pub function: &'a str,
}

impl<'a> Suspect<'a> {
    /// Finds a function in scope, which is named as `Contract.name`.
    pub fn find(compiled: &'a Compiled, named: &'a str) -> Option<Self> {
        let (name, function) = named.split_once('.')?;
        let has_it = |contract: &&Contract| {
            contract.selectors.keys().any(|signature| function_name(signature) == function)
                || compiled.function(contract, function).is_some()
        };
        let contract = compiled.in_scope().filter(|contract| contract.name == name).find(has_it)?;
        Some(Self { compiled, contract, function })
    }

    /// Whether a call with this selector to this contract can run the suspected function.
    fn is_behind(&self, contract: &Contract, selector: &str) -> bool {
        let inherits = contract.bases.contains(&self.contract.name);
        let entered = contract.function_with(selector).map_or(vec!["fallback", "receive"], |name| vec![name]);
        entered.into_iter().any(|name| {
            let Some((build, node, function)) = self.compiled.function(contract, name) else {
                // A public variable has a getter, but no function in the source.
                return inherits && name == self.function;
            };
            let reached = build.definitions().reached(node, function, |used| !ast::is_external_call(used));
            let is_it = |node: &&serde_json::Value| {
                ast::kind(node) == "FunctionDefinition"
                    && [text(node, "name"), text(node, "kind")].contains(&self.function)
            };
            // A library's internal functions become part of the contracts that use them.
            (inherits || (self.contract.is_library && contract.origin == Origin::Scope))
                && reached.iter().any(is_it)
        })
    }

    /// Whether a run went through the function. The attacker's call must succeed, while a user's may be what is harmed.
    pub fn is_reached_in(&self, steps: &Steps) -> bool {
        // Nothing can call a constructor, whose mistake is there from the start.
        let is_constructor = self.function == "constructor";
        steps
            .real_calls()
            .filter(|(step, _)| {
                step.stage == Stage::Users(Round::Attacked)
                    || (step.stage == Stage::Attack && step.took_effect)
            })
            .any(|(step, contract)| {
                (is_constructor && contract.bases.contains(&self.contract.name))
                    || self.is_behind(contract, step.call.selector())
            })
    }
}
