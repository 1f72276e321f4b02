//! What the fuzzer and the symbolic checker have in common: the tests that they run, and how one can end.

use std::collections::BTreeMap;

use anyhow::Result;
use bulwark_audit::{PropertyStatus, TestEvidence};

use crate::ast::items;
use crate::compiled::{Compiled, Contract};
use crate::forge::REPLAY;
use crate::scope::Origin;
use crate::workspace::Author;

pub enum Outcome {
    /// The test held or was verified, within these bounds.
    Passed(String),
    Violated(TestEvidence),
    Timeout(String),
    Unverified(String),
}

#[derive(Clone)]
pub struct TestContract<'a> {
    pub contract: &'a Contract,
    /// The build that made it.
    pub compiled: &'a Compiled,
    pub author: Author,
    /// The generated files that it needs.
    pub files: BTreeMap<String, String>,
}

/// A way to test properties: the fuzzer, or the symbolic checker.
pub trait Engine {
    /// The status of a test that passes.
    const PASSED: PropertyStatus;
    const INSTRUCTIONS: &str;
    /// How a model's test is named, up to the number of its property.
    const MODEL_PREFIX: &str;
    /// What the project must write for this pass to have something to run.
    const OWN_TESTS: &str;

    fn is_test(&self, signature: &str) -> bool;

    /// Returns the names of the project's tests that the settings leave out.
    fn skipped(&self) -> &[String];

    /// Returns the outcome of each of these tests, in their order.
    fn run(&self, test: &TestContract, signatures: &[&str]) -> Result<Vec<Outcome>>;

    /// Says why a model's test that has passed tested nothing, if that is so.
    fn why_vacuous(&self, test: &TestContract, signature: &str) -> Result<Option<String>>;
}

pub struct Tested {
    pub name: String,
    pub property: Option<String>,
    pub location: Option<String>,
    pub outcome: Outcome,
}

impl Tested {
    pub fn is_violated(&self) -> bool {
        matches!(self.outcome, Outcome::Violated(_))
    }
}

/// Lists the tests of a contract, if Forge can deploy it.
pub fn tests_of<'a>(engine: &impl Engine, contract: &'a Contract) -> Vec<&'a str> {
    let needs_arguments = items(&contract.abi)
        .iter()
        .any(|item| item["type"] == "constructor" && !items(&item["inputs"]).is_empty());
    // A finding's replay that was copied into the project inherits tests that run already.
    let is_deployable =
        !contract.code.is_empty() && !needs_arguments && !contract.selectors.contains_key(REPLAY.signature);
    // Outside the tests, a contract may have a function such as `invariant()` that is no test.
    let is_meant = |signature: &str| {
        contract.origin == Origin::Test
            || ["setUp()", "IS_TEST()"].iter().any(|sign| contract.selectors.contains_key(*sign))
            || (contract.origin == Origin::Scope && signature.contains('_'))
    };
    let signatures = contract.selectors.keys().map(String::as_str);
    signatures.filter(|signature| is_deployable && is_meant(signature) && engine.is_test(signature)).collect()
}
