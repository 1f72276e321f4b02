//! Guard: turns each accepted fix into a regression test, and runs a target's tests.

use anyhow::Result;
use bulwark_core::seed::MAX_SEED;
use bulwark_core::text::slug;
use bulwark_core::{InputError, SCHEMA, Target};
use serde::{Deserialize, Serialize};

use crate::Arena;
use crate::arena::{Attack, Bout, Build};
use crate::baseline::{BASELINE_FILE, Baseline, Comparison};
use crate::red::{Profile, gap_error};
use crate::summary::Summary;

pub const REGRESSIONS_FOLDER: &str = "regressions";
const TRIALS_KEPT: usize = 3;
const WITNESSES_TRIED: usize = 12;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Regression {
    #[serde(default = "current_schema")]
    pub schema: u32,
    /// With none, the trials are clean.
    pub fault: Option<String>,
    /// The fix that the test came with, unless it was kept from a recorded failure.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub fix: String,
    pub trials: Vec<RegressionTrial>,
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
    /// Each that held with the fix must go on holding, or the test could pass for nothing.
    #[serde(default)]
    pub fires: bool,
    #[serde(default)]
    pub meets_goal: bool,
}

/// A fix as the Judge accepted it.
pub struct Accepted<'a> {
    pub attack: &'a Attack,
    pub fix: String,
    pub without: std::sync::Arc<Build>,
    pub witnesses: Vec<u64>,
}

impl Regression {
    /// Runs the witnesses afresh, and keeps those that fail without the fix and pass on the final stack.
    pub fn prove(arena: &Arena, accepted: &Accepted, with: &Build) -> Result<Option<Self>> {
        let mut trials = Vec::new();
        for seeds in accepted.witnesses.chunks(TRIALS_KEPT).take(WITNESSES_TRIED / TRIALS_KEPT) {
            let run = |build| {
                arena.summaries(
                    "guard",
                    Bout { build, attack: Some(accepted.attack) },
                    &Profile::default(),
                    seeds,
                )
            };
            trials.extend(run(&accepted.without)?.into_iter().zip(run(with)?).filter_map(
                |(without, with)| {
                    let broke = without.failure.filter(|_| with.served())?.rules;
                    Some(RegressionTrial {
                        seed: with.seed,
                        parts: accepted.attack.picked(with.seed),
                        broke,
                        fires: with.fired,
                        meets_goal: with.goal_met,
                    })
                },
            ));
            if !trials.is_empty() {
                return Ok(Some(Self {
                    schema: SCHEMA,
                    fault: Some(accepted.attack.fault.name.clone()),
                    fix: accepted.fix.clone(),
                    trials,
                }));
            }
        }
        Ok(None)
    }

    /// Its path in the target. The seed keeps it apart from earlier tests of the same fault.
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

    /// The target's tests, each with its path.
    pub fn load_all(target: &Target) -> Result<Vec<(String, Self)>, InputError> {
        let paths = target
            .files
            .list(REGRESSIONS_FOLDER)
            .into_iter()
            .filter(|path| path.to_lowercase().ends_with(".toml"));
        let load = |path: String| {
            let source = target.files.source(&path)?;
            let test: Self = source.parse()?;
            test.fault
                .iter()
                .try_for_each(|name| target.fault(name).map(drop))
                .map_err(|error| source.at("/fault").place(error))?;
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

/// What `check --json` prints.
#[derive(Debug, Serialize)]
pub struct CheckReport {
    pub schema: u32,
    pub target: String,
    pub passed: bool,
    pub tests: Vec<TestResult>,
    pub baseline: Option<Comparison>,
}

#[derive(Debug, Serialize)]
pub struct TestResult {
    pub file: String,
    pub fault: Option<String>,
    pub passed: bool,
    pub trials: u64,
    pub failures: Vec<TestFailure>,
}

#[derive(Debug, Serialize)]
pub struct TestFailure {
    pub seed: u64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub parts: Vec<String>,
    pub rules: Vec<String>,
}

/// Runs the target's regression tests against the target as it stands, and compares it with any baseline, given with its file.
pub fn check(arena: &Arena, baseline: Option<&(String, Baseline)>) -> Result<CheckReport> {
    let tests = Regression::load_all(&arena.target)?;
    if tests.is_empty() && baseline.is_none() {
        let error = InputError::new(format!(
            "there are no regression tests in {}, and there is no {BASELINE_FILE}",
            arena.target.files.display(REGRESSIONS_FOLDER)
        ));
        return Err(error.hint("`bulwark fix` writes tests into its fix.patch, and `bulwark check --update-baseline` writes a baseline").into());
    }
    let mut results = Vec::new();
    for (file, test) in tests {
        let mut failures = Vec::new();
        for alike in test.trials.chunk_by(|a, b| a.parts == b.parts) {
            let seeds: Vec<_> = alike.iter().map(|trial| trial.seed).collect();
            let ran = arena.replay(test.fault.as_deref(), &alike[0].parts, &seeds)?;
            if let Some(gap) = ran.iter().find_map(|trial| trial.gap.as_ref()) {
                return Err(gap_error(&format!("{file} cannot be run"), gap).into());
            }
            failures.extend(alike.iter().zip(ran).filter_map(|(expected, trial)| complaint(expected, trial)));
        }
        results.push(TestResult {
            file,
            fault: test.fault,
            passed: failures.is_empty(),
            trials: test.trials.len() as u64,
            failures,
        });
    }
    let baseline = baseline.map(|(file, baseline)| baseline.compare(arena, file.clone())).transpose()?;
    Ok(CheckReport {
        schema: SCHEMA,
        target: arena.target.name.clone(),
        passed: results.iter().all(|test| test.passed)
            && baseline.as_ref().is_none_or(|compared| compared.passed),
        tests: results,
        baseline,
    })
}

fn complaint(expected: &RegressionTrial, trial: Summary) -> Option<TestFailure> {
    let rules = match trial.failure {
        Some(failure) => failure.rules,
        None if expected.fires && !trial.fired => vec!["The fault still fires.".into()],
        None if expected.meets_goal && !trial.goal_met => vec!["The goal is still met.".into()],
        None => return None,
    };
    Some(TestFailure { seed: trial.seed, parts: expected.parts.clone(), rules })
}
