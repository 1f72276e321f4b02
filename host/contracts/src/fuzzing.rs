//! Pass 4: Forge's fuzzer runs invariant tests and fuzz tests, and each failure is shrunk and replayed.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use bulwark_audit::PropertyStatus;
use bulwark_common::text::{count, join_limited};
use itertools::Itertools;
use serde_json::Value;

use crate::ast::{items, text};
use crate::audit::Audit;
use crate::cheats;
use crate::compiled::{Contract, function_name};
use crate::engine::{Engine, Outcome, TestContract};
use crate::forge::{Selection, TestResult, TestRun, with_traces};
use crate::inventory::{EntryPoint, Inventory};
use crate::replay::{Replay, address};
use crate::trace::Stage;
use crate::workspace::Author;

const DEFAULT_RUNS: u64 = 10_000;
/// The main campaign's runs are as long as Forge is set to make them, up to this.
const MAX_DEFAULT_DEPTH: u64 = 50;
const DEFAULT_TIMEOUT_S: u32 = 900;
const FUNCTIONS_SHOWN: usize = 10;
/// The runs and calls of a model's invariant whose trace is read.
const TRACED_CAMPAIGN: (u64, u64) = (1, 500);
/// How Forge reports an invariant that fails before the first call, or that has nothing to call.
const FAILED_SETUP: &str = "failed to set up invariant";

pub struct Fuzzer<'a> {
    audit: &'a Audit<'a>,
    /// The runs of each campaign, and the calls in each run.
    campaigns: Vec<(u64, u64)>,
    /// The time limit for each test.
    timeout_s: u32,
}

fn is_invariant(signature: &str) -> bool {
    ["invariant", "statefulFuzz"].iter().any(|start| signature.starts_with(start))
        && signature.ends_with("()")
}

/// Returns the calls that broke a test, as Forge shrank them. `ends_in_revert` says that the last one is to fail it.
fn replay_of(
    known: &[Contract],
    test: &TestContract,
    signature: &str,
    counterexample: &Value,
    ends_in_revert: bool,
) -> Replay {
    let mut replay = Replay::default();
    if let Some(call) = counterexample.get("Single") {
        replay.add_step(&format!("{}({})", function_name(signature), text(call, "raw_args")));
        replay.call_test(text(call, "calldata"));
        return replay;
    }
    replay.is_isolated = true;
    let calls = items(&counterexample["Sequence"][1]);
    for (call, number) in calls.iter().zip(1..) {
        let contract = text(call, "contract_name").rsplit(':').next().unwrap_or_default();
        replay.add_step(&format!("{contract}.{}({})", text(call, "func_name"), text(call, "raw_args")));
        for (cheat, now) in [("warp", "block.timestamp"), ("roll", "block.number")] {
            replay
                .statements
                .extend(call[cheat].as_str().map(|more| format!("bulwarkVm.{cheat}({now} + {more});")));
        }
        let (sender, target, data) =
            (address(text(call, "sender")), address(text(call, "addr")), text(call, "calldata"));
        let may_revert = !ends_in_revert || number < calls.len();
        let is_handler = test.author == Author::Model || known.iter().all(|real| real.name != contract);
        let function = if is_handler { "bulwarkCallHandler" } else { "bulwarkCall" };
        replay.statements.push(format!(
            "{function}({sender}, {target}, hex\"{}\", {may_revert});",
            data.trim_start_matches("0x")
        ));
    }
    let checks =
        [signature, "afterInvariant()"].into_iter().filter_map(|name| test.contract.selectors.get(name));
    checks.for_each(|selector| replay.call_test(selector));
    replay
}

/// The runs and calls of a test that has passed so far.
#[derive(Default)]
struct Effort {
    runs: u64,
    calls: u64,
    reverts: u64,
    /// The calls that succeeded, by the function that the fuzzer called.
    successes: BTreeMap<String, u64>,
}

impl Effort {
    fn add(&mut self, result: &TestResult) {
        let counts = result.kind.get("Invariant").unwrap_or(&result.kind["Fuzz"]);
        let [runs, calls, reverts] =
            ["runs", "calls", "reverts"].map(|name| counts[name].as_u64().unwrap_or(0));
        (self.runs, self.calls, self.reverts) =
            (self.runs + runs, self.calls + calls, self.reverts + reverts);
        for (function, of_it) in counts["metrics"].as_object().into_iter().flatten() {
            let [calls, reverts, discards] =
                ["calls", "reverts", "discards"].map(|name| of_it[name].as_u64().unwrap_or(0));
            let name = function.rsplit(':').next().unwrap_or_default();
            *self.successes.entry(name.into()).or_default() += calls.saturating_sub(reverts + discards);
        }
    }

