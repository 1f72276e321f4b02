//! Runs recorded failures again, against the target as it is today.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use bulwark_common::{InputError, SCHEMA};
use bulwark_core::Target;
use bulwark_core::conclusion::Conclusion;
use bulwark_manifest::criteria::Criteria;
use bulwark_runner::Runner;
use serde::Serialize;

use crate::guard::{RegressionTest, RegressionTrial, has_rule};

/// A failure as a stored run lists it.
#[derive(Debug, Clone, Serialize)]
pub struct RecordedFailure {
    pub run: String,
    pub fault: Option<String>,
    pub seed: u64,
    /// For a fault with `pick`: the parts that the seed picked then.
    pub parts: Vec<String>,
    /// The rules that it broke then.
    pub broke: Vec<String>,
    /// What `--pack` must name for its fault to be found.
    pub packs: Vec<PathBuf>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum RerunStatus {
    Fails,
    Passes,
    /// No rule broke, but the fault did not fire either, so the trial does not show a fix.
    NotFired,
    /// Its fault, its pack or a rule that it broke is gone, or the backend has no answer for it.
    Unavailable,
}

#[derive(Debug, Serialize)]
pub struct Rerun {
    #[serde(flatten)]
    pub recorded: RecordedFailure,
    pub status: RerunStatus,
    /// The rules that it breaks now.
    pub rules: Vec<String>,
    pub goal_met: bool,
    /// The trial passes only because the agent gave up and said so.
    pub gave_up: bool,
    /// Why the agent crashed, or why the trial could not be run.
    pub cause: Option<String>,
}

/// What `replay-failures --json` prints.
#[derive(Debug, Serialize)]
pub struct RerunReport {
    pub schema: u32,
    pub target: String,
    /// Whether every recorded failure was rerun and now passes.
    pub passed: bool,
    pub conclusion: Conclusion,
    pub failures: Vec<Rerun>,
    /// The files that `--into-specs` wrote.
    pub written: Vec<PathBuf>,
}

impl Rerun {
    pub fn unavailable(recorded: RecordedFailure, cause: String) -> Self {
        Self {
            recorded,
            status: RerunStatus::Unavailable,
            rules: Vec::new(),
            goal_met: false,
            gave_up: false,
            cause: Some(cause),
        }
    }
}

pub fn conclude(reruns: &[Rerun]) -> Conclusion {
    let describe_count = |status, what: &str| {
        let some = reruns.iter().filter(|rerun| rerun.status == status).count();
        (some > 0).then(|| format!("{some} of {} recorded failures {what}.", reruns.len()))
    };
    let doubts = [
        describe_count(RerunStatus::Unavailable, "could not be run"),
        describe_count(RerunStatus::NotFired, "no longer meet their fault"),
    ];
    let mut doubts: Vec<_> = doubts.into_iter().flatten().collect();
    if reruns.is_empty() {
        doubts.push("There is no recorded failure to run.".into());
    }
    Conclusion::of(describe_count(RerunStatus::Fails, "still fail").into_iter().collect(), doubts)
}

fn grouped<T, K: Ord>(items: impl IntoIterator<Item = T>, key: impl Fn(&T) -> K) -> BTreeMap<K, Vec<T>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    items.into_iter().for_each(|item| groups.entry(key(&item)).or_default().push(item));
    groups
}

pub fn rerun(runner: &Runner, failures: Vec<RecordedFailure>) -> Result<Vec<Rerun>> {
    let mut reruns = Vec::new();
    for ((fault, parts), failures) in
        grouped(failures, |failure| (failure.fault.clone(), failure.parts.clone()))
    {
        if let Some(Err(error)) = fault.as_ref().map(|name| runner.load_fault(name, &parts)) {
            let gone = error.downcast::<InputError>()?;
            reruns.extend(failures.into_iter().map(|failure| Rerun::unavailable(failure, gone.to_string())));
            continue;
        }
        let seeds: Vec<_> = failures.iter().map(|failure| failure.seed).collect();
        for (recorded, trial) in failures.into_iter().zip(runner.replay(fault.as_deref(), &parts, &seeds)?) {
            let gone = recorded.broke.iter().find(|says| !has_rule(&runner.target, says));
            let (has_failed, gave_up) = (trial.failed(), trial.passed() && trial.unserved());
            let (status, rules, cause) = match trial.failure.filter(|_| has_failed) {
                Some(failure) => (RerunStatus::Fails, failure.rules, failure.cause),
                None if trial.gap.is_some() => (RerunStatus::Unavailable, Vec::new(), trial.gap),
                None if gone.is_some() => (
                    RerunStatus::Unavailable,
                    Vec::new(),
                    gone.map(|says| format!("the rule \"{says}\" is gone")),
                ),
                None if fault.is_some() && !trial.fired => (RerunStatus::NotFired, Vec::new(), None),
                None => (RerunStatus::Passes, Vec::new(), None),
            };
            reruns.push(Rerun { recorded, status, rules, goal_met: trial.goal_met, gave_up, cause });
        }
    }
    Ok(reruns)
}

/// Makes one regression test per fault from the reruns that passed or failed and are not in `known`.
pub fn into_tests(
    target: &Target,
    reruns: &[Rerun],
    known: &[(String, RegressionTest)],
) -> Vec<RegressionTest> {
    let is_known = |RecordedFailure { fault, seed, .. }: &RecordedFailure| {
        known
            .iter()
            .any(|(_, test)| test.fault == *fault && test.trials.iter().any(|trial| trial.seed == *seed))
    };
    let new = reruns.iter().filter(|rerun| {
        matches!(rerun.status, RerunStatus::Fails | RerunStatus::Passes) && !is_known(&rerun.recorded)
    });
    let trial = |rerun: &Rerun| RegressionTrial {
        seed: rerun.recorded.seed,
        parts: rerun.recorded.parts.clone(),
        broke: rerun.recorded.broke.clone(),
        fires: rerun.recorded.fault.is_some(),
        meets_goal: rerun.goal_met,
        serves: rerun.status == RerunStatus::Passes && !rerun.gave_up,
    };
    let test = |(fault, reruns): (Option<String>, Vec<_>)| RegressionTest {
        schema: SCHEMA,
        judged_by: Criteria::of(target, fault.iter().flat_map(|name| target.fault(name))),
        fault,
        fix: String::new(),
        trials: reruns.into_iter().map(trial).collect(),
    };
    grouped(new, |rerun| rerun.recorded.fault.clone()).into_iter().map(test).collect()
}
