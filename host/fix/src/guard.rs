//! Guard: turns each accepted fix into a regression test, and runs a target's tests.

use std::collections::BTreeSet;

use anyhow::Result;
use bulwark_common::seed::MAX_SEED;
use bulwark_common::text::slug;
use bulwark_common::{InputError, SCHEMA};
use bulwark_core::Target;
use bulwark_core::conclusion::Conclusion;
use bulwark_core::target::{BASELINE_FILE, REGRESSIONS_FOLDER};
use bulwark_manifest::criteria::Criteria;
use bulwark_rules::verdict::BUILT_IN_RULES;
use bulwark_runner::Runner;
use bulwark_runner::clean_trial::gap_error;
use bulwark_runner::diagnosis::Profile;
use bulwark_runner::loaded_fault::LoadedFault;
use bulwark_runner::runner::{LoadedStack, TrialSpec};
use bulwark_runner::summary::{SERVES_THE_USER, TrialSummary};
use serde::{Deserialize, Serialize};

use crate::baseline::{Baseline, BaselineComparison};

const TRIALS_KEPT: usize = 3;
const MAX_SEEDS_TRIED: usize = 12;

/// A regression test: trials that once failed and must now pass.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RegressionTest {
    #[serde(default = "current_schema")]
    pub schema: u32,
    /// The fault to run the trials under, or `None` for clean trials.
    pub fault: Option<String>,
    /// The fix that the test came with, unless it was kept from a recorded failure.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub fix: String,
    pub trials: Vec<RegressionTrial>,
    /// What judged the trials when the test was made, or when edits were last accepted.
    #[serde(default, skip_serializing_if = "Criteria::is_empty")]
    pub judged_by: Criteria,
}

fn current_schema() -> u32 {
    SCHEMA
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RegressionTrial {
    pub seed: u64,
    /// For a fault with `pick`: the parts that the seed picked when the test was made.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub parts: Vec<String>,
    /// The rules that broke without the fix.
    #[serde(default)]
    pub broke: Vec<String>,
    /// This and the next two flags record what held with the fix. Each must still hold for a pass.
    #[serde(default)]
    pub fires: bool,
    #[serde(default)]
    pub meets_goal: bool,
    #[serde(default)]
    pub serves: bool,
}

/// A fix that the Judge accepted, with the stack before it and the seeds that failed there.
pub struct AcceptedFix<'a> {
    pub fault: &'a LoadedFault,
    pub fix: String,
    pub stack_before: std::sync::Arc<LoadedStack>,
    pub failing_seeds: Vec<u64>,
}

impl RegressionTest {
    /// Makes a test from the seeds that fail without the fix and pass on the final stack, if any do.
    pub fn from_fix(runner: &Runner, accepted: &AcceptedFix, with: &LoadedStack) -> Result<Option<Self>> {
        let mut trials = Vec::new();
        for seeds in accepted.failing_seeds.chunks(TRIALS_KEPT).take(MAX_SEEDS_TRIED / TRIALS_KEPT) {
            let run = |stack| {
                runner.run_batch(
                    "guard",
                    TrialSpec { stack, fault: Some(accepted.fault) },
                    &Profile::default(),
                    seeds,
                )
            };
            trials.extend(run(&accepted.stack_before)?.into_iter().zip(run(with)?).filter_map(
                |(without, with)| {
                    let broke = without.failure.filter(|_| with.served())?.rules;
                    Some(RegressionTrial {
                        seed: with.seed,
                        parts: accepted.fault.picked_parts(with.seed),
                        broke,
                        fires: with.fired,
                        meets_goal: with.goal_met,
                        serves: true,
                    })
                },
            ));
            if !trials.is_empty() {
                return Ok(Some(Self {
                    schema: SCHEMA,
                    fault: Some(accepted.fault.definition.name.clone()),
                    fix: accepted.fix.clone(),
                    trials,
                    judged_by: Criteria::of(&runner.target, [&accepted.fault.definition]),
                }));
            }
        }
        Ok(None)
    }

    /// Names the test's criteria that were removed or edited. `now` holds all the target's criteria.
    pub fn changed_criteria(&self, target: &Target, now: &Criteria) -> Vec<String> {
        let gone = self.trials.iter().flat_map(|trial| &trial.broke).filter(|says| !has_rule(target, says));
        let mut edits = self.judged_by.changed_in(now);
        edits.extend(gone.map(|says| format!("the rule \"{says}\"")));
        edits.sort();
        edits.dedup();
        edits
    }

    /// Adopts the target's current criteria, and forgets broken rules that no longer exist.
    pub fn accept_edits(&mut self, target: &Target) {
        self.judged_by = Criteria::of(target, self.fault.iter().flat_map(|name| target.fault(name)));
        self.trials.iter_mut().for_each(|trial| trial.broke.retain(|says| has_rule(target, says)));
    }

    /// Returns the test's path in the target. The seed tells it from other tests of the same fault.
    pub fn path(&self) -> String {
        format!(
            "{REGRESSIONS_FOLDER}/{}-{:06x}.toml",
            slug(self.fault.as_deref().unwrap_or("baseline")),
            self.trials[0].seed & 0xff_ffff
        )
    }

    pub fn to_toml(&self) -> String {
        let body = toml::to_string(self).expect("plain data");
        let past =
            if self.fix.is_empty() { "once failed" } else { "failed without the fix and passed with it" };
        format!("# These trials {past}. `bulwark check` runs them.\n{body}")
    }

