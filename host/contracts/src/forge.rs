//! Runs `forge test`, and reads its results and traces.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use itertools::Itertools;
use serde::Deserialize;
use serde_json::Value;

use crate::tools::Tool;
use crate::workspace::{Author, Workspace};

/// The time limit of a test that runs once.
const SINGLE_TEST_LIMIT: Duration = Duration::from_secs(10 * 60);

#[derive(Deserialize)]
struct Suite {
    test_results: BTreeMap<String, TestResult>,
}

#[derive(Deserialize)]
pub struct TestResult {
    pub status: String,
    reason: Option<String>,
    #[serde(default)]
    pub counterexample: Value,
    /// The kind of test, with its counts of runs and calls.
    pub kind: Value,
    /// The calls of the deployment, the setup and the test, each after the name of its stage.
    #[serde(default)]
    pub traces: Vec<(String, Trace)>,
}

#[derive(Deserialize)]
pub struct Trace {
    /// The calls in the order that they began. The first is the outermost.
    pub arena: Vec<TraceNode>,
}

#[derive(Deserialize)]
pub struct TraceNode {
    pub parent: Option<usize>,
    pub trace: Call,
}

/// One call or deployment. Its address and data are in lower-case hex, after `0x`.
#[derive(Deserialize)]
pub struct Call {
    pub success: bool,
    pub address: String,
    pub kind: String,
    pub data: String,
    pub output: String,
}

impl Call {
    pub fn is_deployment(&self) -> bool {
        self.kind.starts_with("CREATE")
    }

    pub fn selector(&self) -> &str {
        self.data.get(2..10).unwrap_or_default()
    }

    /// Returns an argument, as 64 hex digits. It is empty if the call has no such argument.
    pub fn word(&self, index: usize) -> &str {
        self.data.get(10 + 64 * index..74 + 64 * index).unwrap_or_default()
    }
}

impl TestResult {
    pub fn passed(&self) -> bool {
        self.status == "Success"
    }

    pub fn reason(&self) -> &str {
        self.reason.as_deref().unwrap_or("an assertion failed")
    }

    /// Whether the test failed because it could not run here, as when it needs `ffi`, a variable or a network.
    pub fn could_not_run(&self) -> bool {
        self.status == "Skipped"
            || ["vm.", "`vm.", "FOUNDRY::", "failed to set up"]
                .iter()
                .any(|start| self.reason().starts_with(start))
    }

    /// Says why a test that could not run stopped.
    pub fn why_stopped(&self) -> String {
        match self.reason() {
            _ if self.status == "Skipped" => "it skips itself".into(),
            reason if reason.starts_with("vm.ffi: FFI is disabled") => {
                "it runs a command, which needs `--allow-ffi`".into()
            }
            reason => format!("Forge stops with \"{reason}\""),
        }
    }

    pub fn calls(&self) -> impl Iterator<Item = &Call> {
        self.traces.iter().flat_map(|(_, trace)| &trace.arena).map(|node| &node.trace)
    }
}

/// Some of the tests of one contract.
pub struct Selection<'a> {
    pub file: &'a str,
    pub contract: &'a str,
    pub signatures: &'a [&'a str],
    pub author: Author,
}

/// A test that Bulwark puts among the project's.
pub struct GeneratedTest {
    pub file: &'static str,
    pub contract: &'static str,
    pub signature: &'static str,
}

pub const PROOF: GeneratedTest =
    GeneratedTest { file: "BulwarkProof.t.sol", contract: "BulwarkProof", signature: "test_attackWorks()" };
pub const REPLAY: GeneratedTest = GeneratedTest {
    file: "BulwarkReplay.t.sol",
    contract: "BulwarkReplay",
    signature: "test_bulwarkReplay()",
};

impl Selection<'_> {
    fn filters(&self) -> [String; 3] {
        let names = self.signatures.iter().map(|signature| regex::escape(signature)).join("|");
        [
            format!("--match-path={}", self.file),
            format!("--match-contract=^{}$", regex::escape(self.contract)),
            format!("--match-test=^({names})$"),
        ]
    }
}

/// Has Forge give the calls of the setup and of the test. The variable would override a flag.
pub fn with_traces() -> [(&'static str, String); 1] {
    [("FOUNDRY_VERBOSITY", "4".into())]
}

pub enum TestRun {
    /// The result of each test, by signature.
    Ended(BTreeMap<String, TestResult>),
    TimedOut,
    /// No test ran, for this reason.
    Broken(String),
}

impl Workspace {
    pub fn forge_test(
        &self,
        tests: &Selection,
        variables: &[(&str, String)],
        limit: Duration,
    ) -> Result<TestRun> {
        let filters = tests.filters();
        let arguments = ["test", "--json"].into_iter().chain(filters.iter().map(String::as_str));
        let Some(output) = self.run(Tool::Forge, &arguments.collect_vec(), tests.author, variables, limit)?
        else {
            return Ok(TestRun::TimedOut);
        };
        let Ok(suites) = serde_json::from_slice::<BTreeMap<String, Suite>>(&output.stdout) else {
            return Ok(TestRun::Broken(format!("Forge gave no result: {}", self.log(&output))));
        };
        let results = BTreeMap::from_iter(suites.into_values().flat_map(|suite| suite.test_results));
        Ok(match ["setUp()", "constructor()"].iter().find_map(|stage| Some((stage, results.get(*stage)?))) {
            Some((stage, failed)) => TestRun::Broken(format!("`{stage}` fails: {}", failed.reason())),
            None => TestRun::Ended(results),
        })
    }

    /// Runs the one test of a generated file, with its full trace. The inner error says why it did not run.
    pub fn run_generated(&self, test: &GeneratedTest, author: Author) -> Result<Result<TestResult, String>> {
        let GeneratedTest { file, contract, signature } = *test;
        let test = Selection { file: &self.generated_path(file), contract, signatures: &[signature], author };
        Ok(match self.forge_test(&test, &with_traces(), SINGLE_TEST_LIMIT)? {
            TestRun::Ended(mut results) => {
                results.remove(signature).ok_or("Forge did not run the test".into())
            }
            TestRun::TimedOut => {
                Err(format!("it took more than {} minutes", SINGLE_TEST_LIMIT.as_secs() / 60))
            }
            TestRun::Broken(why) => Err(why),
        })
    }

    /// Runs a generated test, and returns its trace as Forge shows it to people.
    pub fn trace_of(&self, test: &GeneratedTest, author: Author) -> Result<String> {
        let GeneratedTest { file, contract, signature } = *test;
        let test = Selection { file: &self.generated_path(file), contract, signatures: &[signature], author };
        let filters = test.filters();
        let arguments = ["test"].into_iter().chain(filters.iter().map(String::as_str)).collect_vec();
        let output = self.run(Tool::Forge, &arguments, author, &with_traces(), SINGLE_TEST_LIMIT)?;
        let printed = output.map(|output| self.printed(&output)).unwrap_or_default();
        let lines = printed.lines().skip_while(|line| !line.starts_with(['[']));
        Ok(lines.take_while(|line| !line.starts_with("Suite result")).join("\n"))
    }
}
