//! What passes 4 and 5 share: they run the project's own tests, and then those that a model writes from its properties.

use std::collections::BTreeMap;

use anyhow::Result;
use bulwark_audit::{AuditFinding, AuditSeverity, PassResult, PassStatus, PropertyResult, PropertyStatus};
use bulwark_common::text::{count, excerpt};
use itertools::Itertools;

use crate::audit::Audit;
use crate::compiled::{Contract, function_name};
use crate::engine::{Engine, Outcome, TestContract, Tested, tests_of};
use crate::workspace::Author;

const DETAIL_CHARS: usize = 1_000;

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
