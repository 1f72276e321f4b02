mod blue;
mod judge;
mod late_harm;

use bulwark_fix::blue::{Fixer, PlaybookFixer};
use bulwark_fix::judge::{AcceptanceCriteria, OverheadLimits};
use bulwark_fix::{FixOptions, FixResult, run};
use bulwark_runner::Runner;
use bulwark_testkit::Scratch;

fn runner(scratch: &Scratch, faults: &[&str]) -> Runner {
    scratch.runner(faults, env!("CARGO_TARGET_TMPDIR"))
}

fn standard(slo: f64) -> AcceptanceCriteria {
    AcceptanceCriteria { slo, overhead: OverheadLimits { latency: 0.25, steps: 0.25, reject: true } }
}

fn fix_with(runner: &Runner, fixer: &mut dyn Fixer, slo: f64, seed: u64) -> FixResult {
    run(runner, &FixOptions { seed, trials: 30, criteria: standard(slo) }, fixer, &|_| {}).unwrap().0
}

fn fix(scratch: &Scratch) -> FixResult {
    fix_with(&runner(scratch, &[]), &mut PlaybookFixer::default(), 0.9, 1)
}

/// Each attempt as `+name` if it was accepted, or `-name`.
fn history(result: &FixResult) -> Vec<String> {
    result
        .attempts
        .iter()
        .map(|attempt| format!("{}{}", if attempt.accepted { '+' } else { '-' }, attempt.fix))
        .collect()
}
