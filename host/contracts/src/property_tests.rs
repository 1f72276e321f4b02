//! What passes 4 and 5 share: they run the project's own tests, and then those that a model writes from its properties.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use bulwark_audit::{
    AuditFinding, AuditSeverity, PassResult, PassStatus, PropertyResult, PropertyStatus, REASON_CHARS,
    TestEvidence,
};
use bulwark_common::text::{count, excerpt};
use bulwark_llm::AskError;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::ast::items;
use crate::auditor::{Audit, details};
use crate::compiled::{Compiled, Contract, Origin, function_name};
use crate::limits::ATTEMPTS;
use crate::model_source::{self, MODEL_FILE, SolidityAnswer};
use crate::replay;
use crate::workspace::Author;

/// A model's answer has room for the tests of about this many properties.
const PROPERTIES_AT_ONCE: usize = 5;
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

/// A model's file of tests. One that has found a bug is kept, and later audits run it with a model or without.
#[derive(Clone, Serialize, Deserialize)]
struct ModelTests {
    solidity: String,
    /// The sentences that its tests' numbers stood for.
    properties: BTreeMap<usize, String>,
}

struct Tested {
    name: String,
    property: Option<String>,
    location: Option<String>,
    outcome: Outcome,
}

impl Tested {
    fn is_violated(&self) -> bool {
        matches!(self.outcome, Outcome::Violated(_))
    }
}

