mod blue;
mod explore;
mod judge;
mod red;
mod rules;

use std::sync::{Arc, LazyLock};

use bulwark_common::files::Files;
use bulwark_fix::blue::{Fixer, PlaybookFixer};
use bulwark_fix::judge::{AcceptanceCriteria, OverheadLimits};
use bulwark_fix::{FixOptions, FixResult, run};
use bulwark_runner::{Runner, RunnerOptions, packs};
use bulwark_sim::{Simulator, SimulatorOptions, WasmCompiler};
use bulwark_testkit::Scratch;

const JOBS: usize = 2;

static SIMULATOR: LazyLock<Arc<Simulator>> = LazyLock::new(|| {
    let jobs = (JOBS * std::thread::available_parallelism().unwrap().get()).min(128);
    Simulator::new(SimulatorOptions {
        compiler: WasmCompiler::Cranelift,
        jobs: Some(jobs as u32),
        cache_dir: Some(bulwark_testkit::cache_dir(env!("CARGO_TARGET_TMPDIR"))),
        on_slow_compile: |_, _| {},
    })
    .unwrap()
});

fn runner(scratch: &Scratch, faults: &[&str]) -> Runner {
    let faults = faults.iter().map(ToString::to_string).collect();
    let settings = RunnerOptions {
        mounts: None,
        jobs: JOBS,
        faults,
        groups: Vec::new(),
        supervisor: "unused".into(),
        reach: bulwark_native::NetworkAccess::Isolated,
        models: None,
        rebuild: Box::new(|_, _| Ok(())),
        model_code: Default::default(),
        trials_run: Arc::default(),
        observer: Box::new(|_| {}),
    };
    Runner::new(
        SIMULATOR.clone(),
        packs::load_target(&SIMULATOR, Files::open(scratch.path()).ok(), &[]).unwrap(),
        settings,
    )
    .unwrap()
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
