//! Pass 5: Halmos runs each check for all inputs, and each counterexample is replayed in Forge.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use bulwark_audit::{PropertyStatus, TestEvidence};
use bulwark_common::text::{count, regex};
use itertools::Itertools;
use regex::Regex;
use serde::Deserialize;

use crate::assertions::why_blind;
use crate::audit::Audit;
use crate::compiled::function_name;
use crate::counterexample::{Counterexample, Variable};
use crate::engine::{Engine, Outcome, TestContract};
use crate::forge::TestResult;
use crate::model_source;
use crate::replay::Replayed;
use crate::tools::Tool;
use crate::trace::CHEAT_ADDRESS;
use crate::workspace::Author;

const CHECK_PREFIXES: &str = "check_|prove_";
const DEFAULT_TIMEOUT_S: u32 = 300;
/// A check that the project's own loop bound cuts short is run again with this one.
const WIDER_LOOP_BOUND: u16 = 16;
const COUNTEREXAMPLES_TRIED: usize = 3;
const CONFIG: &str = "halmos.toml";
const EMPTY_CONFIG: &str = "bulwark-halmos.toml";
/// The most functions that are tried as the call that `svm.createCalldata` gave.
const CALLS_TRIED: usize = 30;
const RESULTS_FILE: &str = "halmos-results.json";
/// How a revert of Solidity's own starts: the selector of `Panic(uint256)`.
const PANIC: &str = "0x4e487b71";

#[derive(Deserialize)]
struct Results {
    /// The results by `file:contract`.
    test_results: BTreeMap<String, Vec<CheckResult>>,
}

#[derive(Deserialize)]
struct CheckResult {
    exitcode: u8,
    models: Option<Vec<SolverModel>>,
    /// All paths, those that ended without a revert, and those that got stuck.
    num_paths: Option<[u64; 3]>,
    num_bounded_loops: Option<u64>,
}

#[derive(Deserialize)]
struct SolverModel {
    model: BTreeMap<String, Variable>,
}

const PASSED: u8 = 0;
const COUNTEREXAMPLE: u8 = 1;
const SOLVER_TIMEOUT: u8 = 2;
const ALL_REVERTED: u8 = 4;

pub struct Prover<'a> {
    audit: &'a Audit<'a>,
    timeout_s: u32,
    /// What the name of a check starts with.
    prefix: Regex,
}

/// Whether a test failed on an assertion. A check that reverts in another way has only left the paths that count.
/// With `any_panic`, an overflow or a division by zero counts as well.
pub fn failed_an_assertion(result: &TestResult, any_panic: bool) -> bool {
    let counts = |output: &str| output.starts_with(PANIC) && (any_panic || output.ends_with("01"));
    let outermost = result.traces.last().and_then(|(_, trace)| trace.arena.first());
    // Older test libraries record a failure, and do not revert.
    outermost.is_some_and(|node| node.trace.success || counts(&node.trace.output))
        || result.calls().any(|call| call.address == CHEAT_ADDRESS && !call.success)
}

impl<'a> Prover<'a> {
    pub fn new(audit: &'a Audit<'a>) -> Self {
        let timeout_s = audit.project.settings.symbolic.timeout_s.map(Into::into);
        let config = audit.project.files.read_source(CONFIG).and_then(|file| file.parse::<toml::Table>());
        let global = config.ok().and_then(|mut config| config.remove("global"));
        let setting = |name| global.as_ref().and_then(|global| global.get(name));
        // Most invariant tests are written for the fuzzer, and use cheat codes that Halmos lacks.
        let own = setting("function")
            .and_then(toml::Value::as_str)
            .or(setting("invariant-depth").map(|_| "invariant_"));
        let chosen = own.and_then(|start| Regex::new(&format!("^({CHECK_PREFIXES}|{start})")).ok());
        let prefix = chosen.unwrap_or_else(|| regex(&format!("^({CHECK_PREFIXES})")));
        Self { audit, timeout_s: audit.options.timeout_s.or(timeout_s).unwrap_or(DEFAULT_TIMEOUT_S), prefix }
    }

    /// Whether the project has told Halmos which panics fail this test.
    fn sees_any_panic(&self, test: &TestContract) -> bool {
        let config =
            self.audit.project.files.read_source(CONFIG).map(|file| file.text.clone()).unwrap_or_default();
        let texts = [&config, test.compiled.source(&test.contract.file)];
        test.author == Author::Project && texts.iter().any(|text| text.contains("panic-error-codes"))
    }

