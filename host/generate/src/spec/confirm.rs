//! Confirms that a fault breaks a rule, with a trial that fails only under the fault, and again on replay.

use anyhow::Result;
use bulwark_common::text::count;
use bulwark_core::fault::Fault;
use bulwark_runner::Arena;
use bulwark_runner::arena::Bout;
use bulwark_runner::attack::Attack;
use bulwark_runner::diagnosis::Profile;
use bulwark_runner::summary::Summary;

const FAILURES_TRIED: usize = 3;
const NATIVE_REPLAYS: usize = 3;
/// The start of the reason given when the fault struck and no rule broke. Other reasons are inconclusive.
pub const WITHSTOOD: &str = "no rule broke";

pub struct Confirmed {
    /// The trial that failed, and failed again on replay.
    pub witness: Summary,
    pub failed: u64,
    pub trials: u64,
}

fn rules(trial: &Summary) -> &[String] {
    trial.failure.as_ref().map_or(&[], |failure| &failure.rules)
}

fn hear(
    arena: &Arena,
    profile: &Profile,
    bout: Bout,
    seeds: &[u64],
    rule: Option<&str>,
) -> Result<Result<Confirmed, String>> {
    let trials = arena.summaries("confirm", bout, profile, seeds)?;
    let struck = || trials.iter().filter(|trial| trial.fired || bout.attack.is_none());
    let mut failures: Vec<_> = struck().filter(|trial| trial.failed()).collect();
    let (failed, all) = (failures.len() as u64, count(trials.len() as u64, "trial"));
    failures.sort_by_key(|trial| rules(trial).iter().all(|broken| Some(broken.as_str()) != rule));
    let mut doubt = match trials.iter().find_map(|trial| trial.gap.as_ref()) {
        Some(gap) => format!("some of {all} met a gap in the backend, and no rule broke: {gap}"),
        None if struck().next().is_none() => format!("it never fired in {all}"),
        None => format!("{WITHSTOOD} in {all}"),
    };
    for &witness in failures.iter().take(FAILURES_TRIED) {
        let run = |bout, seed| anyhow::Ok(arena.summaries("confirm", bout, profile, &[seed])?.remove(0));
        if let Some(attack) = bout.attack {
            let clean = run(Bout { attack: None, ..bout }, attack.clean_seed(witness.seed))?;
            if rules(witness).iter().all(|broken| rules(&clean).contains(broken)) {
                doubt = "its failing trials fail without it too".into();
                continue;
            }
        }
        for _ in 0..if arena.target.is_repeatable() { 1 } else { NATIVE_REPLAYS } {
            if rules(&run(bout, witness.seed)?) == rules(witness) {
                return Ok(Ok(Confirmed { witness: witness.clone(), failed, trials: trials.len() as u64 }));
            }
        }
        doubt = "its failing trials did not fail again when they were replayed".into();
    }
    Ok(Err(doubt))
}

/// Tests that a fault, or a clean trial, breaks a rule, preferably `rule`. The inner error says why not.
pub fn confirm(
    arena: &Arena,
    profile: &Profile,
    fault: Option<&Fault>,
    seeds: &[u64],
    rule: Option<&str>,
) -> Result<Result<Confirmed, String>> {
    let attack = match fault.map(|fault| Attack::load(&arena.world, fault.clone())).transpose() {
        Ok(attack) => attack,
        Err(error) => return Ok(Err(format!("it is not valid: {error:#}"))),
    };
    match hear(arena, profile, Bout { build: &arena.original, attack: attack.as_ref() }, seeds, rule) {
        // Clean trials have already run, so the error must come from the fault.
        Err(error) if fault.is_some() && !arena.is_capped() => {
            Ok(Err(format!("it cannot be played: {error:#}")))
        }
        heard => heard,
    }
}