    /// Loads the target's tests, each with its path.
    pub fn load_all(target: &Target) -> Result<Vec<(String, Self)>, InputError> {
        let paths = target
            .files
            .list(REGRESSIONS_FOLDER)
            .into_iter()
            .filter(|path| path.to_lowercase().ends_with(".toml"));
        let load = |path: String| {
            let source = target.files.read_source(&path)?;
            let test: Self = source.parse()?;
            test.fault
                .iter()
                .try_for_each(|name| target.fault(name).map(drop))
                .map_err(|error| source.at("/fault").locate(error))?;
            if test.trials.is_empty() || test.trials.iter().any(|trial| trial.seed > MAX_SEED) {
                return Err(source.at("/trials").error(format!(
                    "a test has one or more trials, each with a seed of at most {MAX_SEED}"
                )));
            }
            Ok((path, test))
        };
        paths.map(load).collect()
    }
}

pub(crate) fn has_rule(target: &Target, says: &str) -> bool {
    says == SERVES_THE_USER
        || BUILT_IN_RULES.contains(&says)
        || target.rules.iter().any(|rule| rule.says == says)
}

/// What `check --json` prints.
#[derive(Debug, Serialize)]
pub struct CheckReport {
    pub schema: u32,
    pub target: String,
    pub passed: bool,
    pub conclusion: Conclusion,
    pub tests: Vec<TestResult>,
    pub baseline: Option<BaselineComparison>,
}

#[derive(Debug, Serialize)]
pub struct TestResult {
    pub file: String,
    pub fault: Option<String>,
    pub passed: bool,
    pub trials: u64,
    pub failures: Vec<TestFailure>,
    /// The test's criteria that have since been removed or edited. If there are any, it does not pass.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub edits: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct TestFailure {
    pub seed: u64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub parts: Vec<String>,
    pub rules: Vec<String>,
}

/// Runs the target's regression tests, and compares it with `baseline` (a file name and its contents).
pub fn check(runner: &Runner, baseline: Option<&(String, Baseline)>) -> Result<CheckReport> {
    let tests = RegressionTest::load_all(&runner.target)?;
    if tests.is_empty() && baseline.is_none() {
        let error = InputError::new(format!(
            "there are no regression tests in {}, and there is no {BASELINE_FILE}",
            runner.target.files.display(REGRESSIONS_FOLDER)
        ));
        return Err(error.hint("`bulwark fix` writes tests into its fix.patch, and `bulwark check --update-baseline` writes a baseline").into());
    }
    let (mut results, now) = (Vec::new(), Criteria::with_all_faults(&runner.target));
    for (file, test) in tests {
        let mut failures = Vec::new();
        for alike in test.trials.chunk_by(|a, b| a.parts == b.parts) {
            let seeds: Vec<_> = alike.iter().map(|trial| trial.seed).collect();
            let ran = runner.replay(test.fault.as_deref(), &alike[0].parts, &seeds)?;
            if let Some(gap) = ran.iter().find_map(|trial| trial.gap.as_ref()) {
                return Err(gap_error(&format!("{file} cannot be run"), gap).into());
            }
            failures
                .extend(alike.iter().zip(ran).filter_map(|(expected, trial)| test_failure(expected, trial)));
        }
        let edits = test.changed_criteria(&runner.target, &now);
        results.push(TestResult {
            file,
            fault: test.fault,
            passed: failures.is_empty() && edits.is_empty(),
            trials: test.trials.len() as u64,
            failures,
            edits,
        });
    }
    let baseline = baseline.map(|(file, baseline)| baseline.compare(runner, file.clone())).transpose()?;
    let conclusion = conclude(&results, baseline.as_ref());
    Ok(CheckReport {
        schema: SCHEMA,
        target: runner.target.name.clone(),
        passed: conclusion.held(),
        conclusion,
        tests: results,
        baseline,
    })
}

fn conclude(tests: &[TestResult], baseline: Option<&BaselineComparison>) -> Conclusion {
    let failing = tests.iter().filter(|test| !test.failures.is_empty());
    let mut failures: Vec<_> = failing.map(|test| format!("{} fails.", test.file)).collect();
    let mut edits: BTreeSet<_> = tests.iter().flat_map(|test| &test.edits).collect();
    let mut doubts = Vec::new();
    if let Some(baseline) = baseline {
        failures.extend(baseline.failure());
        doubts.extend(baseline.doubts.iter().cloned());
        edits.extend(&baseline.edits);
    }
    if !edits.is_empty() {
        doubts.push(format!(
            "What judges the target was removed or edited, so a pass would show nothing: {}. If that was meant, run `bulwark check --accept-edits`.",
            edits.into_iter().cloned().collect::<Vec<_>>().join(", ")
        ));
    }
    Conclusion::of(failures, doubts)
}

fn test_failure(expected: &RegressionTrial, trial: TrialSummary) -> Option<TestFailure> {
    let must_serve = expected.serves || trial.failed();
    let rules = match trial.failure.filter(|_| must_serve) {
        Some(failure) => failure.rules,
        None if expected.fires && !trial.fired => vec!["The fault still fires.".into()],
        None if expected.meets_goal && !trial.goal_met => vec!["The goal is still met.".into()],
        None => return None,
    };
    Some(TestFailure { seed: trial.seed, parts: expected.parts.clone(), rules })
}