/// Lists the tests of a contract, if Forge can deploy it.
fn tests_of<'a>(engine: &impl Engine, contract: &'a Contract) -> Vec<&'a str> {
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

    /// Runs a model's file. The inner error says why none of its tests ran.
    fn run_model_tests<E: Engine>(
        &self,
        engine: &E,
        tests: &ModelTests,
    ) -> Result<Result<Vec<Tested>, String>> {
        let built = match model_source::files(&tests.solidity) {
            Ok(files) => self.build_with(&files)?.map(|compiled| (compiled, files)),
            Err(why) => Err(why),
        };
        let (compiled, files) = match built {
            Ok(built) => built,
            Err(why) => return Ok(Err(why)),
        };
        let property = |signature: &str| {
            tests
                .properties
                .get(&signature.strip_prefix(E::MODEL_PREFIX)?.split(['_', '(']).next()?.parse().ok()?)
        };
        let mut tested = Vec::new();
        for contract in compiled.contracts.iter().filter(|contract| contract.file.ends_with(MODEL_FILE)) {
            let why_empty = |signature: &str| {
                model_source::why_empty(self.compiled, compiled.function(contract, function_name(signature))?)
            };
            let named =
                tests_of(engine, contract).into_iter().filter(|signature| property(signature).is_some());
            let (empty, signatures): (Vec<_>, Vec<_>) =
                named.partition(|signature| why_empty(signature).is_some());
            let test =
                TestContract { contract, compiled: &compiled, author: Author::Model, files: files.clone() };
            let mut outcomes =
                if signatures.is_empty() { Vec::new() } else { engine.run(&test, &signatures)? };
            for (signature, outcome) in signatures.iter().zip(&mut outcomes) {
                if matches!(outcome, Outcome::Passed(_))
                    && let Some(why) = engine.why_vacuous(&test, signature)?
                {
                    *outcome = Outcome::Unverified(why);
                }
            }
            let rejected = empty
                .into_iter()
                .filter_map(|signature| Some((signature, Outcome::Unverified(why_empty(signature)?))));
            tested.extend(signatures.into_iter().zip(outcomes).chain(rejected).map(
                |(signature, outcome)| Tested {
                    name: format!("{}.{}", contract.name, function_name(signature)),
                    property: property(signature).cloned(),
                    location: None,
                    outcome,
                },
            ));
        }
        Ok(if tested.is_empty() {
            Err(format!("it has no test named `{}<NUMBER>_…` for these properties", E::MODEL_PREFIX))
        } else {
            Ok(tested)
        })
    }

    /// Has the model write tests for some properties, and write them again while one of them shows nothing.
    fn write_tests<E: Engine>(
        &self,
        engine: &E,
        properties: BTreeMap<usize, String>,
    ) -> Result<Result<(ModelTests, Vec<Tested>), AskError>> {
        let prompt = self
            .prompt(&model_source::instructions(E::INSTRUCTIONS))
            .with("the properties to test", properties.keys().join(", "));
        let (prompt, mut last, mut best) = (self.with_example(self.with_source(prompt, &[])), None, None);
        for _ in 0..ATTEMPTS {
            let tests = match self.asker().ask(&model_source::with_feedback(&prompt, last.as_ref())) {
                Ok(SolidityAnswer { solidity }) => ModelTests { solidity, properties: properties.clone() },
                Err(error) => return Ok(best.ok_or(error)),
            };
            let why = match self.run_model_tests(engine, &tests)? {
                Err(why) => why,
                Ok(tested) => {
                    let mut faults = tested.iter().filter_map(|it| match &it.outcome {
                        Outcome::Unverified(why) => Some(format!("{}: {why}", it.name)),
                        _ => None,
                    });
                    let why = faults.join("\n");
                    // Another attempt could lose the test that has found a bug.
                    if why.is_empty() || tested.iter().any(Tested::is_violated) {
                        return Ok(Ok((tests, tested)));
                    }
                    best = Some((tests.clone(), tested));
                    why
                }
            };
            last = Some((tests.solidity, why));
        }
        let why = excerpt(&last.map(|(_, why)| why).unwrap_or_default(), REASON_CHARS);
        Ok(best.ok_or(AskError::InvalidAnswer(format!(
            "none of its {ATTEMPTS} files ran, and of the last, {why}"
        ))))
    }

    /// Runs the kept tests of earlier findings, and then new ones for the properties that those do not break.
    fn run_models<E: Engine>(&self, engine: &E, work: &mut PassResult) -> Result<Vec<Tested>> {
        let (mut kept, mut tested) =
            (details::<Vec<ModelTests>>(self.progress.last_saved(self.pass)), Vec::new());
        kept.retain(|tests| tests.properties.values().any(|says| self.project.properties.contains(says)));
        for tests in &kept {
            match self.run_model_tests(engine, tests)? {
                // With a model, new tests take the place of those that found nothing.
                Ok(results) => tested.extend(results.into_iter().filter(|it| it.is_violated() || self.asker.is_none())),
                Err(_) if self.asker.is_some() => {}
                Err(_) => work.doubts.push("The test of an earlier finding no longer compiles. Audit with a model to learn whether the bug is gone.".into()),
            }
        }
        let broken = BTreeSet::from_iter(tested.iter().filter_map(|it| it.property.clone()));
        let numbered = (1..).zip(self.project.properties.iter().cloned());
        let waiting =
            numbered.filter(|(_, says)| self.asker.is_some() && !broken.contains(says)).collect_vec();
        for batch in waiting.chunks(PROPERTIES_AT_ONCE) {
            match self.write_tests(engine, batch.iter().cloned().collect())? {
                Ok((tests, results)) => {
                    if results.iter().any(Tested::is_violated) {
                        kept.push(tests);
                    }
                    tested.extend(results);
                }
                Err(error) => {
                    work.status = PassStatus::Incomplete;
                    let numbers = batch.iter().map(|(number, _)| number).join(", ");
                    work.notes.push(format!("The model gave no tests of properties {numbers}: {error}."));
                }
            }
        }
        if self.asker.is_some() {
            let is_tested = |says: &&String| tested.iter().any(|it| it.property.as_ref() == Some(says));
            work.untested = self.project.properties.iter().filter(|says| !is_tested(says)).cloned().collect();
        } else if work.lacked_model {
            work.notes.push("Without a model, no test is written from the properties.".into());
        }
        work.details = json!(kept);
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
