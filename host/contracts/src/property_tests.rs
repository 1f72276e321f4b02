//! What passes 4 and 5 share: they run the project's own tests, and then those that a model writes from its properties.

use std::collections::BTreeMap;

use anyhow::Result;
use bulwark_audit::{
    AuditFinding, AuditSeverity, PassResult, PassStatus, PropertyResult, PropertyStatus, TestEvidence,
};
use bulwark_common::text::{count, excerpt};
use itertools::Itertools;

use crate::ast::items;
use crate::auditor::Audit;
use crate::compiled::{Compiled, Contract, function_name};
use crate::replay;
use crate::scope::Origin;
use crate::workspace::Author;

const DETAIL_CHARS: usize = 1_000;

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
    let is_deployable = !contract.code.is_empty()
        && !needs_arguments
        && !contract.selectors.contains_key(replay::TEST.signature);
    // Outside the tests, a contract may have a function such as `invariant()` that is no test.
    let is_meant = |signature: &str| {
        contract.origin == Origin::Test
            || ["setUp()", "IS_TEST()"].iter().any(|sign| contract.selectors.contains_key(*sign))
            || (contract.origin == Origin::Scope && signature.contains('_'))
    };
    let signatures = contract.selectors.keys().map(String::as_str);
    signatures.filter(|signature| is_deployable && is_meant(signature) && engine.is_test(signature)).collect()
}

impl Audit<'_> {
    /// Names a test as `Contract.function`, with its file or its parameters if another test has that name.
    fn name_of_test(&self, contract: &Contract, signature: &str) -> String {
        let function = function_name(signature);
        let namesakes =
            |other: &Contract| other.selectors.keys().filter(|own| function_name(own) == function).count();
        let is_twin = |other: &Contract| {
            other.name == contract.name && other.file != contract.file && namesakes(other) > 0
        };
        let file = if self.compiled.contracts.iter().any(is_twin) {
            format!("{}:", contract.file)
        } else {
            String::new()
        };
        format!("{file}{}.{}", contract.name, if namesakes(contract) > 1 { signature } else { function })
    }

    fn run_own<E: Engine>(&self, engine: &E, work: &mut PassResult) -> Result<Vec<Tested>> {
        let (mut tested, mut unused) = (Vec::new(), engine.skipped().iter().collect_vec());
        for contract in self.compiled.contracts.iter().unique_by(|contract| (&contract.file, &contract.name))
        {
            let name = |signature: &str| self.name_of_test(contract, signature);
            let is_skipped = |signature: &&str| {
                let names = [contract.name.clone(), function_name(signature).into(), name(signature)];
                let named = engine.skipped().iter().filter(|skipped| names.contains(skipped)).collect_vec();
                unused.retain(|skipped| !named.contains(skipped));
                !named.is_empty()
            };
            let (skipped, signatures): (Vec<_>, Vec<_>) =
                tests_of(engine, contract).into_iter().partition(is_skipped);
            work.notes.extend(
                skipped.into_iter().map(|signature| format!("The settings skip `{}`.", name(signature))),
            );
            if signatures.is_empty() {
                continue;
            }
            let outcomes = engine.run(
                &TestContract {
                    contract,
                    compiled: self.compiled,
                    author: Author::Project,
                    files: BTreeMap::new(),
                },
                &signatures,
            )?;
            tested.extend(signatures.into_iter().zip(outcomes).map(|(signature, outcome)| {
                let function = self.compiled.function(contract, function_name(signature));
                let location = function.map(|(build, _, node)| build.location(self.project, node));
                Tested { name: name(signature), property: None, location, outcome }
            }));
        }
        unused.iter().for_each(|name| {
            (self.options.warn)(&format!("`skip` names `{name}`, which is no test of this pass"))
        });
        Ok(tested)
    }

    fn add_result<E: Engine>(
        &self,
        Tested { name, property, location, outcome }: Tested,
        work: &mut PassResult,
    ) {
        let (status, detail) = match outcome {
            Outcome::Passed(detail) => (E::PASSED, detail),
            Outcome::Timeout(why) => (PropertyStatus::Timeout, why),
            Outcome::Unverified(why) => (PropertyStatus::Unverified, excerpt(&why, DETAIL_CHARS)),
            Outcome::Violated(evidence) => {
                let (title, severity) = match &property {
                    Some(says) => (format!("A model's test breaks \"{says}\""), AuditSeverity::Medium),
                    None => (format!("The project's own test `{name}` fails"), AuditSeverity::High),
                };
                let rule = property.clone().unwrap_or(name.clone());
                let finding = AuditFinding::from_test(&rule, title, rule.clone(), self.pass, evidence);
                let detail = format!("see finding {}", finding.id);
                work.findings.push(AuditFinding { severity, location, seed: self.options.seed, ..finding });
                (PropertyStatus::Violated, detail)
            }
        };
        if matches!(status, PropertyStatus::Timeout | PropertyStatus::Unverified) {
            work.doubts.push(format!("`{name}` showed nothing: {}.", detail.trim_end_matches('.')));
        }
        work.properties.push(PropertyResult { test: name, property, found_by: self.pass, status, detail });
    }

    pub(crate) fn test_properties<E: Engine>(&self, engine: &E) -> Result<PassResult> {
        let lacked_model = self.asker.is_none() && !self.project.properties.is_empty();
        let mut work = PassResult { lacked_model, ..PassResult::default() };
        let (own, models) = (self.run_own(engine, &mut work)?, self.run_models(engine, &mut work)?);
        work.notes.insert(
            0,
            format!(
                "Ran {} of the project's, and {} of a model's.",
                count(own.len() as u64, "test"),
                models.len()
            ),
        );
        own.into_iter().chain(models).for_each(|tested| self.add_result::<E>(tested, &mut work));
        if work.properties.is_empty() && work.status == PassStatus::Done {
            work.status = PassStatus::Skipped;
            work.notes[0] =
                format!("There is nothing to run. Write {}, or give a model a PROPERTIES.md.", E::OWN_TESTS);
        }
        Ok(work)
    }
}