    fn outcome(&self, signature: &str, author: Author) -> Outcome {
        let Self { runs, calls, reverts, .. } = *self;
        let dead = self
            .successes
            .iter()
            .filter(|(_, successes)| **successes == 0)
            .map(|(name, _)| format!("`{name}`"));
        let dead = join_limited(&dead.collect_vec(), FUNCTIONS_SHOWN);
        let never = if dead.is_empty() { String::new() } else { format!("; no call of {dead} succeeded") };
        match is_invariant(signature) {
            _ if runs == 0 => Outcome::Unverified("it made no run".into()),
            true if calls <= reverts => Outcome::Unverified("every call of the fuzzer reverted".into()),
            true if author == Author::Model && !dead.is_empty() => {
                Outcome::Unverified(format!("no call of {dead} succeeded"))
            }
            true => Outcome::Passed(format!(
                "{}, with {}, of which {reverts} reverted{never}",
                count(runs, "run"),
                count(calls, "call")
            )),
            false => Outcome::Passed(count(runs, "run")),
        }
    }
}

impl<'a> Fuzzer<'a> {
    pub fn new(audit: &'a Audit<'a>) -> Self {
        let (settings, own) = (&audit.project.settings.fuzzing, &audit.workspace.config.invariant);
        let runs = audit.options.runs.or(settings.runs.map(|runs| runs.get().into())).unwrap_or(DEFAULT_RUNS);
        let depth = settings.depth.map_or(own.depth.min(MAX_DEFAULT_DEPTH), |depth| depth.get().into());
        // The first campaign is as long as a plain `forge test`. It finds most failures before a slow test can
        // use up the time, and finds those that need longer runs than the main campaign makes.
        let first = (own.runs.min(runs), if settings.depth.is_some() { depth } else { own.depth });
        let campaigns = [first, (runs, depth)].into_iter().dedup().collect();
        let timeout_s =
            audit.options.timeout_s.or(settings.timeout_s.map(Into::into)).unwrap_or(DEFAULT_TIMEOUT_S);
        Self { audit, campaigns, timeout_s }
    }

    fn run_campaign(
        &self,
        test: &TestContract,
        signatures: &[&str],
        (runs, depth): (u64, u64),
        more: &[(&str, String)],
    ) -> Result<TestRun> {
        let Audit { workspace, options, .. } = self.audit;
        (options.note)(&format!("fuzzing {}: {} of depth {depth}", test.contract.name, count(runs, "run")));
        // Forge would otherwise start from the failure of an earlier test of the same name.
        for kept in ["cache/fuzz", "cache/invariant"] {
            let _ = std::fs::remove_dir_all(workspace.root.join(kept));
        }
        // The fuzzer ignores a handler's revert, even that of an assertion with a message.
        let assertions_revert = !signatures.iter().any(|signature| is_invariant(signature));
        let variables = [
            ("FOUNDRY_ASSERTIONS_REVERT", assertions_revert.to_string()),
            ("FOUNDRY_INVARIANT_RUNS", runs.to_string()),
            ("FOUNDRY_INVARIANT_DEPTH", depth.to_string()),
            ("FOUNDRY_INVARIANT_SHOW_METRICS", "true".into()),
            ("FOUNDRY_FUZZ_RUNS", runs.to_string()),
            ("FOUNDRY_FUZZ_SEED", format!("{:#x}", options.seed)),
        ];
        let tests = Selection {
            file: &test.contract.file,
            contract: &test.contract.name,
            signatures,
            author: test.author,
        };
        let limit = Duration::from_secs(u64::from(self.timeout_s) * signatures.len() as u64);
        workspace.forge_test(&tests, &[&variables, more].concat(), limit)
    }

    fn confirm(&self, test: &TestContract, signature: &str, result: &TestResult) -> Result<Outcome> {
        // A model's invariant that fails before any call is far more likely to be wrong than the contracts are.
        let fails_at_once = result.reason().starts_with(FAILED_SETUP) && test.author == Author::Project;
        let stopped = || Outcome::Unverified(result.why_stopped());
        if !fails_at_once && (result.could_not_run() || result.counterexample.is_null()) {
            return Ok(stopped());
        }
        let attempt = |ends_in_revert| -> Result<_> {
            let replay = replay_of(
                &self.audit.known.borrow(),
                test,
                signature,
                &result.counterexample,
                ends_in_revert,
            );
            Ok(self.audit.run_replay(test, replay)?.and_then(|ran| self.audit.judge_replay(test, ran)))
        };
        // A fix may well make a call revert, so a revert fails the replay only if it was the failure.
        let evidence = match attempt(false)? {
            Err(_) if fails_at_once => return Ok(stopped()),
            Err(_) if is_invariant(signature) => attempt(true)?,
            evidence => evidence,
        };
        let refuse = |why| {
            Outcome::Unverified(format!(
                "it failed with \"{}\", but its replay is no proof: {why}",
                result.reason()
            ))
        };
        Ok(evidence.map_or_else(refuse, Outcome::Violated))
    }
}

