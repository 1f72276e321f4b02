//! Has a model write tests of the owners' properties for passes 4 and 5, and runs them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use bulwark_audit::{PassResult, PassStatus, REASON_CHARS};
use bulwark_common::text::excerpt;
use bulwark_llm::AskError;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::audit::{Audit, details};
use crate::compiled::function_name;
use crate::engine::{Engine, Outcome, TestContract, Tested, tests_of};
use crate::limits::ATTEMPTS;
use crate::model_source::{self, SolidityAnswer};
use crate::workspace::{Author, MODEL_FILE};

/// A model's answer has room for the tests of about this many properties.
const PROPERTIES_AT_ONCE: usize = 5;

/// A model's file of tests. One that has found a bug is kept, and later audits run it with a model or without.
#[derive(Clone, Serialize, Deserialize)]
struct ModelTests {
    solidity: String,
    /// The sentences that its tests' numbers stood for.
    properties: BTreeMap<usize, String>,
}

impl Audit<'_> {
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
    pub fn run_models<E: Engine>(&self, engine: &E, work: &mut PassResult) -> Result<Vec<Tested>> {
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
}
