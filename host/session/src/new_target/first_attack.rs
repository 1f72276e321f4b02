//! Attacks a target that was just recorded, briefly, so that any gap in it shows at once.

use anyhow::Result;
use bulwark_red::Red;
use bulwark_report::imported::{FirstAttack, FirstFailure, FirstGap};
use bulwark_runner::{Runner, gap_hint};
use itertools::Itertools;

/// About how many trials the attack may take. Each fault takes one for each call that it can strike.
const MAX_TRIALS: usize = 120;
/// The faults that most often lead an agent off its recorded path. They take no real time, and always run.
const QUICK_FAULTS: [&str; 3] = ["server-error", "write-unavailable", "lost-replies"];
/// The seed of a plain `chaos`, so that it meets the same failures.
const SEED: u64 = 42;

/// `calls` is the number of calls that were recorded.
pub fn first_attack(mut runner: Runner, calls: usize) -> Result<FirstAttack> {
    let mut spare = if runner.target.has_virtual_time() {
        (MAX_TRIALS / calls.max(1)).saturating_sub(QUICK_FAULTS.len())
    } else {
        0
    };
    runner.faults.retain(|fault| {
        QUICK_FAULTS.contains(&fault.name()) || spare.checked_sub(1).map(|left| spare = left).is_some()
    });
    if runner.faults.is_empty() {
        return Ok(FirstAttack::default());
    }
    let (_, card) = Red::attack(&runner, SEED, 1)?;
    let failures = card.faults.iter().filter_map(|fault| {
        Some(FirstFailure { fault: fault.name.clone(), rule: fault.score.rules_broken.first()?.rule.clone() })
    });
    let gaps =
        card.faults.iter().flat_map(|fault| fault.score.unanswered.iter().map(move |listed| (fault, listed)));
    let gaps = gaps.unique_by(|(_, listed)| &listed.gap).map(|(fault, listed)| FirstGap {
        fault: fault.name.clone(),
        seed: listed.seed,
        gap: listed.gap.clone(),
        hint: gap_hint(&listed.gap),
    });
    Ok(FirstAttack {
        trials: card.scores().map(|score| score.trials).sum(),
        failures: failures.collect(),
        gaps: gaps.collect(),
    })
}
