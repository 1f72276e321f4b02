mod attack;
mod rules;

use bulwark_runner::Runner;
use bulwark_testkit::Scratch;

fn runner(scratch: &Scratch, faults: &[&str]) -> Runner {
    scratch.runner(faults, env!("CARGO_TARGET_TMPDIR"))
}