impl Engine for Fuzzer<'_> {
    const PASSED: PropertyStatus = PropertyStatus::Held;
    const INSTRUCTIONS: &'static str = include_str!("../prompts/fuzzing.md");
    const MODEL_PREFIX: &'static str = "invariant_p";
    const OWN_TESTS: &'static str = "`invariant_` tests";

    fn is_test(&self, signature: &str) -> bool {
        is_invariant(signature) || (signature.starts_with("test") && !signature.ends_with("()"))
    }

    fn skipped(&self) -> &[String] {
        &self.audit.project.settings.fuzzing.skip
    }

    /// Reads the trace of one long run, in which the handler must get somewhere with the project's contracts.
    fn why_vacuous(&self, test: &TestContract, signature: &str) -> Result<Option<String>> {
        let result = match self.run_campaign(test, &[signature], TRACED_CAMPAIGN, &with_traces())? {
            TestRun::Ended(mut results) => results.remove(signature),
            TestRun::TimedOut | TestRun::Broken(_) => None,
        };
        let Some(result) = result.filter(TestResult::passed) else {
            return Ok(Some(format!("it does not pass a run of {} calls", TRACED_CAMPAIGN.1)));
        };
        let known = self.audit.known.borrow();
        let steps = match cheats::check_property_test(&result, &known) {
            Ok(steps) => steps,
            Err(why) => return Ok(Some(why)),
        };
        let Audit { project, workspace, compiled, .. } = self.audit;
        let (mut changes_state, mut open) = (false, BTreeMap::<String, bool>::new());
        let entry_points = Inventory::of(project, workspace, compiled).entry_points;
        for (step, contract) in steps.real_calls() {
            let name = contract.function_with(step.call.selector()).unwrap_or("receive");
            let is_it = |point: &&EntryPoint| {
                point.contract == contract.name && function_name(&point.function) == name
            };
            let Some(point) = entry_points.iter().find(is_it) else { continue };
            changes_state |= step.took_effect && step.stage != Stage::Setup;
            // A call is often meant to fail if only some may make it, or if the setup has made it already.
            if point.caller_checks.is_empty() {
                *open.entry(format!("`{}.{name}`", contract.name)).or_default() |= step.took_effect;
            }
        }
        let dead =
            open.into_iter().filter(|(_, took_effect)| !took_effect).map(|(name, _)| name).collect_vec();
        Ok(match dead.is_empty() {
            false => Some(format!("no call of {} succeeded", join_limited(&dead, FUNCTIONS_SHOWN))),
            true if !changes_state => Some("no call of its handler changes a contract in scope".into()),
            true => None,
        })
    }

    fn run(&self, test: &TestContract, signatures: &[&str]) -> Result<Vec<Outcome>> {
        let (mut ended, mut efforts) = (BTreeMap::new(), BTreeMap::<&str, Effort>::new());
        for campaign in &self.campaigns {
            let due =
                signatures.iter().copied().filter(|signature| !ended.contains_key(signature)).collect_vec();
            if due.is_empty() {
                continue;
            }
            let run = self.run_campaign(test, &due, *campaign, &[])?;
            for signature in due {
                let outcome = match &run {
                    TestRun::TimedOut => {
                        Outcome::Timeout(format!("its runs took more than {} s", self.timeout_s))
                    }
                    TestRun::Broken(why) => Outcome::Unverified(why.clone()),
                    TestRun::Ended(results) => match results.get(signature) {
                        None => Outcome::Unverified("Forge did not run it".into()),
                        Some(result) if !result.passed() => self.confirm(test, signature, result)?,
                        Some(result) => {
                            efforts.entry(signature).or_default().add(result);
                            continue;
                        }
                    },
                };
                ended.insert(signature, outcome);
            }
        }
        Ok(signatures
            .iter()
            .map(|signature| {
                ended.remove(signature).unwrap_or_else(|| efforts[signature].outcome(signature, test.author))
            })
            .collect())
    }
}