    fn timeout(&self) -> Outcome {
        Outcome::Timeout(format!("Halmos did not decide it in {} s", self.timeout_s))
    }

    /// Runs one check. The inner error is its outcome if Halmos gave no result.
    fn run_halmos(
        &self,
        test: &TestContract,
        signature: &str,
        bound: Option<u16>,
    ) -> Result<Result<CheckResult, Outcome>> {
        let (workspace, contract) = (self.audit.workspace, test.contract);
        let mut flags = vec![
            format!("--contract={}", contract.name),
            format!("--match-test=^{}$", regex::escape(signature)),
            format!("--solver-timeout-assertion={}s", self.timeout_s),
            format!("--json-output={RESULTS_FILE}"),
            "--forge-build-out=out".into(),
            "--no-status".into(),
            "--early-exit".into(),
            // A limit on paths or steps would let a check pass with some paths left out.
            "--width=0".into(),
            "--depth=0".into(),
        ];
        flags.extend(bound.map(|bound| format!("--loop={bound}")));
        match test.author {
            Author::Project if self.audit.options.tools.allows_ffi => flags.push("--ffi".into()),
            Author::Project => {}
            // The project's own configuration may turn on `ffi`.
            Author::Model => {
                std::fs::write(workspace.root.join(EMPTY_CONFIG), "[global]\n")?;
                flags.push(format!("--config={EMPTY_CONFIG}"));
            }
        }
        let (file, limit) = (workspace.root.join(RESULTS_FILE), Duration::from_secs(self.timeout_s.into()));
        let _ = std::fs::remove_file(&file);
        let flags = flags.iter().map(String::as_str).collect_vec();
        let Some(output) = workspace.run(Tool::Halmos, &flags, test.author, &[], limit)? else {
            return Ok(Err(self.timeout()));
        };
        let results = serde_json::from_slice::<Results>(&std::fs::read(file).unwrap_or_default()).ok();
        let result = results.and_then(|mut all| {
            all.test_results.remove(&format!("{}:{}", contract.file, contract.name))?.pop()
        });
        let problems = || {
            let log = workspace.log(&output);
            let from_warning = ["ERROR", "WARNING"].iter().filter_map(|word| log.find(word)).min();
            log[from_warning.unwrap_or(0)..].split_whitespace().join(" ")
        };
        Ok(match result {
            Some(result)
                if [PASSED, COUNTEREXAMPLE, SOLVER_TIMEOUT, ALL_REVERTED].contains(&result.exitcode) =>
            {
                Ok(result)
            }
            _ => Err(Outcome::Unverified(format!("Halmos could not run it: {}", problems()))),
        })
    }

    fn run_replay(
        &self,
        test: &TestContract,
        signature: &str,
        values: &Counterexample,
    ) -> Result<Result<Replayed, String>> {
        let mut replay = values.replay(test.contract, signature);
        if test.author == Author::Project {
            replay.before_setup = values.answers();
        }
        self.audit.run_replay(test, replay)
    }

    fn judge(&self, test: &TestContract, ran: Result<Replayed, String>) -> Result<TestEvidence, String> {
        let ran = ran?;
        match ran.result.passed() || failed_an_assertion(&ran.result, self.sees_any_panic(test)) {
            true => self.audit.judge_replay(test, ran),
            false => {
                Err(format!("in Forge it reverts with \"{}\", and fails no assertion", ran.result.reason()))
            }
        }
    }

    /// Replays a counterexample. The inner error says why it is no proof.
    fn replay(
        &self,
        test: &TestContract,
        signature: &str,
        values: &Counterexample,
    ) -> Result<Result<TestEvidence, String>> {
        // The first run shows where the contracts are, and what the check asks for.
        let first = match self.run_replay(test, signature, values)? {
            Ok(first) => first,
            Err(why) => return Ok(Err(why)),
        };
        let mapped = values.clone().with_addresses(&first.result);
        let guesses = mapped.with_each_call(&first.result, &self.audit.known.borrow());
        for guess in guesses.iter().take(CALLS_TRIED) {
            if let Ok(evidence) = self.judge(test, self.run_replay(test, signature, guess)?) {
                return Ok(Ok(evidence));
            }
        }
        Ok(self.judge(
            test,
            if mapped == *values { Ok(first) } else { self.run_replay(test, signature, &mapped)? },
        ))
    }

