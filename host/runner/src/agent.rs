//! Loads the agent of a stack: a component, or a program with the clock and the start that suit it.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail};
use bulwark_common::InputError;
use bulwark_common::files::Files;
use bulwark_core::fault::FaultSetup;
use bulwark_core::native_mode::NativeMode;
use bulwark_core::target::AgentProgram;
use bulwark_native::{Launcher, ModelCodePolicy, NativeAgent, calibrate, calibrate_like};
use bulwark_sim::{Agent, Parties, World};

use crate::options::RunnerOptions;
use crate::usual_answers::clean_seeds;

/// Loads the agent in `files`. For the target's own program, it also returns how that turned out to run.
pub fn load_agent(
    world: &World,
    files: &Files,
    options: &RunnerOptions,
    has_model_code: bool,
) -> Result<(Arc<dyn Agent>, Option<NativeMode>)> {
    let target = &*world.target;
    if let AgentProgram::Component(file) = &target.agent.program {
        return Ok((world.load_agent(files, file)?.into(), None));
    }
    if has_model_code && matches!(options.model_code, ModelCodePolicy::Refused) {
        bail!(InputError::new("code that a model wrote runs natively only with `--run-model-code`"));
    }
    // Only the blank target has a command and no folder, and it runs no trial.
    let mut launcher =
        Launcher::new(&options.supervisor, files.folder().unwrap_or(Path::new(".")), options.reach)?;
    (launcher.isolation, launcher.mounts) = (options.isolation, options.mounts.clone());
    launcher.has_model_code = has_model_code;

    // These trials must cost nothing, so they call no live model.
    let mut offline = world.clone();
    offline.models = None;
    let seed = clean_seeds(target, 0, "calibration", None).next().expect("there is no end of seeds");
    let run = |agent: &NativeAgent| {
        offline.run(Parties { agent, fixes: &[], faults: &[], setup: &FaultSetup::default() }, seed)
    };
    Ok(match &target.native {
        Some(original) => (Arc::new(calibrate_like(&launcher, target, original, &run)), None),
        None => {
            let (agent, mode) =
                calibrate(&launcher, target, options.real_time || files.folder().is_none(), &run);
            (Arc::new(agent), Some(mode))
        }
    })
}
