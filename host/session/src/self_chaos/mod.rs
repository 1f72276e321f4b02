//! Runs the fix loop while Bulwark's own dependencies fail. It calls no real model and no real collector.

mod harness;
mod machine;
mod model;

use anyhow::{Result, bail};
use bulwark_common::files::Files;
use bulwark_common::{InputError, SCHEMA};
use bulwark_report::self_chaos::SelfChaosReport;
use bulwark_report::terminal;

use self::harness::Harness;
use crate::options::SessionOptions;
use crate::targets;

pub fn run(options: &SessionOptions) -> Result<SelfChaosReport> {
    let mut prepared = None;
    if let Some(files) = targets::find_optional(&options.target)? {
        prepared = Harness::prepare(options, files)?;
        if prepared.is_none() {
            terminal::note(
                "self-chaos needs a hermetic target with a failure that the playbook fixes, so it uses a built-in one",
            );
        }
    }
    let options = SessionOptions { jobs: options.jobs, seed: options.seed, ..Default::default() };
    for (name, files) in targets::BUILT_IN {
        if prepared.is_none() {
            prepared = Harness::prepare(&options, Files::BuiltIn { name, files })?;
        }
    }
    let Some((mut harness, control)) = prepared else {
        bail!(InputError::new("no target has a failure to fix on this seed").hint("try another `--seed`"));
    };
    let mut scenarios = model::scenarios(&harness, &control)?;
    scenarios.extend(machine::scenarios(&mut harness, &control)?);
    Ok(SelfChaosReport {
        schema: SCHEMA,
        target: control.before.target.clone(),
        fault: control.before.faults[0].name.clone(),
        injected: scenarios.iter().filter(|scenario| scenario.injected).count(),
        recovered: scenarios.iter().filter(|scenario| scenario.recovered).count(),
        scenarios,
    })
}