    fn confirm(&self, test: &TestContract, signature: &str, models: &[SolverModel]) -> Result<Outcome> {
        let mut refusal = "Halmos gave no values for its counterexample".to_owned();
        for values in models.iter().take(COUNTEREXAMPLES_TRIED).map(|found| Counterexample::new(&found.model))
        {
            let described = values.describe();
            match self.replay(test, signature, &values)? {
                Ok(evidence) => return Ok(Outcome::Violated(evidence)),
                Err(why) => {
                    refusal = format!(
                        "Halmos has a counterexample, but its replay is no proof: {why} ({described})"
                    )
                }
            }
        }
        Ok(Outcome::Unverified(refusal))
    }

    fn check(&self, test: &TestContract, signature: &str) -> Result<Outcome> {
        (self.audit.options.note)(&format!("checking {}.{}", test.contract.name, function_name(signature)));
        let chosen = self.audit.project.settings.symbolic.loop_bound.map(u16::from);
        let is_cut_short =
            |result: &CheckResult| result.exitcode != COUNTEREXAMPLE && result.num_bounded_loops > Some(0);
        let mut result = self.run_halmos(test, signature, chosen)?;
        if chosen.is_none() && result.as_ref().is_ok_and(is_cut_short) {
            result = self.run_halmos(test, signature, Some(WIDER_LOOP_BOUND))?;
        }
        let result = match result {
            Ok(result) => result,
            Err(outcome) => return Ok(outcome),
        };
        let paths = count(result.num_paths.map_or(0, |[_, live, _]| live), "live path");
        let (name, any_panic) = (function_name(signature), self.sees_any_panic(test));
        if result.exitcode == PASSED
            && let Some(why) = why_blind(self.audit.compiled, test.compiled, test.contract, name, any_panic)
        {
            return Ok(Outcome::Unverified(why.into()));
        }
        Ok(match (result.exitcode, chosen) {
            (COUNTEREXAMPLE, _) => self.confirm(test, signature, &result.models.unwrap_or_default())?,
            (SOLVER_TIMEOUT, _) => self.timeout(),
            (ALL_REVERTED, _) => Outcome::Unverified("it has no live path, since every one reverts".into()),
            _ if !is_cut_short(&result) && name.starts_with("invariant_") => {
                Outcome::Passed("for as many calls as Halmos's `invariant-depth` allows".into())
            }
            _ if !is_cut_short(&result) => Outcome::Passed(paths),
            (_, Some(bound)) => {
                Outcome::Passed(format!("{paths}, with loops of up to {}", count(bound.into(), "turn")))
            }
            (_, None) => Outcome::Unverified(format!(
                "it holds for loops of up to {WIDER_LOOP_BOUND} turns, and some run longer; set `loop_bound` to accept a bound"
            )),
        })
    }
}

impl Engine for Prover<'_> {
    const PASSED: PropertyStatus = PropertyStatus::Verified;
    const INSTRUCTIONS: &'static str = include_str!("../prompts/symbolic.md");
    const MODEL_PREFIX: &'static str = "check_p";
    const OWN_TESTS: &'static str = "`check_` tests for Halmos";

    fn is_test(&self, signature: &str) -> bool {
        self.prefix.is_match(signature)
    }

    fn skipped(&self) -> &[String] {
        &self.audit.project.settings.symbolic.skip
    }

    fn run(&self, test: &TestContract, signatures: &[&str]) -> Result<Vec<Outcome>> {
        signatures.iter().map(|signature| self.check(test, signature)).collect()
    }

    /// Runs the check with every `assert` made to fail. It must then be violated, in a replay that breaks no rule.
    fn why_vacuous(&self, test: &TestContract, signature: &str) -> Result<Option<String>> {
        let canary = TestContract { files: model_source::with_failing_asserts(test), ..test.clone() };
        let outcome = match self.audit.build_with(&canary.files)? {
            Ok(_) => self.check(&canary, signature)?,
            Err(why) => Outcome::Unverified(why),
        };
        self.audit.workspace.set_generated(&test.files)?;
        Ok(match outcome {
            Outcome::Violated(_) => None,
            Outcome::Passed(_) => Some("no path gets to an `assert`".into()),
            Outcome::Timeout(why) | Outcome::Unverified(why) => {
                Some(format!("no path is known to get to an `assert`: {why}"))
            }
        })
    }
}
