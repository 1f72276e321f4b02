//! Pass 6: a model that has seen none of the analysis challenges each finding. It can remove none.

use bulwark_audit::{PassResult, REVIEW_FORMAT, review_findings};
use itertools::Itertools;
use serde_json::json;

use crate::audit::Audit;
use crate::model_source::CHEATS_FILE;

const FINDINGS_AT_ONCE: usize = 5;

const INSTRUCTIONS: &str = "You review the findings of an audit of smart contracts. Each has a Forge test that has run, \
so do not ask whether it happened. Challenge whether it matters: is the test's setup one that the owners would deploy, \
is what it checks real harm, is it a known issue, is the severity right?";

impl Audit<'_> {
    pub(crate) fn review(&self) -> PassResult {
        let asker = self.asker();
        review_findings(self.progress, asker.label(), FINDINGS_AT_ONCE, &|batch| {
            let mut prompt = self.prompt(&format!("{INSTRUCTIONS}\n{REVIEW_FORMAT}"));
            let mut files = Vec::new();
            for finding in batch {
                let (id, test) = (&finding.id, finding.test.as_ref());
                let shown = json!({
                    "id": id, "title": finding.title, "severity": finding.severity, "rules": finding.rules,
                    "attack": finding.about, "result": test.map(|test| &test.result), "calls": test.map(|test| &test.steps),
                });
                prompt = prompt.with("finding", shown);
                for (name, text) in
                    test.into_iter().flat_map(|test| &test.files).filter(|(name, _)| *name != CHEATS_FILE)
                {
                    prompt = prompt.with(&format!("{name} of finding {id}"), text);
                }
                files.extend(
                    finding
                        .location
                        .as_deref()
                        .and_then(|place| place.rsplit_once(':'))
                        .map(|(file, _)| file),
                );
            }
            let concerned = self
                .compiled
                .contracts
                .iter()
                .filter(|contract| files.contains(&contract.file.as_str()))
                .collect_vec();
            // A finding of the project's own test needs that test's source too.
            let in_scope = self.files_in_scope(&[]);
            let tests = concerned
                .iter()
                .map(|contract| contract.file.as_str())
                .filter(|file| !in_scope.contains(file));
            asker.ask(&self.with_source(self.with_files(prompt, &tests.unique().collect_vec()), &concerned))
        })
    }
}
