//! Loads a target's fixes for production, and checks that shield may start with them.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail};
use bulwark_common::{InputError, env};
use bulwark_core::Target;
use bulwark_core::trace::Role;
use bulwark_fix::proof::{self, ProofStatus};
use bulwark_report::terminal::warn;
use bulwark_runner::packs;
use bulwark_shield::{CONTROL_TOKEN_VARIABLE, ControlApi, TOKEN_VARIABLE};
use bulwark_sim::{LoadedLayer, WasmCompiler, World};
use bulwark_store::Store;

use crate::DEFAULT_OUT;
use crate::{machine, targets};

pub struct LoadedFixes {
    pub target: Arc<Target>,
    pub world: World,
    pub fixes: Vec<Arc<LoadedLayer>>,
    pub is_proven: bool,
}

/// Whether the fixes are the proven ones. Fixes that have drifted from their proof need `allow_drift`.
fn check_proof(status: ProofStatus, require_proof: bool, allow_drift: bool) -> Result<bool, InputError> {
    const REMEDY: &str = "run `bulwark fix`, and apply its patch";
    match status {
        ProofStatus::Proven => Ok(true),
        ProofStatus::Unproven(why) if require_proof => Err(InputError::new(why).hint(REMEDY)),
        ProofStatus::Drifted(why) if !allow_drift => {
            Err(InputError::new(why).hint(format!("{REMEDY}; `--unproven` starts with no proof")))
        }
        ProofStatus::Unproven(why) | ProofStatus::Drifted(why) => {
            warn(&why);
            Ok(false)
        }
    }
}

pub fn load_fixes(path: &Path, require_proof: bool, allow_drift: bool) -> Result<LoadedFixes> {
    let simulator = machine::simulator_for(None, WasmCompiler::Cranelift)?;
    let target = Arc::new(packs::load_target(&simulator, Some(targets::find(path)?), &[])?);
    let world = World::without_backends(simulator, target.clone());
    let fixes: Vec<_> =
        target.fixes.iter().map(|fix| world.load_layer(fix, Role::Fix)).collect::<Result<_>>()?;
    let is_proven = check_proof(proof::status(&target, &fixes)?, require_proof, allow_drift)?;
    if fixes.is_empty() {
        warn(
            "the target has no [[fixes]], so shield only keeps the agent to its declared endpoints; to add fixes, run `bulwark fix` and apply its patch",
        );
    }
    Ok(LoadedFixes { target, world, fixes, is_proven })
}

fn default_store(target: &Target) -> PathBuf {
    target.files.folder().unwrap_or(Path::new(".")).join(DEFAULT_OUT)
}

/// Returns the file in which fixes keep values across runs: the one that was `named`, or the default.
pub fn state_file(target: &Target, fixes: &[Arc<LoadedLayer>], named: Option<PathBuf>) -> PathBuf {
    named.unwrap_or_else(|| {
        if fixes.iter().any(|fix| fix.uses_store) {
            // This keeps the folder out of git. If it cannot be made, the error about the file says more.
            let _ = Store::create(&default_store(target));
        }
        default_store(target).join("shield.sqlite")
    })
}

/// Opens the control API if its token is set. Without it, the watchdog's holds would be lost, so there must be none.
pub fn control_api(
    target: &Target,
    world: World,
    tap: bool,
    holds: Option<PathBuf>,
) -> Result<Option<ControlApi>> {
    let store = default_store(target);
    let folder = holds.clone().unwrap_or_else(|| store.join("holds"));
    let Some(token) = env::var(CONTROL_TOKEN_VARIABLE) else {
        if tap {
            let error = InputError::new("`--tap` needs the control API, which is off");
            bail!(error.hint(format!("set {CONTROL_TOKEN_VARIABLE} to a secret")));
        }
        if folder.read_dir().is_ok_and(|mut files| files.next().is_some()) {
            let message = format!("{} holds pauses, quarantines or guards of the watchdog", folder.display());
            let hint =
                format!("set {CONTROL_TOKEN_VARIABLE} to keep them, or delete the folder to lift them");
            bail!(InputError::new(message).hint(hint));
        }
        return Ok(None);
    };
    if env::var(TOKEN_VARIABLE).as_ref() == Some(&token) {
        let message = format!(
            "{CONTROL_TOKEN_VARIABLE} is the same as {TOKEN_VARIABLE}, so an agent could lift its own pause"
        );
        bail!(InputError::new(message).hint("give each a secret of its own"));
    }
    if holds.is_none() {
        // This keeps the folder out of git. If it cannot be made, the error about the holds says more.
        let _ = Store::create(&store);
    }
    Ok(Some(ControlApi::new(&token, world, tap, &folder)?))
}
