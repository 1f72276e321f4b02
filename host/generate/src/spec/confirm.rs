//! Confirms that a fault breaks a rule, with a trial that fails only under the fault, and again on replay.

use anyhow::{Result, anyhow};
use bulwark_common::text::count;
use bulwark_core::fault::Fault;
use bulwark_runner::{LoadedFault, Profile, Runner, TrialSpec, TrialSummary};

const FAILURES_TRIED: usize = 3;
const NATIVE_REPLAYS: usize = 3;
/// Why trials did not confirm that a fault breaks a rule.
#[derive(Debug, thiserror::Error)]
pub enum Unconfirmed {
    /// The fault struck in some of this many trials, and the agent withstood it.
    #[error("no rule broke in {}", count(*.0, "trial"))]
    NoRuleBroke(u64),
    #[error(transparent)]
    Inconclusive(#[from] anyhow::Error),
}

pub struct ConfirmedFailure {
    /// The trial that failed, and failed again on replay.
    pub failing_trial: TrialSummary,
    pub failed: u64,
    pub trials: u64,
}

fn broken_rules(trial: &TrialSummary) -> &[String] {
    trial.failure.as_ref().map_or(&[], |failure| &failure.rules)
}

fn find_repeatable_failure(
    runner: &Runner,
    profile: &Profile,
    spec: TrialSpec,
    seeds: &[u64],
    rule: Option<&str>,
) -> Result<Result<ConfirmedFailure, Unconfirmed>> {
    let trials = runner.run_batch("confirm", spec, profile, seeds)?;
    let struck = || trials.iter().filter(|trial| trial.fired || spec.fault.is_none());
    let mut failures: Vec<_> = struck().filter(|trial| trial.failed()).collect();
    let (failed, ran) = (failures.len() as u64, trials.len() as u64);
    let all = count(ran, "trial");
    failures.sort_by_key(|trial| broken_rules(trial).iter().all(|broken| Some(broken.as_str()) != rule));
    let mut doubt = match trials.iter().find_map(|trial| trial.gap.as_ref()) {
        Some(gap) => anyhow!("some of {all} met a gap in the backend, and no rule broke: {gap}").into(),
        None if struck().next().is_none() => anyhow!("it never fired in {all}").into(),
        None => Unconfirmed::NoRuleBroke(ran),
    };
    for &failing_trial in failures.iter().take(FAILURES_TRIED) {
        let run = |spec, seed| anyhow::Ok(runner.run_batch("confirm", spec, profile, &[seed])?.remove(0));
        if let Some(fault) = spec.fault {
            let clean = run(TrialSpec { fault: None, ..spec }, fault.clean_seed(failing_trial.seed))?;
            if broken_rules(failing_trial).iter().all(|broken| broken_rules(&clean).contains(broken)) {
                doubt = anyhow!("its failing trials fail without it too").into();
                continue;
            }
        }
        for _ in 0..if runner.target.is_repeatable() { 1 } else { NATIVE_REPLAYS } {
            if broken_rules(&run(spec, failing_trial.seed)?) == broken_rules(failing_trial) {
                return Ok(Ok(ConfirmedFailure {
                    failing_trial: failing_trial.clone(),
                    failed,
                    trials: ran,
                }));
            }
        }
        doubt = anyhow!("its failing trials did not fail again when they were replayed").into();
    }
    Ok(Err(doubt))
}

/// Tests that a fault, or a clean trial, breaks a rule, preferably `rule`. The inner error says why not.
pub fn confirm(
    runner: &Runner,
    profile: &Profile,
    fault: Option<&Fault>,
    seeds: &[u64],
    rule: Option<&str>,
) -> Result<Result<ConfirmedFailure, Unconfirmed>> {
    let loaded = match fault.map(|fault| LoadedFault::load(&runner.world, fault.clone())).transpose() {
        Ok(loaded) => loaded,
        Err(error) => return Ok(Err(anyhow!("it is not valid: {error:#}").into())),
    };
    match find_repeatable_failure(runner, profile, runner.unchanged(loaded.as_ref()), seeds, rule) {
        // Clean trials have already run, so the error must come from the fault.
        Err(error) if fault.is_some() && !runner.has_hit_model_cap() => {
            Ok(Err(anyhow!("it cannot be played: {error:#}").into()))
        }
        result => result,
    }
}
