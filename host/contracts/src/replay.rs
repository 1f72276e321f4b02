//! Turns a counterexample into a plain Forge test, which fails in the same way with no fuzzer or solver.

use std::collections::BTreeMap;

use anyhow::Result;
use bulwark_audit::TestEvidence;
use bulwark_common::text::one_line;

use crate::audit::Audit;
use crate::cheats;
use crate::engine::TestContract;
use crate::forge::{REPLAY, TestResult};
use crate::trace::CHEAT_ADDRESS;
use crate::variables::hidden_variables;
use crate::workspace::{Author, MODEL_FILE};

const TEMPLATE: &str = include_str!("../solidity/BulwarkReplay.t.sol");

/// The Solidity statements that repeat a failure.
#[derive(Default)]
pub struct Replay {
    /// They run before `setUp`.
    pub before_setup: Vec<String>,
    pub statements: Vec<String>,
    /// Whether each call is a transaction of its own, as the fuzzer's are.
    pub is_isolated: bool,
    /// What each call is, for people.
    pub steps: Vec<String>,
}

/// A replay that has run, and the files that make it up.
pub struct Replayed {
    pub result: TestResult,
    steps: Vec<String>,
    files: BTreeMap<String, String>,
}

/// Returns an address as a Solidity expression. A plain literal would need its checksum.
pub fn address(hex: &str) -> String {
    format!("address(bytes20(hex\"{}\"))", hex.trim_start_matches("0x"))
}

impl Replay {
    pub fn add_step(&mut self, says: &str) {
        self.steps.push(one_line(says));
        self.statements.push(format!("// {}", one_line(says)));
    }

    /// Calls a function of the test itself, as Forge would.
    pub fn call_test(&mut self, calldata: &str) {
        self.statements.push(format!("bulwarkCallTest(hex\"{}\");", calldata.trim_start_matches("0x")));
    }

    fn render(&self, test: &TestContract) -> String {
        let import = match test.author {
            Author::Project => test.contract.file.clone(),
            Author::Model => format!("./{}", MODEL_FILE),
        };
        let lines = |lines: &[String]| lines.join("\n        ");
        TEMPLATE
            .replace("{Original}", &format!("{{{} as Original}}", test.contract.name))
            .replace("\"Original.sol\"", &serde_json::json!(import).to_string())
            .replace("IS_ISOLATED", &self.is_isolated.to_string())
            .replace("/* before the setup */", &lines(&self.before_setup))
            .replace("/* the calls */", &lines(&self.statements))
    }
}

impl Audit<'_> {
    /// Runs a replay. The inner error says why it did not run.
    pub fn run_replay(&self, test: &TestContract, replay: Replay) -> Result<Result<Replayed, String>> {
        let mut files = test.files.clone();
        files.insert(REPLAY.file.into(), replay.render(test));
        let result = match self.build_with(&files)? {
            Ok(_) => self.workspace.run_generated(&REPLAY, test.author)?,
            Err(why) => Err(why),
        };
        self.workspace.set_generated(&test.files)?;
        Ok(result.map(|result| Replayed { result, steps: replay.steps, files }))
    }

    /// Returns the evidence of a finding if its replay failed, and otherwise why there is no finding.
    pub fn judge_replay(
        &self,
        test: &TestContract,
        Replayed { result, steps, files }: Replayed,
    ) -> Result<TestEvidence, String> {
        if result.passed() {
            return Err("it passes in Forge".into());
        }
        if result.could_not_run() {
            return Err(result.why_stopped());
        }
        let is_read = |name: &String| {
            let encoded = format!("{:064x}{}", name.len(), hex::encode(name));
            result.calls().any(|call| call.address == CHEAT_ADDRESS && call.data.contains(&encoded))
        };
        if let Some(name) = hidden_variables(self.project).into_iter().find(is_read) {
            return Err(format!(
                "it reads the variable {name}, which tests get only from `env` in bulwark.toml"
            ));
        }
        if test.author == Author::Model {
            cheats::check_property_test(&result, &self.known.borrow())?;
        }
        Ok(TestEvidence {
            result: format!("Its replay in Forge fails with \"{}\".", result.reason()),
            steps,
            files,
        })
    }
}
